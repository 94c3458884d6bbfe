"""Tell, from the traces of rows A, rows B and both together, what each tensor and operation does with the rows.

Real values can hide what an operation does: a mask without padding looks the same when its rows are swapped, and
the maximum of zeros is also their sum. So operations are tried on made-up values as well.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.scope import LOSS_FN
from stagewise.runtime.tracing import means, samples
from stagewise.runtime.tracing.samples import Layout, Sample, Tolerance
from stagewise.runtime.tracing.stillness import Stillness
from stagewise.runtime.tracing.trace import Blank, Node, Operation, Tracer
from stagewise.values.nested import map_leaves, tensors_in

_CPU = torch.device("cpu")
_MADE_UP_ROWS = (2, 3)


class Comparison:
    """Its methods take the nodes and operations of `both`, and find their counterparts in the other two traces."""

    def __init__(self, first: Tracer, second: Tracer, both: Tracer, tolerance: Tolerance) -> None:
        self.traces, self.both, self.tolerance = (first, second, both), both, tolerance
        self._layouts: dict[Node, Layout | None] = {}
        self._generator = torch.Generator().manual_seed(0)

    def nodes(self, node: Node) -> list[Node]:
        """Return the node in each trace, or nothing if one of them lacks it."""
        found = [trace.nodes[node.key] for trace in self.traces[:2] if node.key in trace.nodes]
        return [*found, node] if len(found) == 2 else []

    def operations(self, operation: Operation) -> list[Operation]:
        """Return the operation in each trace, or nothing unless they all have it, with as many tensors."""
        found = [trace.operations.get(operation.site) for trace in self.traces]
        sizes = len(operation.inputs), len(operation.results)
        alike = [other for other in found if other and (len(other.inputs), len(other.results)) == sizes]
        return alike if len(alike) == 3 else []

    def grows(self, node: Node) -> bool:
        """Return whether the node's shape follows the rows. A selection that is empty in all three is taken to."""
        return len({other.shape for other in self.nodes(node)}) != 1 or (0 in node.shape and node.origin is not None)

    def layout(self, node: Node) -> Layout | None:
        """Return the layout under which its values for all rows are those for the rows apart, if there is one."""
        if node not in self._layouts:
            found = self._samples(node)
            self._layouts[node] = next(samples.layouts(*found, self.tolerance), None) if found else None
        return self._layouts[node]

    def layout_of_shape(self, node: Node) -> Layout | None:
        """Return the layout that its shapes suggest, whatever its values."""
        nodes = self.nodes(node)
        dim = samples.growing_dim(*(other.shape for other in nodes)) if nodes else None
        return None if dim is None else Layout(dim)

    def is_same(self, node: Node) -> bool:
        found = self._samples(node)
        return found is not None and all(samples.same(other, found[2], self.tolerance) for other in found[:2])

    def layout_of_result(self, node: Node, inputs: Mapping[Node, Layout | None], real: bool) -> Layout | None:
        """Return the layout of an operation's result, if the operation treats each row by itself.

        `inputs` has the layouts of the inputs that follow the rows, or None for indices. Unless `real`, the values
        that the traces have recorded say nothing.
        """
        if real and self.layout(node) is None:
            return None
        tried = self._tried(node, inputs, real)
        if tried is None:
            return self.layout(node) if real else self.layout_of_shape(node)
        first, second, both = (Sample(result) for result, _ in tried)
        return next(samples.layouts(first, second, both, Tolerance.of({both.dtype}, _CPU)), None)

    def is_sum(self, node: Node, inputs: Mapping[Node, Layout | None], real: bool) -> bool:
        """Return whether an operation's result is a sum over the rows, or one of torch's own means."""
        assert node.origin is not None
        if node.dtype == torch.bool or len(node.origin.results) > 1:
            return False
        if tried := self._tried(node, inputs, real):
            # A minimum of zeros and ones is zero for any rows, and so adds up too.
            is_telling = all(bool(result.any()) for result, _ in tried)
            return is_telling and _adds_up(tried, Tolerance.of({tried[2][0].dtype}, _CPU))
        found, operations = self._samples(node), self.operations(node.origin)
        if not real or found is None or found[2].whole is None:
            return bool(means.reduction_of(node.origin.function, *node.origin.arguments))  # type: ignore[arg-type]
        recorded = [(sample.whole, operation.count) for sample, operation in zip(found, operations, strict=True)]
        return _adds_up(recorded, self.tolerance)  # type: ignore[arg-type]

    def is_linear(self, node: Node, inputs: set[Node]) -> bool:
        """Return whether an operation's result is an affine function of these inputs together."""
        operation = node.origin
        assert operation is not None
        if node.dtype == torch.bool:
            return False
        others = {other: self._fixed(other, made_up=other.origin is not None) for other in operation.inputs}
        # Each input moves alone, and then all together, along lines that cross zero and miss the origin.
        for scale, moving in itertools.product((1e-6, 1.0, 1e6), [*({other} for other in inputs), inputs]):
            starts = {other: self._made_up(other.shape, torch.float64) * scale for other in operation.inputs}
            moves = {other: (self._made_up(other.shape, torch.float64) + 0.5) * scale for other in operation.inputs}
            results = []
            for step in (-3.0, 0.5, 4.0):
                point = {other: starts[other] + step * (other in moving) * moves[other] for other in inputs}
                result = _run(operation, others | point)
                if result is None or not result[operation.results.index(node)].is_floating_point():
                    return False
                results.append(result[operation.results.index(node)])
            slack = 64 * torch.finfo(results[0].dtype).eps * sum(result.abs() for result in results)
            if not ((results[0] + results[2] - 2 * results[1]).abs() <= slack).all():
                return False
        return True

    def _samples(self, node: Node) -> tuple[Sample, Sample, Sample] | None:
        found = [other.sample for other in self.nodes(node) if other.sample]
        return (found[0], found[1], found[2]) if len(found) == 3 else None

    def _tried(
        self, node: Node, inputs: Mapping[Node, Layout | None], real: bool
    ) -> list[tuple[Tensor, float | None]] | None:
        """Run the node's operation on made-up rows, apart and together, and return each result with its count.

        Return None if the operation refuses them, or if it is large and the real values tell enough.
        """
        operation = node.origin
        assert operation is not None
        large = any(math.prod(other.shape) > samples.SMALL for other in (node, *operation.inputs))
        telling = real and not any(other.sample is None or other.sample.is_uniform() for other in inputs)
        if operation.function is None or (large and telling):
            return None
        operations = self.operations(operation)
        values: list[dict[Node, Tensor]] = [{}, {}, {}]
        for nodes in zip(*(other.inputs for other in operations), strict=True):
            if nodes[2] not in inputs:
                tensors = [self._fixed(nodes[2], made_up=False)] * 3
            elif layout := inputs[nodes[2]]:
                tensors = self._made_up_rows(nodes, layout)
            else:
                tensors = [self._fixed(other, made_up=False) for other in nodes]
            for own, other, tensor in zip(values, nodes, tensors, strict=True):
                own.setdefault(other, tensor)
        found = []
        for other, own in zip(operations, values, strict=True):
            results = _run(other, own)
            if results is None or len(results) != len(operation.results):
                return None
            result = results[operation.results.index(node)]
            if not node.shape and not result.isfinite().all():
                return None
            count = None
            if other.count is not None:
                count = float(means.count_of(operation.function, *_filled(other, own)))
            found.append((result, count))
        return found

    def _made_up_rows(self, nodes: tuple[Node, ...], layout: Layout) -> list[Tensor]:
        shapes = [list(node.shape) for node in nodes[:2]]
        if not all(shape[layout.dim] for shape in shapes):  # an empty selection would show nothing
            for shape, rows in zip(shapes, _MADE_UP_ROWS, strict=True):
                shape[layout.dim] = rows * layout.blocks
        parts = [self._made_up(shape, nodes[2].dtype) for shape in shapes]
        return [*parts, layout.join(parts)]

    def _made_up(self, shape: Any, dtype: torch.dtype) -> Tensor:
        """Return values that most functions accept: numbers between 0 and 1, or else zeros and ones."""
        values = torch.rand(shape, generator=self._generator, dtype=torch.float64, device=_CPU) * 0.8 + 0.1
        if dtype.is_floating_point or dtype.is_complex:
            return values.to(_wide(dtype))
        values.view(-1)[:1] = 1
        return (values > 0.5).to(dtype)

    def _fixed(self, node: Node, made_up: bool) -> Tensor:
        """Return the node's real value if that is known and of use, and else a made-up one."""
        whole = node.sample.whole if node.sample else None
        if whole is None or whole.isnan().any():
            return self._made_up(node.shape, node.dtype)
        if made_up and not whole.any():  # a count of zero would hide what it multiplies
            return torch.ones_like(whole, dtype=_wide(node.dtype))
        return whole.to(_wide(node.dtype))


