"""The one place where Stagewise uses GPUs' devices, streams, events and pinned memory.

Unless it says otherwise, each function also takes the CPU as its device, so that callers need no branch for it.
"""

import contextlib
import functools
import resource
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Stream = torch.Stream
Event = torch.Event


class Gpu(NamedTuple):
    """What identifies a GPU."""

    uuid: str
    """The same text in every process, whichever index the GPU has there."""
    name: str
    capability: tuple[int, int]
    memory: int
    """Its total bytes."""


# Devices


def count() -> int:
    """Return the number of GPUs that this process sees, without starting CUDA."""
    return torch.cuda.device_count()


def describe(device: torch.device) -> Gpu:
    """Return the identity of a GPU."""
    properties = torch.cuda.get_device_properties(device)
    return Gpu(str(properties.uuid), properties.name, (properties.major, properties.minor), properties.total_memory)


def use(device: torch.device) -> None:
    """Make a GPU the calling thread's current one."""
    if device.type == "cuda":
        torch.accelerator.set_device_index(device.index)


def free_memory(device: torch.device) -> int:
    """Return the bytes of a GPU that nothing uses, after giving back what this process has only cached."""
    torch.accelerator.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def reserved_memory(device: torch.device) -> int:
    """Return the bytes of a GPU that torch has taken for this process, including those that it only caches."""
    return torch.accelerator.memory_reserved(device)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process's tensors have taken on a GPU, or the most that it has had resident."""
    if device.type == "cuda":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def fault(device: torch.device) -> str:
    """Return the error that has made a GPU unusable for this process, such as a device-side assert, or ""."""
    if device.type == "cuda":
        try:
            torch.accelerator.current_stream(device).query()  # unlike a wait, this cannot hang
        except RuntimeError as error:
            return str(error).partition("\n")[0]
    return ""


def clock(device: torch.device) -> float:
    """Wait for the device to finish its work, and return the time in seconds."""
    if device.type == "cuda":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def default_generators() -> tuple[torch.Generator, ...]:
    """Return torch's global generator of each GPU. There are none until CUDA has started."""
    return torch.cuda.default_generators


@functools.cache
def generator(device: torch.device) -> torch.Generator:
    """Return torch's global generator of a GPU."""
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


# Streams


def current_stream(device: torch.device) -> Stream | None:
    """Return the stream to which the calling thread sends its kernels, or None for the CPU."""
    return torch.accelerator.current_stream(device) if device.type == "cuda" else None


@functools.cache
def side_stream(device: torch.device, purpose: str) -> Stream:
    """Return this process's stream for a purpose on a GPU."""
    return torch.Stream(device)


@contextlib.contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    """Within the block, send the calling thread's kernels to `stream`, and take new memory from that stream's pool."""
    if stream is None:
        yield
        return
    with torch.accelerator.device_index(stream.device_index):
        previous = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


def is_capturing(device: torch.device) -> bool:
    """Return whether the calling thread's kernels are being recorded into a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


# Copies


def host_buffer(size: int, device: torch.device) -> Tensor:
    """Return `size` bytes of host memory, which `device` can read and write without the host waiting."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a dense tensor's values in host memory that `device` can read without the host waiting."""
    if is_pinned(tensor, device):
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=device.type == "cuda").copy_(tensor)


def is_pinned(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_cpu and (device.type != "cuda" or not tensor.numel() or tensor.is_pinned())


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a dense tensor from which a copy to `device` can be made with `non_blocking=True`.

    A copy from pageable memory would block the host. Pinned memory is copied too, since the caller may reuse it before
    the device has read it.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Copy tensors from GPUs to the CPU, with one wait for each GPU, however many tensors there are."""
    copies = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors}:
        torch.accelerator.current_stream(device).synchronize()
    return copies


class Copy:
    """Copies between a GPU and a `host_buffer` on a side stream, after the work that is already queued.

    The object keeps the GPU's tensor alive. When it is dropped, the current stream waits for the copy, and can then
    reuse the memory at once. With `record_stream`, the memory would stay taken until the GPU had caught up with the
    host, which no plan can count.
    """

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self.target, self._done = target, None
        on_gpu = source if source.is_cuda else target
        self._compute = current_stream(on_gpu.device)
        if self._compute is None:
            target.copy_(source)
            return
        side = side_stream(on_gpu.device, "copies")
        side.wait_stream(self._compute)
        with on_stream(side):
            target.copy_(source, non_blocking=True)
        self._done = side.record_event()
        weakref.finalize(self, _release, self._compute, self._done, on_gpu).atexit = False

    def result(self) -> Tensor:
        """Return the target, for kernels that are queued from now on. The host does not wait."""
        if self._compute is not None and self._done is not None:
            self._compute.wait_event(self._done)
        return self.target


def _release(stream: Stream, done: Event, _kept_until_now: Any) -> None:
    stream.wait_event(done)
