"""Bring offloaded frozen weights to the device: ahead of their use in a program, and on demand in `generate`."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from stagewise.model.randomness import RngKey
from stagewise.model.scope import Call, Scope
from stagewise.plan.plan import Plan
from stagewise.plan.programs.collectives import Stages
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.weights.zero import MovingWeights
from stagewise.utils.accelerator import Copy


class FetchedWeights(MovingWeights):
    """Starts a group's copies at its `Gather`, which stands one action ahead, so that they overlap that action."""

    def __init__(self, model: LocalModel, plan: Plan) -> None:
        super().__init__(model, moves_weights=True)
        self._offloaded = self._placement.offloaded
        self._names: dict[Stages, list[str]] = {}
        for name in self._parameters:
            self._names.setdefault(plan.users.get(name, ()), []).append(name)
        self._pending: dict[Stages, dict[str, Copy]] = {}

    def gather(self, stages: Stages) -> None:
        names = [name for name in self._names.get(stages, ()) if name in self._offloaded.on_host]
        self._pending[stages] = {name: self._offloaded.fetch(name) for name in names}

    def await_weights(self, stage: int) -> None:
        for stages in [stages for stages in self._pending if stage in stages]:
            copies = self._pending.pop(stages)
            self._filled[stages] = list(copies)
            for name, copy in copies.items():
                self._offloaded.lend(name, copy)
                self._moving[storage_of(copy.target)] = name
            self._moving.pop(0, None)  # an empty tensor has no storage

    def release(self, stages: Stages) -> None:
        self.await_weights(stages[0])
        for name in self._filled.pop(stages):
            parameter, lent = self._parameters[name], self._data(name)
            if (parameter.data_ptr(), parameter.stride()) != (lent.data_ptr(), lent.stride()):
                self._replaced.pop(name, []).append(lent)
            self._moving.pop(storage_of(lent), None)
            self._offloaded.take_back(name)

    def _groups(self) -> Iterable[Stages]:
        return self._names

    def _data(self, name: str) -> Tensor:
        loan = self._offloaded.loans.get(name)  # a weight may have been unfrozen while its step was paused
        return loan.data if loan else self._parameters[name].data


class FetchingScope(Scope):
    """The scope of code that no program runs. It fetches the weights that are used, and frees them at the next unit."""

    def __init__(self, rng_key: RngKey, model: LocalModel) -> None:
        super().__init__(rng_key)
        self._tensors, self._offloaded = model.tensors, model.param_placement.offloaded

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        for lent in list(self._offloaded.loans):
            self._offloaded.take_back(lent)
        for weight in self._tensors.within(layer):  # a scripted function would not ask for them
            if weight in self._offloaded.on_host:
                self.supply(weight)
        return super().run_unit(name, layer, call, run)

    def supply(self, name: str) -> None:
        if name not in self._offloaded.on_host:
            super().supply(name)
        elif name not in self._offloaded.loans:
            self._offloaded.lend(name, self._offloaded.fetch(name))
