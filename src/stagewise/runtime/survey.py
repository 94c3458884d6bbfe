"""Planning's one real pass over the model, on rank 0.

It runs on a throwaway copy, so it leaves no trace. The copy's tensors are all absent: each unit borrows
what it uses from the ranks that hold it, and gives it up when the next begins, so the model is never whole
here. What a unit borrows is also the record of what it uses, through a closure or otherwise.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.model import absent, blueprint, randomness
from stagewise.model.front import Front
from stagewise.model.randomness import Draws
from stagewise.model.scope import Call, Scope
from stagewise.model.tensors import Tensors
from stagewise.options import Options
from stagewise.plan.units import Cost, Unit, total
from stagewise.runtime.batch import Batch, own_copy
from stagewise.runtime.loss import has_own_loss, loss_of
from stagewise.runtime.measure import clock, likeness, measure
from stagewise.runtime.snapshot import Snapshot, same
from stagewise.runtime.weighing import LossWatcher, Rule
from stagewise.runtime.work import Goal
from stagewise.values.nested import tensors_in

_ALIKE = 3  # how many of a set of like units are timed; they all get the best time, so that noise cannot part them


class Facts(NamedTuple):
    """What a survey found out."""

    units: list[Unit]
    rule: Rule | None
    beyond_torch: bool
    """Whether the model draws from Python's or NumPy's generator."""


class Survey(Scope):
    def __init__(
        self, front: Front, options: Options, draws: Draws, borrow: Callable[[str], Tensor], measuring: bool
    ) -> None:
        super().__init__(draws)
        self._front, self._options, self._borrow, self._measuring = front, options, borrow, measuring
        self._tensors = Tensors(front.root)
        self._ours = {id(tensor) for tensor in self._tensors.values()}
        self._units: list[Unit] = []
        self._borrowed: dict[str, Tensor | None] = {}  # a buffer with its first value
        self._written: set[str] = set()
        self._saved: list[list[Tensor]] = []
        self._walked: set[Any] = set()
        self._beyond_torch = False
        self._since = 0.0
        self._timings: dict[Hashable, list[Cost]] = {}
        self._charges: list[tuple[int, list[Cost]]] = []

    def run(self, microbatch: Batch, goal: Goal, with_loss: bool) -> Facts:
        """Without `with_loss`, the loss is looked at only if the microbatch allows."""
        device, rule = self.draws.device, None
        call, target = microbatch.call(device), own_copy(microbatch.target, device)
        watcher = LossWatcher(Batch(*call, target).leaves())
        self._since = clock(device)
        with self, torch.set_grad_enabled(goal == "gradients"), self._forgetting(), watcher:
            output = self._front.run_whole(call, self)
            if with_loss or target is not None or (self._options.loss_fn is None and has_own_loss(output)):
                rule = watcher.rule(self._loss(output, target))
            self._close_unit()
        units = self._costed() if self._measuring else self._units
        return Facts(self._front.link(self._kept_together(units)), rule, self._beyond_torch)

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call) -> Any:
        if self._units:
            self._close_unit()
        self._units.append(Unit(name))
        self.unit = name
        for used in self._tensors.within(layer):
            self.supply(used)
        return self._observed(layer, call, lambda: super(Survey, self).run_unit(name, layer, call))

    def supply(self, name: str) -> None:
        if name not in self._borrowed:
            with private.plain_tensors():
                if absent.is_absent(tensor := self._tensors[name]):
                    absent.fill(tensor, self._borrow(name))
                self._borrowed[name] = None if name in self._tensors.parameters else tensor.detach().clone()

    def _loss(self, output: Any, target: Any) -> Tensor:
        def loss(output: Any, target: Any) -> Tensor:
            return loss_of(output, target, self._options.loss_fn)

        if self._options.loss_fn is None:
            self._check_leaves(result := loss(output, target), "The model")
            return result
        self.unit = "loss_fn"
        return self._observed(loss, Call((output, target), {}), lambda: loss(output, target))

    def _observed(self, layer: Callable[..., Any], call: Call, run: Callable[[], Any]) -> Any:
        """Run a unit or the loss for real, and charge its cost to the latest unit."""
        name = self.unit
        self._charge_elapsed()
        if self._measuring:
            timings = self._timings.setdefault(likeness(layer, call) or object(), [])
            if len(timings) < _ALIKE:
                timings.append(self._measure(layer, call))
            self._charges.append((len(self._units) - 1, timings))
        self.unit, before = name, randomness.other_state()
        result = run()
        self._beyond_torch |= randomness.other_state() != before
        self._check_leaves((result, self.losses), name if name == "loss_fn" else f"Unit {name}")
        self._since = clock(self.draws.device)
        return result

    def _measure(self, layer: Callable[..., Any], call: Call) -> Cost:
        modules = list(layer.modules()) if isinstance(layer, nn.Module) else []
        state = Snapshot(self._tensors, self._borrowed, modules)
        try:
            with randomness.preserved([self.draws.device]), _unwatched():
                arguments = blueprint.for_arguments(call, [*self._front.root.modules(), *self._tensors.values()])

                def prepare() -> Callable[[], Any]:
                    fresh, rehearsal = arguments(), _Rehearsal(self)
                    return lambda: rehearsal.run(layer, fresh)

                return measure(prepare, layer, self.draws.device, self._options.microbatches)
        except PipelineError:
            raise
        except Exception:  # a unit that cannot run by itself is taken as cheap; a real fault shows in the real run
            return Cost()
        finally:
            state.restore()
            for name in self._borrowed.keys() & self._tensors.parameters.keys():
                self._tensors[name].grad = None

    def _costed(self) -> list[Unit]:
        costs: list[list[Cost]] = [[] for _ in self._units]
        for position, timings in self._charges:
            costs[position].append(Cost(*map(min, zip(*timings, strict=True))))
        return [dataclasses.replace(unit, cost=total(own)) for unit, own in zip(self._units, costs, strict=True)]

    def _charge_elapsed(self) -> None:
        """Code between units is timed just once, and its backward is taken to last twice as long."""
        now = clock(self.draws.device)
        if self._front.has_outer_code and self._units:
            forward = now - self._since
            self._charges.append((len(self._units) - 1, [Cost(forward, 2 * forward, 0.0, 2 * forward)]))
        self._since = now

    def _close_unit(self) -> None:
        self._charge_elapsed()
        self._units[-1] = dataclasses.replace(self._units[-1], tensors=self._tensors.sizes(list(self._borrowed)))
        with private.plain_tensors():
            for name, first in self._borrowed.items():
                tensor = self._tensors[name]
                if first is not None and first.layout == torch.strided and (tensor is None or not same(tensor, first)):
                    self._written.add(name)
                if tensor is not None and name in self._written:
                    absent.guard(tensor, name)
                elif tensor is not None:
                    absent.empty(tensor, name, self.draws.device)
        self._borrowed.clear()
        while self._saved:
            self._saved.pop().clear()
        self._since = clock(self.draws.device)

    def _forgetting(self) -> contextlib.AbstractContextManager[Any]:
        """Build the graph, which tells what needs gradients, but keep a unit's activations only while it runs."""

        def keep(tensor: Tensor) -> list[Tensor]:
            with private.plain_tensors():
                self._saved.append([tensor.detach()])
            return self._saved[-1]

        def fetch(box: list[Tensor]) -> Tensor:
            if not box:
                raise ConfigError(
                    f"The model differentiates, at {self.unit or 'its outer code'}, through an "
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
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and id(leaf) not in self._ours:
                raise ConfigError(
                    f"{who} uses a trainable parameter of shape {list(leaf.shape)} that is not part of the model, so "
                    "it would never be trained. Make it part of one of the model's modules, or freeze it with "
                    "requires_grad_(False)."
                )

    def _kept_together(self, units: list[Unit]) -> list[Unit]:
        """Two stages see the microbatches in another order than one does, so they cannot share a changing buffer."""
        units = list(units)
        for name in sorted(self._written):
            users = [position for position, unit in enumerate(units) if name in unit.tensors]
            why = (
                f"the buffer {name} changes during forward, and units {listing(units[i].name for i in users)} all use "
                "it. Keep those in one stage, give each its own buffer, or put its module in keep_eval."
            )
            for position in range(users[0] + 1, users[-1] + 1):
                units[position] = dataclasses.replace(units[position], joined=why)
        return units


class _Rehearsal(Scope):
    """A run that is only timed. It borrows through the survey, and what it reports is dropped."""

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey.draws)
        self.supply = survey.supply  # type: ignore[method-assign]

    def run(self, layer: Callable[..., Any], call: Call) -> Any:
        with self:
            return self.run_unit("", layer, call), self.losses


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Suspend the survey's own instruments, which would be timed along."""
    with private.no_modes(), private.no_saved_tensor_hooks():
        yield
