"""The graph class of `torch.cuda`. The library records and replays the kernels."""

import itertools

from simulated_cuda import native

_graph_ids = itertools.count(1)
_pool_ids = itertools.count(1)


def new_pool():
    """Return the handle of a new memory pool, which is a pair of numbers as in torch."""
    return 0, next(_pool_ids)


class CUDAGraph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, keep_graph=False):
        self._library = native.library()  # `__del__` may run when modules are gone
        self._id = next(_graph_ids)
        self._pool = None

    def __del__(self):
        self.reset()

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        """Start to record the current stream. Every replay checks that the inputs are alive, whatever is asked."""
        self._pool = pool or new_pool()
        self._library.begin_capture(self._id, self._pool[1])

    def capture_end(self):
        self._library.end_capture(self._id)

    def register_generator_state(self, generator):
        """Do nothing, since a capture registers each generator that it uses."""

    def replay(self):
        self._library.replay(self._id)

    def reset(self):
        self._library.destroy_graph(self._id)

    def pool(self):
        return self._pool
