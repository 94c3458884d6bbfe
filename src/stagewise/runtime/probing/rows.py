"""Run rows A, rows B and both together, and see whether the model's layers keep the rows apart."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.batch.readings import Reading
from stagewise.batch.rows import Rows
from stagewise.runtime.probing.comparison import Comparison
from stagewise.runtime.probing.forwards import Forward, Forwards, numbers_of
from stagewise.runtime.tracing import samples
from stagewise.runtime.tracing.samples import Layout, Tolerance
from stagewise.runtime.tracing.trace import Node, Tracer, ancestors
from stagewise.runtime.tracing.watching import Site
from stagewise.values.nested import map_tensors, tensors_in

MOST_ROWS = 128
"""That a probe runs together."""


class LayersMix(Exception):
    """Under this reading, the model's layers do not give a row what the whole batch would. The message says where."""


class Experiment:
    """The three forwards. `sizes` are the rows in A and in B, which are taken from `among`.

    With `more`, B also takes as many of the other rows as are cheap, since code may go by their number.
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
        self._forwards, self.rows, self.reading = forwards, rows, reading
        self._take(sizes, _spread(among, sum(sizes)))
        first = self._run_first()
        count = min(len(among), _affordable(first, sizes[0]))
        if math.gcd(count, sizes[0]) > 1:  # or a model that takes its rows in pairs or threes would not show that
            count -= 1
        if more and self._is_as_given and not first.error and count > sum(sizes):
            own = self._indices[: sizes[0]]
            others = _spread([index for index in among if index not in own], count - len(own))
            self._take((len(own), len(others)), own + others)
        together = forwards.run(self.batches[2])
        if together.error and forwards.rank.options.precision and not forwards.mixed:
            forwards.mixed = True
            first, together = self._run_first(), forwards.run(self.batches[2])
        self._adopt([first, forwards.run(self.batches[1]), together])

    def _take(self, sizes: tuple[int, int], indices: list[int]) -> None:
        self._sizes, self._indices = sizes, indices
        given = self.rows.take(indices)
        both = _made_distinct(self.rows, indices, given)
        self._is_as_given = both is given
        self.batches = [*Rows(both, self.reading, self._forwards.rank.model.front.root).cut_to(sizes), both]

    def _run_first(self) -> Forward:
        """Run A twice on one copy of the model, which shows whether that keeps state."""
        with self._forwards.copy() as copy:
            self._before = numbers_of(copy.front)
            first = self._forwards.run_on(copy, self.batches[0])
            self._repeated = first if first.error else self._forwards.run_on(copy, self.batches[0])
        return first

    def again(self, into_units: bool, reads: Mapping[Site, Any] | None = None) -> None:
        """Trace once more: into the units, or with the answers that all rows give to the code's `reads`."""
        found = [self._forwards.run(batch, into_units, reads) for batch in self.batches[:2]]
        self._adopt([*found, self.together if reads else self._forwards.run(self.batches[2], into_units)])

    def failed_in_unit(self) -> bool:
        return any(forward.failed_in_unit for forward in self.forwards)

    def state(self) -> str:
        """Say what makes a forward depend on the other microbatches by design: batch norm, or state that it keeps."""
        if self.together.batch_norm:
            return f"{self.together.batch_norm} has batch norm in train mode"
        if self.together.adds_gradient:
            return f"unit {self.together.adds_gradient} adds a gradient of its own in backward"
        if self.error:
            return ""
        if unit := self._mixes_in_backward():
            return f"unit {unit} mixes the rows' gradients in backward"
        for name in self.together.state:
            if self._is_state(name):
                return f"{name} changes with each forward"
        for unit, results in self.first.trace.units.items():
            if not self._agree(results, self._repeated.trace.units.get(unit, [])):
                return f"unit {unit} keeps state from one forward to the next"
        if not self._agree(_ends(self.first.trace), _ends(self._repeated.trace)):
            return "the model keeps state from one forward to the next"
        return ""

    def mixes_by_state(self) -> bool:
        """Return whether the first unit that mixes rows keeps state, as a hand-written batch norm does."""
        rank, mixing = self._forwards.rank, []
        for operation in self.together.trace.operations.values():
            if operation.unit and any(map(self._is_mixed, operation.results)):
                mixing.append(operation.unit)
        if not mixing or self._forwards.loss_alone:
            return False
        names = rank.model.tensors.within(rank.model.front.layer(mixing[0]))
        if any(name in self.together.state and self._is_state(name) for name in names):
            return True
        results = [forward.trace.units.get(mixing[0], []) for forward in (self.first, self._repeated)]
        return not self._agree(*results)

    def check_apart(self, roots: list[Node]) -> None:
        """Raise `LayersMix` unless the units' results that the roots are computed from keep the rows apart."""
        comparison, results = self.comparison, {node for own in self.together.trace.units.values() for node in own}
        for node in ancestors(roots, lambda node: node in results and comparison.grows(node)):
            if node in results and comparison.grows(node) and comparison.layout(node) is None:
                raise LayersMix(self.culprit())

    def repeats_work(self) -> bool:
        """Return whether a unit works on arguments that go whole to every microbatch, as CLIP's other tower would."""
        for operation in self.together.trace.operations.values():
            whole = not any(map(self.comparison.grows, (*operation.inputs, *operation.results)))
            if operation.unit and whole and any(node.path and node.shape for node in operation.inputs):
                return True
        return False

    def culprit(self) -> str:
        """Say where the rows first come out otherwise together than apart."""
        comparison = self.comparison
        for operation in self.together.trace.operations.values():
            if operation.unit and any(map(self._is_mixed, operation.results)):
                before = [node for node in operation.inputs if node.derived and comparison.nodes(node)]
                if any(map(self._is_mixed, before)):
                    return f"the code before unit {operation.unit} mixes the rows of the batch"
                return f"unit {operation.unit} mixes the rows of the batch"
        return self.error or "the model's forward mixes the rows of the batch"

    def ignores_other_rows(self) -> bool:
        """Return whether the other rows stay as they are when one is exchanged.

        It shows less than the comparison does, but it holds for a model whose draws cannot be held still.
        """
        at, indices = self._sizes[0], list(self._indices)
        indices[at] = (indices[at] + 1) % self.rows.count
        other = self._forwards.run(self.rows.take(indices)).trace
        for unit, results in self.together.trace.units.items():
            for node, twin in zip(results[:1], other.units.get(unit, ()), strict=False):
                layout = self.comparison.layout_of_shape(node)
                if layout and node.sample and twin.sample and node.shape[layout.dim] == len(indices):
                    kept = [row for row in range(len(indices)) if row != at]
                    lines = [sample.lines(layout.dim)[kept] for sample in (node.sample, twin.sample)]
                    if not self.comparison.tolerance.close(*lines):
                        return False
        return True

    def layouts(self, tensors: list[list[Node]], by_shape: bool) -> tuple[Layout | None, ...] | None:
        """Return how to join each tensor of a result, given its nodes in each trace. `SAME` is for a constant."""
        if len(set(map(len, tensors))) > 1:
            return None
        found = []
        for nodes in zip(*tensors, strict=True):
            first, second, both = (node.sample for node in nodes)
            layout = None
            if first and second and both:
                layout = next(samples.layouts(first, second, both, self.comparison.tolerance), None)
                dim = samples.growing_dim(first.shape, second.shape, both.shape)
                if layout is None and by_shape and dim is not None:
                    layout = Layout(dim)
                if all(samples.same(other, both, self.comparison.tolerance) for other in (first, second)):
                    layout = samples.SAME
            found.append(layout)
        return tuple(found)

    def _adopt(self, forwards: list[Forward]) -> None:
        self.forwards, self.first, self.together = forwards, forwards[0], forwards[2]
        self.error = next((forward.error for forward in forwards if forward.error), "")
        first, second, both = (forward.trace for forward in forwards)
        self.comparison = Comparison(first, second, both, tolerance_of(self._forwards, self.together))

    def _mixes_in_backward(self) -> str:
        """Return the first unit that keeps the rows apart in its forward only, as a hook that normalises does."""
        comparison = self.comparison
        if comparison.tolerance.relative > 1e-2:  # in 16 bits, rounding would pass for that
            return ""
        tolerance = Tolerance(30 * comparison.tolerance.relative, 0.1)
        for unit, results in self.together.trace.units.items():
            found = [forward.gradients.get(unit, {}) for forward in self.forwards]
            if not all(comparison.layout(node) for node in results if node.dtype.is_floating_point):
                continue
            for key in found[0].keys() & found[1].keys() & found[2].keys():
                first, second, both = (own[key] for own in found)
                if first.shape != second.shape or first.shape != both.shape:
                    adds_up = next(samples.layouts(first, second, both, tolerance), None) is not None
                elif first.whole is None or second.whole is None or both.whole is None:
                    continue
                else:
                    error = (first.whole + second.whole - both.whole).norm()
                    adds_up = not error > tolerance.relative * (first.whole.norm() + second.whole.norm()) + 1e-5
                if not adds_up:
                    return unit
        return ""

    def _is_mixed(self, node: Node) -> bool:
        return self.comparison.grows(node) and self.comparison.layout(node) is None

    def _agree(self, nodes: list[Node], others: list[Node]) -> bool:
        pairs = [(a.sample, b.sample) for a, b in zip(nodes, others, strict=False)]
        return len(nodes) == len(others) and all(
            samples.same(a, b, self.comparison.tolerance) for a, b in pairs if a and b
        )

    def _is_state(self, name: str) -> bool:
        """Return whether a buffer or a number would end up otherwise after several microbatches than after one."""
        rank = self._forwards.rank
        is_buffer = name in rank.model.tensors
        values = [forward.state.get(name) for forward in (*self.forwards, self._repeated)]
        if not is_buffer and repr(values[3]) == repr(values[0]):  # it may be NaN
            return False
        start = self._forwards.borrow(name) if name in rank.model.param_placement.holders else self._before.get(name, 0)
        start, *ends = (torch.as_tensor(start if own is None else own).cpu().double() for own in (start, *values))
        if len({tensor.shape for tensor in (start, *ends)}) == 1:
            first, second, both, twice = (end - start for end in ends)
            close = functools.partial(torch.allclose, rtol=1e-3, atol=1e-3 * float(both.abs().mean().nan_to_num()))
            if first.any() and close(first + second, both) and close(2 * first, twice):
                return False  # it counts rows
        saved = is_buffer and name in _saved_buffers(rank.model.front.root)
        return saved or not (ends[0].shape == ends[3].shape and torch.equal(ends[0], ends[3]))


