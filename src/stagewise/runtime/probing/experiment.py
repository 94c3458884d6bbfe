"""Run some rows A, other rows B, and both together, and see whether the model keeps the rows apart.

A        a0 a1            --> model --> A'
B              b0 b1 b2   --> model --> B'
both     a0 a1 b0 b1 b2   --> model --> A' and B' joined, unless the model mixes rows
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.batch.cuts import Reading
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.private import bitsandbytes
from stagewise.runtime.probing.comparison import Comparison
from stagewise.runtime.probing.forwards import Forward, Forwards, numbers_of
from stagewise.runtime.tracing import samples
from stagewise.runtime.tracing.samples import Layout, Tolerance
from stagewise.runtime.tracing.trace import Node, Operation, Tracer, ancestors
from stagewise.runtime.tracing.watching import Site
from stagewise.values.nested import map_tensors, tensors_in

MOST_ROWS = 128
"""The most rows that the probe runs together."""


class LayersMix(Exception):
    """Under this reading, the model's layers do not give a row what the whole batch would. The message says where."""


class Experiment:
    """Runs the three forwards, and answers questions about them.

    `sizes` are the numbers of rows in A and in B, which are taken from the indices `among`. With `more`, B also takes
    as many of the other rows as are cheap, since the model's code may depend on their number.

    Attributes:
        batches: The batches of A, of B, and of both.
        forwards: The forward of each of those batches. The last one is also `together`.
        comparison: The comparison of the forwards' traces.
        error: The error of the first forward that has failed, or the empty string.
        failed_in_unit: Whether any forward has failed within a unit.
    """

    def __init__(
        self,
        forwards: Forwards,
        rows: Rows,
        reading: Reading,
        sizes: tuple[int, int],
        among: Sequence[int],
        more: bool = False,
    ) -> None:
        self._runner, self._model, self.rows, self.reading = forwards, forwards.model, rows, reading
        self._size_a = sizes[0]
        are_real_rows = self._choose_rows(_evenly_spaced(among, sum(sizes)))
        first = self._run_a_twice()
        count = min(len(among), _affordable(first, self._size_a))
        if math.gcd(count, self._size_a) > 1:  # or a model that takes its rows in pairs or threes would not show that
            count -= 1
        if more and are_real_rows and not first.error and count > sum(sizes):
            rows_a = self._indices[: self._size_a]
            rows_b = _evenly_spaced([index for index in among if index not in rows_a], count - self._size_a)
            self._choose_rows(rows_a + rows_b)
        together = forwards.run(self.batches[2])
        if together.error and self._model.options.precision and not forwards.autocast:  # the model may need autocast
            forwards.autocast = True
            first, together = self._run_a_twice(), forwards.run(self.batches[2])
        self._compare(first, forwards.run(self.batches[1]), together)

    def retrace(self, into_units: bool, reads: Mapping[Site, Any] | None = None) -> None:
        """Trace the forwards again: into the units too, or with the values for all rows as the answers to `reads`."""
        first, second = (self._runner.run(batch, into_units, reads) for batch in self.batches[:2])
        self._compare(first, second, self.together if reads else self._runner.run(self.batches[2], into_units))

    def state(self) -> str:
        """Say what makes a microbatch depend on the others by design, such as batch norm or state, if anything does."""
        trace, first, repeated = self.together.trace, self.forwards[0].trace, self._repeated.trace
        if trace.batch_norm:
            return f"{trace.batch_norm} has batch norm in train mode"
        if layer := self._layer_seeking_outliers():
            return f"the 8-bit layer {layer} looks for outliers among all its rows, unless llm_int8_threshold=0"
        if trace.adds_gradient:
            return f"unit {trace.adds_gradient} adds a gradient of its own in backward"
        if self.error:
            return ""
        if unit := self._unit_mixing_in_backward():
            return f"unit {unit} mixes the rows' gradients in backward"
        for name in self.together.state:
            if self._is_state(name):
                return f"{name} changes with each forward"
        for unit, results in first.units.items():
            if not self._agree(results, repeated.units.get(unit, [])):
                return f"unit {unit} keeps state from one forward to the next"
        if not self._agree(_final_nodes(first), _final_nodes(repeated)):
            return "the model keeps state from one forward to the next"
        return ""

    def is_mixed(self, node: Node) -> bool:
        """Return whether a tensor has rows, but is not the tensors for A and for B joined."""
        return self.comparison.grows(node) and self.comparison.layout(node) is None

    def mixes_by_state(self) -> bool:
        """Return whether the first unit that mixes rows keeps state, as a hand-written batch norm does."""
        call = self._first_mixing_call()
        if call is None or self._runner.loss_alone:
            return False
        if self._layer_seeking_outliers():
            return True
        names = self._model.tensors.within(self._model.front.layer(call.unit))
        if any(name in self.together.state and self._is_state(name) for name in names):
            return True
        first, repeated = (forward.trace.units.get(call.unit, []) for forward in (self.forwards[0], self._repeated))
        return not self._agree(first, repeated)

    def check_apart(self) -> None:
        """Raise `LayersMix` if the output or the loss is computed from a unit's result in which the rows are mixed."""
        trace = self.together.trace
        results = {node for nodes in trace.units.values() for node in nodes}
        roots = _final_nodes(trace) or list(trace.units.values())[-1]
        for node in ancestors(roots, lambda node: node in results and self.comparison.grows(node)):
            if node in results and self.is_mixed(node):
                raise LayersMix(self.culprit())

    def repeats_work(self) -> bool:
        """Return whether a unit works on arguments that go whole to every microbatch, as CLIP's other tower would."""
        for operation in self.together.trace.operations.values():
            has_rows = any(map(self.comparison.grows, (*operation.inputs, *operation.results)))
            if operation.unit and not has_rows and any(node.path and node.shape for node in operation.inputs):
                return True
        return False

    def culprit(self) -> str:
        """Say where the rows first come out differently together than apart."""
        call = self._first_mixing_call()
        if call is None:
            return self.error or "the model's forward mixes the rows of the batch"
        if any(node.derived and self.comparison.nodes(node) and self.is_mixed(node) for node in call.inputs):
            return f"the code before unit {call.unit} mixes the rows of the batch"
        return f"unit {call.unit} mixes the rows of the batch"

    def ignores_other_rows(self) -> bool:
        """Return whether the other rows' results stay the same when one row is exchanged.

        That shows less than the comparison does, but it also works for a model whose draws cannot be made constant.
        """
        indices = list(self._indices)
        indices[self._size_a] = (indices[self._size_a] + 1) % self.rows.count
        kept = [row for row in range(len(indices)) if row != self._size_a]
        changed = self._runner.run(self.rows.take(indices)).trace
        for unit, results in self.together.trace.units.items():
            for node, twin in zip(results[:1], changed.units.get(unit, ()), strict=False):
                layout = self.comparison.layout_of_shape(node)
                if layout and node.sample and twin.sample and node.shape[layout.dim] == len(indices):
                    lines = [sample.lines(layout.dim)[kept] for sample in (node.sample, twin.sample)]
                    if not self.comparison.tolerance.close(*lines):
                        return False
        return True

    def layouts(self, nodes_by_trace: list[list[Node]], by_shape: bool) -> tuple[Layout | None, ...] | None:
        """Return how to join each tensor of a result, or None if the traces disagree on the number of its tensors.

        A constant has the layout `SAME`, and a tensor that cannot be joined has None. With `by_shape`, it is enough
        that the shapes add up, even if the values do not.
        """
        if len(set(map(len, nodes_by_trace))) > 1:
            return None
        tolerance = self.comparison.tolerance

        def layout_of(*nodes: Node) -> Layout | None:
            first, second, both = (node.sample for node in nodes)
            if not (first and second and both):
                return None
            if samples.same(first, both, tolerance) and samples.same(second, both, tolerance):
                return samples.SAME
            dim = samples.growing_dim(first.shape, second.shape, both.shape)
            fallback = Layout(dim) if by_shape and dim is not None else None
            return samples.layout_of(first, second, both, tolerance) or fallback

        return tuple(map(layout_of, *nodes_by_trace))

    def _choose_rows(self, indices: list[int]) -> bool:
        """Make `batches` from these rows, A's first. Return False if the rows were all alike and had to be varied."""
        self._indices = indices
        real = self.rows.take(indices)
        both = _varied_if_alike(self.rows, indices, real)
        sizes = self._size_a, len(indices) - self._size_a
        self.batches = [*Rows(both, self.reading, self._model.front.root).cut_to(sizes), both]
        return both is real

    def _run_a_twice(self) -> Forward:
        """Run A twice on one copy of the model, which shows whether the model keeps state. Return the first forward."""
        with self._runner.survey() as survey:
            self._initial_numbers = numbers_of(survey.front)
            first = self._runner.run_on(survey, self.batches[0])
            self._repeated = first if first.error else self._runner.run_on(survey.again(), self.batches[0])
        return first

    def _compare(self, first: Forward, second: Forward, together: Forward) -> None:
        self.forwards, self.together = [first, second, together], together
        self.error = first.error or second.error or together.error
        self.failed_in_unit = any(forward.failed_in_unit for forward in self.forwards)
        self.comparison = Comparison(first.trace, second.trace, together.trace, tolerance_of(self._runner, together))

    def _first_mixing_call(self) -> Operation | None:
        """Return the first call of a unit in whose result the rows are mixed."""
        calls = (operation for operation in self.together.trace.operations.values() if operation.unit)
        return next((call for call in calls if any(map(self.is_mixed, call.results))), None)

    def _layer_seeking_outliers(self) -> str:
        """Return an 8-bit layer whose rounding depends on the other rows. The probe's few may have no outlier."""
        modules = () if self._runner.loss_alone else self._model.front.root.named_modules()
        return next((name for name, module in modules if bitsandbytes.seeks_outliers(module)), "")

    def _unit_mixing_in_backward(self) -> str:
        """Return the first unit that keeps the rows apart only in forward, as one that normalises its gradient does."""
        if self.comparison.tolerance.relative > 1e-2:  # in 16 bits, rounding would look like mixing
            return ""
        tolerance = Tolerance(30 * self.comparison.tolerance.relative, 0.1)
        for unit, results in self.together.trace.units.items():
            if not all(self.comparison.layout(node) for node in results if node.dtype.is_floating_point):
                continue
            gradients = [(forward.trace.gradients or {}).get(unit, {}) for forward in self.forwards]
            for key in gradients[0].keys() & gradients[1].keys() & gradients[2].keys():
                first, second, both = (by_key[key] for by_key in gradients)
                if first.shape != second.shape or first.shape != both.shape:  # an input's gradients must join
                    if samples.layout_of(first, second, both, tolerance) is None:
                        return unit
                elif first.whole is not None and second.whole is not None and both.whole is not None:
                    error = (first.whole + second.whole - both.whole).norm()  # a weight's gradients must add up
                    if error > tolerance.relative * (first.whole.norm() + second.whole.norm()) + 1e-5:
                        return unit
        return ""

    def _agree(self, nodes: list[Node], others: list[Node]) -> bool:
        """Return whether two lists of tensors have the same values, as far as those were sampled."""
        pairs = [(a.sample, b.sample) for a, b in zip(nodes, others, strict=False)]
        return len(nodes) == len(others) and all(
            samples.same(a, b, self.comparison.tolerance) for a, b in pairs if a and b
        )

    def _is_state(self, name: str) -> bool:
        """Return whether a tensor or a number would end up differently after several microbatches than after one."""
        if name in self._model.tensors.parameters:
            return not self._only_constrains(name)
        is_buffer = name in self._model.tensors
        values = [forward.state.get(name) for forward in (*self.forwards, self._repeated)]  # A, B, both, A twice
        if not is_buffer and repr(values[3]) == repr(values[0]):  # compare as text, since it may be NaN
            return False
        has_holder = name in self._model.param_placement.holders
        start = self._runner.borrow(name) if has_holder else self._initial_numbers.get(name, 0)
        filled = [start if value is None else value for value in (start, *values)]
        start, *ends = (torch.as_tensor(value, device="cpu").double() for value in filled)
        if len({tensor.shape for tensor in (start, *ends)}) == 1:
            first, second, both, twice = (end - start for end in ends)
            close = functools.partial(torch.allclose, rtol=1e-3, atol=1e-3 * float(both.abs().mean().nan_to_num()))
            if first.any() and close(first + second, both) and close(2 * first, twice):
                return False  # it is a sum over the rows, which does not depend on the cut
        is_saved = is_buffer and name in private.persistent_buffers(self._model.front.root)
        return is_saved or not (ends[0].shape == ends[3].shape and torch.equal(ends[0], ends[3]))

    def _only_constrains(self, name: str) -> bool:
        """Return whether the writes to a parameter only enforce a constraint, as a clamp or `max_norm` does.

        An element then gets the same value from every forward that changes it, and keeps that in the next one.
        """
        start = self._runner.borrow_perturbed(name)
        first, second, both, twice = (forward.state.get(name, start) for forward in (*self.forwards, self._repeated))
        if any(end.shape != start.shape for end in (first, second, both, twice)):
            return False
        close = functools.partial(torch.allclose, rtol=1e-6, atol=0, equal_nan=True)
        first_then_second = torch.where(second == start, first, second).to(both)
        second_then_first = torch.where(first == start, second, first).to(both)
        return close(first_then_second, both) and close(second_then_first, both) and close(twice.to(first), first)

    def note_written_parameters(self) -> None:
        """Tell the model which parameters are state. With replicas, refuse those, since only buffers are merged."""
        model = self._model
        if self.error:
            return
        for name in sorted(self.together.state.keys() & model.tensors.parameters):
            if self._only_constrains(name):
                model.constrained.add(name)
            elif model.context.dp_size == 1:
                model.tensors.rewritten.add(name)
            else:
                raise ConfigError(
                    f"The parameter {name} changes with each forward, so each replica would have other weights. "
                    "Make that update between steps, with on_ranks, or use one replica."
                )


