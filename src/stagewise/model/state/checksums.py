"""Tell whether a weight has changed, without a copy of it. Its version counter misses `.data` and raw pointers."""

import torch
from torch import Tensor

from stagewise import private

_WORDS = 251  # a prime, so that rows which swap places add to other words


def checksum(tensor: Tensor) -> Tensor:
    """Cut a dense tensor's values into pieces of `_WORDS` integers, and return the bytes of their sum."""
    with private.plain_tensors(), private.no_dispatch_modes():
        values = tensor.detach().flatten()
        if values.storage_offset() or values.stride() != (1,):  # such a view cannot change its dtype
            values = values.clone(memory_format=torch.contiguous_format)
        memory = values.view(torch.uint8)
        end = len(memory) - len(memory) % (8 * _WORDS)
        total = memory[:end].view(torch.int64).view(-1, _WORDS).sum(0).view(torch.uint8)
        total[: len(memory) - end] += memory[end:]
        return total