def tolerance_of(forwards: Forwards, forward: Forward) -> Tolerance:
    weights = {parameter.dtype for parameter in forwards.rank.model.tensors.parameters.values()}
    return Tolerance.of(weights | forward.trace.dtypes, forwards.rank.context.device)


def _ends(trace: Tracer) -> list[Node]:
    return [*trace.outputs, *(node for _, node in trace.losses)]


def _saved_buffers(root: torch.nn.Module) -> set[str]:
    modules = root.named_modules()
    return {f"{path}.{key}".lstrip(".") for path, module in modules for key in private.persistent_buffers(module)}


def _spread(among: Sequence[int], count: int) -> list[int]:
    """Return that many of the rows, evenly spaced, or repeated if there are too few."""
    if len(among) < count:
        return [among[at % len(among)] for at in range(count)]
    return [among[at * len(among) // count] for at in range(count)]


def _affordable(forward: Forward, rows: int) -> int:
    """Return for how many rows no traced tensor would be large, given a forward on some."""
    largest = max((math.prod(node.shape) for node in forward.trace.nodes.values() if not node.weight), default=0)
    return min(MOST_ROWS, samples.SMALL * rows // max(largest, 1))


def _made_distinct(rows: Rows, indices: list[int], batch: Batch) -> Batch:
    """Return the batch of those rows. If they are all alike in the first input, as in a dummy one, vary them there."""
    firsts = [tensors_in(rows.take([index])[:2])[:1] for index in indices[:5]]
    if not all(firsts) or firsts[0][0].layout != torch.strided:
        return batch
    if not all(torch.equal(first, firsts[0][0]) for (first,) in firsts):
        return batch
    main = tensors_in(batch[:2])[0]
    if main.shape == firsts[0][0].shape:  # it is not cut
        return batch
    noise = torch.rand(main.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(main.device)
    if main.is_floating_point():
        varied = main.detach() + noise.to(main.dtype) / 8
    elif main.dtype == torch.int64 and bool((main == main.flatten()[:1]).all()):
        varied = (main - (noise > 0.5).long()).abs()
    else:
        varied = main.gather(-1, noise.argsort(-1))

    def replaced(tensor: Tensor) -> Tensor:
        return varied if tensor is main else tensor

    return batch._replace(args=map_tensors(replaced, batch.args), kwargs=map_tensors(replaced, batch.kwargs))
