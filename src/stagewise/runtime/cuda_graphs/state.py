"""The state that a captured graph has built in: the model's Python variables, and the addresses of its tensors."""

import operator
from typing import Any

import torch
from torch import nn

from stagewise import private
from stagewise.model.state.tensors import Tensors
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.tracking.variables import differ, variables


class CapturedState:
    """Remembers that state as it is when this object is made. Once it has changed, the graphs are out of date."""

    def __init__(self, model: LocalModel) -> None:
        self._model, front, loss_fn = model, model.front, model.options.loss_fn
        self._modules = list(front.root.modules())
        reachable = variables(front.root, [*front.layers().values(), loss_fn])
        self._loss_tensors = Tensors(loss_fn) if isinstance(loss_fn, nn.Module) else {}
        if isinstance(loss_fn, nn.Module):
            self._modules += loss_fn.modules()
            reachable += variables(loss_fn, [])
        # A replay reads a GPU tensor's memory as it is then, so only its address counts.
        self._plain_tensors = [v.content.tensor for v in reachable if v.content and not v.content.tensor.is_cpu]
        compared = [v for v in reachable if not v.content or (v.content.tensor.is_cpu and not v.content.is_large)]
        self._readings = [(variable, variable.read()) for variable in compared]
        self._structure = self._read_structure()

    def change(self) -> str:
        """Return the name of something that has changed, or "" if nothing has."""
        for variable, old in self._readings:
            new = variable.read()
            # The device idles meanwhile, so the usual case is settled first, by a loop that runs in C.
            identical = len(new) == len(old) and all(map(operator.is_, new, old))
            if not identical and differ(new, old):
                return variable.label
        return "a tensor or a submodule" if differ(self._read_structure(), self._structure) else ""

    def _read_structure(self) -> list[Any]:
        """Return the submodules, the tensors with their addresses, and which stored tensors cross a cut."""
        model = self._model
        items: list[Any] = [child for module in self._modules for child in private.child_table(module).values()]
        held = map(model.tensors.__getitem__, model.param_placement.held)
        for tensor in (*held, *self._loss_tensors.values(), *self._plain_tensors):
            items.append(tensor)
            if tensor is not None and tensor.layout == torch.strided:
                items += [tensor.untyped_storage(), tensor.data_ptr(), tensor.requires_grad]
        return [*items, model.front.wanted]
