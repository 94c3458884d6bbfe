"""Compute a loss that mixes rows, such as a contrastive one, once for the whole batch.

The microbatches go through the units as usual, and hand over the results that the loss uses. The model's own code
then runs once more, on the whole batch, with the joined results in place of its units. That gives the loss, and a
gradient for each result, from which the microbatches' backwards start.

    microbatch 0   unit a --> unit b --.                          .--> backward
    microbatch 1   unit a --> unit b --+--> join --> loss --> grad +--> backward
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch, copy_to_device
from stagewise.errors import PipelineError
from stagewise.model import randomness
from stagewise.model.front import FrontEnd
from stagewise.model.scope import LOSS_FN, Call, Observer, Scope
from stagewise.model.state.tensors import Tensors
from stagewise.runtime.losses.objective import Objective, StopForward
from stagewise.runtime.losses.output import add_main_loss
from stagewise.runtime.losses.sums import UnprobedPath
from stagewise.runtime.tracing.samples import SAME, Layout
from stagewise.runtime.tracing.trace import Blank, Node, Tracer, ancestors
from stagewise.runtime.tracing.watching import Site
from stagewise.values import mutable
from stagewise.values.nested import leaves, map_leaves, map_tensors, tensors_in

OUTPUT = "the model's output"
"""The name that replaces a unit's if only `loss_fn` needs the whole batch, so that the model's output is joined."""

Use = tuple[str, int]
"""A unit, and the position of a tensor in its result."""


@dataclass(frozen=True)
class Join:
    """The probe's recipe for computing a loss that mixes rows."""

    layouts: dict[str, tuple[Layout | None, ...]]
    """For each unit that runs by microbatch, in order, the layout of each tensor of its result.

    The layout is None for a tensor that cannot be joined. A unit that is not listed is a part of the loss, and runs on
    the whole batch.
    """
    used: frozenset[Use]
    """The tensors that the microbatches hand over."""
    why: str = ""
    """Why the loss needs the whole batch, for messages."""
    weights: tuple[str, ...] = ()
    """The parameters and buffers that the loss uses, and that the last stage must therefore have."""
    row_bytes: int = 0
    """The bytes of joined results for each row."""


class Unjoinable(PipelineError):
    """The microbatches' results cannot be joined into the whole batch's. The exception's argument says why."""


class NeedsMoreResults(PipelineError):
    """The loss has taken a path that uses results that were not handed over. The exception's argument lists them."""


