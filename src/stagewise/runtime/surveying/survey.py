"""One real pass over a throwaway copy of the model, which finds its units and what they use, read and cost.

The copy's tensors are all absent: each unit borrows what it uses and gives it up when the next begins, so
the model is never whole here. What a unit borrows is also the record of what it uses, through a closure or
otherwise. Passes on meta or fake tensors would need no weights, but fail on many real models.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch, own_copy
from stagewise.errors import ConfigError, listing
from stagewise.model import randomness
from stagewise.model.front import STASH, Front
from stagewise.model.randomness import RngKey
from stagewise.model.scope import LOSS_FN, Call, Observer, Scope
from stagewise.options import Options
from stagewise.plan.units import Unit, Value
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.engine.timing import clock
from stagewise.runtime.losses.output import add_main_loss, has_own_loss, loss_of
from stagewise.runtime.surveying.costs import Costs
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.values.nested import tensors_in


class Facts(NamedTuple):
    """What a survey found out."""

    units: list[Unit]
    has_loss: bool
    beyond_torch: bool
    """Whether the model draws from Python's or NumPy's generator."""


Around = Callable[[int, Any, Call], contextlib.AbstractContextManager[Any]]
"""The context for a unit's real call, given its position, its layer and its arguments."""


class _Box(list[Tensor]):
    """Holds what autograd has saved, until its unit is done."""


