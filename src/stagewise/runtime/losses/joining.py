"""Compute a loss that mixes rows, such as a contrastive one, once for the whole batch.

The microbatches go through the units as ever, and hand over those results that the loss uses. The model's own code
then runs once more, on the whole batch, with the joined results in place of its units. That gives the loss, and a
gradient for each result, from which the microbatches' backwards start.

    microbatch 0   unit a --> unit b --.                          .--> backward
    microbatch 1   unit a --> unit b --+--> join --> loss --> grad +--> backward
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch, own_copy
from stagewise.errors import PipelineError
from stagewise.model.front import Front
from stagewise.model.scope import LOSS_FN, Call, Observer, Scope
from stagewise.model.state.tensors import Tensors
from stagewise.runtime.losses.objective import Objective, Stop
from stagewise.runtime.losses.output import add_main_loss
from stagewise.runtime.losses.sums import OtherPath
from stagewise.runtime.tracing.samples import SAME, Layout
from stagewise.runtime.tracing.trace import Blank, Node, Tracer, ancestors
from stagewise.runtime.tracing.watching import Site
from stagewise.values.nested import leaves, map_leaves, map_tensors, tensors_in

OUTPUT = "the model's output"
"""Stands for a unit where only `loss_fn` needs the whole batch."""

Use = tuple[str, int]
"""A unit, and the position of a tensor in its result."""


@dataclass(frozen=True)
class Join:
    """How a loss that mixes rows is computed, as the probe has found."""

    layouts: dict[str, tuple[Layout | None, ...]]
    """For each unit that runs by microbatch, in order, how to join each tensor of its result, if that can be done.

    Any other unit is a part of the loss, and runs on the whole batch.
    """
    used: frozenset[Use]
    why: str = ""
    weights: tuple[str, ...] = ()
    """The parameters and buffers that the loss uses, and that the last stage must therefore have."""
    row_bytes: int = 0
    """The size of what is joined, for each row."""


class Unjoinable(PipelineError):
    """The microbatches' results do not make up the whole batch's. The argument says why."""


class UsesMore(PipelineError):
    """The loss has taken a path on which it uses results that were not handed over. The argument lists them."""


class Result(NamedTuple):
    """What one unit has returned for one microbatch."""

    outline: Any
    """The result with a `Blank` for each tensor."""
    tensors: dict[int, Tensor]
    """Those that the loss uses, by position."""

    @classmethod
    def of(cls, result: Any, wanted: Callable[[int], bool]) -> "Result":
        def outline(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return Blank(tuple(leaf.shape), leaf.dtype)
            return leaf if isinstance(leaf, int | float | str) else None  # a cache has no meaning for the whole batch

        # Copies, since a later unit may change its input in place.
        tensors = {at: tensor.clone() for at, tensor in enumerate(tensors_in(result)) if wanted(at)}
        return cls(map_leaves(outline, result), tensors)


class JoinObjective(Objective):
    """`whole` is the whole batch, or None if it must be put together from the microbatches."""

    computes_loss = False

    def __init__(self, join: Join, whole: Batch | None, rejoin: Callable[[list[Batch]], Batch]) -> None:
        self.join, self.whole, self.rejoin = join, whole, rejoin
        self.last_unit = None if OUTPUT in join.layouts else list(join.layouts)[-1]

    def observer(self, scope: Scope, last_stage: bool, microbatch: int) -> Observer:
        return _Collecting(scope, self, microbatch)

    def hand_over(self, scope: Scope) -> dict[str, Result]:
        assert isinstance(scope.observer, _Collecting)
        return scope.observer.results

    def can_replay(self, last_stage: bool, microbatch: int) -> bool:
        return False


class _Collecting(Observer):
    def __init__(self, scope: Scope, objective: JoinObjective, microbatch: int) -> None:
        self._scope, self._objective, self._microbatch = scope, objective, microbatch
        self.results: dict[str, Result] = {}

    def end(self, output: Any) -> None:
        if OUTPUT in self._objective.join.layouts:
            self._keep(OUTPUT, output)

    def _keep(self, name: str, result: Any) -> None:
        with private.no_modes():
            self.results[name] = Result.of(result, lambda at: (name, at) in self._objective.join.used)

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        result = run()
        if name in self._objective.join.layouts:
            self._keep(name, result)
        if name == self._objective.last_unit:
            raise Stop
        return result

    def add_loss(self, loss: Tensor) -> bool:
        if self._runs_only_here():  # the probe saw no such term, so the whole batch's run would lack it
            raise OtherPath(self._microbatch)
        return False

    def log_metric(self, value: Tensor | float) -> bool:
        return self._runs_only_here()

    def _runs_only_here(self) -> bool:
        return self._objective.last_unit is None or self._scope.place in self._objective.join.layouts


class WholeRun(Tracer):
    """Runs the model on the whole batch, with the microbatches' joined results in place of its units.

    Results that were not handed over are zeros, and so are the weights that are not `available`. `used` and `weights`
    say afterwards whether the loss has depended on any of those.
    """

    def __init__(
        self, front: Front, scope: Scope, join: Join, parts: Sequence[Mapping[str, Result]], available: Collection[str]
    ) -> None:
        self._tensors = Tensors(front.root)
        super().__init__(scope, self._tensors, sampling=False)
        self._front, self._join, self._parts = front, join, parts
        self._lacking = {id(tensor) for name, tensor in self._tensors.items() if name not in available}
        self.used: set[Use] = set()
        self.weights: set[str] = set()

    def run(self, batch: Batch, rows: int, loss_fn: Any) -> None:
        """Run it on a batch of so many rows. The scope then has the losses and the metrics."""
        scope, self._rows = self.scope, rows
        scope.observer = self
        with scope:
            if OUTPUT in self._join.layouts:
                output = self.run_unit(OUTPUT, None, Call((), {}), lambda: None)
            else:
                scope.watches = True
                output = self._front.run_whole(batch.call(scope.rng_key.device), scope)
            add_main_loss(scope, output, own_copy(batch.target, scope.rng_key.device), loss_fn)
        scope.observer = None
        roots = [*(node for _, node in self.losses), *self.metrics, *(n for read in self.reads for n in read.inputs)]
        roots += [node for name in self.units if name not in self._join.layouts for node in self._inputs_of(name)]
        found = set(ancestors(roots, self._is_joined))
        self.weights |= {node.weight for node in found if node.weight}
        for name in self.units.keys() & self._join.layouts.keys():
            self.used |= {(name, at) for at, node in enumerate(self.units[name]) if node in found}

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        if name in self._join.layouts:
            return super().run_unit(name, layer, call, lambda: self._joined(name))
        if name != LOSS_FN:
            self.weights.update(self._tensors.within(layer))
        return super().run_unit(name, layer, call, run)

    def apply(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lacking, device = self._lacking, self.scope.rng_key.device  # the trace keeps the function, so that lacks `self`

        def zeros_if_lacking(tensor: Tensor) -> Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device) if id(tensor) in lacking else tensor

        def without_lacking(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(zeros_if_lacking, (args, kwargs))
            return function(*args, **kwargs)

        return super().apply(site, without_lacking, *args, **kwargs)

    def _inputs_of(self, unit: str) -> list[Node]:
        return next(operation.inputs for operation in self.operations.values() if operation.unit == unit)

    def _is_joined(self, node: Node) -> bool:
        return node.origin is not None and node.origin.unit in self._join.layouts

    def _joined(self, name: str) -> Any:
        results = [part[name] for part in self._parts if name in part]
        if not results:
            raise Unjoinable(f"the whole batch comes to {name}, which no microbatch did")
        blanks = [[leaf for _, leaf in leaves(result.outline) if isinstance(leaf, Blank)] for result in results]
        if {len(own) for own in blanks} != {len(self._join.layouts[name])}:
            raise Unjoinable(f"{name} returns other tensors for some microbatches")
        tensors = []
        for at, layout in enumerate(self._join.layouts[name]):
            if (name, at) in self._join.used:
                tensors.append(self._concatenated(name, layout, [result.tensors[at] for result in results]))
                continue
            shape = list(blanks[0][at].shape)
            if layout and layout != SAME:
                shape[layout.dim] = sum(own[at].shape[layout.dim] for own in blanks)
            tensors.append(torch.zeros(shape, dtype=blanks[0][at].dtype, device=self.scope.rng_key.device))
        remaining = iter(tensors)
        return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Blank) else leaf, results[0].outline)

    def _concatenated(self, name: str, layout: Layout | None, tensors: list[Tensor]) -> Tensor:
        if layout is None or layout == SAME:
            return tensors[0].clone()
        if len(tensors) < len(self._parts):
            raise Unjoinable(f"{name} runs for only some of the microbatches")
        # The number of blocks may be a length, which need not be the probe's.
        if layout.blocks > 1 and sum(tensor.shape[layout.dim] for tensor in tensors) != layout.blocks * self._rows:
            raise Unjoinable(f"{name} returns its rows interleaved")
        try:
            return layout.join(tensors)
        except (RuntimeError, IndexError):
            shapes = [list(tensor.shape) for tensor in tensors]
            raise Unjoinable(f"{name} has the shapes {shapes} in the microbatches") from None