class Assumption(Comparison):
    """For a model that takes only the microbatches that its user made, so that there is a single trace.

    All that comes from the batch is taken to have rows until an operation makes a scalar of it.
    """

    def __init__(self, trace: Tracer, tolerance: Tolerance) -> None:
        super().__init__(trace, trace, trace, tolerance)
        self._with_rows: set[Node] = set()
        for node in trace.nodes.values():
            inputs = node.origin.inputs if node.origin else []
            from_batch = node.path or (node.origin and node.origin.unit) or not self._with_rows.isdisjoint(inputs)
            if node.shape and from_batch:
                self._with_rows.add(node)

    def grows(self, node: Node) -> bool:
        return node in self._with_rows

    def layout(self, node: Node) -> Layout | None:
        return Layout(0) if self.grows(node) else None

    def layout_of_result(self, node: Node, inputs: Mapping[Node, Layout | None], real: bool) -> Layout | None:
        return Layout(0)

    def is_sum(self, node: Node, inputs: Mapping[Node, Layout | None], real: bool) -> bool:
        assert node.origin is not None and node.origin.function is not None
        return bool(means.reduction_of(node.origin.function, *node.origin.arguments))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float64) if dtype.is_floating_point or dtype.is_complex else dtype


def _filled(operation: Operation, values: Mapping[Node, Tensor]) -> Any:
    def fill(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return values[leaf].clone() if operation.in_place else values[leaf]
        if isinstance(leaf, Blank):
            return torch.zeros(leaf.shape, dtype=_wide(leaf.dtype), device=_CPU)
        if isinstance(leaf, torch.dtype):
            return _wide(leaf)
        return _CPU if isinstance(leaf, torch.device) else leaf

    return map_leaves(fill, operation.arguments)


def _run(operation: Operation, values: Mapping[Node, Tensor]) -> list[Tensor] | None:
    """Run an operation on other values, on the CPU, where an index out of range is a harmless error."""
    if operation.function is None:
        return None
    args, kwargs = _filled(operation, values)
    tensors = tensors_in((args, kwargs))
    versions = [private.version(tensor) for tensor in tensors]
    try:
        with torch.no_grad(), Stillness(lambda: operation.site.line.place != LOSS_FN):
            result = operation.function(*args, **kwargs)
    except Exception:  # made-up values need not suit it, and the real ones then decide
        return None
    changed = [tensor for tensor, version in zip(tensors, versions, strict=True) if private.version(tensor) != version]
    return [tensor.cpu() for tensor in changed or tensors_in(result)]


def _adds_up(results: list[tuple[Tensor, float | None]], tolerance: Tolerance) -> bool:
    sums = []
    for result, count in results:
        value = result.to(torch.promote_types(result.dtype, torch.float64))
        if count is not None:
            value = value * count if count else torch.zeros_like(value)
        sums.append(value)
    counts = [count or 0.0 for _, count in results]
    if len({value.shape for value in sums}) > 1 or not math.isclose(counts[0] + counts[1], counts[2], rel_tol=1e-6):
        return False
    size = float((sums[0].abs() + sums[1].abs()).max()) if sums[0].numel() else 0.0
    return bool(((sums[0] + sums[1] - sums[2]).abs() <= tolerance.relative * size).all())
