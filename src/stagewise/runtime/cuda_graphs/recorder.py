"""All that touches CUDA's graphs. Tests without a GPU put a stand-in in its place."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator

import torch

from stagewise import private


class Recorder:
    """Makes graphs that share a pool of memory, so they must be replayed in the order in which they were made."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Around all of its graphs."""
        with torch.cuda.device(self._device), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
            if gc.isenabled():  # an old graph that is destroyed during a capture spoils it
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("default")
            # cuBLAS keeps a workspace from the pool that it first runs in. Another pool's graphs must not use that.
            for settle in (torch.cuda.synchronize, private.drop_blas_workspaces):
                settle()
                stack.callback(settle)
            torch.cuda.empty_cache()
            with torch.cuda.stream(_stream(self._device)):
                yield

    def begin(self) -> None:
        """From now on, kernels are recorded and not run."""
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's threads go on polling
        # A wait for the device now raises before CUDA hears of it, so that the capture can still be ended.
        torch.cuda.set_sync_debug_mode("error")

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Around a random operation. In torch 2.14, a graph's first one waits for another stream, as it may."""
        torch.cuda.set_sync_debug_mode("default")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("error")

    def end(self) -> Callable[[], None]:
        """What replays the kernels, on the stream and with the generator's state of that time."""
        torch.cuda.set_sync_debug_mode("default")
        try:
            self._graph.capture_end()
        except RuntimeError:
            self._recover()
            raise
        return self._graph.replay

    def _recover(self) -> None:
        """In torch 2.11, the allocator and the generator go on as if capturing, until a capture ends well."""
        with contextlib.suppress(RuntimeError):
            private.stop_allocating_to(self._device, self._pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)
