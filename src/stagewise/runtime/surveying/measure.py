"""Measure the time and the temporary memory of one unit's forward (`F`), backward (`B`) and weight gradients (`W`)."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from stagewise import private
from stagewise.plan.units import Cost, Footprint
from stagewise.runtime.autograd.split_layers import DeferredWeightGrad
from stagewise.runtime.autograd.weight_gradients import WeightGradients, calls_per_matmul
from stagewise.runtime.tracking.meter import Meter, bytes_in, storages_in
from stagewise.utils.accelerator import clock
from stagewise.values import mutable
from stagewise.values.nested import leaves, tensors_in

Prepare = Callable[[], Callable[[], Any]]
"""Copies a unit's inputs, and returns a function that runs its forward on them. The copying is thus not measured."""

_LARGEST_CACHE = 2**25  # bytes
_SECONDS, _LEAST_REPEATS, _MOST_REPEATS = 0.15, 3, 15
"""A careful timing repeats a unit until it has taken so many seconds, within these limits."""


class Pace:
    """Tracks the CPU's speed while the units are timed.

    A shared or throttled CPU changes its speed from one unit to the next, which would skew the partition. So a small
    matrix product is timed along with each unit, and the unit's times are scaled to the product's usual time.
    `model_bytes` is the size of the whole model's weights.
    """

    def __init__(self, model_bytes: int) -> None:
        self._samples: list[float] = []
        self._filler = torch.empty(min(model_bytes, _LARGEST_CACHE), dtype=torch.uint8, device="cpu")

    def evict_cache(self, device: torch.device) -> None:
        """Overwrite as much of the CPU's caches as a real step does between two actions of one unit."""
        if device.type == "cpu":
            self._filler.add_(1)

    def sample(self) -> float:
        """Time the matrix product now, and return its seconds."""
        matrix = torch.ones(128, 128, dtype=torch.float32, device="cpu")
        self._samples.append(quickest(matrix.device, lambda: matrix.mm(matrix)))
        return self._samples[-1]

    def usual(self) -> float:
        return statistics.median(self._samples or [1.0])


class Timing(NamedTuple):
    """A unit's measured cost, and the CPU's `Pace` at that time."""

    cost: Cost
    pace: float
    cpu_share: float
    """The share of the time in which a CPU computed and did not wait. Only that share depends on the pace."""

    def at(self, pace: float) -> Cost:
        """Return the cost as it would be at another pace."""
        return Cost(*(seconds * (1 + self.cpu_share * (pace / self.pace - 1)) for seconds in self.cost))


def work_key(layer: object, arguments: Any) -> tuple[Any, ...] | None:
    """Return a key that is equal for calls that do the same work, as those of a transformer's blocks do.

    Return None for a function or a module without parameters, for which that cannot be told.
    """
    if not isinstance(layer, nn.Module) or next(layer.parameters(), None) is None:
        return None

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.requires_grad
        if isinstance(value, int | float | str):
            return value
        return id(value) if callable(value) and not isinstance(value, nn.Module) else type(value)

    def settings(module: nn.Module) -> list[Any]:
        attributes = sorted(mutable.items(module), key=lambda pair: pair[0])
        return [module.training, *(value for name, value in attributes if not name.endswith(("idx", "index", "_id")))]

    modules = [(type(module), *(summary(leaf) for _, leaf in leaves(settings(module)))) for module in layer.modules()]
    return *modules, *map(summary, layer.parameters()), *(summary(leaf) for _, leaf in leaves(arguments))


def quickest(device: torch.device, work: Callable[[], object], repeats: int = 3) -> float:
    """Return the seconds of the quickest of several calls."""

    def once() -> float:
        start = clock(device)
        work()
        return clock(device) - start

    return min(once() for _ in range(repeats))


def empty_backward(device: torch.device) -> float:
    """Return the seconds of a backward that has nothing to do. A stage pays them once, and not for each unit."""
    leaf, repeats = torch.ones(1, device=device, requires_grad=True), 9
    with torch.enable_grad():
        graphs = iter([_roots(leaf.clone()) for _ in range(repeats)])
        return quickest(device, lambda: private.backward(*next(graphs)), repeats)


