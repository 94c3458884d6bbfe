"""What graphs have baked in: the model's Python state, and the addresses of its tensors."""

import operator
from typing import Any

import torch
from torch import nn

from stagewise import private
from stagewise.model.front import Front
from stagewise.model.state.tensors import Tensors
from stagewise.runtime.tracking.variables import differ, variables


class State:
    """As it is now. `held` names this rank's tensors."""

    def __init__(self, front: Front, loss_fn: Any, tensors: Tensors, held: list[str]) -> None:
        self._front, self._tensors, self._held = front, tensors, held
        self._modules = [*front.root.modules(), *(loss_fn.modules() if isinstance(loss_fn, nn.Module) else ())]
        self._variables = variables(front.root, [*front.layers().values(), loss_fn])
        if isinstance(loss_fn, nn.Module):
            self._variables += variables(loss_fn, [])
        # A replay reads a tensor's memory as it is then, and comparing a large one would cost too much.
        self._variables = [own for own in self._variables if not (own.content and own.content.is_large)]
        self._values = [variable.read() for variable in self._variables]
        self._places = self._find_places()

    def change(self) -> str:
        """The name of something that has changed since, if anything has."""
        for variable, value in zip(self._variables, self._values, strict=True):
            if _differ(variable.read(), value):
                return variable.label
        return "a parameter, a buffer or a submodule" if differ(self._find_places(), self._places) else ""

    def _find_places(self) -> list[Any]:
        found: list[Any] = [child for module in self._modules for child in private.child_table(module).values()]
        for tensor in map(self._tensors.__getitem__, self._held):
            dense = tensor is not None and tensor.layout == torch.strided
            found += [tensor, tensor.untyped_storage(), tensor.data_ptr(), tensor.requires_grad] if dense else [tensor]
        return [*found, self._front.wanted]


def _differ(new: list[Any], old: list[Any]) -> bool:
    """The device idles while all this is compared, so the usual case is settled by one sweep in C."""
    return not (len(new) == len(old) and all(map(operator.is_, new, old))) and differ(new, old)
