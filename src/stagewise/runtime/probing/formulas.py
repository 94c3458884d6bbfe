"""Turn the traced operations that lead from the batch to a loss's counts into formulas for any batch.

Lists of values here have an entry for each trace: rows A, rows B, and both together at index 2.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stagewise.batch.arguments import Batch
from stagewise.runtime.losses.counts import Argument, Formula, Size, Step, predict
from stagewise.runtime.losses.sums import Key, Sums
from stagewise.runtime.probing.comparison import Comparison
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.tracing import means
from stagewise.runtime.tracing.trace import Blank, Node, Operation, ancestors, plain_values
from stagewise.values.message import pack
from stagewise.values.nested import children, rebuilt

_SELECTIONS = ("__getitem__", "masked_select", "index")
_RESHAPINGS = ("reshape", "flatten", "contiguous", "view")


class _NoFormula(Exception):
    """The count cannot be computed from the batch alone."""


def formulas_for(recipe: Sums, comparison: Comparison, batches: list[Batch]) -> dict[Key, Formula]:
    """Return a formula for each needed amount where one can be built and is right for the traced `batches`."""
    builder = _FormulaBuilder(recipe, comparison)
    formulas = {}
    for key in recipe.needed():
        # `pack` raises a TypeError for a function that cannot be pickled.
        with MayFail(f"No formula gives the total of {key[0].line} from the batch", (_NoFormula, TypeError)):
            formula, expected = builder.formula_for(key)
            pack(formula)
            predicted = predict({key: formula}, batches)
            if predicted and all(map(_equal, [counts[key] for counts in predicted], expected)):
                formulas[key] = formula
    return formulas


class _FormulaBuilder:
    """Builds formulas by walking back through the traces. Its methods raise `_NoFormula` where they cannot."""

    def __init__(self, recipe: Sums, comparison: Comparison) -> None:
        self._recipe, self._comparison = recipe, comparison
        self._known: dict[Node, Any] = {}

    def formula_for(self, key: Key) -> tuple[Formula, list[Any]]:
        """Return the formula, and the value that it must give for each trace."""
        site, what = key
        operation = self._comparison.both.operations[site]
        operations = self._comparison.operations(operation)
        if isinstance(what, int):
            numbers = [plain_values(traced)[what] ** self._recipe.numbers[site][what] for traced in operations]
            return self._count(operation, numbers), numbers
        counts: list[Any] = [traced.count for traced in operations]
        if what == "count":
            return self._count_of_mean(operation, counts), counts
        sums: list[Any] = [traced.results[0].sample and traced.results[0].sample.whole for traced in operations]
        formula = self._step(operation.results[0])
        if operation.count is None:
            return formula, sums
        formula = Step(operator.mul, (Step(torch.nan_to_num, (formula,)), self._count_of_mean(operation, counts)))
        return formula, [mean.nan_to_num() * count for mean, count in zip(sums, counts, strict=True)]

    def _count_of_mean(self, operation: Operation, counts: list[float]) -> Formula:
        """Return the formula for what one of torch's built-in means divides by."""
        assert operation.function is not None
        if labels := means.labels_of(operation.function, *operation.arguments):
            target, *settings = (self._formula_of(item) if isinstance(item, Node) else item for item in labels)
            while isinstance(target, Step) and target.args and getattr(target.function, "__name__", "") in _RESHAPINGS:
                target = target.args[0]  # the count is the same in any shape
            return Step(means.count_labels, (target, *settings))
        return self._count(operation, counts)

    def _count(self, operation: Operation, values: Sequence[float]) -> Formula:
        """Return the formula for a number of elements, which follows either a mask or the batch's shapes."""
        upstream = ancestors(operation.inputs, lambda node: bool(node.origin and node.origin.unit))
        for node in reversed(list(upstream)):
            if not node.origin or node.origin.site.line.function not in _SELECTIONS:
                continue
            for mask in node.origin.inputs[1:]:
                if mask.dtype == torch.bool and mask.sample and mask.sample.whole is not None:
                    selected = int(mask.sample.whole.sum())
                    factor = values[2] / selected if selected else 1.0
                    if factor >= 1 and math.isclose(factor, round(factor)):
                        return Step(operator.mul, (Step(torch.sum, (self._formula_of(mask),)), round(factor)))
        size = self._size(values)
        return size if isinstance(size, Size) else Size(size)

    def _formula_of(self, node: Node) -> Any:
        """Return a formula for the node, or the tensor itself if it is a constant."""
        if node not in self._known:
            if node.path:
                self._known[node] = Argument(node.path)
            elif node.derived or (node.origin and node.origin.site in self._recipe.sums):
                raise _NoFormula
            elif node.origin:
                self._known[node] = self._step(node)
            elif node.sample and node.sample.whole is not None:
                self._known[node] = node.sample.whole
            else:
                raise _NoFormula
        return self._known[node]

    def _step(self, node: Node) -> Step:
        """Return the formula that repeats the operation that made the node."""
        operation: Any = node.origin
        operations = self._comparison.operations(operation)
        if node.derived or not operations or operation.function is None:
            raise _NoFormula
        function = operation.function
        if namespace := getattr(function, "namespace", None):
            function = f"{namespace}.{function.__name__}"
        args, kwargs = self._argument([traced.arguments for traced in operations])
        result = operation.results.index(node) if len(operation.results) > 1 else None
        return Step(function, args, kwargs, result, operation.in_place)

    def _argument(self, values: list[Any]) -> Any:
        """Return what stands for an argument in a formula, given its value in each trace."""
        value = values[2]
        if isinstance(value, Node):
            return self._formula_of(value)
        if isinstance(value, Blank):
            return Step(torch.empty, (self._argument([blank.shape for blank in values]),), {"dtype": value.dtype})
        if type(value) is int:
            return self._size(values)
        contents = [children(traced) for traced in values]
        if contents[2] is None:
            return value
        if any(items is None or len(items) != len(contents[2]) for items in contents):
            raise _NoFormula
        columns = [self._argument([item for _, item in column]) for column in zip(*contents, strict=True)]
        return tuple(columns) if isinstance(value, torch.Size) else rebuilt(value, columns)

    def _size(self, values: Sequence[float]) -> Any:
        """Return a `Size` if the number seems to come from the batch's shapes, and otherwise the number itself."""
        varies = len(set(values)) > 1
        if not varies and values[2] < 3:  # a small constant is more likely a dimension or a stride than a size
            return values[2]
        candidates = []
        for size, measured in self._sizes():
            factor = values[2] / measured[2]
            fits = all(math.isclose(value, factor * product) for value, product in zip(values, measured, strict=True))
            if fits and (varies or math.isclose(factor, 1)):
                # Prefer a factor of 1, then a whole factor, then no shift. After that, prefer more dimensions if
                # the factor is whole, and fewer if it is not.
                is_whole = math.isclose(factor, round(factor))
                dims = -len(size.dims) if is_whole else len(size.dims)
                preference = not math.isclose(factor, 1), not is_whole, size.shorter, dims
                candidates.append((preference, Size(factor, size.path, size.dims, size.shorter)))
        if candidates:
            return min(candidates, key=operator.itemgetter(0))[1]
        if varies:
            raise _NoFormula
        return values[2]

    def _sizes(self) -> Iterator[tuple[Size, list[int]]]:
        """Yield the products of the batch's sizes that a loss is likely to use, with their values in each trace."""
        arguments = [node for node in self._comparison.both.nodes.values() if node.path and node.shape]
        for node in sorted(arguments, key=lambda node: not node.path.startswith(("target", "labels"))):
            nodes = self._comparison.nodes(node)
            dims = range(len(node.shape))
            groups = [*((dim,) for dim in dims), *((0, dim) for dim in dims[1:]), tuple(dims)]
            for group in dict.fromkeys(groups):
                for shorter in (0, 1):
                    size = Size(1.0, node.path, group, shorter)
                    measured = [size.of(traced.shape) for traced in nodes]
                    if nodes and measured[2] > 0:
                        yield size, measured


def _equal(predicted: Any, expected: Any) -> bool:
    if expected is None:
        return False
    first, second = (torch.as_tensor(value, device="cpu").double() for value in (predicted, expected))
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5)
