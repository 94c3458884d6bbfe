"""Gather ZeRO-3's weights for the actions that need them, and free them afterwards.

Weights are gathered only by a program's `Gather` instructions, and freed only by its `Release` instructions. A stage
that touches a weight which they have not provided fails as it would for another rank's, and the pass is planned anew.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.state import absent
from stagewise.parallel import replicas
from stagewise.parallel.buckets import Pending
from stagewise.plan.plan import Plan
from stagewise.plan.programs.collectives import Stages
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.nested import map_tensors


class MovingWeights(WeightProvider):
    """The base of a provider that carries out the `Gather` and `Release` instructions of one pass."""

    def __init__(self, model: LocalModel, moves_weights: bool) -> None:
        super().__init__()
        self._placement, self._context = model.param_placement, model.context
        self.moves_weights, self._parameters = moves_weights, self._placement.parameters
        self._filled: dict[Stages, list[str]] = {}
        """The parameters of each group that have their data until the group is released."""

    @contextlib.contextmanager
    def gathered(self, stage: int) -> Iterator[None]:
        groups = [stages for stages in self._groups() if stage in stages]
        for stages in groups:
            self.gather(stages)
        self.await_weights(stage)
        try:
            yield
        finally:
            for stages in groups:
                self.release(stages)

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        return self._saving_by_name(offload) if self.moves_weights else super().saving(offload)

    def stationary(self) -> set[int]:
        return set(self._moving)

    def leaving(self, value: Any) -> Any:
        """Give the results that are gathered parameters, or views of them, data that outlasts the release."""
        gathered = {id(self._parameters[name]) for names in self._filled.values() for name in names}

        def lasting(tensor: Tensor) -> Tensor:
            if self.moves_weights and storage_of(tensor) in self._moving:
                return tensor.clone()  # or a later stage of this rank would save it by name, and lack it in backward
            return tensor.view_as(tensor) if id(tensor) in gathered else tensor

        return map_tensors(lasting, value)

    def _groups(self) -> Iterable[Stages]:
        raise NotImplementedError


class GatheredWeights(MovingWeights):
    """Gathers ZeRO-3's weights from the replicas.

    `mixed` says that `precision=` applies. `counts` are the replicas' numbers of microbatches if the pass trains.
    """

    def __init__(self, model: LocalModel, plan: Plan, mixed: bool, counts: Sequence[int], moves_weights: bool) -> None:
        super().__init__(model, moves_weights)
        self._counts = counts
        low_dtype, lowered = model.options.autocast_dtype, model.lowered_weights if mixed else ()
        self._dtypes: dict[Stages, dict[str, torch.dtype]] = {}
        """Each group's parameters, with the dtypes in which they are gathered."""
        for name, parameter in self._parameters.items():
            if self._placement.is_zero3_sharded(name):
                dtype = low_dtype if low_dtype and name in lowered else parameter.dtype
                self._dtypes.setdefault(plan.users.get(name, ()), {})[name] = dtype
        self._pending: dict[Stages, Pending] = {}

    def gather(self, stages: Stages) -> None:
        self._pending[stages] = replicas.gather_new(self._placement, self._context, self._dtypes.get(stages, {}))

    def await_weights(self, stage: int) -> None:
        for stages in [stages for stages in self._pending if stage in stages]:
            wholes = self._pending.pop(stages)()
            self._filled[stages] = [name for name in wholes if absent.is_absent(self._parameters[name])]
            for name in self._filled[stages]:
                parameter, data = self._parameters[name], wholes[name]
                if data.dtype == parameter.dtype:
                    absent.fill(parameter, data)
                else:
                    absent.lend_lowered(parameter, data)
                self._moving[storage_of(data)] = name
            self._moving.pop(0, None)  # an empty tensor has no storage

    def release(self, stages: Stages) -> None:
        self.await_weights(stages[0])
        with private.plain_tensors():
            whole = (
                name for name, dtype in self._dtypes.get(stages, {}).items() if dtype == self._parameters[name].dtype
            )
            replicas.catch_up(self._placement, self._context, whole, self._counts)
            for name in self._filled.pop(stages):
                parameter, gradient = self._parameters[name], self._parameters[name].grad
                self._moving.pop(storage_of(self._data(name)), None)
                self._placement.release_gathered(name)
                parameter.grad = gradient

    def _groups(self) -> Iterable[Stages]:
        return self._dtypes

    def _data(self, name: str) -> Tensor:
        lowered = absent.lowered(self._parameters[name])
        return self._parameters[name].data if lowered is None else lowered
