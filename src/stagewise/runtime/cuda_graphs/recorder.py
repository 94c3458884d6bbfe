"""The only code that calls torch's API for CUDA graphs. Tests without a GPU replace `Recorder` with a stand-in."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch

from stagewise import private


class Recorder:
    """Records graphs that share a memory pool, so they must be replayed in the order in which they were recorded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Prepare the device, and switch to a side stream. All calls of `begin` and `end` belong in this block."""
        with torch.cuda.device(self._device), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
            if gc.isenabled():  # an old graph that is destroyed during a capture spoils it
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(self.allowing_sync())
            # cuBLAS keeps a workspace from the pool that it first runs in, which another pool's graphs must not use.
            for reset in (torch.cuda.synchronize, private.drop_blas_workspaces):
                reset()
                stack.callback(reset)
            torch.cuda.empty_cache()
            with torch.cuda.stream(_side_stream(self._device)):
                yield

    def begin(self) -> None:
        """Start a graph. Until `end`, kernels are recorded and not run."""
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's threads go on polling
        # A wait for the device now raises before it reaches CUDA, so that the capture can still be ended.
        torch.cuda.set_sync_debug_mode("error")

    @contextlib.contextmanager
    def allowing_sync(self) -> Iterator[None]:
        """Let the block synchronize. In torch 2.14, a graph's first random operation safely waits for a stream."""
        previous = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)

    def end(self) -> Callable[[], None]:
        """Finish the graph, and return a function that replays it with the then current stream and RNG state."""
        torch.cuda.set_sync_debug_mode("default")
        try:
            self._graph.capture_end()
        except RuntimeError:
            # In torch 2.11, the allocator and the generator now go on as if capturing, until a capture succeeds.
            with contextlib.suppress(RuntimeError):  # the allocator may have stopped already
                private.stop_allocating_to(self._device, self._pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise
        return self._graph.replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream to capture on, since the default stream cannot be captured."""
    return torch.cuda.Stream(device)
