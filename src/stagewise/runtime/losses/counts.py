"""Work out a loss's counts from the batch, before any forward has run.

The probe has seen which operations lead from the batch to each count, such as a shift of the labels and a
comparison with -100. A formula repeats just those. It is only a prediction, which each pass checks.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.values.nested import children, rebuilt

_CPU = torch.device("cpu")


class Formula:
    """Stands for a value that depends on a microbatch."""

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        """Compute the value. `known` has the results of the steps that have run for this microbatch."""
        raise NotImplementedError


@dataclass(frozen=True)
class Argument(Formula):
    """One of the microbatch's tensors."""

    path: str

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        tensor = microbatch.at(self.path)
        return tensor if tensor.is_cpu and not tensor.requires_grad else tensor.detach().cpu()


@dataclass(frozen=True)
class Size(Formula):
    """A number that follows the microbatch's shapes."""

    factor: float
    path: str = ""
    """The tensor whose sizes along `dims` it is proportional to, if there is one."""
    dims: tuple[int, ...] = ()
    shorter: int = 0
    """It is 1 if one position has been dropped from the last of `dims`, as in a shift."""

    def of(self, shape: Sequence[int]) -> Any:
        *others, last = (shape[dim] for dim in self.dims)
        size = self.factor * math.prod(others) * (last - self.shorter)
        return round(size) if math.isclose(size, round(size)) else size

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        return self.of(microbatch.at(self.path).shape) if self.path else self.factor


@dataclass(frozen=True, eq=False)
class Step(Formula):
    """A call of a function on other formulas."""

    function: Callable[..., Any] | str
    """A string is the path of an operator in `torch.ops`, since those cannot be pickled."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int | None = None
    """Which of several results it stands for."""
    in_place: bool = False
    """Whether it stands for the first argument, which the function changes."""

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        if id(self) not in known:
            args = [_filled(item, microbatch, known) for item in self.args]
            kwargs = self.kwargs and {key: _filled(item, microbatch, known) for key, item in self.kwargs.items()}
            function = self.function
            if isinstance(function, str):
                function = operator.attrgetter(function)(torch.ops)
            if self.in_place:
                args[0] = args[0].clone()
            result = function(*args, **kwargs)
            if self.in_place:
                result = args[0]
            known[id(self)] = result if self.result is None else result[self.result]
        return known[id(self)]


def _filled(item: Any, microbatch: Batch, known: dict[int, Any]) -> Any:
    """Return an argument of a step, with the value in place of each formula in it."""
    if item is None or type(item) is int:
        return item
    if isinstance(item, Formula):
        return item.value(microbatch, known)
    if isinstance(item, (list, tuple, slice, dict)):
        return rebuilt(item, [_filled(inner, microbatch, known) for _, inner in children(item) or ()])
    return _CPU if isinstance(item, torch.device) else item


def predict(formulas: dict[Any, Formula], microbatches: list[Batch]) -> list[dict[Any, Any]] | None:
    """Return each microbatch's counts, or None if the formulas do not fit this batch."""
    found = []
    for microbatch in microbatches:
        known: dict[int, Any] = {}
        try:
            found.append({key: _widened(formula.value(microbatch, known)) for key, formula in formulas.items()})
        except (RuntimeError, AttributeError, IndexError, TypeError, ValueError):  # a forward counts instead
            return None
    return found


def _widened(count: Any) -> Any:
    if not isinstance(count, Tensor):
        return count
    return count.double() if count.ndim else count.item()
