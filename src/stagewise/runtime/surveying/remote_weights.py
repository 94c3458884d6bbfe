"""Rank 0 works on a throwaway copy of the whole model, borrowing each tensor from its holder as it is used."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.front import Front
from stagewise.model.state import absent, blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.tracking.release import dismantle
from stagewise.runtime.tracking.snapshot import same

_LARGE = 2**20  # elements

T = TypeVar("T")
Borrow = Callable[[str], Tensor]


def on_first_rank(model: LocalModel, topic: str, function: Callable[[Borrow], T]) -> T:
    """Run `function` on the first worker while the others lend, and give all its result."""
    context, param_placement, job = model.context, model.param_placement, model.context.world_group

    def piece(name: str, slice_: int) -> Tensor:
        if not (
            holder := context.global_rank_of(param_placement.holders[name][0], param_placement.source(name), slice_)
        ):
            return model.tensors[name].detach().clone()
        job.give(holder, name)
        return job.take(holder)

    def borrow(name: str) -> Tensor:
        if name not in param_placement.tensor_parallel.cuts:
            return piece(name, 0)
        return torch.cat(
            [piece(name, slice_) for slice_ in range(context.tp_size)], param_placement.tensor_parallel.cuts[name]
        )

    def lead() -> Any:
        try:
            return function(borrow)
        finally:
            for peer in range(1, context.world_size):
                job.give(peer, None)

    def lend() -> None:
        while (name := job.take(0)) is not None:
            job.give(0, model.tensors[name].detach())

    with context.activity.unhurried():
        result = context.all_gather(topic, lend if context.global_rank else lead)[0]
    dismantle(model.throwaways)
    return result  # type: ignore[return-value]


def throwaway_copy(model: LocalModel) -> tuple[Front, Options]:
    """The unsliced model with every tensor absent, and options whose functions refer to that copy."""
    drawn = blueprint.for_this_process((model.front, model.options), model.tensors, model.front.root.modules())
    front, options = drawn.build(blueprint.copier(model.context.device))
    model.throwaways.update(set(front.root.modules()) - set(model.front.root.modules()))
    tensors = Tensors(front.root)
    for name, shape in model.param_placement.tensor_parallel.shapes.items():
        absent.fill(tensors[name], absent.placeholder(shape, tensors[name].dtype, "cpu"))
        absent.guard(tensors[name], name)
    for name in filter(lambda name: absent.is_absent(tensors[name]), tensors):
        absent.empty(tensors[name], name, model.context.device)  # the model may ask a weight for its device
    return front, options


class RemoteWeights:
    """What a copy has borrowed. A buffer that the model changes is kept, since its holder has the old value."""

    def __init__(self, tensors: Tensors, borrow: Borrow, device: torch.device) -> None:
        self.tensors, self._borrow, self._device = tensors, borrow, device
        self._lent = {name for name, tensor in tensors.items() if absent.is_absent(tensor)}
        """All but the buffers that a module has made for itself, which have no holder."""
        self._buffers = {name: tensors[name] for name in sorted(self._lent - tensors.parameters.keys())}
        self.open: dict[str, Tensor | None] = {}
        """Each buffer with its value at the time."""
        self.written: set[str] = set()

    def take(self, name: str) -> None:
        with private.plain_tensors():
            if absent.is_absent(tensor := self.tensors[name]):
                absent.unguard(tensor) if name in self.written else absent.fill(tensor, self._borrow(name))
            if name not in self.open and name in self._lent:
                self.open[name] = None if name in self.tensors.parameters else tensor.detach().clone()

    def settle(self) -> list[str]:
        """Give everything up, and say what was used."""
        replaced = [name for name, buffer in self._buffers.items() if self.tensors[name] is not buffer]
        used = list(dict.fromkeys([*self.open, *replaced]))
        with private.plain_tensors():
            for name in used:
                tensor, first = self.tensors[name], self.open.get(name)
                if name in replaced or (first is not None and not first.is_sparse and not same(tensor, first)):
                    self.written.add(name)
                    self._buffers[name] = tensor
                if tensor is not None:
                    absent.guard(tensor, name) if name in self.written else absent.empty(tensor, name, self._device)
        self.open.clear()
        if sum(size.parameters for size in self.tensors.sizes(used).values()) > _LARGE:
            absent.return_memory()
        return used
