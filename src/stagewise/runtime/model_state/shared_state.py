"""Catch, in real steps, Python state that passes between stages where planning did not see it do so.

Planning sees the forward of one microbatch, so it misses other branches, and all that happens in backward. Real steps
therefore watch the variables that several stages can reach. In an ordinary model none of them ever changes.

A change alone proves nothing, since the variable may be a log or a counter. So the pass is *audited*: it is run again
with each stage seeing only its own changes, and once more with each stage also seeing the other stages' changes. It is
refused if the results differ. An audit is made whenever a stage makes a new kind of change. Once any variable has
changed, one is also made whenever a stage first runs some bytecode of the model, which might read the variable.
"""

import contextlib
import functools
import logging
import numbers
import sys
import types
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError, PipelineError, RankLost, listing
from stagewise.model.code import assigned_in
from stagewise.plan.plan import Plan
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.rerun import Rerun
from stagewise.runtime.tracking.attributes import Attributes
from stagewise.runtime.tracking.variables import Readings, Variable, assign, by_name, differ, explore, variables
from stagewise.values import mutable
from stagewise.values.message import pack, unpack
from stagewise.values.nested import map_tensors

logger = logging.getLogger(__name__)

_TOPIC = "the check of Python state"
_MAX_KINDS = 32
"""How many kinds of change are audited for one variable and stage. A log, say, may get a new key in every step."""


class _Change(NamedTuple):
    """What one action has done to one variable."""

    name: str
    stage: int
    microbatch: int
    removed: Any
    """The keys that a dict has lost, or the number of items that another container has lost."""
    added: Any
    """A container's new items, or the new reading of any other variable."""


