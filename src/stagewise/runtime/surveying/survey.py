"""Run one real forward of a throwaway copy of the model, to find its units and what they use, read and cost.

The copy's tensors are all absent. Each unit borrows what it uses and frees it when the next unit begins, so the model
is never whole here. What a unit borrows is also the record of what it uses, through a closure or otherwise. A pass on
meta or fake tensors would need no weights, but fails on many real models.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch, copy_to_device
from stagewise.errors import ConfigError, listing
from stagewise.model import randomness
from stagewise.model.front import STASH, FrontEnd
from stagewise.model.lazy_logits import behind
from stagewise.model.randomness import RngKey
from stagewise.model.scope import LOSS_FN, Call, Observer, Scope
from stagewise.options import Options
from stagewise.plan.units import Footprint, Unit, Value
from stagewise.runtime.autograd import output_layer
from stagewise.runtime.autograd.unused import walk_graph
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.losses.output import add_main_loss, has_own_loss, loss_of
from stagewise.runtime.surveying.costs import Costs
from stagewise.runtime.surveying.logits import SurveyedLayer
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.tracking.meter import bytes_in
from stagewise.utils.accelerator import clock
from stagewise.values.nested import tensors_in


class SurveyResult(NamedTuple):
    """What a survey has found."""

    units: list[Unit]
    has_loss: bool
    """Whether the loss was computed, and so is part of the last unit."""
    seeds_python_rng: bool
    """Whether the model draws from Python's or NumPy's generator."""


AroundUnit = Callable[[int, Any, Call], contextlib.AbstractContextManager[Any]]
"""Returns the context for a unit's real call, given the unit's position, its layer and its arguments."""


_NO_ARGUMENTS = Call((), {})


def _nothing() -> None:
    """Do nothing. This stands in for a call that needs no rehearsal, or for one that has already been made."""


class _Box(list[Tensor]):
    """Holds a tensor that autograd has saved. It is emptied when the unit is done."""


def _empty(boxes: list[_Box]) -> None:
    """Free the saved tensors, although the autograd graph still has their boxes."""
    while boxes:
        boxes.pop().clear()


class Survey(Scope):
    """The scope of one surveyed forward.

    The outer code after a unit counts as part of that unit, and the loss counts as part of the last one.

    Args:
        costs: If this is given, each unit is also rehearsed and measured, within the context `around_rehearsal`.
        around_unit: Gives the context for the real call of each unit and of `loss_fn`.
        autocast: Whether the `precision` option applies.
        wants_loss: Whether to compute the loss if the microbatch has what that takes.
    """

    watches = is_trial = True

    def __init__(
        self,
        front: FrontEnd,
        options: Options,
        rng_key: RngKey,
        remote_weights: RemoteWeights,
        costs: Costs | None = None,
        around_unit: AroundUnit = lambda *_: contextlib.nullcontext(),
        around_rehearsal: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        autocast: bool = True,
        wants_loss: bool = True,
    ) -> None:
        super().__init__(rng_key._replace(seeds_python_rng=True))
        self.front, self.options, self.weights, self._costs = front, options, remote_weights, costs
        self._around_unit, self._around_rehearsal = around_unit, around_rehearsal
        self._autocast, self._wants_loss = autocast, wants_loss
        self._model_tensor_ids = {id(tensor) for tensor in remote_weights.tensors.values()}
        self._units: list[Unit] = []
        self._stashed_by: dict[str, int] = {}
        self._saved: list[_Box] = []
        self._output_layer: SurveyedLayer | None = None
        self._saved_by_chunks: list[_Box] = []
        self._checked_nodes: set[Any] = set()
        self._seeds_python_rng = self._next_is_marked = False
        self._barred_cuts: list[tuple[range, str]] = []
        self._outer_code_start = 0.0
        self.output: list[Tensor] = []
        """The tensors of the model's output, after `run`."""
        self.results: list[Tensor] = []
        """The terms of the loss and the tensors of the output, after `run`."""

    def run(self, microbatch: Batch, goal: Goal, with_loss: bool) -> SurveyResult:
        """Survey the model on a microbatch. With `with_loss`, it is an error if no loss can be computed."""
        device = self.rng_key.device
        call, target = microbatch.call(device), copy_to_device(microbatch.target, device)
        observer = self.observer or Observer()
        observer.begin(Batch(*call, target).leaves())
        autocast = self.options.autocast(device, self._autocast)
        lazy_logits = self._with_lazy_logits(goal)
        with self, torch.set_grad_enabled(goal == "gradients"), self._saving_in_boxes(), autocast, lazy_logits:
            self.rng_key.reseed("forward")
            seeded = randomness.python_numpy_state()
            output = self.front.run_whole(call, self)
            self._seeds_python_rng |= self.front.has_outer_code and randomness.python_numpy_state() != seeded
            if not self._units:
                raise ConfigError("The model's forward calls none of its submodules, so there is nowhere to cut it.")
            observer.end(output)
            loss_is_possible = target is not None or (self.options.loss_fn is None and has_own_loss(output))
            has_loss = with_loss or (loss_is_possible and self._wants_loss)
            if has_loss:
                self._add_loss(output, target)
            else:
                self._make_logits_whole()
            with private.plain_tensors():
                self.output = [behind(tensor).detach() for tensor in tensors_in(output)]
                self.results = [*(loss.detach() for loss in self.losses), *self.output]
            del output  # so that any lazy logits that remain are those which the model keeps
            self._close_unit()
        self._checked_nodes.clear()
        self.observer = None  # the observer refers to this survey, and the cycle would keep the tensors
        units = self._costs.apply_to(self._units) if self._costs else self._units
        units = [dataclasses.replace(u, stateful=not self.weights.written.isdisjoint(u.tensors)) for u in units]
        for positions, why in [*self._barred_cuts, *self._cuts_barred_by_buffers()]:
            units = with_cuts_barred(units, positions, why)
        return SurveyResult(units, has_loss, self._seeds_python_rng)

    def again(self) -> "Survey":
        """Return a survey for another forward of the same copy, as this one has left it. It measures no costs."""
        return Survey(
            self.front, self.options, self.rng_key, self.weights, autocast=self._autocast, wants_loss=self._wants_loss
        )

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        if self._units:
            self._make_logits_whole()  # a step puts the layer off only in the last unit
            self._close_unit()
        self._units.append(Unit(name, marked=self._next_is_marked))
        self._next_is_marked = False
        if self._output_layer:
            self._output_layer.begin_unit()
        self.unit = name
        for tensor_name in self.weights.tensors.within(layer):
            self.supply(tensor_name)
        return self._charge_and_run(layer, call, functools.partial(super().run_unit, name, layer, call, run))

    def supply(self, name: str) -> None:
        self.weights.take(name)

    def keep_together(self, since: str | None, why: str) -> None:
        names = [unit.name for unit in self._units]
        first = len(names) - 1
        if since is not None:
            first = names.index(since) if since in names else 0
        self._barred_cuts.append((range(first + 1, len(names) + 1), why))

    def note_crossing(self, tensors: Callable[[], Any]) -> None:
        if self._costs and self._units:
            result = self._costs.footprints.by_unit[len(self._units) - 1].result
            self._units[-1] = dataclasses.replace(self._units[-1], carried=max(0, bytes_in(tensors()) - result))

    def mark(self) -> None:
        if self.unit:
            raise ConfigError(f"sw.cut() stands within unit {self.unit}. Name the module that follows it in split=.")
        self._next_is_marked = True

    def stash(self, name: str, value: Any) -> None:
        super().stash(name, value)
        if self._costs and self._units:
            self._costs.footprints.add(len(self._units) - 1, Footprint(result=bytes_in(value)))
        self._stashed_by[name] = len(self._units) - 1

    def pop(self, name: str) -> Any:
        value = super().pop(name)
        if 0 <= self._stashed_by[name] < len(self._units) - 1:
            reads = (*self._units[-1].reads, Value(self._stashed_by[name], STASH + name))
            self._units[-1] = dataclasses.replace(self._units[-1], reads=reads)
        return value

    def _add_loss(self, output: Any, target: Any) -> None:
        loss_fn = self.options.loss_fn
        if loss_fn is None:
            add_main_loss(self, output, target, None)
            self._check_graph(self.losses, "The model")
            return
        self.unit = LOSS_FN
        self.rng_key.reseed("loss")  # do this first, or the loss's seeding would look like a random draw
        self._charge_outer()
        layer, call = functools.partial(loss_of, loss_fn=loss_fn), Call((output, target), {})
        run = functools.partial(add_main_loss, self, output, target, loss_fn)
        if not (self._output_layer and self._output_layer.is_held()):
            self._charge_and_run(layer, call, run)
            return
        # Lazy logits cannot be copied for a rehearsal, so the real call comes first, and shows what it needs.
        self._charge_and_run(_nothing, _NO_ARGUMENTS, run)
        if self._output_layer.needs_whole():
            self._make_logits_whole()
            if self._costs:
                self._charge_and_run(layer, call, _nothing)

    def _charge_and_run(self, layer: Callable[..., Any], call: Call, run: Callable[[], Any]) -> Any:
        """Add the cost of `layer` to the latest unit, and then make the real call with `run`."""
        name, position = self.unit, len(self._units) - 1
        if self._costs:
            with self._around_rehearsal():
                self._costs.charge(position, layer, call, self)
        rng_state = randomness.python_numpy_state()
        with self._around_unit(position, layer, call):
            result = run()
        self._seeds_python_rng |= randomness.python_numpy_state() != rng_state
        self._check_graph((result, self.losses), name if name == LOSS_FN else f"Unit {name}")
        if self._costs and name != LOSS_FN:
            self._costs.footprints.add(position, Footprint(result=bytes_in(list(map(behind, tensors_in(result))))))
        self._outer_code_start = clock(self.rng_key.device)
        return result

    def _charge_outer(self) -> None:
        if self._costs and self.front.has_outer_code:
            self._costs.charge_outer(len(self._units) - 1, clock(self.rng_key.device) - self._outer_code_start)

    def _close_unit(self) -> None:
        """Record what the latest unit has used and saved, and free both."""
        layer, position = self._output_layer, len(self._units) - 1
        if layer and (layer.needs_whole() or layer.is_held()):
            self._make_logits_whole()
        self._charge_outer()
        uses = layer.take_uses() if layer else []
        if self._costs:
            footprints = self._costs.footprints
            for use in uses:
                self._charge_and_run(use.call, Call((use.input,), {}), _nothing)
                scratch = footprints.by_unit[position].scratch + use.bytes_beside()
                footprints.add(position, Footprint(scratch=scratch, result=use.result_bytes))
            weights = [self.weights.tensors[name] for name in self.weights.borrowed]
            footprints.add_saved(position, tensors_in(self._saved), weights)
            footprints.add_saved(position, tensors_in(self._saved_by_chunks), weights, outer=False)
        _empty(self._saved)
        _empty(self._saved_by_chunks)
        used = self.weights.release()
        self._units[-1] = dataclasses.replace(self._units[-1], tensors=self.weights.tensors.sizes(used))

    @contextlib.contextmanager
    def _with_lazy_logits(self, goal: Goal) -> Iterator[None]:
        """Put off the output layer as a step would. The probe's observers must see the model's own operations."""
        if goal == "output" or self.observer or (module := output_layer.find(self.front, self.options)) is None:
            yield
            return
        self._output_layer = SurveyedLayer(module, self._run_output_layer)
        try:
            with self._output_layer:
                yield
        finally:
            self._output_layer.close()
            self._output_layer = None

    def _run_output_layer(self, run: Callable[[], Tensor], is_chunked: bool) -> Tensor:
        """Make a late computation of the output layer. Its time is not the outer code's, since it will be rehearsed."""
        saved_before, is_outer = len(self._saved), not self.unit
        if is_outer:
            self._charge_outer()
        result = run()
        if is_chunked:
            self._saved_by_chunks += self._saved[saved_before:]
            del self._saved[saved_before:]
        if is_outer and self._costs:
            # An estimate counts operations, and drops those since its last count whenever it rehearses.
            self._costs.charge(len(self._units) - 1, _nothing, _NO_ARGUMENTS, self)
            self._outer_code_start = clock(self.rng_key.device)
        return result

    def _make_logits_whole(self) -> None:
        """Go on as a step does that has whole logits, and so has saved nothing for a chunked loss."""
        _empty(self._saved_by_chunks)
        if self._output_layer:
            self._output_layer.make_whole()

    def _saving_in_boxes(self) -> contextlib.AbstractContextManager[Any]:
        """Return hooks under which a unit's activations can be freed once it is done.

        The autograd graph is still built, since it shows which tensors need gradients.
        """
        # The survey holds the graph, which holds these hooks. The garbage collector misses a cycle through a graph.
        saved, survey = self._saved, weakref.proxy(self)

        def pack(tensor: Tensor) -> _Box:
            with private.plain_tensors():
                saved.append(_Box([tensor.detach()]))
            return saved[-1]

        def unpack(box: _Box) -> Tensor:
            if not box:
                raise ConfigError(
                    f"The model differentiates, at {survey.unit or 'its outer code'}, through an "
                    "earlier unit during forward, which cannot be done across stages. Put those layers into one unit."
                )
            return box[0]

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _check_graph(self, value: Any, who: str) -> None:
        """Refuse a graph that leads to a parameter outside the model, whose gradient no optimizer would ever see."""
        with private.plain_tensors():
            roots = [tensor.grad_fn for tensor in tensors_in(value)]
        for node in walk_graph(roots, self._checked_nodes):
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and id(leaf) not in self._model_tensor_ids:
                raise ConfigError(
                    f"{who} uses a trainable parameter of shape {list(leaf.shape)} that is not part of the model, so "
                    "it would never be trained. Make it part of one of the model's modules, or freeze it with "
                    "requires_grad_(False)."
                )

    def _cuts_barred_by_buffers(self) -> Iterator[tuple[range, str]]:
        """Yield the cuts between units that share a changing buffer or parameter, each range with its reason.

        Two stages would read and write it in another order than one stage does.
        """
        for name in sorted(self.weights.written):
            users = [position for position, unit in enumerate(self._units) if name in unit.tensors]
            kind = "parameter" if name in self.weights.tensors.parameters else "buffer"
            why = (
                f"the {kind} {name} changes during forward, and units {listing(self._units[i].name for i in users)} "
                f"all use it. Keep those in one stage, give each its own {kind}, or put its module in keep_eval."
            )
            yield range(users[0] + 1, users[-1] + 1), why


def with_cuts_barred(units: list[Unit], positions: range, why: str) -> list[Unit]:
    """Return the units, marked so that no stage may begin at any of `positions`. An earlier reason is kept."""
    return [
        dataclasses.replace(unit, joined=unit.joined or why) if position in positions else unit
        for position, unit in enumerate(units)
    ]
