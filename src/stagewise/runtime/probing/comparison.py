"""Tell, from the traces of rows A, rows B and both together, what each tensor and operation does with the rows.

Real values can hide what an operation does: a mask without padding looks the same when its rows are swapped, and
the maximum of zeros is also their sum. So operations are tried on made-up values as well.
"""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.scope import LOSS_FN
from stagewise.runtime.tracing import means, samples
from stagewise.runtime.tracing.no_randomness import NoRandomness
from stagewise.runtime.tracing.samples import Layout, Sample, Tolerance
from stagewise.runtime.tracing.trace import Blank, Node, Operation, Tracer
from stagewise.values.nested import map_leaves, tensors_in

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_MADE_UP_ROWS = (2, 3)


class Comparison:
    """Compares the traces of rows A (`first`), rows B (`second`) and both together.

    The methods take nodes and operations of `both`, and find their counterparts in the other two traces. Lists with an
    entry for each trace are in that order, so index 2 is for all rows.
    """

    def __init__(self, first: Tracer, second: Tracer, both: Tracer, tolerance: Tolerance) -> None:
        self.traces, self.both, self.tolerance = (first, second, both), both, tolerance
        self._layouts: dict[Node, Layout | None] = {}
        self._generator = torch.Generator().manual_seed(0)

    def nodes(self, node: Node) -> list[Node]:
        """Return the node's counterpart in each trace, or an empty list if a trace lacks it."""
        apart = [trace.nodes[node.key] for trace in self.traces[:2] if node.key in trace.nodes]
        return [*apart, node] if len(apart) == 2 else []

    def operations(self, operation: Operation) -> list[Operation]:
        """Return the operation in each trace, or an empty list unless all have it with equally many tensors."""
        counterparts = [trace.operations.get(operation.site) for trace in self.traces]
        sizes = len(operation.inputs), len(operation.results)
        alike = [op for op in counterparts if op and (len(op.inputs), len(op.results)) == sizes]
        return alike if len(alike) == 3 else []

    def grows(self, node: Node) -> bool:
        """Return whether the node's shape depends on the rows. A selection that is empty in all traces counts."""
        return len({traced.shape for traced in self.nodes(node)}) != 1 or (0 in node.shape and node.origin is not None)

    def layout(self, node: Node) -> Layout | None:
        """Return the layout under which the node's values for A and B join into those for both, or None."""
        if node not in self._layouts:
            sampled = self._samples(node)
            self._layouts[node] = samples.layout_of(*sampled, self.tolerance) if sampled else None
        return self._layouts[node]

    def layout_of_shape(self, node: Node) -> Layout | None:
        """Return the layout that the node's shapes suggest, whatever its values are."""
        nodes = self.nodes(node)
        dim = samples.growing_dim(*(traced.shape for traced in nodes)) if nodes else None
        return None if dim is None else Layout(dim)

    def is_same(self, node: Node) -> bool:
        """Return whether the node has the same values in all three traces."""
        sampled = self._samples(node)
        return sampled is not None and all(samples.same(sample, sampled[2], self.tolerance) for sample in sampled[:2])

    def layout_of_result(self, node: Node, inputs: Mapping[Node, Layout | None], real: bool) -> Layout | None:
        """Return the layout of an operation's result, or None unless the operation treats each row separately.

        `inputs` has the layout of each input that depends on the rows, or None for an input of indices. `real` says
        whether the values that the traces recorded can be compared.
        """
        if real and self.layout(node) is None:
            return None
        tried = self._try_on_made_up_rows(node, inputs, real)
        if tried is None:
            return self.layout(node) if real else self.layout_of_shape(node)
        layout = _layout_of_trial(tried)
        # Rows of zeros and ones are often alike by chance, but cannot be so both before and after B is inverted.
        if layout and not all(source.dtype.is_floating_point for source in inputs):
            inverted = self._try_on_made_up_rows(node, inputs, real, invert_second=True)
            if inverted and _layout_of_trial(inverted) is None:
                return None
        return layout

    def is_sum(self, node: Node, inputs: Mapping[Node, Layout | None], real: bool) -> bool:
        """Return whether the node is a sum over the rows, or a built-in mean.

        See `layout_of_result` for the arguments.
        """
        assert node.origin is not None
        if node.dtype == torch.bool or len(node.origin.results) > 1:
            return False
        if tried := self._try_on_made_up_rows(node, inputs, real):
            # Results of zero prove nothing: a minimum of zeros and ones is zero for any rows, and so adds up too.
            is_conclusive = all(bool(result.any()) for result, _ in tried)
            return is_conclusive and _adds_up(tried, Tolerance.of({tried[2][0].dtype}, _CPU))
        sampled = self._samples(node)
        if not real or sampled is None or sampled[2].whole is None:
            return bool(means.reduction_of(node.origin.function, *node.origin.arguments))  # type: ignore[arg-type]
        recorded = [(sample.whole, op.count) for sample, op in zip(sampled, self.operations(node.origin), strict=True)]
        return _adds_up(recorded, self.tolerance)  # type: ignore[arg-type]

    def is_linear(self, node: Node, inputs: set[Node]) -> bool:
        """Return whether an operation's result is an affine function of these inputs together."""
        operation = node.origin
        assert operation is not None
        if node.dtype == torch.bool:
            return False
        fixed = {
            source: self._real_or_made_up(source, avoid_zeros=source.origin is not None) for source in operation.inputs
        }
        # Each input moves alone, and then all together, along lines that cross zero and miss the origin.
        for scale, moving in itertools.product((1e-6, 1.0, 1e6), [*({source} for source in inputs), inputs]):
            starts = {source: self._made_up(source.shape, torch.float64) * scale for source in operation.inputs}
            moves = {source: (self._made_up(source.shape, torch.float64) + 0.5) * scale for source in operation.inputs}
            results = []
            for step in (-3.0, 0.5, 4.0):
                point = {source: starts[source] for source in inputs}
                point |= {source: starts[source] + step * moves[source] for source in moving}
                result = _run(operation, fixed | point)
                if result is None or not result[operation.results.index(node)].is_floating_point():
                    return False
                results.append(result[operation.results.index(node)])
            # The steps are evenly spaced, so the second difference of an affine function is zero.
            slack = 64 * torch.finfo(results[0].dtype).eps * sum(result.abs() for result in results)
            if not ((results[0] + results[2] - 2 * results[1]).abs() <= slack).all():
                return False
        return True

    def _samples(self, node: Node) -> tuple[Sample, Sample, Sample] | None:
        sampled = [traced.sample for traced in self.nodes(node) if traced.sample]
        return (sampled[0], sampled[1], sampled[2]) if len(sampled) == 3 else None

    def _try_on_made_up_rows(
        self, node: Node, inputs: Mapping[Node, Layout | None], real: bool, invert_second: bool = False
    ) -> list[tuple[Tensor, float | None]] | None:
        """Run the node's operation on made-up rows, apart and together, and return each result with its count.

        Return None if the operation fails on them, or if it is large and the real values are conclusive.
        """
        operation = node.origin
        assert operation is not None
        large = any(math.prod(tensor.shape) > samples.SMALL for tensor in (node, *operation.inputs))
        conclusive = real and not any(source.sample is None or source.sample.is_uniform() for source in inputs)
        if operation.function is None or (large and conclusive):
            return None
        self._generator.manual_seed(0)  # so that `invert_second` changes nothing else
        operations = self.operations(operation)
        values_by_trace: list[dict[Node, Tensor]] = [{}, {}, {}]
        for nodes in zip(*(traced.inputs for traced in operations), strict=True):
            if nodes[2] not in inputs:
                tensors = [self._real_or_made_up(nodes[2], avoid_zeros=False)] * 3
            elif layout := inputs[nodes[2]]:
                tensors = self._made_up_rows(nodes, layout, invert_second)
            else:
                tensors = [self._real_or_made_up(source, avoid_zeros=False) for source in nodes]
            for values, source, tensor in zip(values_by_trace, nodes, tensors, strict=True):
                values.setdefault(source, tensor)
        outcomes = []
        for traced, values in zip(operations, values_by_trace, strict=True):
            results = _run(traced, values)
            if results is None or len(results) != len(operation.results):
                return None
            result = results[operation.results.index(node)]
            if not node.shape and not result.isfinite().all():
                return None
            count = None
            if traced.count is not None:
                count = float(means.count_of(operation.function, *_filled(traced, values)))
            outcomes.append((result, count))
        return outcomes

    def _made_up_rows(self, nodes: tuple[Node, ...], layout: Layout, invert_second: bool) -> list[Tensor]:
        """Return made-up values of one input for rows A, for rows B, and for both joined."""
        shapes = [list(node.shape) for node in nodes[:2]]
        if not all(shape[layout.dim] for shape in shapes):  # an empty selection would show nothing
            for shape, rows in zip(shapes, _MADE_UP_ROWS, strict=True):
                shape[layout.dim] = rows * layout.blocks
        parts = [self._made_up(shape, nodes[2].dtype) for shape in shapes]
        if invert_second and not (parts[1].is_floating_point() or parts[1].is_complex()):
            parts[1] = parts[1].logical_not().to(parts[1].dtype)
        return [*parts, layout.join(parts)]

    def _made_up(self, shape: Any, dtype: torch.dtype) -> Tensor:
        """Return values that most functions accept: numbers between 0 and 1, or else zeros and ones."""
        values = torch.rand(shape, generator=self._generator, dtype=torch.float64, device=_CPU) * 0.8 + 0.1
        if dtype.is_floating_point or dtype.is_complex:
            return values.to(_wide(dtype))
        values.view(-1)[:1] = 1
        return (values > 0.5).to(dtype)

    def _real_or_made_up(self, node: Node, avoid_zeros: bool) -> Tensor:
        """Return the node's real value if that was kept whole and has no NaN, and otherwise a made-up one."""
        whole = node.sample.whole if node.sample else None
        if whole is None or whole.isnan().any():
            return self._made_up(node.shape, node.dtype)
        if avoid_zeros and not whole.any():  # a count of zero would hide what it multiplies
            return torch.ones_like(whole, dtype=_wide(node.dtype))
        return whole.to(_wide(node.dtype))


