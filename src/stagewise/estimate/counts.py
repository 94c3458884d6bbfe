"""The costs and footprints of a survey's units, from counting their operations in place of timing them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise import private
from stagewise.estimate.hardware import Hardware, seconds
from stagewise.estimate.kernels import Kernels
from stagewise.estimate.operations import Counting, Tally
from stagewise.model.scope import Call, Scope
from stagewise.plan.units import Cost, Footprint, Unit, total
from stagewise.runtime.autograd.weight_gradients import WeightGradients, joined
from stagewise.runtime.surveying.costs import Costs
from stagewise.runtime.surveying.measure import Prepare, likeness
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.tracking.meter import Meter, bytes_in, storages_in
from stagewise.values.nested import tensors_in


class _Actions(NamedTuple):
    F: Tally
    B: Tally
    W: Tally

    def cost(self, device: Hardware) -> Cost:
        forward, backward, weight = (seconds(tally, device) for tally in self)
        return Cost(forward, backward, weight, backward + weight)


class Counts(Costs):
    """The units' costs are those on `device`."""

    def __init__(
        self,
        root: nn.Module,
        remote_weights: RemoteWeights,
        microbatches: int,
        counting: Counting,
        kernels: Kernels,
        device: Hardware,
    ) -> None:
        super().__init__(root, remote_weights, microbatches)
        self._counting, self._kernels, self._device = counting, kernels, device
        self._rehearsed: dict[Hashable, tuple[_Actions, Footprint] | None] = {}
        self._actions: dict[int, list[_Actions]] = defaultdict(list)
        self._latest: _Actions | None = None

    def charge(self, position: int, layer: Callable[..., Any], call: Call, survey: Scope) -> None:
        if not self._actions:
            self.charge_outer(position, 0.0)  # what ran before the first unit
        with private.no_modes(), private.no_saved_tensor_hooks():
            if (key := likeness(layer, call) or object()) not in self._rehearsed:
                self._rehearsed[key] = None
                with self.rehearsal(layer, call, survey) as prepare:
                    self._rehearsed[key] = self._count(prepare(), layer)
        self._latest, footprint = self._rehearsed[key] or (None, Footprint())
        self.footprints.add(position, footprint)
        self._counting.take()

    def ran(self, position: int) -> None:
        """The call that was charged has now run in the survey. That counts if it could not run by itself."""
        seen = self._seen()
        self._actions[position].append(self._latest or seen)

    def charge_outer(self, position: int, forward: float) -> None:
        self._actions[position].append(self._seen())

    def applied(self, units: Sequence[Unit]) -> list[Unit]:
        return [
            dataclasses.replace(unit, cost=self._cost(position, self._device), footprint=self.footprints.of(position))
            for position, unit in enumerate(units)
        ]

    def speed(self, other: Hardware) -> float:
        """How much faster than `device` the other gets through all units."""
        own, theirs = (total(self._cost(i, device) for i in self._actions) for device in (self._device, other))
        return (own.F + own.BW) / (theirs.F + theirs.BW) if theirs.F else 1.0

    def _cost(self, position: int, device: Hardware) -> Cost:
        return total(actions.cost(device) for actions in self._actions[position])

    def _seen(self) -> _Actions:
        """For code that is not rehearsed. Backward is taken as twice what needs it, which is exact for products."""
        forward, differentiable = self._counting.take()
        return _Actions(forward, differentiable + differentiable, Tally())

    def _count(self, prepare: Prepare, layer: object) -> tuple[_Actions, Footprint]:
        modules = layer.modules() if isinstance(layer, nn.Module) else ()
        deferral = WeightGradients(m for m in modules if not isinstance(m, nn.Embedding))  # a GPU does those in B
        if torch.is_autocast_enabled("cpu"):  # the weights are cast once in a step, and not for each microbatch
            with self._kernels, deferral:
                prepare()()
        forward = prepare()
        self._counting.take()
        with Meter() as meter, self._kernels:
            with deferral:
                outputs = [tensor for tensor in tensors_in(forward()) if tensor.requires_grad]
            first, _ = self._counting.take()
            roots = list(map(torch.autograd.graph.get_gradient_edge, outputs))
            gradients = list(map(torch.empty_like, outputs))
            del outputs
            saved = meter.live - bytes_in(gradients)
            products = deferral.collect(lambda: private.backward(roots, gradients), split=True) if roots else []
        second, _ = self._counting.take()
        deferred = storages_in([(product.input, product.gradient) for product in products])
        waiting = sum(bytes_in((p.input, p.gradient)) * (min(self.microbatches, joined(p)) - 1) for p in products)
        footprint = Footprint(0, sum(own.nbytes() for own in deferred.values()), meter.peak - saved, waiting=waiting)
        deferral.apply(products)
        deferral.flush()
        return _Actions(first, second, self._counting.take()[0]), footprint
