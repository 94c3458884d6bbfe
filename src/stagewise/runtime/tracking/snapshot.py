"""Restore the buffers and generators that a forward changed, for activation recomputation and for failed steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stagewise.model import randomness
from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors
from stagewise.utils import accelerator


class Snapshot:
    """A copy of the buffers among `names`, and of the states of the model's own generators.

    A parameter that the model's forward writes to counts as a buffer here.
    """

    def __init__(self, tensors: Tensors, names: Iterable[str]) -> None:
        self._tensors = tensors
        buffers = {name: tensors[name] for name in tensors.state_among(names)}
        self._buffers = {
            name: (buffer, buffer.detach().clone() if is_writable(buffer) else None) for name, buffer in buffers.items()
        }
        """Each buffer's object, and a copy of its data if it can be written to."""
        self._rng_states = [(generator, randomness.state_of(generator)) for generator in tensors.generators().values()]

    def restore(self, names: Iterable[str] | None = None) -> None:
        """Restore the named buffers. Without names, restore all buffers and the generators."""
        if names is None:
            for generator, state in self._rng_states:
                randomness.set_state(generator, state)
        for name in self._buffers.keys() & (self._buffers if names is None else names):
            buffer, data = self._buffers[name]
            for table, key in self._tensors.places[name]:
                table[key] = buffer
            if data is not None and buffer.shape == data.shape:
                buffer.data.copy_(data)  # hidden from autograd, since other microbatches have saved the buffer
            elif data is not None:
                buffer.data = data.clone()

    def changed(self, names: Iterable[str]) -> list[str]:
        """Return those of the buffers that have other values now, or have been replaced if they cannot be written to.

        The host waits for the GPU only once.
        """
        differs = {name: self._differs(name) for name in names}
        on_gpu = {name: flag for name, flag in differs.items() if isinstance(flag, Tensor)}
        differs.update(zip(on_gpu, accelerator.to_host(list(on_gpu.values())), strict=True))
        return [name for name, flag in differs.items() if flag]

    def _differs(self, name: str) -> bool | Tensor:
        (buffer, data), now = self._buffers[name], self._tensors[name]
        if data is None:
            return now is not buffer
        if now is None or now.shape != data.shape or now.device != data.device:
            return True
        return not same(now, data) if now.is_cpu else ((now != data) & ~(now.isnan() & data.isnan())).any()

    def value(self, name: str) -> Tensor | None:
        """Return a buffer's value at the time of the snapshot."""
        buffer, data = self._buffers[name]
        return buffer if data is None else data

    def moved(self, generators: dict[str, Any]) -> dict[str, bytes]:
        """Return, by name, the states of the generators that have been made or drawn from since the snapshot."""
        before = {id(generator): state for generator, state in self._rng_states}
        states = {name: randomness.state_of(generator) for name, generator in generators.items()}
        return {name: state for name, state in states.items() if state != before.get(id(generators[name]))}


def same(a: Tensor, b: Tensor) -> bool:
    """Like `torch.equal`, but a NaN equals a NaN."""
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def is_writable(buffer: Tensor | None) -> bool:
    """Return whether a buffer is dense, has its data here, and is not expanded, so that it can be changed in place."""
    if buffer is None or absent.is_absent(buffer) or buffer.layout != torch.strided:
        return False
    return all(stride or size <= 1 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
