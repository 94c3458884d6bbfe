"""Watch the original's parameters, without keeping them alive."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.changes.holders import Root
from stagewise.changes.watch import Change
from stagewise.errors import ConfigError

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weights:
    """Unless the parameters have been `copied`, the pipeline trains these very ones."""

    def __init__(self, parameters: Mapping[str, Tensor], copied: bool, may_freeze_all: bool) -> None:
        self._references = {name: weakref.ref(parameter) for name, parameter in parameters.items()}
        self._copied, self._may_freeze_all = copied, may_freeze_all or not copied
        self._trained = {name: parameter.requires_grad for name, parameter in parameters.items()}
        self._hooked = {name for name, parameter in parameters.items() if private.has_gradient_hooks(parameter)}
        self._checksums = {name: _checksum(parameter) for name, parameter in parameters.items() if copied}
        """They are kept until the first step."""
        self._versions, self._addresses = self._state()
        self._looked = False
        self.written = self.moved = False
        """Whether any were changed in place before the last look, or were given other memory, as by `to`."""

    def alive(self) -> dict[str, Tensor]:
        return {name: parameter for name, own in self._references.items() if (parameter := own()) is not None}

    def flags(self) -> list[Change]:
        """Return the changes to `requires_grad` since the last call."""
        changed = {name: own for name, own in self.alive().items() if own.requires_grad != self._trained[name]}
        flags = {name: parameter.requires_grad for name, parameter in changed.items()}
        if flags and not (self._may_freeze_all or any((self._trained | flags).values())):
            raise ConfigError(
                "All parameters of the model have been frozen since the pipeline was made, and the pipeline follows "
                "that, so nothing would be trained. To use the original as a frozen reference, pass the pipeline a "
                "copy: sw.Pipeline(copy.deepcopy(model), ...). If an adapter is switched off, train outside that block."
            )
        self._trained |= flags
        return [Change((Root("requires_grad", name),), flag, holder=id(changed[name])) for name, flag in flags.items()]

    def look(self, training: bool) -> list[tuple[str, str]]:
        """Return what cannot be followed. After the first step the values are free to change, as a reference's do."""
        if not self._copied:
            return []
        versions, addresses = self._state()
        self.written, self.moved = versions != self._versions, addresses != self._addresses
        self._versions, self._addresses = versions, addresses
        problems = []
        if self._checksums and (training or self.written or self.moved or not self._looked):
            for name, parameter in self.alive().items():
                if None not in (sums := {_checksum(parameter), self._checksums[name]}) and len(sums) > 1:
                    problems.append(("weights", name))
            if problems:
                self.forget_values()
        self._looked = True
        for name, parameter in self.alive().items() if training else ():
            if name not in self._hooked and private.has_gradient_hooks(parameter):
                problems.append(("hook", f"model.{name}"))
        return problems

    def forget_values(self) -> None:
        self._checksums = {}

    def _state(self) -> tuple[list[int], list[int]]:
        plain = [parameter for parameter in self.alive().values() if _is_plain(parameter)]
        return list(map(private.version, plain)), list(map(Tensor.data_ptr, plain))


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta


def _checksum(parameter: Tensor) -> int | None:
    """Return the sum of an ordinary parameter's bits, which is the same on any device."""
    if not (_is_plain(parameter) and parameter.is_floating_point() and parameter.itemsize in _INTEGERS):
        return None
    bits = parameter.detach().view(_INTEGERS[parameter.itemsize])
    return int(bits.sum(dtype=bits.dtype))