class SharedState:
    """Watches the variables that one rank's stages share with other stages, for as long as the plan lasts."""

    def __init__(self, model: LocalModel, plan: Plan) -> None:
        self._model = model
        reachable, codes = explore(model.front.root, [*model.front.layers().values(), model.options.loss_fn])
        self._files = {code.co_filename for code in codes}
        """The source files of the model's code."""
        self._variables = by_name(_assignable(reachable, codes))
        self._watched = _shared_by_stages(model, plan, self._variables)
        """The variables that are read after each action."""
        candidates = self._variables if model.front.has_outer_code else self._watched
        self._attribute_names = {
            id(v.store): name for name, v in candidates.items() if v.attribute and v.store is not None
        }
        """The names of the modules' containers, by id. `Attributes` takes a stage's writes out, and reports them."""
        self._readings = Readings(list(self._watched.values()), in_step=True)
        self._at_start = self._readings.latest
        self._unaudited: dict[Hashable, _Change] = {}
        """One change of each kind that no audit has covered yet."""
        self._audited: list[_Change] = []
        self._audited_kinds: dict[tuple[str, int], set[Hashable]] = {}
        """The kinds of change that need no further audit, by variable and stage."""
        self._audited_code: set[Hashable] = set()
        """The bytecode instructions that each stage has run in audited passes."""
        self._unaudited_code: set[Hashable] = set()
        self._first_pass = True

    def __bool__(self) -> bool:
        """Return whether there is anything to watch."""
        return bool(self._watched or self._attribute_names)

    def begin(self) -> None:
        """Start a pass. Whatever has changed since the last one is the caller's doing, and needs no audit."""
        self._at_start = self._readings.read()
        # `_unaudited` stays, since the changes of a pass that has failed are still in the variables.
        self._unaudited_code = set()

    @contextlib.contextmanager
    def watching(self, attributes: Attributes, stage: int, backward: bool, microbatch: int) -> Iterator[None]:
        """Note what an action of a real pass changes."""
        if self._model.options.launch == "inline":  # other ranks have run meanwhile, with the same globals
            self._readings.read()
        has_changed = any(change.name in self._watched for change in self._audited)
        with self._tracing(stage) if has_changed else contextlib.nullcontext():
            yield
        before = self._readings.latest
        after = self._readings.read()
        if after is not before:
            for (name, variable), old, new in zip(self._watched.items(), before, after, strict=True):
                if differ(old, new):
                    self._note(_Change(name, stage, microbatch, *_difference(variable, old, new)), backward)
        if not backward:
            for store, old, new in attributes.written(stage):
                if id(store) in self._attribute_names:
                    name = self._attribute_names[id(store)]
                    self._note(_Change(name, stage, microbatch, *mutable.difference(old, new)), backward)

    def has_news(self) -> bool:
        """Return whether the pass has done anything on this rank that no audit has covered."""
        if self._first_pass and self._model.front.has_outer_code:  # planning has just judged the modules' attributes
            self._accept([kind for kind, change in self._unaudited.items() if change.name not in self._watched])
        self._first_pass = False
        return bool(self._unaudited or self._unaudited_code)

    def audit(self, rerun: Rerun) -> None:
        """Refuse the pass if its results depend on what one stage leaves for another. All workers must call this."""
        context = self._model.context
        by_rank = context.all_gather_pp(_TOPIC, lambda: list(map(_picklable, self._unaudited.values())))
        new_changes = [change for changes in by_rank for change in changes]
        if new_changes:  # code that has been audited before may read them
            self._audited_code = set()
        try:
            with rerun.rewound():
                isolated = rerun.run(functools.partial(self._showing, {}, [], []))
            with rerun.rewound():
                shared = rerun.run(functools.partial(self._showing, {}, self._audited, new_changes))
            agree = isolated.matches(shared)
        except RankLost:
            raise
        except PipelineError as error:  # the model cannot do without the state
            logger.info("The pass fails when its stages see other Python state: %s", str(error))
            agree = False
        if not all(context.all_gather(_TOPIC, lambda: agree)):
            by_worker = context.all_gather(_TOPIC, lambda: list(map(self._describe, new_changes or self._audited)))
            names = listing(dict.fromkeys(label for labels in by_worker for label in labels), 3)
            # Otherwise the same batch would change nothing the next time, and so would be accepted.
            assign(self._watched.values(), self._at_start)
            self._unaudited = {}
            raise ConfigError(
                f"The model changes {names}, and on this batch the result of another stage depends on that, which "
                "other processes would not see. Pass the value on as a result or with sw.stash, or give a split that "
                "keeps its users in one stage."
            )
        self._accept(list(self._unaudited))
        self._audited_code |= self._unaudited_code
        self._audited += new_changes

    def _accept(self, kinds: list[Hashable]) -> None:
        """Mark some of the unaudited kinds of change as harmless."""
        for kind in kinds:
            change = self._unaudited.pop(kind)
            self._audited_kinds[change.name, change.stage].add(kind)

    def _describe(self, change: _Change) -> str:
        variable = self._variables.get(change.name)
        return f"{variable.label if variable else change.name} in stage {change.stage}"

    @contextlib.contextmanager
    def _showing(
        self,
        views: dict[int, list[list[Any]]],
        old_changes: list[_Change],
        new_changes: list[_Change],
        stage: int,
        backward: bool,
        microbatch: int,
    ) -> Iterator[None]:
        """Run an action of an audit on its stage's view of the variables, with the other stages' changes applied.

        `views` keeps each stage's values from one action to the next.
        """
        assign(self._watched.values(), views.get(stage, self._at_start))
        # The latest change up to this microbatch comes last, and so prevails.
        changes = [*old_changes, *sorted(new_changes, key=lambda change: change.microbatch <= microbatch)]
        foreign = [(self._variables[c.name], c) for c in changes if c.stage != stage and c.name in self._variables]
        for variable, change in foreign:
            if change.removed:
                mutable.patch(variable.store, (change.removed, {} if isinstance(variable.store, dict) else []))
        for variable, change in foreign:
            if change.name in self._watched or not backward:
                added = self._without_replayed(change, changes, stage)
                if variable.store is None:
                    variable.write(added)
                else:
                    mutable.patch(variable.store, ([] if isinstance(variable.store, dict) else 0, added))
        with self._tracing(stage):
            yield
        views[stage] = [variable.read() for variable in self._watched.values()]

    def _without_replayed(self, change: _Change, changes: list[_Change], stage: int) -> Any:
        """Return what a change adds, less the attributes that the stage itself writes as it replays earlier stages."""
        replayed = [c.added for c in changes if (c.name, c.stage) == (change.name, stage)]
        if change.name in self._watched or not replayed:
            return change.added
        if not isinstance(change.added, dict):
            return []
        return {key: value for key, value in change.added.items() if all(key not in added for added in replayed)}

    def _note(self, change: _Change, backward: bool) -> None:
        """Ask for an audit of a change, unless one of its kind has been audited."""
        if isinstance(change.added, dict):
            by_key = {key if isinstance(key, str) else None: _kind(value) for key, value in change.added.items()}
            added: Iterable[Hashable] = by_key.items()
        else:
            added = map(_kind, change.added)
        kind = change.name, change.stage, backward, bool(change.removed), frozenset(added)
        audited = self._audited_kinds.setdefault((change.name, change.stage), set())
        if kind not in audited and len(audited) < _MAX_KINDS:
            self._unaudited.setdefault(kind, change)

    @contextlib.contextmanager
    def _tracing(self, stage: int) -> Iterator[None]:
        """Note the bytecode instructions of the model's code that the stage runs for the first time."""
        reached: set[Hashable] = set()

        def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
            if frame.f_code.co_filename not in self._files:
                return None
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return on_instruction

        def on_instruction(frame: types.FrameType, event: str, argument: Any) -> Any:
            reached.add((stage, frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
            return on_instruction

        if self._model.options.compile:
            private.never_compile(on_call)
            private.never_compile(on_instruction)
        if sys.gettrace() is not None:  # a debugger's trace function stays in place, so every pass must be audited
            self._unaudited_code.add(None)
            yield
            return
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)
        self._unaudited_code |= reached - self._audited_code


def _assignable(reachable: list[Variable], codes: list[types.CodeType]) -> list[Variable]:
    """Leave out the globals, class attributes and closure variables that no code assigns to, which are most."""
    assigned = {name for code in codes for name in assigned_in(code)}
    for code in codes:
        if "setattr" in code.co_names or "globals" in code.co_names:
            assigned.update(constant for constant in code.co_consts if isinstance(constant, str))
    return [variable for variable in reachable if not variable.name or variable.name in assigned]


def _shared_by_stages(model: LocalModel, plan: Plan, candidates: dict[str, Variable]) -> dict[str, Variable]:
    """Return the variables that the code of more than one stage can reach, and that no journal carries."""
    if model.front.has_outer_code:
        return {name: variable for name, variable in candidates.items() if not variable.attribute}
    stage_counts = Counter[Hashable]()
    for index, positions in enumerate(plan.stages):
        layers = [model.front.layer(plan.units[position].name) for position in positions]
        root = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
        if index == len(plan.stages) - 1:
            layers.append(model.options.loss_fn)
        stage_counts.update(variable.place for variable in variables(root, layers))
    return {name: variable for name, variable in candidates.items() if stage_counts[variable.place] > 1}


def _difference(variable: Variable, old: list[Any], new: list[Any]) -> tuple[Any, Any]:
    """Return `_Change.removed` and `_Change.added` for two readings. A dict reads as key, value, key, ..."""
    if variable.store is None:
        return 0, new
    if isinstance(variable.store, dict):
        return mutable.difference(*(dict(zip(flat[::2], flat[1::2], strict=True)) for flat in (old, new)))
    return mutable.difference(old, new)


def _kind(value: Any) -> Any:
    """Return what a branch is likely to test: the value of a flag, the sign of a number, or else the type."""
    if isinstance(value, numbers.Real):
        return type(value), bool(value), bool(value < 0)
    return type(value)


def _picklable(change: _Change) -> _Change:
    """Return a copy of the change for other processes, with a bare `object()` for whatever cannot be pickled."""

    def copy(value: Any) -> Any:
        try:
            with private.plain_tensors():
                copied = unpack(pack(map_tensors(Tensor.detach, value)))
                unpack(pack(copied))  # the copy of a hook's handle, for example, cannot be copied again
                return copied
        except Exception as error:
            logger.debug("A value in %s is audited as a bare object: %s", change.name, type(error).__name__)
            return object()

    if isinstance(change.added, dict):
        added = {copy(key): copy(value) for key, value in change.added.items()}
        return change._replace(removed=list(map(copy, change.removed)), added=added)
    return change._replace(added=list(map(copy, change.added)))
