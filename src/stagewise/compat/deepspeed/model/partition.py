"""DeepSpeed's partition methods, with the same results.

Each returns a list of boundaries, `parts`, such that stage `s` has `layers[parts[s] : parts[s + 1]]`.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from stagewise.compat.deepspeed.errors import ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.model.specs import LayerSpec


def partition(
    method: str, layers: int, stages: int, sizes: Callable[[], list[int]], find: Callable[[str], list[int]]
) -> list[int]:
    """Partition by `method`. `sizes` counts each layer's parameters, and `find` gives the positions of a type."""
    match method.lower().partition(":"):
        case "uniform", "", _:
            return partition_uniform(layers, stages)
        case "parameters", "", _:
            return partition_balanced(sizes(), stages)
        case "type", ":", _:
            found = find(method.partition(":")[2])
            return partition_balanced([position in found for position in range(layers)], stages)
    raise NotCoveredError(f'There is no partition_method={method!r}. Give "parameters", "uniform" or "type:REGEX".')


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """Give each part equally many items. The first parts take one more each if there is a remainder."""
    size, extra = divmod(num_items, num_parts)
    return [part * size + min(part, extra) for part in range(num_parts + 1)]


class _Split(NamedTuple):
    """A partition of the first items, with the weights of its heaviest and lightest parts."""

    heaviest: float
    lightest: float
    parts: tuple[int, ...]


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """Partition `weights` so that the heaviest and the lightest part differ little.

    The search keeps only the best split of each prefix. That may miss the best split of all, but it gives DeepSpeed's
    boundaries.
    """
    if len(weights) <= num_parts:
        return partition_uniform(len(weights), num_parts)
    sums = [0, *itertools.accumulate(weights)]

    def extend(split: _Split, end: int) -> _Split:
        weight = sums[end] - sums[split.parts[-1]]
        return _Split(max(split.heaviest, weight), min(split.lightest, weight), (*split.parts, end))

    def best_split(shorter: list[_Split], end: int) -> _Split:
        latest_first = (extend(split, end) for split in reversed(shorter) if split.parts[-1] < end)
        return min(latest_first, key=lambda split: split.heaviest - split.lightest)

    splits = [_Split(0, math.inf, (0,))]
    for count in range(1, num_parts + 1):
        splits = [best_split(splits, end) for end in range(count, len(sums))]
    return list(splits[-1].parts)


def trainable_elements(layer: Any) -> int:
    """Count the elements of a layer's trainable parameters.

    A spec is built for real, as in DeepSpeed, so that the layers built afterwards start from the same random state.
    """
    built = layer.build() if isinstance(layer, LayerSpec) else layer
    return sum(p.numel() for p in built.parameters() if p.requires_grad) if isinstance(built, nn.Module) else 0


def positions_of_type(layers: Sequence[Any], pattern: str) -> list[int]:
    """Return the positions of the layers whose class or function name matches `pattern`. At least one must."""
    names = [_type_name(layer) for layer in layers]
    matches = [position for position, name in enumerate(names) if name and re.search(pattern, name, re.IGNORECASE)]
    if not matches:
        known = ", ".join(filter(None, dict.fromkeys(names)))
        raise ConfigRuntimeError(f"No layer's name matches {pattern!r}. Give a pattern that matches one of: {known}.")
    return matches


def _type_name(layer: Any) -> str:
    if isinstance(layer, LayerSpec):
        return layer.typename.__name__
    if isinstance(layer, nn.Module):
        return type(layer).__name__
    return getattr(layer, "__name__", "")
