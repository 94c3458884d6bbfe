"""Watch the parameters of the caller's model, without keeping them alive."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.changes.holders import Root
from stagewise.changes.watch import Change
from stagewise.errors import ConfigError
from stagewise.private import wrappers

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weights:
    """Notices changes to the values, hooks and `requires_grad` of the original's parameters.

    `copied` says whether the pipeline trains a copy of them. If not, it trains these very tensors, and only
    `requires_grad` is watched. Freezing all parameters of a copied model is an error, unless `may_freeze_all`.
    """

    def __init__(self, parameters: Mapping[str, Tensor], copied: bool, may_freeze_all: bool) -> None:
        # `Module.to` swaps a wrapper such as torchao's, which torch refuses while there is a weak reference to it.
        parameters = {name: parameter for name, parameter in parameters.items() if not wrappers.is_wrapper(parameter)}
        self._references = {name: weakref.ref(parameter) for name, parameter in parameters.items()}
        self._copied = copied
        self._may_freeze_all = may_freeze_all or not copied
        self._trained = {name: parameter.requires_grad for name, parameter in parameters.items()}
        self._hooked = {name for name, parameter in parameters.items() if private.has_gradient_hooks(parameter)}
        self._checksums = {name: _checksum(parameter) for name, parameter in parameters.items() if copied}
        """The checksums of the values that the pipeline copied. They are kept until the first step."""
        self._versions, self._addresses = self._state()
        self._checked = False
        self.written = self.moved = False
        """Whether the last `check` found a parameter changed in place, or moved to other memory, as by `to`."""

    def alive(self) -> dict[str, Tensor]:
        """Return the parameters that have not been freed, by name."""
        parameters = {name: reference() for name, reference in self._references.items()}
        return {name: parameter for name, parameter in parameters.items() if parameter is not None}

    def requires_grad_changes(self) -> list[Change]:
        """Return the changes to `requires_grad` since the last call."""
        changed = {name: tensor for name, tensor in self.alive().items() if tensor.requires_grad != self._trained[name]}
        flags = {name: parameter.requires_grad for name, parameter in changed.items()}
        if flags and not (self._may_freeze_all or any((self._trained | flags).values())):
            raise ConfigError(
                "All parameters of the model have been frozen since the pipeline was made, and the pipeline follows "
                "that, so nothing would be trained. To use the original as a frozen reference, pass the pipeline a "
                "copy: sw.Pipeline(copy.deepcopy(model), ...). If an adapter is switched off, train outside that block."
            )
        self._trained |= flags
        return [Change((Root("requires_grad", name),), flag, holder=id(changed[name])) for name, flag in flags.items()]

    def check(self, training: bool) -> list[tuple[str, str]]:
        """Return the kind and the name of each change that the workers cannot follow: new values or a new hook.

        After the first step, new values are no longer reported, since the original may be trained as a reference.
        """
        if not self._copied:
            return []
        versions, addresses = self._state()
        self.written, self.moved = versions != self._versions, addresses != self._addresses
        self._versions, self._addresses = versions, addresses
        problems = []
        if self._checksums and (training or self.written or self.moved or not self._checked):
            for name, parameter in self.alive().items():
                checksums = {_checksum(parameter), self._checksums[name]}
                if None not in checksums and len(checksums) > 1:
                    problems.append(("weights", name))
            if problems:
                self.forget_values()
        self._checked = True
        if training:
            for name, parameter in self.alive().items():
                if name not in self._hooked and private.has_gradient_hooks(parameter):
                    problems.append(("hook", f"model.{name}"))
        return problems

    def forget_values(self) -> None:
        """Stop comparing the parameters' values with those that the pipeline copied."""
        self._checksums = {}

    def _state(self) -> tuple[list[int], list[int]]:
        """Return the version counters and the addresses of the ordinary parameters."""
        plain = [parameter for parameter in self.alive().values() if _is_plain(parameter)]
        return list(map(private.version, plain)), list(map(Tensor.data_ptr, plain))


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta


def _checksum(parameter: Tensor) -> int | None:
    """Return the sum of a parameter's bits, which is the same on any device, or None if it is not a plain float."""
    if not (_is_plain(parameter) and parameter.is_floating_point() and parameter.itemsize in _INTEGERS):
        return None
    bits = parameter.detach().view(_INTEGERS[parameter.itemsize])
    return int(bits.sum(dtype=bits.dtype))
