"""Find the costs and footprints of a survey's units by counting their operations, in place of timing them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise import private
from stagewise.estimate.hardware import Hardware, seconds
from stagewise.estimate.kernels import GpuKernels
from stagewise.estimate.operations import OperationCounter, Tally
from stagewise.model.scope import Call, Scope
from stagewise.plan.units import Cost, Footprint, total
from stagewise.runtime.autograd.weight_gradients import WeightGradients
from stagewise.runtime.surveying.costs import Costs
from stagewise.runtime.surveying.measure import Prepare, backward_footprint
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.tracking.meter import Meter, bytes_in
from stagewise.values.nested import tensors_in


class _Actions(NamedTuple):
    """The operations of some code's forward, backward and weight gradients."""

    F: Tally
    B: Tally
    W: Tally

    def cost(self, device: Hardware) -> Cost:
        forward, backward, weight = (seconds(tally, device) for tally in self)
        return Cost(forward, backward, weight, backward + weight)


class CountedCosts(Costs):
    """Gives the units the costs that their operations would have on `device`."""

    def __init__(
        self,
        root: nn.Module,
        remote_weights: RemoteWeights,
        microbatches: int,
        expert_parallel: int,
        counter: OperationCounter,
        kernels: GpuKernels,
        device: Hardware,
    ) -> None:
        super().__init__(root, remote_weights, microbatches, expert_parallel)
        self._counter, self._kernels, self._device = counter, kernels, device
        self._actions: dict[int, list[_Actions]] = defaultdict(list)
        self._latest_rehearsal: _Actions | None = None

    def charge(self, position: int, layer: Callable[..., Any], call: Call, survey: Scope) -> None:
        if not self._actions:
            self.charge_outer(position, 0.0)  # the code before the first unit
        self._latest_rehearsal = self._rehearse(position, layer, call, survey)
        self._counter.take()

    @contextlib.contextmanager
    def around_unit(self, position: int, layer: Any, call: Call) -> Iterator[None]:
        """Add a unit's operations after its real call. Those of that call count if the rehearsal has failed."""
        yield
        unrehearsed = self._take_unrehearsed()
        self._actions[position].append(self._latest_rehearsal or unrehearsed)

    def charge_outer(self, position: int, forward_seconds: float) -> None:
        self._actions[position].append(self._take_unrehearsed())

    def speed(self, other: Hardware) -> float:
        """Return how many times faster than `device` another device runs all units."""
        ours, theirs = (total(self._cost(i, device) for i in self._actions) for device in (self._device, other))
        return (ours.F + ours.BW) / (theirs.F + theirs.BW) if theirs.F else 1.0

    def _cost(self, position: int, device: Hardware | None = None) -> Cost:
        return total(actions.cost(device or self._device) for actions in self._actions[position])

    def _take_unrehearsed(self) -> _Actions:
        """Return the actions of the code that has just run forward only.

        Its backward is taken as twice the operations that need gradients, which is exact for matrix products.
        """
        forward, differentiable = self._counter.take()
        return _Actions(forward, differentiable + differentiable, Tally())

    def _measure(self, prepare: Prepare, layer: object, device: torch.device) -> tuple[_Actions, Footprint]:
        modules = layer.modules() if isinstance(layer, nn.Module) else ()
        # A GPU computes an embedding's gradient in B.
        weight_gradients = WeightGradients(module for module in modules if not isinstance(module, nn.Embedding))
        if torch.is_autocast_enabled("cpu"):  # warm up, since a stage casts its weights only once in a step
            with self._kernels, weight_gradients:
                prepare()()
        forward = prepare()
        self._counter.take()
        with Meter() as meter, self._kernels:
            with weight_gradients:
                outputs = [tensor for tensor in tensors_in(forward()) if tensor.requires_grad]
            in_forward, _ = self._counter.take()
            roots = list(map(torch.autograd.graph.get_gradient_edge, outputs))
            gradients = list(map(torch.empty_like, outputs))
            del outputs
            saved = meter.live - bytes_in(gradients)
            deferred = weight_gradients.collect(lambda: private.backward(roots, gradients), split=True) if roots else []
        in_backward, _ = self._counter.take()
        footprint = backward_footprint(meter.peak - saved, deferred, self._microbatches)
        weight_gradients.apply(deferred)
        weight_gradients.flush()
        return _Actions(in_forward, in_backward, self._counter.take()[0]), footprint
