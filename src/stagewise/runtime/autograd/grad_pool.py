"""Keep the memory of large CPU gradients from one step to the next.

The C library gives a large freed block back to the system, which must clear and map it page by page when it is
requested again. For an output layer, that takes as long as computing the gradient. CUDA needs no such pool, since its
allocator caches freed blocks.
"""

import mmap
import weakref

import torch
from torch import Tensor

_MIN_POOLED_BYTES = 2**19


class GradBufferPool:
    """Holds one reusable block of memory for each large weight's gradient. With `keeping=False`, it holds none."""

    def __init__(self, keeping: bool = True) -> None:
        self._keeping = keeping
        self._blocks: dict[int, tuple[mmap.mmap, weakref.ref[memoryview]]] = {}
        """By the weight's id: the block, and a weak reference that is alive while any tensor uses the block."""

    @property
    def bytes(self) -> int:
        return sum(len(block) for block, _ in self._blocks.values())

    def like(self, weight: Tensor) -> Tensor:
        """Like `torch.empty_like(weight)`, but reuse the previous gradient's memory if nothing uses it any more."""
        block, last_view = self._blocks.get(id(weight), (None, None))
        poolable = self._keeping and weight.is_cpu and weight.nbytes >= _MIN_POOLED_BYTES and weight.is_contiguous()
        if not poolable or (last_view is not None and last_view() is not None):
            return torch.empty_like(weight)
        if block is None or len(block) != weight.nbytes:
            block = mmap.mmap(-1, weight.nbytes, flags=mmap.MAP_PRIVATE)
        view = memoryview(block)
        self._blocks[id(weight)] = block, weakref.ref(view)
        return torch.frombuffer(view, dtype=weight.dtype).view(weight.shape).detach()
