"""The boundaries that DeepSpeed's partition methods give: stage s has the layers from `parts[s]` to `parts[s + 1]`."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from stagewise.compat.deepspeed.errors import ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.model.specs import LayerSpec


def partition(layers: Sequence[Any], stages: int, method: str, sizes: Callable[[], list[int]]) -> list[int]:
    match method.lower().partition(":"):
        case "uniform", "", _:
            return partition_uniform(len(layers), stages)
        case "parameters", "", _:
            return partition_balanced(sizes(), stages)
        case "type", ":", _:
            return partition_balanced(_matches(layers, method.partition(":")[2]), stages)
    raise NotCoveredError(f'There is no partition_method={method!r}. Give "parameters", "uniform" or "type:REGEX".')


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    each, extra = divmod(num_items, num_parts)
    return [part * each + min(part, extra) for part in range(num_parts + 1)]


class _Split(NamedTuple):
    heaviest: float
    lightest: float
    parts: tuple[int, ...]


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """Keeps the narrowest split of each prefix. That need not end in the narrowest of all, but it is DeepSpeed's."""
    if len(weights) <= num_parts:
        return partition_uniform(len(weights), num_parts)
    sums = [0, *itertools.accumulate(weights)]

    def extended(split: _Split, end: int) -> _Split:
        weight = sums[end] - sums[split.parts[-1]]
        return _Split(max(split.heaviest, weight), min(split.lightest, weight), (*split.parts, end))

    def narrowest(shorter: list[_Split], end: int) -> _Split:
        latest_first = (extended(split, end) for split in reversed(shorter) if split.parts[-1] < end)
        return min(latest_first, key=lambda split: split.heaviest - split.lightest)

    splits = [_Split(0, math.inf, (0,))]
    for count in range(1, num_parts + 1):
        splits = [narrowest(splits, end) for end in range(count, len(sums))]
    return list(splits[-1].parts)


def trainable_elements(layer: Any) -> int:
    """A spec is really built, so that the layers after it start from the random state that DeepSpeed gives them."""
    built = layer.build() if isinstance(layer, LayerSpec) else layer
    return sum(p.numel() for p in built.parameters() if p.requires_grad) if isinstance(built, nn.Module) else 0


def _matches(layers: Sequence[Any], pattern: str) -> list[bool]:
    names = [_name(layer) for layer in layers]
    matches = [bool(name and re.search(pattern, name, re.IGNORECASE)) for name in names]
    if not any(matches):
        known = ", ".join(filter(None, dict.fromkeys(names)))
        raise ConfigRuntimeError(f"No layer's name matches {pattern!r}. Give a pattern that matches one of: {known}.")
    return matches


def _name(layer: Any) -> str:
    named = layer.typename if isinstance(layer, LayerSpec) else type(layer) if isinstance(layer, nn.Module) else layer
    return getattr(named, "__name__", "")
