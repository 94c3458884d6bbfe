"""FairScale's `checkpoint` modes for activation recomputation, and the calls with which a layer detects it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

import stagewise as sw

MODES = "never", "except_last", "always"
"""These are the values of `checkpoint`, from the least recomputation to the most."""

_phase = ContextVar("stagewise.fairscale.phase", default="")


def is_checkpointing() -> bool:
    """Return whether the running forward will be recomputed during backward."""
    return _phase.get() == "checkpointing"


def is_recomputing() -> bool:
    """Return whether the running forward is the recomputation of an earlier one."""
    return _phase.get() == "recomputing"


def checked_mode(checkpoint: str) -> str:
    """Return the `checkpoint` argument as a string, or raise `sw.ConfigError` if it names no mode."""
    if str(checkpoint) not in MODES:
        raise sw.ConfigError(f"checkpoint is not one of 'always', 'except_last', or 'never', but {checkpoint!r}.")
    return str(checkpoint)


def recomputes(mode: str, microbatch: int, count: int) -> bool:
    """Return whether `mode` recomputes this microbatch, in a batch of `count` microbatches."""
    return mode == "always" or (mode == "except_last" and microbatch < count - 1)


class Checkpoint:
    """Wraps the forward of one microbatch through a module, and later its recomputation.

    Both runs start from the same buffer values, and only the first run's changes to the buffers are kept.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._changed: list[_SavedBuffer] | None = None
        """After the first run, this has the old value of each buffer that it has changed."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wrap one run. For a recomputation, rewind the buffers, and put their latest values back afterwards."""
        before = _save_buffers(self._module)
        token = _phase.set("checkpointing" if self._changed is None else "recomputing")
        try:
            _restore(self._changed or [])
            yield
        finally:
            _phase.reset(token)
            if self._changed is None:
                self._changed = [buffer for buffer in before if buffer.changed()]
            else:
                _restore(before)


class _SavedBuffer(NamedTuple):
    """The tensor that was `owner`'s buffer at some moment, with a copy of its data at that moment."""

    owner: nn.Module
    name: str
    tensor: Tensor
    data: Tensor

    def changed(self) -> bool:
        return getattr(self.owner, self.name) is not self.tensor or not torch.equal(self.tensor, self.data)


def _save_buffers(module: nn.Module) -> list[_SavedBuffer]:
    return [
        _SavedBuffer(owner, name, tensor, tensor.detach().clone())
        for owner in module.modules()
        for name, tensor in owner.named_buffers(recurse=False)
        if tensor.layout == torch.strided
    ]


def _restore(buffers: list[_SavedBuffer]) -> None:
    for owner, name, tensor, data in filter(_SavedBuffer.changed, buffers):
        setattr(owner, name, tensor)
        # Other microbatches have saved the buffer for their backward, so the write must not raise its version.
        tensor.data.copy_(data)
