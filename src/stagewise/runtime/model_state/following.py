"""A worker's side of following changes: the caller's between calls, and those that `on_ranks` makes on other ranks."""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stagewise import private
from stagewise.changes import holders
from stagewise.changes.holders import ATOMS, Bound, Deleted, Hook, Path, Root
from stagewise.changes.watch import Change, Watch, is_mode, may_be_meant, rough
from stagewise.model.state import blueprint
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.training_state import TrainingState
from stagewise.values import mutable
from stagewise.values.message import Message
from stagewise.values.nested import map_tensors

_MOST_KINDS = 16  # of values at one path that the batch is probed with; a label may be new in every step


class Drawn(NamedTuple):
    """A value from a worker, in which the model's modules and tensors stand for the receiver's own."""

    message: Message


class Following:
    """Applies changes, and tells the probe and the planner when what they have found may no longer hold."""

    def __init__(self, model: LocalModel, training: TrainingState) -> None:
        self._training = training
        self._model, self._modules = model, list(model.front.root.modules())
        self._kinds: dict[Path, list[str]] = collections.defaultdict(list)
        """The rough descriptions of the values that each path has had, beginning with the first."""
        self._unlike: dict[str, str] = {}
        """Those that differ from the first now."""
        self._flags: dict[str, bool] = {}
        """The changes to `requires_grad` that wait for an asynchronous schedule to drain."""
        self._callers_flags: dict[str, bool] = {}
        self._planned = frozenset[str]()
        self._watch: Watch | None = None
        self._state: set[Path] = set()
        """The paths at which this worker's own forwards have made changes."""
        _spare_hook_numbers(self._modules)
        self.has_news = True
        """Whether `settle` must be called before the next batch."""
        self._is_probed = self.has_changed = False
        """Whether a value has changed after the first probe."""
        self._needs_plan = False
        self.regime: tuple[Any, ...] = ()
        """It is the same on all workers, and for as long as the model and the loss are much the same."""

    @contextlib.contextmanager
    def from_outside(self) -> Iterator[list[Change]]:
        """Wrap whatever changes the model other than its forwards. Afterwards, the list has those changes."""
        if self._watch is None:
            model = self._model
            self._watch = Watch(
                holders.roots(model.front, model.options), set(map(id, model.tensors.parameters.values()))
            )
            self._watch.ignore_unread()
        self._state.update(change.path for _, change in self._watch.changes() if not is_mode(change))
        made: list[Change] = []
        try:
            yield made
        finally:
            made += [change for _, change in self._watch.changes()]

    def follow(self, changes: list[Change], defer_flags: bool) -> list[tuple[str, Path]]:
        """Apply the caller's changes, and return the kind and the path of each that cannot be followed.

        With `defer_flags`, changes to `requires_grad` wait for `settle`, since microbatches are under way.
        """
        with self.from_outside():
            problems = self._follow(changes, may_be_state=True)
            if not defer_flags:
                self._set_flags()
        return problems

    def has_waiting_flags(self) -> bool:
        return bool(self._flags)

    def note_probe(self) -> None:
        """Note that the batch has been probed, so that later changes may outdate what the probe has found."""
        self._is_probed = True

    def take_need_to_plan(self) -> bool:
        """Return, once, whether a parameter is trained that was frozen in all planning so far."""
        needs_plan, self._needs_plan = self._needs_plan, False
        return needs_plan

    def _follow(self, changes: list[Change], may_be_state: bool) -> list[tuple[str, Path]]:
        model, problems, own = self._model, [], []
        start = holders.roots(model.front, model.options)
        for change in changes:
            root = change.path[0]
            if root.kind == "requires_grad":
                self._flags[root.name], self.has_news = change.value, True
                if change.holder:  # it comes from the original, and not from on_ranks
                    self._callers_flags[root.name] = change.value
                continue
            holder = holders.find(start, change.path if change.in_place else change.path[:-1])
            if id(holder) != change.holder or model.options.launch not in ("inline", "torchrun"):
                own.append(change)
            elif not change.problem:  # this worker has the caller's very object
                self._note(change, change.value)
        # If the original has changed what this copy's forwards change, it has been run, as a reference is.
        state = {change.path for change in own if may_be_state and self._is_state(change.path)}
        for change in own:
            if change.problem:
                problems.append((change.problem, change.path))
            elif change.path in state or (change.doubtful and (state or not self._training.calls)):
                problems.append(("state" if may_be_meant(change) else "", change.path))
            elif not self._apply(start, change):
                problems.append(("value", change.path))
        return problems

    def after_load(self) -> None:
        """A checkpoint says which parameters are frozen, but what the caller has set in the original still holds."""
        self._flags, self.has_news = self._callers_flags | self._flags, True
        self._set_flags()

    def settle(self) -> None:
        """Agree on what has changed. All workers call this once any of them has news."""
        model = self._model
        self._set_flags()
        trained, kept = self._trained(), model.modes.kept_in_eval()
        found = model.context.all_gather("following changes", lambda: (trained, (kept, *sorted(self._unlike.items()))))
        if model.options.copy:  # a process that trains its model in place may look after its own stages alone
            flags = [{name: str(name in own) for name in model.tensors.parameters} for own, _ in found]
            model.context.check_same("requires_grad", flags, "Freeze and unfreeze the same parameters in each.")
        trained = frozenset[str]().union(*(own for own, _ in found))
        self.has_news, self.regime = False, (trained, *(values for _, values in found))
        self._needs_plan |= not trained <= self._planned
        self._planned |= trained

    def sharing(self, run: Callable[[], Any]) -> tuple[Any, list[Change]]:
        """Call `run`, and give the other ranks what it sets, since planning may move any module to any of them.

        Return its result, and the changes that a worker which starts anew would need.
        """
        model, trained = self._model, self._trained()
        results: list[Any] = []

        def changes() -> list[Change]:
            with self.from_outside() as made:
                results.append(run())
            found = [self._drawn(change) for change in made if not self._is_weight(change)]
            for name in trained ^ self._trained():
                found.append(Change((Root("requires_grad", name),), name not in trained))
            return [change for change in found if change is not None]

        shares = model.context.all_gather_pp("on_ranks", changes)
        own = shares[model.context.pp_rank]
        # A rank keeps what it has set itself. Else the first rank that has set a value, or a module's hooks, prevails.
        setters = {_subject(change): share for share in reversed([own, *shares]) for change in share}
        foreign = [change for share in shares for change in share if setters[_subject(change)] is share is not own]
        if foreign:
            with self.from_outside():
                self._follow(foreign, may_be_state=False)
                self._set_flags()
            _spare_hook_numbers(self._modules)
        for change in own:
            self._note(change, self._own(change.value))
        return results[0], [*foreign, *own]

    def _is_state(self, path: Path) -> bool:
        return any(own[: len(path)] == path[: len(own)] for own in self._state)

    def _note(self, change: Change, value: Any) -> None:
        if is_mode(change) or len(change.path) == 1:
            self.has_news = True
            return
        self.has_changed |= self._is_probed
        if change.unread:
            return
        path, kind = change.path, rough(value)
        if change.before == rough(Deleted) and len(path) > 2:  # a log may get a new key in every step
            path, kind = path[:-1], f"{path[-1]!r} {kind}"
        kinds, name = self._kinds[path], repr(path)
        for new in (kinds[0] if kinds else change.before, kind):
            if new not in kinds and len(kinds) < _MOST_KINDS:
                kinds.append(new)
        if kind in kinds and kind != self._unlike.get(name, kinds[0]):
            self.has_news, self._unlike[name] = True, kind
            if kind == kinds[0]:
                del self._unlike[name]

    def _apply(self, start: dict[Root, Any], change: Change) -> bool:
        """Return False if this copy cannot take the change, as an array cannot take another shape."""
        holder = holders.find(start, change.path if change.in_place else change.path[:-1])
        if holder is Deleted:
            return True
        try:
            if isinstance(change.value, Bound):
                value = types.MethodType(change.value.function, start[change.value.root])
            else:
                value = self._own(change.value)
            self._write(holder, change, value)
        except Exception:  # that must not end the pipeline, which has the weights
            return False
        self._note(change, value)
        return True

    def _write(self, holder: Any, change: Change, value: Any) -> None:
        old = holder if change.in_place else (holders.parts(holder) or {}).get(change.path[-1])
        name = next((name for name, tensor in self._model.tensors.items() if tensor is old), None)
        if name is not None and isinstance(old, Tensor) and isinstance(value, Tensor):  # it is a buffer
            if name in self._model.param_placement.held:
                self._model.param_placement.store(name, value.detach())
        elif not change.in_place:
            if isinstance(old, Tensor) and isinstance(value, Tensor):
                value = value.to(old.device)
            holders.put(holder, change.path[-1], value)
        elif isinstance(holder, Tensor):
            holder.data = value.detach().to(holder.device)
        elif isinstance(holder, np.ndarray):
            holder[...] = value
        else:
            mutable.assign(holder, value)

    def _own(self, value: Any) -> Any:
        """Return a copy of the value for this worker."""
        copier = blueprint.copier(self._model.context.device)
        if isinstance(value, Drawn):
            return blueprint.Blueprint(value.message, self._common).build(copier)
        if isinstance(value, (*ATOMS, types.CodeType)) or value is Deleted:
            return value
        with torch.no_grad():
            return map_tensors(copier, blueprint.for_arguments(value, ())())

    def _drawn(self, change: Change) -> Change | None:
        change = change._replace(holder=0)
        if isinstance(change.value, ATOMS) or change.value is Deleted:
            return change
        try:
            return change._replace(value=Drawn(blueprint.for_peers(change.value, {}, self._common).message))
        except Exception:  # what cannot be pickled, such as an open file, belongs to this process
            return None

    def _is_weight(self, change: Change) -> bool:
        """Parameters and buffers move with their modules, and a module that is added is not part of the plan."""
        root = change.path[0]
        if root.kind != "module" or len(change.path) != 2:
            return False
        name = f"{root.name}.{change.path[1]}".lstrip(".")
        return name in self._model.tensors.names or isinstance(change.value, nn.Module | nn.Parameter)

    @functools.cached_property
    def _common(self) -> list[Any]:
        """Return what every worker has its own counterpart of. A hook's handle refers to the tables."""
        tables = [table for module in self._modules for table in private.hook_tables(module)]
        return [*self._modules, *tables, *self._model.tensors.parameters.values()]

    def _trained(self) -> frozenset[str]:
        return frozenset(name for name, parameter in self._model.tensors.parameters.items() if parameter.requires_grad)

    def _set_flags(self) -> None:
        for name, flag in self._flags.items():
            self._model.tensors.parameters[name].requires_grad_(flag)
        self._flags = {}


def _subject(change: Change) -> Path:
    """Return a change's path, with all hooks of one module as one. Each rank has its own numbers for them."""
    return (*change.path[:-1], Hook) if isinstance(change.path[-1], Hook) else change.path


def _spare_hook_numbers(modules: list[nn.Module]) -> None:
    """Each process numbers its hooks from 0, so a new one would replace one that has been copied from another."""
    numbers = (number for module in modules for table in private.hook_tables(module) for number in table)
    RemovableHandle.next_id = max(RemovableHandle.next_id, max(numbers, default=-1) + 1)