class Assumption(Comparison):
    """Replaces a `Comparison` for a model that takes only its user's microbatches, so that there is a single trace.

    Every tensor that comes from the batch is assumed to have rows, until an operation reduces it to a scalar.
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
    """Return an operation's arguments with `values` in place of its nodes, for a run on the CPU in float64."""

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
    """Run an operation on other values, and return its tensors, or None if it fails.

    It runs on the CPU, where an index out of range is a harmless error.
    """
    if operation.function is None:
        return None
    args, kwargs = _filled(operation, values)
    tensors = tensors_in((args, kwargs))
    versions = [private.version(tensor) for tensor in tensors]
    try:
        with torch.no_grad(), NoRandomness(lambda: operation.site.line.place != LOSS_FN):
            result = operation.function(*args, **kwargs)
    except Exception as error:  # an operation need not accept made-up values
        logger.debug("%s fails on made-up values: %r", operation.site.line, error)
        return None
    changed = [tensor for tensor, version in zip(tensors, versions, strict=True) if private.version(tensor) != version]
    return [tensor.cpu() for tensor in changed or tensors_in(result)]


def _layout_of_trial(results: list[tuple[Tensor, float | None]]) -> Layout | None:
    """Return the layout under which the results for made-up rows A and B join into that for both, or None."""
    first, second, both = (Sample(result) for result, _ in results)
    return samples.layout_of(first, second, both, Tolerance.of({both.dtype}, _CPU))


def _adds_up(results: list[tuple[Tensor, float | None]], tolerance: Tolerance) -> bool:
    """Return whether the results for A and B add up to that for both. A mean is first multiplied by its count."""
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
