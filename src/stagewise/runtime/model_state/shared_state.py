"""Catch, in real steps, Python state that passes between stages where planning did not see it do so.

Planning sees the forward of one microbatch, so it misses another branch, and all that happens in backward. Real steps
therefore watch the variables that several stages can reach. In an ordinary model none of them ever changes.

A change alone proves nothing, since the variable may be a log or a counter. So the pass is audited: it is run again
with each stage seeing only its own changes, and once more with each stage told of the others' changes. It is refused
if the results differ. An audit is made whenever a stage makes a new kind of change, and, once any variable has
changed, whenever a stage runs an instruction of the model's code for the first time, which might read it.
"""

import contextlib
import functools
import numbers
import operator
import sys
import types
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError, PipelineError, RankLost, listing
from stagewise.model.code import assigned_in
from stagewise.plan.plan import Plan
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.rerun import Rerun
from stagewise.runtime.tracking.attributes import Attributes
from stagewise.runtime.tracking.variables import Variable, assign, by_name, differ, explore, variables
from stagewise.values import mutable
from stagewise.values.message import pack, unpack
from stagewise.values.nested import map_tensors

_MOST_KINDS = 32  # of changes that are audited for one variable and stage; a log may get a new key in every step


class Change(NamedTuple):
    """What one action did to one variable."""

    name: str
    stage: int
    microbatch: int
    removed: Any
    """The keys that a dict lost, or how many items another container lost."""
    added: Any
    """A container's new items, or the new reading of any other variable."""


