"""Predict a loss's counts, such as its number of valid labels, from the batch before any forward has run.

The probe has seen which operations lead from the batch to each count, such as a shift of the labels and a comparison
with -100. A `Formula` repeats only those operations. Each pass checks the prediction against the counts that it really
meets. `probing/formulas.py` builds the formulas.
"""

import logging
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch, on_host
from stagewise.values.nested import children, rebuilt

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class Formula:
    """An expression that is evaluated on a microbatch, on the CPU."""

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        """Compute the value. `known` caches the results of this microbatch's `Step`s by their ids."""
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
    """A number that is proportional to a product of a tensor's sizes, or the constant `factor` if `path` is empty."""

    factor: float
    path: str = ""
    """The tensor's path in the batch. Its sizes along `dims` are multiplied."""
    dims: tuple[int, ...] = ()
    shorter: int = 0
    """What to subtract from the last of those sizes: 1 if a position is dropped, as in a shift of labels, or 0."""

    def of(self, shape: Sequence[int]) -> Any:
        """Return the number for a tensor of this shape."""
        *leading, last = (shape[dim] for dim in self.dims)
        size = self.factor * math.prod(leading) * (last - self.shorter)
        return round(size) if math.isclose(size, round(size)) else size

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        return self.of(microbatch.at(self.path).shape) if self.path else self.factor


@dataclass(frozen=True, eq=False)
class Step(Formula):
    """A call of a function, whose arguments may contain other formulas."""

    function: Callable[..., Any] | str
    """The function, or for an operator its path in `torch.ops`, since operators cannot be pickled."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: int | None = None
    """The index of the wanted result, if the function returns several."""
    in_place: bool = False
    """Whether the function changes its first argument. The value is then a changed copy of that argument."""

    def value(self, microbatch: Batch, known: dict[int, Any]) -> Any:
        if id(self) not in known:
            args = [_filled(item, microbatch, known) for item in self.args]
            kwargs = {key: _filled(item, microbatch, known) for key, item in self.kwargs.items()}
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
    """Return an argument of a `Step` with each formula in it evaluated, and each device replaced by the CPU."""
    if item is None or type(item) is int:
        return item
    if isinstance(item, Formula):
        return item.value(microbatch, known)
    if isinstance(item, (list, tuple, slice, dict)):
        return rebuilt(item, [_filled(inner, microbatch, known) for _, inner in children(item) or ()])
    return _CPU if isinstance(item, torch.device) else item


def predict(formulas: dict[Any, Formula], microbatches: list[Batch]) -> list[dict[Any, Any]] | None:
    """Return each microbatch's counts, or None if the formulas do not fit this batch."""
    if not all(isinstance(formula, Size) for formula in formulas.values()):
        microbatches = on_host(microbatches)
    counts = []
    for microbatch in microbatches:
        known: dict[int, Any] = {}
        try:
            counts.append({key: _widened(formula.value(microbatch, known)) for key, formula in formulas.items()})
        except (RuntimeError, AttributeError, IndexError, TypeError, ValueError) as error:
            logger.debug("The loss's counts cannot be predicted for this batch, so a forward must count: %r", error)
            return None
    return counts


def _widened(count: Any) -> Any:
    """Return a count as a Python number, or as a float64 tensor if it has dimensions."""
    if not isinstance(count, Tensor):
        return count
    return count.double() if count.ndim else count.item()
