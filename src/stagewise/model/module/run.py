"""One call of the model's own forward, on one rank.

The outer code, which is the code between the units, runs on every stage from its start up to the first unit of a
later stage. While the journal has entries left, they replace the units and the operations on derived tensors (those
that depend on weights). Whatever depends on the batch alone is simply computed again. Once the journal has run out,
everything runs for real and is added to the journal. This file decides which of the two applies to each call, and
`replay.py` and `recording.py` do the work. For three stages of two units each:

    unit       0       1       2       3       4       5
    stage 0    record  record  leave
    stage 1    replay  replay  record  record  leave
    stage 2    replay  replay  replay  replay  record  record
"""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stagewise import private
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.module import journal, weight_writes
from stagewise.model.module.blocks import Block, HookKey, Interceptors
from stagewise.model.module.ledger import Ledger
from stagewise.model.module.recording import Recorder
from stagewise.model.module.replay import Handover, Replay
from stagewise.model.module.stand_in import QUERIES, StandIn
from stagewise.model.module.watching import BlockWatches
from stagewise.model.scope import Call, Scope, after
from stagewise.values.nested import map_tensors, rebuilt, tensors_in

_ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
"""The calls through which a tensor's data can leave torch, where the journal cannot follow it."""
_RETURNED = "the end of forward"