def tolerance_of(forwards: Forwards, forward: Forward) -> Tolerance:
    """Return the tolerance for the narrowest float among the model's parameters and this forward's tensors."""
    dtypes = {parameter.dtype for parameter in forwards.model.tensors.parameters.values()}
    dtypes |= {node.dtype for node in forward.trace.nodes.values() if node.derived and not node.weight}
    return Tolerance.of(dtypes, forwards.model.context.device)


def _final_nodes(trace: Tracer) -> list[Node]:
    """Return the tensors of the output and the terms of the loss."""
    return [*trace.outputs, *(node for _, node in trace.losses)]


def _evenly_spaced(among: Sequence[int], count: int) -> list[int]:
    """Return `count` of the indices, evenly spaced, or repeated if there are too few."""
    if len(among) < count:
        return [among[i % len(among)] for i in range(count)]
    return [among[i * len(among) // count] for i in range(count)]


def _affordable(forward: Forward, rows: int) -> int:
    """Return the most rows for which no traced tensor would be large, given a forward on `rows` rows."""
    largest = max((math.prod(node.shape) for node in forward.trace.nodes.values() if not node.weight), default=0)
    return min(MOST_ROWS, samples.SMALL * rows // max(largest, 1))


def _varied_if_alike(rows: Rows, indices: list[int], batch: Batch) -> Batch:
    """Return `batch`, which has these rows. If they are equal in its first tensor, as in a dummy batch, vary that."""
    heads = [tensors_in(rows.take([index])[:2])[:1] for index in indices[:5]]
    if not all(heads) or heads[0][0].layout != torch.strided:
        return batch
    main, first_row = tensors_in(batch[:2])[0], heads[0][0]
    is_cut = main.shape != first_row.shape
    if not (is_cut and all(torch.equal(row, first_row) for (row,) in heads)):
        return batch
    noise = torch.rand(main.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(main.device)
    if main.is_floating_point():
        varied = main.detach() + noise.to(main.dtype) / 8
    elif main.dtype == torch.int64 and bool((main == main.flatten()[:1]).all()):  # a single token id
        varied = (main - (noise > 0.5).long()).abs()
    else:  # shuffle each row, which keeps the values valid
        varied = main.gather(-1, noise.argsort(-1))
    args, kwargs = map_tensors(lambda tensor: varied if tensor is main else tensor, (batch.args, batch.kwargs))
    return batch._replace(args=args, kwargs=kwargs)