class Survey(Scope):
    watches = True

    def __init__(
        self, front: Front, options: Options, rng_key: RngKey, remote_weights: RemoteWeights, costs: Costs | None = None
    ) -> None:
        super().__init__(rng_key._replace(beyond_torch=True))
        self._front, self._options, self._remote_weights, self._costs = front, options, remote_weights, costs
        self._ours = {id(tensor) for tensor in self._remote_weights.tensors.values()}
        self._units: list[Unit] = []
        self._stashers: dict[str, int] = {}
        self._saved: list[list[Tensor]] = []
        self._walked: set[Any] = set()
        self._beyond_torch = self._marked = False
        self._joins: list[tuple[range, str]] = []
        self._since = 0.0
        self.around: Around = lambda *_: contextlib.nullcontext()
        self.rehearsing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.computes_loss = True
        """Whether to compute the loss where the microbatch allows."""
        self.mixed = True
        """Whether `precision` applies."""
        self.output: list[Tensor] = []
        self.results: list[Tensor] = []
        """The losses and the output's tensors."""

    def run(self, microbatch: Batch, goal: Goal, with_loss: bool) -> Facts:
        """Without `with_loss`, the loss is looked at only if the microbatch allows."""
        device, observer = self.rng_key.device, self.observer or Observer()
        call, target = microbatch.call(device), own_copy(microbatch.target, device)
        observer.begin(Batch(*call, target).leaves())
        autocast = self._options.autocast(device, self.mixed)
        with self, torch.set_grad_enabled(goal == "gradients"), self._forgetting(), autocast:
            self.rng_key.reseed("forward")
            seeded = randomness.other_state()
            output = self._front.run_whole(call, self)
            self._beyond_torch |= self._front.has_outer_code and randomness.other_state() != seeded
            if not self._units:
                raise ConfigError("The model's forward calls none of its submodules, so there is nowhere to cut it.")
            observer.end(output)
            allowed = target is not None or (self._options.loss_fn is None and has_own_loss(output))
            has_loss = with_loss or (allowed and self.computes_loss)
            if has_loss:
                self._add_loss(output, target)
            self._close_unit()
        with private.plain_tensors():
            self.output = [tensor.detach() for tensor in tensors_in(output)]
            self.results = [*(loss.detach() for loss in self.losses), *self.output]
        self._walked.clear()
        self.observer = None  # it refers to this survey
        units = self._costs.applied(self._units) if self._costs else self._units
        units = [dataclasses.replace(u, stateful=not self._remote_weights.written.isdisjoint(u.tensors)) for u in units]
        for positions, why in [*self._joins, *self._shared_buffers()]:
            units = joined(units, positions, why)
        return Facts(units, has_loss, self._beyond_torch)

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        if self._units:
            self._close_unit()
        self._units.append(Unit(name, marked=self._marked))
        self.unit, self._marked = name, False
        for used in self._remote_weights.tensors.within(layer):
            self.supply(used)
        return self._observed(layer, call, lambda: super(Survey, self).run_unit(name, layer, call, run))

    def supply(self, name: str) -> None:
        self._remote_weights.take(name)

    def keep_together(self, since: str | None, why: str) -> None:
        names = [unit.name for unit in self._units]
        first = len(names) - 1 if since is None else names.index(since) if since in names else 0
        self._joins.append((range(first + 1, len(names) + 1), why))

    def mark(self) -> None:
        if self.unit:
            raise ConfigError(f"sw.cut() stands within unit {self.unit}. Name the module that follows it in split=.")
        self._marked = True

    def stash(self, name: str, value: Any) -> None:
        super().stash(name, value)
        if self._costs and self._units:
            self._costs.footprints.gave(len(self._units) - 1, value)
        self._stashers[name] = len(self._units) - 1

    def pop(self, name: str) -> Any:
        value = super().pop(name)
        if self._units and 0 <= self._stashers[name] < len(self._units) - 1:
            reads = (*self._units[-1].reads, Value(self._stashers[name], STASH + name))
            self._units[-1] = dataclasses.replace(self._units[-1], reads=reads)
        return value

    def _add_loss(self, output: Any, target: Any) -> None:
        loss_fn = self._options.loss_fn
        if loss_fn is None:
            add_main_loss(self, output, target, None)
            self._check_leaves(self.losses, "The model")
            return
        self.unit = LOSS_FN
        self.rng_key.reseed("loss")  # or its seeding would be taken for a draw
        rehearsed = functools.partial(loss_of, loss_fn=loss_fn)
        self._observed(rehearsed, Call((output, target), {}), lambda: add_main_loss(self, output, target, loss_fn))

    def _observed(self, layer: Callable[..., Any], call: Call, run: Callable[[], Any]) -> Any:
        """Run a unit or the loss for real, and charge its cost to the latest unit."""
        name, position = self.unit, len(self._units) - 1
        if name == LOSS_FN:
            self._charge_outer()
        if self._costs:
            with self.rehearsing():
                self._costs.charge(position, layer, call, self)
        before = randomness.other_state()
        with self.around(position, layer, call):
            result = run()
        self._beyond_torch |= randomness.other_state() != before
        self._check_leaves((result, self.losses), name if name == LOSS_FN else f"Unit {name}")
        if self._costs and name != LOSS_FN:
            self._costs.footprints.gave(position, result)
        self._since = clock(self.rng_key.device)
        return result

    def _charge_outer(self) -> None:
        if self._costs and self._front.has_outer_code:
            self._costs.charge_outer(len(self._units) - 1, clock(self.rng_key.device) - self._since)

    def _close_unit(self) -> None:
        self._charge_outer()
        if self._costs:
            weights = [self._remote_weights.tensors[name] for name in self._remote_weights.open]
            self._costs.footprints.saved(len(self._units) - 1, [t for box in self._saved for t in box], weights)
        while self._saved:
            self._saved.pop().clear()
        self._units[-1] = dataclasses.replace(
            self._units[-1], tensors=self._remote_weights.tensors.sizes(self._remote_weights.settle())
        )

    def _forgetting(self) -> contextlib.AbstractContextManager[Any]:
        """Build the graph, which tells what needs gradients, but keep a unit's activations only while it runs."""
        # The survey holds the graph, which holds these hooks. Not even the collector finds a cycle through a graph.
        saved, survey = self._saved, weakref.proxy(self)

        def keep(tensor: Tensor) -> list[Tensor]:
            with private.plain_tensors():
                saved.append(_Box([tensor.detach()]))
            return saved[-1]

        def fetch(box: list[Tensor]) -> Tensor:
            if not box:
                raise ConfigError(
                    f"The model differentiates, at {survey.unit or 'its outer code'}, through an "
                    "earlier unit during forward, which cannot be done across stages. Put those layers into one unit."
                )
            return box[0]

        return torch.autograd.graph.saved_tensors_hooks(keep, fetch)

    def _check_leaves(self, value: Any, who: str) -> None:
        """Refuse a parameter that would get a gradient which no optimizer and no tie ever sees."""
        with private.plain_tensors():
            left = [tensor.grad_fn for tensor in tensors_in(value)]
        while left:
            if (node := left.pop()) is None or node in self._walked:
                continue
            self._walked.add(node)
            left += [following for following, _ in node.next_functions]
            if self._options.grid().shard == "parameters":
                self._check_saved(node, who)
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and id(leaf) not in self._ours:
                raise ConfigError(
                    f"{who} uses a trainable parameter of shape {list(leaf.shape)} that is not part of the model, so "
                    "it would never be trained. Make it part of one of the model's modules, or freeze it with "
                    "requires_grad_(False)."
                )

    def _check_saved(self, node: Any, who: str) -> None:
        """Refuse hooks that keep a borrowed weight, which is gone by backward."""
        with private.plain_tensors():
            kept = tensors_in([packed for packed in private.packed_by_hooks(node) if not isinstance(packed, _Box)])
            storages, parameters = {*map(storage_of, kept)} - {0}, self._remote_weights.tensors.parameters
            if weights := [
                n for n in self._remote_weights.open if n in parameters and storage_of(parameters[n]) in storages
            ]:
                raise ConfigError(
                    f'{who} keeps {weights[0]} for backward in its own saved_tensors_hooks, but shard="parameters" '
                    'has given it back by then. Let the hooks keep a copy, or use shard="gradients".'
                )

    def _shared_buffers(self) -> Iterable[tuple[range, str]]:
        """Two stages see the microbatches in another order than one does, so they cannot share a changing buffer."""
        for name in sorted(self._remote_weights.written):
            users = [position for position, unit in enumerate(self._units) if name in unit.tensors]
            why = (
                f"the buffer {name} changes during forward, and units {listing(self._units[i].name for i in users)} "
                "all use it. Keep those in one stage, give each its own buffer, or put its module in keep_eval."
            )
            yield range(users[0] + 1, users[-1] + 1), why


def joined(units: list[Unit], positions: range, why: str) -> list[Unit]:
    return [
        dataclasses.replace(unit, joined=unit.joined or why) if i in positions else unit for i, unit in enumerate(units)
    ]
