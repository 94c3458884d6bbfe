"""One call of the model's own forward, on one rank.

The outer code, which is the code between the units, runs on every stage from its start up to the first unit of a
later stage. While the journal has entries left, they replace the units and the operations on derived tensors (those
that depend on weights). Whatever depends on the batch alone is simply computed again. Once the journal has run out,
everything runs for real and is added to the journal. For three stages of two units each:

    unit       0       1       2       3       4       5
    stage 0    record  record  leave
    stage 1    replay  replay  record  record  leave
    stage 2    replay  replay  replay  replay  record  record
"""

import functools
import logging
from collections import deque
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stagewise import private
from stagewise.errors import ConfigError, PipelineError
from stagewise.model import randomness
from stagewise.model.module import journal, weight_writes
from stagewise.model.module.blocks import Block, HookKey, Interceptors
from stagewise.model.module.ledger import Ledger
from stagewise.model.module.stand_in import QUERIES, StandIn
from stagewise.model.module.watching import BlockWatches, Watched
from stagewise.model.scope import Call, Scope, after
from stagewise.values import mutable
from stagewise.values.nested import children, map_tensors, rebuilt, tensors_in

logger = logging.getLogger(__name__)

_ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
"""The calls through which a tensor's data can leave torch, where the journal cannot follow it."""
_RETURNED = "the end of forward"


class Handover(NamedTuple):
    """What one stage sends to the next."""

    journal: list[bytes]
    """The pickled entries, in one piece for each stage that wrote some."""
    tensors: dict[int, Tensor]
    """The derived tensors that are still needed, by their numbers in the ledger."""
    resume: str
    """The unit at which the sender stopped."""


