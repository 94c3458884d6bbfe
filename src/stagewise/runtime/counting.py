"""Weigh a loss whose labels cannot be read off the batch, or that has several means over different labels.

A first forward counts what each cross-entropy averages over. In the real pass each is then replaced by
its sum, divided by that count for the whole batch.
"""

from collections.abc import Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from stagewise.errors import ConfigError
from stagewise.runtime.weighing import shares, term_of

Counts = dict[tuple[int, int], list[float]]
"""For each stage and microbatch, the size of each mean in turn."""


class Counter(TorchFunctionMode):
    def __init__(self, sizes: list[float]) -> None:
        super().__init__()
        self._sizes = sizes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (term := term_of(function, args, kwargs or {})) and term.mean:
            self._sizes.append(float(term.size()))
        return function(*args, **(kwargs or {}))


class Rescaler(TorchFunctionMode):
    def __init__(self, factors: list[float]) -> None:
        super().__init__()
        self._factors: Iterator[float] = iter(factors)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (term := term_of(function, args, kwargs or {})) and term.mean:
            return function(*args, **{**kwargs, "reduction": "sum"}) * next(self._factors)
        return function(*args, **(kwargs or {}))


def balance(counts: Counts, rows: list[int]) -> tuple[list[float], list[float]]:
    """The weight of each microbatch, and the whole batch's size of each mean, in the order of the stages."""
    sizes = [[size for key in sorted(counts) if key[1] == i for size in counts[key]] for i in range(len(rows))]
    if len({len(own) for own in sizes}) > 1:
        raise ConfigError(
            f"The loss averages {[len(own) for own in sizes]} cross-entropies in the microbatches of one batch, so "
            "they cannot be matched up. Say what a microbatch's loss is a mean over, with loss_weight=."
        )
    means = [list(column) for column in zip(*sizes, strict=True)]
    alike = means and all(shares(mean) == shares(means[0]) for mean in means)
    return shares(means[0] if alike else rows), [sum(mean) for mean in means]


def factors(totals: list[float], weight: float) -> list[float]:
    """What turns each sum into its part of the batch's mean, once the microbatch's loss is scaled by `weight`."""
    return [1 / (total * weight) if total and weight else 0.0 for total in totals]