class JournalledForward(TorchFunctionMode):
    """Replays and records one forward. As a torch function mode, it sees each operation of the outer code.

    `before_new_unit(unit)` is called before each unit that the journal lacks. It may raise to leave the forward, or
    call `replay.start` to extend the journal. For `caching`, see `Recorder`.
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
        self._scope, self._before_new_unit = scope, before_new_unit
        self._interceptors, self._watches, self._shared = interceptors, watches, shared
        self._ledger = Ledger(scope.rng_key.device)
        codec = journal.Codec(self._ledger, shared)
        self._recorder = Recorder(self._ledger, codec, caching)
        self.replay = Replay(scope, self._ledger, codec, self._recorder)
        self._block_calls: dict[int, int] = {}
        self._local = WeakIdKeyDictionary()  # tensors that require a gradient, but depend on no weight
        self._latest_unit = "the start"

    def make_handover(self, resume: str, wanted: Collection[str] | None) -> Handover:
        """Return the entries that were recorded since the last `make_handover`, and the tensors that are still needed.

        `resume` is the unit at which the receiver goes on, or "" at the end of forward. For `wanted`, see
        `Ledger.reachable`.
        """
        if why := self.cut_obstacle():
            raise ConfigError(f"A stage cannot begin at {resume}: {why}")
        return Handover([self._recorder.take_piece()], self.crossing(wanted), resume or _RETURNED)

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
        if self._recorder.region is not None and self._recorder.region is private.checkpoint_region():
            return "a checkpoint spans it and what runs before it. Checkpoint each module alone, or use recompute=."
        return ""

    def call(self, forward: Callable[..., Any], call: Call) -> Any:
        """Run `forward` as outer code, with each call of a block as a unit, and return its output."""
        self._recorder.begin(self._scope.rng_key)
        self._note_local(call)
        self._scope.call_block = self._call_unit
        with self._interceptors:
            output = self._run_outer_code(forward, *call.args, **call.kwargs)
        self.replay.finish(_RETURNED)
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
        """Handle one torch operation of the outer code.

        A query, such as `shape`, is answered at once. An operation without a derived argument is *local*: every stage
        computes it for itself. Any other is replayed while a replay is under way, and is otherwise run and recorded.
        """
        kwargs = kwargs or {}
        if not self._scope.outer:
            return function(*args, **kwargs)
        with private.plain_tensors():
            self.replay.fill_stand_ins()
            tensors = tensors_in((args, kwargs) if kwargs else args)
            derived, is_query = any(map(self._recorder.is_derived, tensors)), function in QUERIES
            if not (self.replay.resume or is_query):
                self._check_tracked(tensors)
            if derived and (is_query or not self.replay.resume) and self._ledger.has_handles(tensors):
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
        if self.replay.resume:
            name = _name_of(function)
            result = self.replay.take_lone_result(name)
            return self.replay.take(name, dict(enumerate(tensors))) if result is None else result
        if (target := weight_writes.target_of(function, args, kwargs)) is not None:
            weight_writes.check(function, target, self._shared.by_key, self._interceptors.blocks)
        if function in _ESCAPES and private.in_custom_function():
            raise _untracked(self._latest_unit)
        inputs: journal.Inputs = {id(tensor): ((i,), tensor) for i, tensor in enumerate(tensors)}
        return self._recorder.record(_name_of(function), inputs, [], functools.partial(compute, *args, **kwargs))

    def _check_tracked(self, tensors: list[Tensor]) -> None:
        """Refuse a tensor that has a `grad_fn` but an unknown origin, since a later stage would lose its gradient.

        An empty tensor has no gradient to lose, and some versions of torch's checkpoint use one.
        """
        for tensor in tensors:
            if (
                tensor.grad_fn
                and tensor.numel()
                and not (self._recorder.is_derived(tensor) or tensor in self._local or isinstance(tensor, StandIn))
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
        if (result := self.replay.take_lone_result(name)) is not None:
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
        while not self.replay.entries:
            self.replay.finish(unit)
            self._before_new_unit(unit)
            if not self.replay.resume:
                return False
        return True

    def _replay_unit(self, name: str, block: Block, roots: dict[Hashable, Any]) -> Any:
        """Fire the hooks that fired within a unit on the stage that ran it, and return the unit's result."""
        while hook := self.replay.next_hook(name):
            self._run_outer_code(block.fire, hook, self.replay.take(name, roots))
        return self.replay.take(name, roots)

    def _run_unit(
        self, name: str, block: Block, inner: Callable[..., Any], call: Call, roots: dict[Hashable, Any]
    ) -> Any:
        watched = self._watches.begin(block, roots)
        # The first watch has reached all that the arguments lead to, and the last all that the block's attributes do.
        inputs = watched[0].reached | watched[-1].reached
        with private.plain_tensors():
            self._check_tracked(tensors_in(call))
            call = Call(self._unwrap(call.args), {key: self._unwrap(value) for key, value in call.kwargs.items()})

        def with_hooks(*args: Any, **kwargs: Any) -> Any:
            with block.intercept_hooks(functools.partial(self._record_hook, name, inputs)):
                return inner(*args, **kwargs)

        forward = with_hooks if any(block.hook_tables) else inner
        run = functools.partial(self._scope.run_unit, name, block.modules[0], call, forward)
        return self._recorder.record(name, inputs, watched, run)

    def _record_hook(
        self, name: str, inputs: journal.Inputs, key: HookKey, hook: Any, module: nn.Module, *arguments: Any
    ) -> Any:
        """Record a forward hook's arguments, and run the hook as outer code.

        A hook is how outer code sees into a unit, so later stages must run it too.
        """
        arguments = self._recorder.record_hook(name, inputs, key, arguments)
        return self._unwrap(self._run_outer_code(hook, module, *arguments))

    def _unwrap(self, value: Any) -> Any:
        """Replace handles with the real tensors. Lists and dicts stay as they are, since a unit may write to them."""
        if isinstance(value, tuple) and tensors_in(value):
            return rebuilt(value, [self._unwrap(item) for item in value])
        return self._ledger.unwrap(value) if isinstance(value, Tensor) else value


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "an operation")
    is_property = name in ("__get__", "__set__") and hasattr(function.__self__, "__name__")
    return f"Tensor.{function.__self__.__name__}" if is_property else name


def _untracked(unit: str) -> PipelineError:
    return ConfigError(
        f"Near {unit}, the model's forward comes by a tensor in a way that later stages cannot follow: through a "
        "global, a callback, or a custom autograd function that works outside torch. Return the tensor from its "
        "module, or call the function from within one of the model's blocks."
    )
