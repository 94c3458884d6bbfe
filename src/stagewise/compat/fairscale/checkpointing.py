"""The `checkpoint` modes, and what a layer sees of them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

import stagewise as sw

_phase = ContextVar("stagewise.fairscale.phase", default="")


def is_checkpointing() -> bool:
    """Whether the forward that is running will be run again during backward."""
    return _phase.get() == "first"


def is_recomputing() -> bool:
    """Whether the forward that is running is such a repetition."""
    return _phase.get() == "again"


def checked_mode(checkpoint: str) -> str:
    if str(checkpoint) not in ("always", "except_last", "never"):
        raise sw.ConfigError(f"checkpoint is not one of 'always', 'except_last', or 'never', but {checkpoint!r}.")
    return str(checkpoint)


def recomputes(mode: str, microbatch: int, count: int) -> bool:
    return mode == "always" or (mode == "except_last" and microbatch < count - 1)


class Checkpoint:
    """One microbatch's two forwards through a module. Both begin with the same buffers, and only one changes them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._changed: list[_Buffer] = []

    @contextlib.contextmanager
    def first(self) -> Iterator[None]:
        before = _buffers(self._module)
        with _during("first"):
            yield
        self._changed = [buffer for buffer in before if buffer.changed()]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        latest = _buffers(self._module)
        try:
            _restore(self._changed)
            with _during("again"):
                yield
        finally:
            _restore(latest)


class _Buffer(NamedTuple):
    owner: nn.Module
    name: str
    tensor: Tensor
    data: Tensor

    def changed(self) -> bool:
        return getattr(self.owner, self.name) is not self.tensor or not torch.equal(self.tensor, self.data)


def _buffers(module: nn.Module) -> list[_Buffer]:
    return [
        _Buffer(owner, name, tensor, tensor.detach().clone())
        for owner in module.modules()
        for name, tensor in owner.named_buffers(recurse=False)
        if tensor.layout == torch.strided
    ]


def _restore(buffers: list[_Buffer]) -> None:
    for owner, name, tensor, data in filter(_Buffer.changed, buffers):
        setattr(owner, name, tensor)
        tensor.data.copy_(data)  # unseen by autograd, for which other microbatches have saved the buffer


@contextlib.contextmanager
def _during(phase: str) -> Iterator[None]:
    token = _phase.set(phase)
    try:
        yield
    finally:
        _phase.reset(token)
