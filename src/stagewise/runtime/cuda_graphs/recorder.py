"""The only code that calls torch's API for CUDA graphs."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stagewise import private
from stagewise.utils import accelerator
from stagewise.utils.overrides import Overrides


class Recorder:
    """Records graphs that share a memory pool, so they must be replayed in the order in which they were recorded.

    `pool` is that of an earlier recorder whose graphs are alive, or None for a new one.
    """

    def __init__(self, device: torch.device, pool: Any = None) -> None:
        self._device = device
        self.pool = torch.cuda.graph_pool_handle() if pool is None else pool

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Prepare the device. All calls of `begin` and `end` belong in this block, and leave the generator alone."""
        state = torch.cuda.get_rng_state(self._device)
        frozen_generator = Overrides(
            [
                (torch.cuda, "get_rng_state", lambda *_, **__: state),
                (torch.cuda, "set_rng_state", lambda *_, **__: None),
            ]
        )
        with rehearsing(self._device), frozen_generator, contextlib.ExitStack() as stack:
            if gc.isenabled():  # an old graph that is destroyed during a capture spoils it
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(self.allowing_sync())
            yield

    def begin(self) -> None:
        """Start a graph. Until `end`, kernels are recorded and not run."""
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self.pool, capture_error_mode="thread_local")  # NCCL's threads go on polling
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
                private.stop_allocating_to(self._device, self.pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise
        return self._graph.replay


@contextlib.contextmanager
def rehearsing(device: torch.device) -> Iterator[None]:
    """Run the block as a capture would, on a side stream and in one thread, but let its kernels run.

    Libraries leave out their checks of values during a capture, so they are told that this is one.
    """
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
        # cuBLAS keeps a workspace from the pool that it first runs in, which another pool's graphs must not use.
        for reset in (torch.cuda.empty_cache, private.drop_blas_workspaces, lambda: torch.cuda.synchronize(device)):
            stack.callback(reset)
        torch.cuda.synchronize(device)
        private.drop_blas_workspaces()
        torch.cuda.empty_cache()
        stack.enter_context(accelerator.on_stream(accelerator.side_stream(device, "capture")))
        # Only the thread that has begun a graph may end it, and a graph may have to end in the middle of backward.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(Overrides([(torch.cuda, "is_current_stream_capturing", lambda: True)]))
        yield


def around_set_rng_state(context: Callable[[], contextlib.AbstractContextManager[None]]) -> Overrides:
    """Return a context in which `torch.cuda.set_rng_state`, as activation checkpoints call it, runs in `context()`."""
    set_rng_state = torch.cuda.set_rng_state

    def wrapper(*args: Any, **kwargs: Any) -> None:
        with context(), private.no_dispatch_modes():
            set_rng_state(*args, **kwargs)

    return Overrides([(torch.cuda, "set_rng_state", wrapper)])