class Result(NamedTuple):
    """What one unit has returned for one microbatch."""

    outline: Any
    """The result with a `Blank` for each tensor."""
    tensors: dict[int, Tensor]
    """The tensors that the loss uses, by their position in the result."""

    @classmethod
    def of(cls, result: Any, wanted: Callable[[int], bool]) -> "Result":
        """Outline a unit's result, and copy the tensors at the positions for which `wanted` is true."""

        def outline(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return Blank(tuple(leaf.shape), leaf.dtype)
            return leaf if isinstance(leaf, int | float | str) else None  # a cache has no meaning for the whole batch

        # Copy the tensors, since a later unit may change its input in place.
        tensors = {index: tensor.clone() for index, tensor in enumerate(tensors_in(result)) if wanted(index)}
        return cls(map_leaves(outline, result), tensors)


class JoinObjective(Objective):
    """Makes each microbatch hand over the results that the loss uses, in place of computing a loss.

    `whole` is the whole batch. If it is None, `rejoin` must put it together from the microbatches.
    """

    computes_loss = False

    def __init__(self, join: Join, whole: Batch | None, rejoin: Callable[[list[Batch]], Batch]) -> None:
        self.join, self.whole, self.rejoin = join, whole, rejoin
        self.last_unit = None if OUTPUT in join.layouts else list(join.layouts)[-1]

    def observer(self, scope: Scope, last_stage: bool, microbatch: int) -> Observer:
        return _ResultCollector(scope, self, microbatch)

    def hand_over(self, scope: Scope) -> dict[str, Result]:
        assert isinstance(scope.observer, _ResultCollector)
        return scope.observer.results

    def can_replay(self, last_stage: bool, microbatch: int) -> bool:
        return False


class _ResultCollector(Observer):
    """Keeps the results of one microbatch that the loss uses, and stops the forward after the last."""

    def __init__(self, scope: Scope, objective: JoinObjective, microbatch: int) -> None:
        self._scope, self._objective, self._microbatch = scope, objective, microbatch
        self.results: dict[str, Result] = {}

    def end(self, output: Any) -> None:
        if OUTPUT in self._objective.join.layouts:
            self._keep(OUTPUT, output)

    def _keep(self, name: str, result: Any) -> None:
        with private.no_modes():
            self.results[name] = Result.of(result, lambda index: (name, index) in self._objective.join.used)

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        result = run()
        if name in self._objective.join.layouts:
            self._keep(name, result)
        if name == self._objective.last_unit:
            raise StopForward
        return result

    def add_loss(self, loss: Tensor) -> bool:
        if self._runs_only_here():  # the probe saw no such term, so `WholeRun` would leave it out
            raise UnprobedPath(self._microbatch)
        return False

    def log_metric(self, value: Tensor | float) -> bool:
        return self._runs_only_here()

    def _runs_only_here(self) -> bool:
        """Return whether the current code runs only by microbatch, and not again in `WholeRun`."""
        return self._objective.last_unit is None or self._scope.place in self._objective.join.layouts


class WholeRun(Tracer):
    """Runs the model on the whole batch, with the microbatches' joined results in place of its units.

    Zeros stand in for results that were not handed over, and for weights that are not `available`. Afterwards, `used`
    and `weights` list the results and the weights that the loss depended on, so that the caller can check that none of
    them was a stand-in.
    """

    def __init__(
        self,
        front: FrontEnd,
        scope: Scope,
        join: Join,
        parts: Sequence[Mapping[str, Result]],
        available: Collection[str],
    ) -> None:
        self._tensors = Tensors(front.root)
        super().__init__(scope, self._tensors, sampling=False)
        self._front, self._join, self._parts = front, join, parts
        self._unavailable = {id(tensor) for name, tensor in self._tensors.items() if name not in available}
        self.used: set[Use] = set()
        self.weights: set[str] = set()
        self._with_buffers: set[Site] = set()
        """The operations after the last unit that use a buffer, and so may update it."""
        self._draws: set[Site] = set()
        """The operations that have drawn random numbers."""
        self._python_rng: tuple[Any, ...] | None = None
        """The state of Python's and NumPy's generators when the forward began, if the model draws from them."""

    def run(self, batch: Batch, rows: int, loss_fn: Any) -> None:
        """Run the model and the loss on the whole batch, of `rows` rows. The scope then has the losses and metrics."""
        self._rows = rows
        scope = self.scope
        scope.observer = self
        if scope.rng_key.seeds_python_rng and self._front.has_outer_code and OUTPUT not in self._join.layouts:
            scope.rng_key.reseed("forward")  # as `run_whole` is about to
            self._python_rng = randomness.python_numpy_state()
        with scope:
            if OUTPUT in self._join.layouts:
                output = self.run_unit(OUTPUT, None, Call((), {}), lambda: None)
            else:
                scope.watches = True
                output = self._front.run_whole(batch.call(scope.rng_key.device), scope)
            add_main_loss(scope, output, copy_to_device(batch.target, scope.rng_key.device), loss_fn)
        scope.observer = None
        # Besides the losses and metrics, count what went into Python, a module or a unit that really ran.
        consumers = [op for op in self.operations.values() if op.unit and op.unit not in self._join.layouts]
        consumers += [self.operations[site] for site in self._with_buffers]
        roots = [node for _, node in self.losses] + self.metrics + self._kept_by_modules()
        roots += [node for operation in self.reads + consumers for node in operation.inputs]
        upstream = set(ancestors(roots, self._is_joined))
        self._check_draws(upstream)
        self.weights |= {node.weight for node in upstream if node.weight}
        for name in self.units.keys() & self._join.layouts.keys():
            self.used |= {(name, index) for index, node in enumerate(self.units[name]) if node in upstream}

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        if name in self._join.layouts:
            if self._python_rng and self._python_rng != randomness.python_numpy_state():
                raise Unjoinable(f"the code before {name} draws from Python's or NumPy's generator")
            return super().run_unit(name, layer, call, lambda: self._joined(name))
        if name != LOSS_FN:
            self.weights.update(self._tensors.within(layer))
        return super().run_unit(name, layer, call, run)

    def apply(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.units.keys() >= self._join.layouts.keys():  # only this run can update a buffer after the last unit
            names = (self._weights.get(id(tensor)) for tensor in tensors_in((args, kwargs)))
            if buffers := {name for name in names if name and name not in self._tensors.parameters}:
                self.weights |= buffers
                self._with_buffers.add(site)
        # The trace keeps `with_zeros`, so the closures must not refer to `self`, which would make a reference cycle.
        unavailable, device = self._unavailable, self.scope.rng_key.device

        def zeros_if_unavailable(tensor: Tensor) -> Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device) if id(tensor) in unavailable else tensor

        def with_zeros(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(zeros_if_unavailable, (args, kwargs))
            return function(*args, **kwargs)

        rng_state = randomness.torch_state(device)
        result = super().apply(site, with_zeros, *args, **kwargs)
        if randomness.torch_state(device) != rng_state:
            self._draws.add(site)
        return result

    def node_of(self, tensor: Tensor, key: Hashable) -> Node:
        """Also find a custom autograd function's result, which required no gradient while it was computed."""
        if tensor.grad_fn is not None and self._known(tensor) is None and (node := self._known(tensor.detach())):
            return node
        return super().node_of(tensor, key)

    def _kept_by_modules(self) -> list[Node]:
        """Return the nodes of the tensors that this run has left in the modules' attributes and buffers."""
        root = self._front.root
        reached = mutable.walk(enumerate(filter(mutable.may_write, root.modules())))
        tensors = [*root.buffers(), *(value for _, value in reached.values() if isinstance(value, Tensor))]
        with private.no_modes():
            return [node for tensor in tensors if id(tensor) not in self._weights and (node := self._known(tensor))]

    def _is_joined(self, node: Node) -> bool:
        return node.origin is not None and node.origin.unit in self._join.layouts

    def _check_draws(self, upstream: set[Node]) -> None:
        """Refuse random numbers that go into both a unit and the loss, since the microbatches have drawn others."""
        units = [operation for operation in self.operations.values() if operation.unit in self._join.layouts]
        for node in ancestors([node for unit in units for node in unit.inputs], self._is_joined):
            if node in upstream and node.origin and node.origin.site in self._draws:
                raise Unjoinable(f"the random numbers of {node.origin.site.line} go into both a layer and the loss")

    def _joined(self, name: str) -> Any:
        """Return a unit's result for the whole batch, with zeros for the tensors that were not handed over."""
        results = [part[name] for part in self._parts if name in part]
        if not results:
            raise Unjoinable(f"the whole batch comes to {name}, which no microbatch did")
        blanks = [[leaf for _, leaf in leaves(result.outline) if isinstance(leaf, Blank)] for result in results]
        if {len(part_blanks) for part_blanks in blanks} != {len(self._join.layouts[name])}:
            raise Unjoinable(f"{name} returns other tensors for some microbatches")
        tensors = []
        for index, layout in enumerate(self._join.layouts[name]):
            if (name, index) in self._join.used:
                tensors.append(self._concatenated(name, layout, [result.tensors[index] for result in results]))
                continue
            shape = list(blanks[0][index].shape)
            if layout and layout != SAME:
                shape[layout.dim] = sum(part_blanks[index].shape[layout.dim] for part_blanks in blanks)
            tensors.append(torch.zeros(shape, dtype=blanks[0][index].dtype, device=self.scope.rng_key.device))
        remaining = iter(tensors)
        return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, Blank) else leaf, results[0].outline)

    def _concatenated(self, name: str, layout: Layout | None, tensors: list[Tensor]) -> Tensor:
        if layout is None or layout == SAME:
            return tensors[0].clone()
        if len(tensors) < len(self._parts):
            raise Unjoinable(f"{name} runs for only some of the microbatches")
        # The number of blocks may be a sequence length, which may differ from that in the probe's batch.
        if layout.blocks > 1 and sum(tensor.shape[layout.dim] for tensor in tensors) != layout.blocks * self._rows:
            raise Unjoinable(f"{name} returns its rows interleaved")
        try:
            return layout.join(tensors)
        except (RuntimeError, IndexError):
            shapes = [list(tensor.shape) for tensor in tensors]
            raise Unjoinable(f"{name} has the shapes {shapes} in the microbatches") from None
