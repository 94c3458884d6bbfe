"""Keep the memory of large CPU gradients from one step to the next.

The C library gives a large freed block back to the system, which must clear and map it page by page when it is
requested again. For an output layer, that takes as long as computing the gradient. CUDA needs no such pool, since its
allocator caches freed blocks.
"""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from stagewise.model.state.gradients import dtype_of

_MIN_POOLED_BYTES = 2**19


class GradBufferPool:
    """Holds a reusable block of memory for each large gradient or bucket. With `keeping=False`, it holds none."""

    def __init__(self, keeping: bool = True) -> None:
        self._keeping = keeping
        self._blocks: dict[Hashable, tuple[mmap.mmap, weakref.ref[memoryview]]] = {}
        """Each block, with a weak reference that is alive while any tensor uses it."""
        self._in_bucket: Callable[[Tensor], Tensor | None] | None = None

    @property
    def bytes(self) -> int:
        return sum(len(block) for block, _ in self._blocks.values())

    @contextlib.contextmanager
    def using_buckets(self, memory_for: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        """Within the block, let `like` return what `memory_for(weight)` does, unless that is None."""
        self._in_bucket = memory_for
        try:
            yield
        finally:
            self._in_bucket = None

    def like(self, weight: Tensor) -> Tensor:
        """Return memory for a weight's gradient, which is the previous gradient's if nothing uses that any more."""
        if self._in_bucket and (memory := self._in_bucket(weight)) is not None:
            return memory
        if not weight.is_contiguous():
            return torch.empty_like(weight, dtype=dtype_of(weight))
        return self.flat(id(weight), weight.numel(), dtype_of(weight), weight.device).view(weight.shape).detach()

    def flat(self, key: Hashable, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a flat tensor, in the memory of the previous one with this key if nothing uses that any more."""
        block, last_view = self._blocks.get(key, (None, None))
        size = length * dtype.itemsize
        poolable = self._keeping and device.type == "cpu" and size >= _MIN_POOLED_BYTES
        if not poolable or (last_view is not None and last_view() is not None):
            return torch.empty(length, dtype=dtype, device=device)
        if block is None or len(block) != size:
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        view = memoryview(block)
        self._blocks[key] = block, weakref.ref(view)
        return torch.frombuffer(view, dtype=dtype)
