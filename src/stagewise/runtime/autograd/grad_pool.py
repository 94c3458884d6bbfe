"""Memory for large gradients that is kept from step to step.

The C library gives a freed block back to the system, which must then clear and map it page by page when it
is asked for again. For an output layer, that takes as long as computing its gradient. CUDA's allocator
keeps freed blocks itself.
"""

import math
import mmap
import weakref

import torch
from torch import Tensor

_LARGE = 2**19  # bytes


class GradBufferPool:
    def __init__(self, keeping: bool = True) -> None:
        self._least = _LARGE if keeping else math.inf
        self._blocks: dict[int, tuple[mmap.mmap, weakref.ref[memoryview]]] = {}

    @property
    def bytes(self) -> int:
        return sum(len(block) for block, _ in self._blocks.values())

    def like(self, weight: Tensor) -> Tensor:
        """A new tensor for the weight's gradient: in last step's memory, unless anything at all still uses that."""
        block, lent = self._blocks.get(id(weight), (None, None))
        if not (weight.is_cpu and weight.nbytes >= self._least and weight.is_contiguous()) or (
            lent and lent() is not None
        ):
            return torch.empty_like(weight)
        if block is None or len(block) != weight.nbytes:
            block = mmap.mmap(-1, weight.nbytes, flags=mmap.MAP_PRIVATE)
        view = memoryview(block)  # it lives as long as any tensor on it does
        self._blocks[id(weight)] = block, weakref.ref(view)
        return torch.frombuffer(view, dtype=weight.dtype).view(weight.shape).detach()
