"""Put back the buffers that a forward changed, for recomputation and for abandoned steps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stagewise.model import absent
from stagewise.model.tensors import Tensors


class Snapshot:
    """The buffers among `names`."""

    def __init__(self, tensors: Tensors, names: Iterable[str]) -> None:
        self._tensors = tensors
        buffers = {name: tensors[name] for name in names if name not in tensors.parameters}
        self._buffers = {
            name: (buffer, buffer.detach().clone() if _is_writable(buffer) else None)
            for name, buffer in buffers.items()
        }

    def restore(self, names: Iterable[str] | None = None) -> None:
        for name in self._buffers.keys() & (self._buffers if names is None else names):
            buffer, data = self._buffers[name]
            for table, key in self._tensors.places[name]:
                table[key] = buffer
            if data is not None and buffer.shape == data.shape:
                buffer.data.copy_(data)  # unseen by autograd, for which other microbatches have saved the buffer
            elif data is not None:
                buffer.data = data.clone()

    def changed(self, name: str) -> bool:
        (buffer, data), now = self._buffers[name], self._tensors[name]
        return now is not buffer if data is None else now is None or not same(now, data)


def same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _is_writable(buffer: Tensor | None) -> bool:
    """An expanded buffer cannot be written to, by the model or by us."""
    if buffer is None or absent.is_absent(buffer) or buffer.layout != torch.strided:
        return False
    return all(stride or size == 1 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