class SharedState:
    """The watch over one rank's stages. It lasts as long as the plan."""

    def __init__(self, model: LocalModel, plan: Plan) -> None:
        self._model = model
        found, codes = explore(model.front.root, [*model.front.layers().values(), model.options.loss_fn])
        self._files = {code.co_filename for code in codes}
        self._variables = by_name(_assignable(found, codes))
        shared = _shared_by_stages(model, plan, self._variables)
        self._watched = {name: self._variables[name] for name in shared}
        # `Attributes` takes a stage's writes out of the modules, and knows what they were.
        candidates = self._variables if model.front.has_outer_code else self._watched
        self._names = {
            id(own.store): name for name, own in candidates.items() if own.attribute and own.store is not None
        }
        self._sweep = _Sweep(list(self._watched.values()))
        self._values = [variable.read() for variable in self._watched.values()]
        self._start = self._values
        self._kinds: dict[tuple[str, int], set[Hashable]] = {}
        self._new: dict[Hashable, Change] = {}
        self._audited: list[Change] = []
        self._paths: set[Hashable] = set()
        self._new_paths: set[Hashable] = set()
        self._first = True

    def __bool__(self) -> bool:
        return bool(self._watched or self._names)

    def begin(self) -> None:
        """Start a pass. What has changed since the last one, the caller has changed."""
        self._catch_up()
        # The changes of a pass that has failed are still in the variables, and so stay new.
        self._start, self._new_paths = self._values, set()

    @contextlib.contextmanager
    def watching(self, attributes: Attributes, stage: int, backward: bool, microbatch: int) -> Iterator[None]:
        """Note what an action of a real pass changes."""
        if self._model.options.launch == "inline":  # other ranks have run since, with the same globals
            self._catch_up()
        if any(change.name in self._watched for change in self._audited):
            with self._tracing(stage):
                yield
        else:
            yield
        before = self._values
        if self._catch_up():
            for (name, variable), old, new in zip(self._watched.items(), before, self._values, strict=True):
                if differ(old, new):
                    self._note(Change(name, stage, microbatch, *_difference(variable, old, new)), backward)
        if not backward:
            for store, old, new in attributes.written(stage):
                if id(store) in self._names:
                    self._note(Change(self._names[id(store)], stage, microbatch, *mutable.difference(old, new)), False)

    def has_news(self) -> bool:
        """Return whether the pass has done anything on this rank that no audit has covered."""
        if self._first and self._model.front.has_outer_code:  # planning has just judged these attributes
            for kind, change in list(self._new.items()):
                if change.name not in self._watched:
                    self._kinds[change.name, change.stage].add(kind)
                    del self._new[kind]
        self._first = False
        return bool(self._new or self._new_paths)

    def audit(self, rerun: Rerun) -> None:
        """Refuse the pass if its results depend on what one stage leaves for another. All workers call this."""
        context = self._model.context
        shares = context.all_gather_pp("the check of Python state", lambda: list(map(_portable, self._new.values())))
        fresh = [change for share in shares for change in share]
        if fresh:  # code that has run before may read them
            self._paths = set()
        try:
            with rerun.rewound():
                apart = rerun.run(functools.partial(self._showing, {}, [], []))
            with rerun.rewound():
                told = rerun.run(functools.partial(self._showing, {}, self._audited, fresh))
            agree = apart.matches(told)
        except RankLost:
            raise
        except PipelineError:  # the model cannot do without the state
            agree = False
        if not all(context.all_gather("the check of Python state", lambda: agree)):
            own = [self._describe(change) for change in fresh or self._audited]
            shown = context.all_gather("the check of Python state", lambda: own)
            names = listing(dict.fromkeys(name for share in shown for name in share), 3)
            assign(self._watched.values(), self._start)  # or the same batch would pass next time, as no change
            self._new = {}
            raise ConfigError(
                f"The model changes {names}, and on this batch the result of another stage depends on that, which "
                "other processes would not see. Pass the value on as a result or with sw.stash, or give a split that "
                "keeps its users in one stage."
            )
        for kind, change in self._new.items():
            self._kinds[change.name, change.stage].add(kind)
        self._paths |= self._new_paths
        self._audited += fresh
        self._new = {}

    def _describe(self, change: Change) -> str:
        variable = self._variables.get(change.name)
        return f"{variable.label if variable else change.name} in stage {change.stage}"

    @contextlib.contextmanager
    def _showing(
        self,
        views: dict[int, list[list[Any]]],
        older: list[Change],
        fresh: list[Change],
        stage: int,
        backward: bool,
        microbatch: int,
    ) -> Iterator[None]:
        """Give an action its stage's own view of the variables, with those of the changes that other stages made."""
        assign(self._watched.values(), views.get(stage, self._start))
        # The latest change up to this microbatch comes last, and so prevails.
        changes = [*older, *sorted(fresh, key=lambda change: change.microbatch <= microbatch)]
        foreign = [change for change in changes if change.stage != stage and change.name in self._variables]
        for change in foreign:
            _remove(self._variables[change.name], change.removed)
        for change in foreign:
            if change.name in self._watched or not backward:
                _add(self._variables[change.name], self._without_echo(change, changes, stage))
        with self._tracing(stage):
            yield
        views[stage] = [variable.read() for variable in self._watched.values()]

    def _without_echo(self, change: Change, changes: list[Change], stage: int) -> Any:
        """Return what a change adds, less what the stage writes as well, as it replays the earlier stages' writes."""
        own = [other.added for other in changes if (other.name, other.stage) == (change.name, stage)]
        if change.name in self._watched or not own:
            return change.added
        if not isinstance(change.added, dict):
            return []
        return {key: value for key, value in change.added.items() if all(key not in added for added in own)}

    def _catch_up(self) -> bool:
        """Read the variables again if any has changed, and return whether one has."""
        if not self._sweep.changed():
            return False
        self._sweep = _Sweep(list(self._watched.values()))
        self._values = [variable.read() for variable in self._watched.values()]
        return True

    def _note(self, change: Change, backward: bool) -> None:
        added: frozenset[Any]
        if isinstance(change.added, dict):
            keys = {key if isinstance(key, str) else None: _kind(value) for key, value in change.added.items()}
            added = frozenset(keys.items())
        else:
            added = frozenset(map(_kind, change.added))
        kind = change.name, change.stage, backward, bool(change.removed), added
        known = self._kinds.setdefault((change.name, change.stage), set())
        if kind not in known and len(known) < _MOST_KINDS:
            self._new.setdefault(kind, change)

    @contextlib.contextmanager
    def _tracing(self, stage: int) -> Iterator[None]:
        """Note the instructions of the model's code that the stage runs for the first time."""

        def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
            if frame.f_code.co_filename not in self._files:
                return None
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return on_instruction

        def on_instruction(frame: types.FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            reached.add((stage, code.co_filename, code.co_firstlineno, frame.f_lasti))
            return on_instruction

        reached: set[Hashable] = set()
        if self._model.options.compile:
            private.never_compile(on_call)
            private.never_compile(on_instruction)
        if sys.gettrace() is not None:  # a debugger keeps its place, and so every pass is audited
            self._new_paths.add(None)
            yield
            return
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)
        self._new_paths |= reached - self._paths


