"""Put back the buffers and generators that a forward changed, for recomputation and for abandoned steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stagewise.model import randomness
from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors


class Snapshot:
    """The buffers among `names`, and the model's own generators."""

    def __init__(self, tensors: Tensors, names: Iterable[str]) -> None:
        self._tensors = tensors
        buffers = {name: tensors[name] for name in names if name not in tensors.parameters}
        self._buffers = {
            name: (buffer, buffer.detach().clone() if is_writable(buffer) else None) for name, buffer in buffers.items()
        }
        self._states = [(generator, randomness.state_of(generator)) for generator in tensors.generators().values()]

    def restore(self, names: Iterable[str] | None = None) -> None:
        """Put back those buffers, or else all of them and the generators."""
        if names is None:
            for generator, state in self._states:
                randomness.set_state(generator, state)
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

    def value(self, name: str) -> Tensor | None:
        """Return what a buffer was."""
        buffer, data = self._buffers[name]
        return buffer if data is None else data

    def moved(self, generators: dict[str, Any]) -> dict[str, bytes]:
        """Return the states of those of the generators that have been made or drawn from since."""
        before = {id(generator): state for generator, state in self._states}
        states = {name: randomness.state_of(generator) for name, generator in generators.items()}
        return {name: state for name, state in states.items() if state != before.get(id(generators[name]))}


def same(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def is_writable(buffer: Tensor | None) -> bool:
    """An expanded buffer cannot be written to, by the model or by us."""
    if buffer is None or absent.is_absent(buffer) or buffer.layout != torch.strided:
        return False
    return all(stride or size == 1 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
