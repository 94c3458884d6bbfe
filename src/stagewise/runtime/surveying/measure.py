"""Measure one unit's actions: their times, and the memory that passes."""

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from stagewise import private
from stagewise.plan.units import Cost, Footprint
from stagewise.runtime.autograd.split_layers import DeferredWeightGrad
from stagewise.runtime.autograd.weight_gradients import WeightGradients, joined
from stagewise.runtime.engine.timing import clock
from stagewise.runtime.tracking.meter import Meter, bytes_in, storages_in
from stagewise.values import mutable
from stagewise.values.nested import leaves, tensors_in

Prepare = Callable[[], Callable[[], Any]]
"""Gives a forward with fresh inputs."""

_CACHE = 2**21  # bytes


class Effort(NamedTuple):
    seconds: float
    """Of forwards, beyond the least number of repeats."""
    least: int
    most: int


CAREFUL, ROUGH = Effort(0.06, 3, 15), Effort(0.0, 1, 1)


class Pace:
    """A shared or throttled processor changes its speed from one unit to the next, which would skew the partition.

    So a small piece of work is timed along with each unit, and the unit is charged as if at the usual pace.
    """

    def __init__(self) -> None:
        self._samples: list[float] = []
        self._filler = torch.zeros(_CACHE, dtype=torch.uint8, device="cpu")

    def chill(self, device: torch.device) -> None:
        """In a real step, other units run between two calls of one, and push it out of the core's own cache."""
        if device.type == "cpu":
            self._filler.add_(1)

    def now(self) -> float:
        matrix = torch.ones(128, 128, dtype=torch.float32, device="cpu")
        self._samples.append(min(timeit.repeat(lambda: matrix.mm(matrix), number=1, repeat=3)))
        return self._samples[-1]

    def usual(self) -> float:
        return statistics.median(self._samples or [1.0])


class Timed(NamedTuple):
    cost: Cost
    pace: float = 1.0
    working: float = 0.0
    """The share of the time in which a CPU worked, and did not wait."""

    def at(self, pace: float) -> Cost:
        return Cost(*(seconds * (1 + self.working * (pace / self.pace - 1)) for seconds in self.cost))


def likeness(layer: object, arguments: Any) -> tuple[Any, ...] | None:
    """Equal for calls that do the same work, as a transformer's blocks do. None where that cannot be told."""
    if not isinstance(layer, nn.Module) or next(layer.parameters(), None) is None:
        return None

    def brief(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.requires_grad
        function = callable(value) and not isinstance(value, nn.Module)
        return value if isinstance(value, int | float | str) else id(value) if function else type(value)

    def settings(module: nn.Module) -> list[Any]:
        own = sorted(mutable.items(module), key=lambda pair: pair[0])
        return [module.training, *(value for name, value in own if not name.endswith(("idx", "index", "_id")))]

    parts = [(type(module), *(brief(leaf) for _, leaf in leaves(settings(module)))) for module in layer.modules()]
    return *parts, *map(brief, layer.parameters()), *(brief(leaf) for _, leaf in leaves(arguments))


def empty_backward(device: torch.device) -> float:
    """The seconds of a backward with nothing to do. A stage pays them once, and not for each unit."""
    leaf, times = torch.ones(1, device=device, requires_grad=True), []
    with torch.enable_grad():
        for _ in range(9):
            roots, gradients = _roots(leaf.clone())
            start = clock(device)
            private.backward(roots, gradients)
            times.append(clock(device) - start)
    return min(times)


def time_actions(
    prepare: Prepare, layer: object, device: torch.device, microbatches: int, effort: Effort, pace: Pace
) -> Timed:
    deferral, empty = _deferral(layer), empty_backward(device)

    def once() -> tuple[float, float, float]:
        forward = prepare()
        pace.chill(device)
        start = clock(device)
        with deferral:
            result = forward()
        forward_end = clock(device)
        roots, gradients = _roots(result)
        del result
        backward_start = clock(device)
        products = deferral.collect(lambda: private.backward(roots, gradients), split=True) if roots else []
        backward_end = clock(device)
        deferral.apply(products)
        return forward_end - start, max(0.0, backward_end - backward_start - empty), clock(device) - backward_end

    repeats = max(effort.least, min(effort.most, int(effort.seconds / max(once()[0], 1e-9))))
    deferral.flush()
    began, worked, paces, runs = time.perf_counter(), time.process_time(), [pace.now()], []
    for _ in range(repeats):
        runs.append(once())
        paces.append(pace.now())
    working = min(1.0, (time.process_time() - worked) / (time.perf_counter() - began)) * (device.type == "cpu")
    forwards, firsts, weights = zip(*runs, strict=True)
    start, weight = clock(device), statistics.median_low(weights)
    if deferral.flush() or max(weights) > 4 * weight:
        # Small products are joined, so that some repeats pay for others, and the rest is paid once in a step.
        weight = sum(weights) / repeats + (clock(device) - start) / max(microbatches, repeats)
    first = statistics.median_low(firsts)
    cost = Cost(statistics.median_low(forwards), first, weight, first + weight)  # a BW does the same work, in one
    return Timed(cost, statistics.median(paces), working)


def passing_memory(prepare: Prepare, layer: object, microbatches: int = 1) -> Footprint:
    """A unit's `deferred`, `scratch` and `waiting`."""
    deferral = _deferral(layer)

    def once(split: bool) -> tuple[int, list[DeferredWeightGrad]]:
        forward = prepare()
        with Meter() as meter:
            with deferral:
                result = forward()
            roots, gradients = _roots(result)
            del result
            saved = meter.live - bytes_in(gradients)
            products = deferral.collect(lambda: private.backward(roots, gradients), split) if roots else []
        return meter.peak - saved, products

    (scratch, _), (_, products) = once(split=False), once(split=True)
    kept = storages_in([(product.input, product.gradient) for product in products])
    waiting = sum(bytes_in((p.input, p.gradient)) * (min(microbatches, joined(p)) - 1) for p in products)
    return Footprint(deferred=sum(s.nbytes() for s in kept.values()), scratch=scratch, waiting=waiting)


def _deferral(layer: object) -> WeightGradients:
    return WeightGradients(layer.modules() if isinstance(layer, nn.Module) else ())


def _roots(result: Any) -> tuple[list[Any], list[Tensor]]:
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    return [get_gradient_edge(output) for output in outputs], [torch.ones_like(output) for output in outputs]
