"""Time one unit's actions."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.plan.units import Cost
from stagewise.runtime.weight_gradients import WeightGradients
from stagewise.values.nested import leaves, tensors_in

_BUDGET = 0.04  # seconds of forwards, beyond the two repeats that every unit gets
_DEFERRAL = 100e-6  # seconds that putting off one layer's product may cost
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def likeness(layer: object, arguments: Any) -> tuple[Any, ...] | None:
    """Equal for calls that do the same work, as a transformer's blocks do. None where that cannot be told."""
    if not isinstance(layer, nn.Module) or next(layer.parameters(), None) is None:
        return None

    def brief(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.requires_grad
        return value if isinstance(value, int | float | str) else id(value) if callable(value) else type(value)

    parts = [(type(module), *(brief(leaf) for _, leaf in leaves(_settings(module)))) for module in layer.modules()]
    return *parts, *map(brief, layer.parameters()), *(brief(leaf) for _, leaf in leaves(arguments))


def _settings(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _BOOKKEEPING]


def measure(prepare: Callable[[], Callable[[], Any]], layer: object, device: torch.device, microbatches: int) -> Cost:
    """`prepare()` gives a forward with fresh inputs. The fastest repeat counts, as noise only ever adds."""

    def once(deferral: WeightGradients) -> tuple[float, float, float]:
        forward = prepare()
        start = clock(device)
        with deferral:
            outputs = [tensor for tensor in tensors_in(forward()) if tensor.requires_grad]
        forward_end = clock(device)
        gradients = [torch.ones_like(output) for output in outputs]
        backward_start = clock(device)
        products = deferral.collect(lambda: torch.autograd.backward(outputs, gradients)) if outputs else []
        backward_end = clock(device)
        deferral.apply(products)
        return forward_end - start, backward_end - backward_start, clock(device) - backward_end

    whole, split = WeightGradients(()), WeightGradients(layer.modules() if isinstance(layer, nn.Module) else ())
    warm_up = min(once(whole)[0], once(split)[0])
    split.flush()
    repeats = max(2, min(8, int(_BUDGET / max(warm_up, 1e-9))))
    wholes, splits = zip(*[(once(whole), once(split)) for _ in range(repeats)], strict=True)
    start = clock(device)
    split.flush()
    # Small products are joined, so that some repeats pay for others, and the rest is paid once in a step.
    rest, waits = clock(device) - start, [w for _, _, w in splits]
    joined = rest > max(waits) or max(waits) > 4 * min(waits)
    weight = sum(waits) / repeats + rest / max(microbatches, repeats) if joined else min(waits)
    forward, first, both = min(f for f, _, _ in wholes), min(b for _, b, _ in splits), min(b for _, b, _ in wholes)
    # Splitting adds no arithmetic. If it seems to, that is noise, and would put the planner off it.
    scale = min(1.0, (both + _DEFERRAL * len(split)) / max(first + weight, 1e-9))
    return Cost(forward, scale * first, scale * weight, both)
