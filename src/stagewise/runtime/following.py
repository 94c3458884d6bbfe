"""A worker's side of following changes: the caller's between calls, and those that `on_ranks` makes on other ranks."""

import collections
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.changes import holders
from stagewise.changes.holders import ATOMS, Deleted, Path, Root
from stagewise.changes.watch import Change, Watch, is_mode, rough
from stagewise.model import blueprint
from stagewise.values import mutable
from stagewise.values.nested import map_tensors
from stagewise.values.parcel import Parcel

if TYPE_CHECKING:
    from stagewise.runtime.part import Part

_MOST_KINDS = 16  # of values at one path that the batch is probed with; a label may be new in every step


class Drawn(NamedTuple):
    """A value from a worker, in which the model's modules and tensors stand for the receiver's own."""

    parcel: Parcel


class Following:
    """Applies changes, and tells the probe and the planner when what they have found may no longer hold."""

    def __init__(self, part: "Part") -> None:
        self._part, self._modules = part, list(part.front.root.modules())
        self._kinds: dict[Path, list[str]] = collections.defaultdict(list)
        """The rough descriptions of the values that each path has had, beginning with the first."""
        self._unlike: dict[str, str] = {}
        """Those that differ from the first now."""
        self._flags: dict[str, bool] = {}
        """The changes to `requires_grad` that wait for an asynchronous schedule to drain."""
        self._callers_flags: dict[str, bool] = {}
        self._planned = self._trained()
        self.has_news = False
        """Whether `settle` must be called before the next batch."""
        self.is_probed = self.has_changed = False
        """Whether a value has changed after the first probe."""
        self.needs_plan = False
        """Whether a parameter is trained that was frozen in all planning so far."""
        self.regime: tuple[Any, ...] = ()
        """It is the same on all workers, and for as long as the model and the loss are much the same."""

    def follow(self, changes: list[Change]) -> list[tuple[str, str]]:
        """Apply the changes, and return the kind and the name of each that cannot be followed."""
        part, problems = self._part, []
        start = holders.roots(part.front, part.options)
        for change in changes:
            root = change.path[0]
            if root.kind == "requires_grad":
                self._flags[root.name], self.has_news = change.value, True
                if change.holder:  # it comes from the original, and not from on_ranks
                    self._callers_flags[root.name] = change.value
                continue
            holder = holders.find(start, change.path if change.in_place else change.path[:-1])
            if holder is Deleted:
                continue
            is_shared = id(holder) == change.holder and part.options.launch in ("inline", "torchrun")
            if change.problem:
                if not is_shared:
                    problems.append((change.problem, holders.describe(change.path)))
            elif is_shared:
                self._note(change, change.value)
            else:
                try:
                    value = self._own(change.value)
                    self._apply(holder, change, value)
                except Exception:  # the copy may not take it, as an array takes no other shape; the pipeline goes on
                    problems.append(("value", holders.describe(change.path)))
                else:
                    self._note(change, value)
        if not part.streaming:
            self._set_flags()
        return problems

    def after_load(self) -> None:
        """A checkpoint says which parameters are frozen, but what the caller has set in the original still holds."""
        self._flags, self.has_news = self._callers_flags | self._flags, True
        self._set_flags()

    def settle(self) -> None:
        """Agree on what has changed. All workers call this once any of them has news."""
        part = self._part
        if part.streaming and any(part.team.everyone("following changes", lambda: bool(self._flags))):
            streaming, part.streaming = part.streaming, None
            streaming.drain()
        self._set_flags()
        trained, kept = self._trained(), part.modes.kept_in_eval()
        found = part.team.everyone("following changes", lambda: (trained, (kept, *sorted(self._unlike.items()))))
        flags = [{name: str(name in own) for name in part.tensors.parameters} for own, _ in found]
        part.team.same("requires_grad", flags, "Freeze and unfreeze the same parameters in each.")
        self.has_news, self.regime = False, (trained, *(values for _, values in found))
        self.needs_plan |= not trained <= self._planned
        self._planned |= trained

    def sharing(self, run: Callable[[], Any]) -> tuple[Any, list[Change]]:
        """Call `run`, and give the other ranks what it sets, since planning may move any module to any of them.

        Return its result, and the changes that a worker which starts anew would need.
        """
        part, trained = self._part, self._trained()
        watch = Watch(holders.roots(part.front, part.options), set(map(id, part.tensors.values())))
        results: list[Any] = []

        def changes() -> list[Change]:
            results.append(run())
            found = [self._drawn(change) for _, change in watch.changes() if not self._is_weight(change)]
            for name in trained ^ self._trained():
                found.append(Change((Root("requires_grad", name),), name not in trained))
            return [change for change in found if change is not None]

        shares = part.team.share("on_ranks", changes)
        own = {change.path: change for change in shares[part.team.rank]}
        # A rank keeps what it has set itself. Else the first rank that has set a value prevails.
        foreign = {change.path: change for share in reversed(shares) for change in share if change.path not in own}
        self.follow(list(foreign.values()))
        for change in own.values():
            self._note(change, self._own(change.value))
        return results[0], [*foreign.values(), *own.values()]

    def _note(self, change: Change, value: Any) -> None:
        if is_mode(change) or len(change.path) == 1:
            self.has_news = True
            return
        self.has_changed |= self.is_probed
        kinds, kind, name = self._kinds[change.path], rough(value), repr(change.path)
        for new in (kinds[0] if kinds else change.before, kind):
            if new not in kinds and len(kinds) < _MOST_KINDS:
                kinds.append(new)
        if kind in kinds and kind != self._unlike.get(name, kinds[0]):
            self.has_news, self._unlike[name] = True, kind
            if kind == kinds[0]:
                del self._unlike[name]

    def _apply(self, holder: Any, change: Change, value: Any) -> None:
        old = holder if change.in_place else (holders.parts(holder) or {}).get(change.path[-1])
        name = next((name for name, tensor in self._part.tensors.items() if tensor is old), None)
        if name is not None and isinstance(old, Tensor) and isinstance(value, Tensor):  # it is a buffer
            if name in self._part.holdings.held:
                self._part.holdings.store(name, value.detach())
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
        copier = blueprint.copier(self._part.team.device)
        if isinstance(value, Drawn):
            return blueprint.Blueprint(value.parcel, self._common).build(copier)
        if isinstance(value, ATOMS) or value is Deleted:
            return value
        with torch.no_grad():
            return map_tensors(copier, blueprint.for_arguments(value, ())())

    def _drawn(self, change: Change) -> Change | None:
        change = change._replace(holder=0)
        if isinstance(change.value, ATOMS) or change.value is Deleted:
            return change
        try:
            return change._replace(value=Drawn(blueprint.for_peers(change.value, {}, self._common).parcel))
        except Exception:  # what cannot be pickled, such as an open file, belongs to this process
            return None

    def _is_weight(self, change: Change) -> bool:
        """Parameters and buffers move with their modules, and a module that is added is not part of the plan."""
        root = change.path[0]
        if root.kind != "module" or len(change.path) != 2:
            return False
        name = f"{root.name}.{change.path[1]}".lstrip(".")
        return name in self._part.tensors.names or isinstance(change.value, nn.Module | nn.Parameter)

    @functools.cached_property
    def _common(self) -> list[Any]:
        """Return what every worker has its own counterpart of. A hook's handle refers to the tables."""
        tables = [table for module in self._modules for table in private.hook_tables(module)]
        return [*self._modules, *tables, *self._part.tensors.parameters.values()]

    def _trained(self) -> frozenset[str]:
        return frozenset(name for name, parameter in self._part.tensors.parameters.items() if parameter.requires_grad)

    def _set_flags(self) -> None:
        for name, flag in self._flags.items():
            self._part.tensors.parameters[name].requires_grad_(flag)
        self._flags = {}