class _Sweep:
    """Tells whether any of the variables has changed, without a loop in Python over the containers' items."""

    def __init__(self, watched: list[Variable]) -> None:
        self._watch = mutable.Watch(variable.store for variable in watched if variable.store is not None)
        self._reads = [variable.content.glance for variable in watched if variable.content]
        self._reads += [variable.read for variable in watched if variable.store is None and not variable.content]
        self._values = self._read()

    def changed(self) -> bool:
        return bool(self._watch.changed()) or not all(map(operator.is_, self._read(), self._values))

    def _read(self) -> list[Any]:
        return [read()[0] for read in self._reads]


def _assignable(found: list[Variable], codes: list[types.CodeType]) -> list[Variable]:
    """Return the variables without the names that no code assigns to, which are most and need no watching."""
    assigned = {name for code in codes for name in assigned_in(code)}
    for code in codes:
        if "setattr" in code.co_names or "globals" in code.co_names:
            assigned.update(constant for constant in code.co_consts if isinstance(constant, str))
    return [variable for variable in found if not variable.name or variable.name in assigned]


def _shared_by_stages(model: LocalModel, plan: Plan, found: dict[str, Variable]) -> list[str]:
    """Return the names of the variables that the code of more than one stage can reach, and that no journal carries."""
    if model.front.has_outer_code:
        return [name for name, variable in found.items() if not variable.attribute]
    reached = Counter[Hashable]()
    for index, positions in enumerate(plan.stages):
        layers = [model.front.layer(plan.units[position].name) for position in positions]
        root = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
        if index == len(plan.stages) - 1:
            layers.append(model.options.loss_fn)
        reached.update(variable.place for variable in variables(root, layers))
    return [name for name, variable in found.items() if reached[variable.place] > 1]


def _difference(variable: Variable, old: list[Any], new: list[Any]) -> tuple[Any, Any]:
    if variable.store is None:
        return 0, new
    if isinstance(variable.store, dict):
        return mutable.difference(*(dict(zip(flat[::2], flat[1::2], strict=True)) for flat in (old, new)))
    return mutable.difference(old, new)


def _remove(variable: Variable, removed: Any) -> None:
    if removed:
        mutable.patch(variable.store, (removed, {} if isinstance(variable.store, dict) else []))


def _add(variable: Variable, added: Any) -> None:
    if variable.store is None:
        variable.write(added)
    else:
        mutable.patch(variable.store, ([] if isinstance(variable.store, dict) else 0, added))


def _kind(value: Any) -> Any:
    """Return what a branch is likely to go by: the value of a flag, the sign of a number, or else the type."""
    if isinstance(value, numbers.Real):
        return type(value), bool(value), bool(value < 0)
    return type(value)


def _portable(change: Change) -> Change:
    """Return the change as another process can take it. What cannot be pickled becomes an object of no use."""

    def portable(value: Any) -> Any:
        try:
            with private.plain_tensors():
                return unpack(pack(map_tensors(Tensor.detach, value)))
        except Exception:
            return object()

    if isinstance(change.added, dict):
        added = {portable(key): portable(value) for key, value in change.added.items()}
        return change._replace(removed=list(map(portable, change.removed)), added=added)
    return change._replace(added=list(map(portable, change.added)))