def time_actions(
    prepare: Prepare, layer: object, device: torch.device, microbatches: int, careful: bool, pace: Pace
) -> Timing:
    """Time a unit's `F`, `B` and `W` for one microbatch, in a step that has `microbatches` of them.

    Unless the timing is to be `careful`, the unit runs only once after warming up.
    """
    weight_gradients = _weight_gradients_of(layer)
    overhead = empty_backward(device)

    def once() -> tuple[float, float, float]:
        forward = prepare()
        pace.evict_cache(device)
        start = clock(device)
        with weight_gradients:
            result = forward()
        forward_end = clock(device)
        roots, gradients = _roots(result)
        del result
        pace.evict_cache(device)
        backward_start = clock(device)
        deferred = weight_gradients.collect(lambda: private.backward(roots, gradients), split=True) if roots else []
        backward_end = clock(device)
        weight_gradients.apply(deferred)
        return forward_end - start, max(0.0, backward_end - backward_start - overhead), clock(device) - backward_end

    affordable = int(_SECONDS / max(quickest(device, once, repeats=1), 1e-9))  # this first run also warms up
    repeats = max(_LEAST_REPEATS, min(_MOST_REPEATS, affordable)) if careful else 1
    weight_gradients.flush()
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    paces, runs = [pace.sample()], []
    for _ in range(repeats):
        runs.append(once())
        paces.append(pace.sample())
    cpu_share = min(1.0, (time.process_time() - cpu_start) / (time.perf_counter() - wall_start))
    forward, backward, weight = map(statistics.median_low, zip(*runs, strict=True))
    weights = [seconds for _, _, seconds in runs]
    flush_start = clock(device)
    if weight_gradients.flush() or max(weights) > 4 * weight:
        # Weight gradients of few rows are batched, so some repeats pay for others. The flush is paid once in a step.
        weight = sum(weights) / repeats + (clock(device) - flush_start) / max(microbatches, repeats)
    cost = Cost(forward, backward, weight, backward + weight)  # an unsplit backward does the same work
    return Timing(cost, statistics.median(paces), cpu_share if device.type == "cpu" else 0.0)


def temporary_memory(prepare: Prepare, layer: object, microbatches: int) -> Footprint:
    """Measure the parts of a unit's footprint that the survey's real pass, which has no backward, does not show."""
    weight_gradients = _weight_gradients_of(layer)

    def once(split: bool) -> tuple[int, list[DeferredWeightGrad]]:
        forward = prepare()
        with Meter() as meter:
            with weight_gradients:
                result = forward()
            roots, gradients = _roots(result)
            del result
            saved = meter.live - bytes_in(gradients)
            deferred = weight_gradients.collect(lambda: private.backward(roots, gradients), split) if roots else []
        return meter.peak - saved, deferred

    scratch, _ = once(split=False)
    _, deferred = once(split=True)
    return backward_footprint(scratch, deferred, microbatches)


def backward_footprint(scratch: int, deferred: list[DeferredWeightGrad], microbatches: int) -> Footprint:
    """Return the footprint of a backward that needs `scratch` bytes while it runs, and leaves `deferred` to `W`."""
    kept = storages_in([(grad.input, grad.gradient) for grad in deferred])
    waiting = sum(
        bytes_in((grad.input, grad.gradient)) * (min(microbatches, calls_per_matmul(grad)) - 1) for grad in deferred
    )
    return Footprint(deferred=sum(storage.nbytes() for storage in kept.values()), scratch=scratch, waiting=waiting)


def _weight_gradients_of(layer: object) -> WeightGradients:
    return WeightGradients(layer.modules() if isinstance(layer, nn.Module) else ())


def _roots(result: Any) -> tuple[list[Any], list[Tensor]]:
    """Return the autograd edges of a result and gradients for them, so that backward can run after it is freed."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    return [get_gradient_edge(output) for output in outputs], [torch.ones_like(output) for output in outputs]