class JournalledForward(TorchFunctionMode):
    """Replays and records one forward. As a torch function mode, it sees each operation of the outer code.

    `before_new_unit(unit)` is called before each unit that the journal lacks. It may raise to leave the forward, or
    call `start_replay` to extend the journal. With `caching`, a tensor that a unit changes in place within one of its
    arguments is taken for that unit's cache, and stays on the unit's rank.
    """

    def __init__(
        self,
        scope: Scope,
        interceptors: Interceptors,
        watches: BlockWatches,
        shared: journal.SharedObjects,
        before_new_unit: Callable[[str], None],
        caching: bool,
    ) -> None:
        super().__init__()
        self._scope, self._before_new_unit, self._caching = scope, before_new_unit, caching
        self._interceptors, self._watches, self._shared = interceptors, watches, shared
        self._ledger = Ledger(scope.rng_key.device)
        self._codec = journal.Codec(self._ledger, shared)
        self._to_replay: deque[journal.Entry] = deque()
        self._handover: Handover | None = None  # kept until its tensors have filled the stand-ins
        self._resume = ""
        """The unit at which the replay must end. It is empty unless a replay is under way."""
        self._recorded: list[journal.Entry] = []
        self._block_calls: dict[int, int] = {}
        self._local = WeakIdKeyDictionary()  # tensors that require a gradient, but depend on no weight
        self._latest_unit = "the start"
        self._region: object = None  # the activation checkpoint within which the latest entry was made

    def start_replay(self, handover: Handover) -> None:
        """Begin to replay what another stage has handed over."""
        for piece in handover.journal:
            self._to_replay += journal.loads(piece)
        self._handover, self._resume = handover, handover.resume
        self._scope.muted = True

    def make_handover(self, resume: str, wanted: Collection[str] | None) -> Handover:
        """Return the entries that were recorded since the last `make_handover`, and the tensors that are still needed.

        `resume` is the unit at which the receiver goes on, or "" at the end of forward. For `wanted`, see
        `Ledger.reachable`.
        """
        if why := self.cut_obstacle():
            raise ConfigError(f"A stage cannot begin at {resume}: {why}")
        entries = journal.dumps(self._recorded)
        self._recorded = []
        return Handover([entries], self.crossing(wanted), resume or _RETURNED)

    def crossing(self, wanted: Collection[str] | None) -> dict[int, Tensor]:
        """Return the tensors that a cut at this moment would have to send."""
        with private.plain_tensors():
            return self._ledger.reachable(wanted)

    def cut_obstacle(self) -> str:
        """Return why the forward cannot be cut at this moment, or "" if it can."""
        if private.in_custom_function():
            return (
                "it is called within a custom autograd function, such as a checkpoint with use_reentrant=True. "
                "Pass use_reentrant=False, or move the function into the module."
            )
        if self._region is not None and self._region is private.checkpoint_region():
            return "a checkpoint spans it and what runs before it. Checkpoint each module alone, or use recompute=."
        return ""

    def call(self, forward: Callable[..., Any], call: Call) -> Any:
        """Run `forward` as outer code, with each call of a block as a unit, and return its output."""
        self._rng_tracker = randomness.RngTracker(self._scope.rng_key)
        self._note_local(call)
        self._scope.call_block = self._call_unit
        with self._interceptors:
            output = self._run_outer_code(forward, *call.args, **call.kwargs)
        self._finish_replay(_RETURNED)
        with private.plain_tensors():
            self._check_tracked(tensors_in(output))
        return output

    def close(self) -> None:
        """Drop every reference that leads back to this run, since a cycle would keep the forward's tensors alive."""
        self._ledger.clear()
        vars(self._scope).pop("call_block", None)
        del self._before_new_unit

    # Outer code

    def _run_outer_code(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._scope.outer = True
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._scope.outer = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._scope.outer:
            return function(*args, **kwargs)
        with private.plain_tensors():
            self._fill_stand_ins()
            tensors = tensors_in((args, kwargs) if kwargs else args)
            derived, is_query = any(map(self._is_derived, tensors)), function in QUERIES
            if not (self._resume or is_query):
                self._check_tracked(tensors)
            if derived and (is_query or not self._resume) and self._ledger.has_handles(tensors):
                args, kwargs = map_tensors(self._ledger.unwrap, (args, kwargs))
        if is_query:
            return function(*args, **kwargs)
        # The observer is told of replayed operations too, so that every stage numbers the calls alike.
        compute = self._scope.observer.operation(function) if self._scope.observer else function
        if not derived and compute is function:
            return self._note_local(self._scope.local_operations.run(function, args, kwargs))
        if not derived:  # the observer may replace the result
            self._scope.local_operations.notice(function)
            return self._note_local(compute(*args, **kwargs))
        if self._resume:
            name = _name_of(function)
            result = self._replay_lone_result(name)
            return self._replay(name, dict(enumerate(tensors))) if result is None else result
        if args and weight_writes.is_write(function):
            weight_writes.check(function, args[0], self._shared.by_key, self._interceptors.blocks)
        if function in _ESCAPES and private.in_custom_function():
            raise _untracked(self._latest_unit)
        inputs: journal.Inputs = {id(tensor): ((i,), tensor) for i, tensor in enumerate(tensors)}
        return self._record(_name_of(function), inputs, [], functools.partial(compute, *args, **kwargs))

    def _check_tracked(self, tensors: list[Tensor]) -> None:
        """Refuse a tensor that has a `grad_fn` but an unknown origin, since a later stage would lose its gradient.

        An empty tensor has no gradient to lose, and some versions of torch's checkpoint use one.
        """
        for tensor in tensors:
            if (
                tensor.grad_fn
                and tensor.numel()
                and not (self._is_derived(tensor) or tensor in self._local or isinstance(tensor, StandIn))
            ):
                raise _untracked(self._latest_unit)

    def _note_local(self, value: Any) -> Any:
        """Note that every stage computes the tensors in `value` for itself, and return `value`."""
        with private.plain_tensors():
            for tensor in tensors_in(value):
                if tensor.requires_grad:
                    self._local[tensor] = None
        return value

    # Units

    def _call_unit(self, block: Block, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Handle a call of a block: replay it if the journal has it, and otherwise run `inner` and record it."""
        calls = self._block_calls.get(id(block), 0)
        self._block_calls[id(block)] = calls + 1
        name = self._latest_unit = block.unit_name(calls)
        if (result := self._replay_lone_result(name)) is not None:
            self._scope.place = after(name)
            return result
        self._scope.place = name
        # What the unit may write to besides the block's attributes, under keys that are the same on every stage.
        roots: dict[Any, Any] = {**dict(enumerate(args)), **kwargs, "sw.stash": self._scope.stashed}
        # This mode slows every operation, so it is left during a unit. That is possible only if no mode lies above it.
        leave_mode = private.innermost_mode() is self
        self._scope.outer = False
        if leave_mode:
            self.__exit__(None, None, None)
        try:
            if self._is_in_journal(name):
                result = self._replay_unit(name, block, roots | block.writers)
            else:
                result = self._run_unit(name, block, inner, Call(args, kwargs), roots)
        finally:
            self._scope.outer = True
            if leave_mode:
                self.__enter__()
        self._scope.place = after(name)
        return result

    def _is_in_journal(self, unit: str) -> bool:
        """Return whether to replay a unit. If the journal has run out, `before_new_unit` may leave or extend it."""
        while not self._to_replay:
            self._finish_replay(unit)
            self._before_new_unit(unit)
            if not self._resume:
                return False
        return True

    def _replay_unit(self, name: str, block: Block, roots: dict[Hashable, Any]) -> Any:
        """Fire the hooks that fired within a unit on the stage that ran it, and return the unit's result."""
        while self._to_replay[0].hook and self._to_replay[0].name == name:
            self._run_outer_code(block.fire, self._to_replay[0].hook, self._replay(name, roots))
        return self._replay(name, roots)

    def _run_unit(
        self, name: str, block: Block, inner: Callable[..., Any], call: Call, roots: dict[Hashable, Any]
    ) -> Any:
        watched = self._watches.begin(block, roots)
        inputs = watched[0].reached | watched[-1].reached
        with private.plain_tensors():
            self._check_tracked(tensors_in(call))
            call = Call(self._unwrap(call.args), {key: self._unwrap(value) for key, value in call.kwargs.items()})

        def with_hooks(*args: Any, **kwargs: Any) -> Any:
            with block.intercept_hooks(functools.partial(self._record_hook, name, inputs)):
                return inner(*args, **kwargs)

        forward = with_hooks if any(block.hook_tables) else inner
        run = functools.partial(self._scope.run_unit, name, block.modules[0], call, forward)
        return self._record(name, inputs, watched, run)

    def _record_hook(
        self, name: str, inputs: journal.Inputs, key: HookKey, hook: Any, module: nn.Module, *arguments: Any
    ) -> Any:
        """Record a forward hook's arguments, and run the hook as outer code.

        A hook is how outer code sees into a unit, so later stages must run it too.
        """
        with private.plain_tensors():
            arguments = self._wrap(arguments, inputs)
            self._append(journal.Entry(name, self._codec.encode(arguments, inputs), hook=key), with_python_rng=True)
        return self._unwrap(self._run_outer_code(hook, module, *arguments))

    # The journal

    def _record(self, name: str, inputs: journal.Inputs, watched: list[Watched], run: Callable[[], Any]) -> Any:
        """Run a unit or an operation, and record its result and what it changed in `inputs`.

        Only a unit can change containers, so for an operation nothing is `watched`.
        """
        with private.plain_tensors():
            local = [(path, t) for path, t in inputs.values() if isinstance(t, Tensor) and not self._is_derived(t)]
            versions = [private.version(tensor) for _, tensor in local]
        result = run()
        with private.plain_tensors():
            adopted = self._adopt_written(local, versions, result, inputs) if local else ()
            result = self._wrap(result, inputs)
            try:
                changes = [change for part in watched for change in part.changes()]
                encoded = self._codec.encode(result, inputs)
                writes = [write for change in changes for write in self._codec.encode_change(*change, inputs)]
                entry = journal.Entry(name, encoded, None, tuple(writes), adopted)
            except Exception as error:  # it matters only if a later stage replays the entry, and that stage raises
                _log_unpicklable(name, repr(error))
                entry = journal.Entry(name, None, adopted=adopted)
            self._append(entry, with_python_rng=bool(watched))
        return result

    def _adopt_written(
        self, local: list[tuple[mutable.Path, Tensor]], versions: list[int], result: Any, inputs: journal.Inputs
    ) -> tuple[Any, ...]:
        """Let the ledger adopt each local input that has become derived, and return their paths and descriptions.

        `out = torch.zeros(...); out[i] = block(x)` makes `out` derived. So does a result that is a view of it, since
        later code may write to `out` through that view.
        """
        viewed = {id(private.base(tensor)) for tensor in tensors_in(result) if id(tensor) not in inputs}
        adopted = []
        for (path, tensor), version in zip(local, versions, strict=True):
            if private.version(tensor) != version or id(private.base(tensor)) in viewed:
                is_cache = self._caching and len(path) > 1
                adopted.append((path, self._ledger.adopt(tensor, place=journal.place_of(path) if is_cache else "")))
        return tuple(adopted)

    def _append(self, entry: journal.Entry, with_python_rng: bool) -> None:
        """Add an entry to the journal, with the generators' state, since a stage that replays it draws nothing."""
        changes = self._rng_tracker.changes(with_python_rng)
        if any(changes):
            entry = entry._replace(rng_changes=changes)
        elif entry.result and not (entry.result[0] or entry.hook or entry.writes or entry.adopted):
            entry = journal.Entry(entry.name, entry.result, lone_result=entry.result[1][0])
        self._recorded.append(entry)
        self._region = private.checkpoint_region()

    def _replay_lone_result(self, name: str) -> Tensor | None:
        """Take the next entry and return its stand-in, if it is for `name` and needs nothing else done.

        Most entries are such, so this is what a stage pays for each unit before it. The last one always needs more.
        """
        to_replay = self._to_replay
        if len(to_replay) < 2 or to_replay[0].name != name or (description := to_replay[0].lone_result) is None:
            return None
        to_replay.popleft()
        with private.plain_tensors():
            return self._ledger.resolve(description)

    def _replay(self, name: str, roots: dict[Hashable, Any]) -> Any:
        """Take the next entry, which must be for `name`, repeat its writes to `roots`, and return its result."""
        if not self._to_replay or self._to_replay[0].name != name:
            raise self._diverged(name)
        entry = self._to_replay.popleft()
        with private.plain_tensors():
            for path, description in entry.adopted:
                self._ledger.replay_adoption(mutable.follow(roots, path), description)
            result = self._codec.decode(entry.result, name, roots)
            self._codec.repeat_writes(entry, roots)
            self._rng_tracker.apply(*entry.rng_changes)
            self._region = private.checkpoint_region()
            self._fill_stand_ins()
        return result

    def _finish_replay(self, unit: str) -> None:
        """End the replay, if one is under way, at this unit. That must be where the sender stopped."""
        if self._resume:
            if self._to_replay or self._resume != unit:
                raise self._diverged(unit)
            self._fill_stand_ins()
            self._resume = ""
            self._scope.muted = False

    def _fill_stand_ins(self) -> None:
        """Give the stand-ins the received tensors, if the journal has run out.

        This cannot wait for the stage's first unit, since a checkpoint saves its arguments before it calls the unit.
        """
        if self._handover and not self._to_replay and not private.in_custom_function():
            handover, self._handover = self._handover, None
            with private.plain_tensors():
                self._ledger.fill_stand_ins(handover.tensors)
            handover.tensors.clear()

    def _diverged(self, reached: str) -> PipelineError:
        expected = self._to_replay[0].name if self._to_replay else self._resume
        return ConfigError(
            f"The model's forward ran differently on two stages: one came to {expected} where the other came to "
            f"{reached}. Its control flow must depend only on the batch, the weights and seeded random draws, not on "
            "the time, the process, or state that a later part of the forward changes."
        )

    # Derived tensors

    def _is_derived(self, tensor: Tensor) -> bool:
        """Return whether a tensor is a parameter or a buffer, or depends on one."""
        return tensor in self._ledger or id(tensor) in self._codec.keys

    def _unwrap(self, value: Any) -> Any:
        """Replace handles with the real tensors. Lists and dicts stay as they are, since a unit may write to them."""
        if isinstance(value, tuple) and tensors_in(value):
            return rebuilt(value, [self._unwrap(item) for item in value])
        return self._ledger.unwrap(value) if isinstance(value, Tensor) else value

    def _wrap(self, value: Any, inputs: journal.Inputs) -> Any:
        """Replace newly computed tensors with handles. Lists and dicts keep their identity, and change in place."""
        if isinstance(value, Tensor):
            on_every_stage = id(value) in self._codec.keys or (id(value) in inputs and value not in self._ledger)
            return value if on_every_stage else self._ledger.wrap(value)
        if id(value) in inputs or not tensors_in(value):
            return value
        if isinstance(value, tuple):
            return rebuilt(value, [self._wrap(item, inputs) for item in value])
        if isinstance(value, list | dict):
            for key, item in children(value) or ():
                value[key] = self._wrap(item, inputs)
        return value


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "an operation")
    is_property = name in ("__get__", "__set__") and hasattr(function.__self__, "__name__")
    return f"Tensor.{function.__self__.__name__}" if is_property else name


@functools.lru_cache(1024)  # so that the line is logged once, and not for every microbatch
def _log_unpicklable(name: str, reason: str) -> None:
    logger.debug("No later stage can replay %s, since what it returns or stores cannot be pickled: %s", name, reason)


def _untracked(unit: str) -> PipelineError:
    return ConfigError(
        f"Near {unit}, the model's forward comes by a tensor in a way that later stages cannot follow: through a "
        "global, a callback, or a custom autograd function that works outside torch. Return the tensor from its "
        "module, or call the function from within one of the model's blocks."
    )
