"""One call of the model's own forward, on one rank.

The forward's outer code runs in full on every stage, up to the first unit of a later one. While the journal
has entries left, they stand in for the units and for the operations on tensors that derive from weights;
what depends on the batch alone is simply done again. After that, all runs for real and is added to it.
"""

import functools
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stagewise import private
from stagewise.errors import ConfigError, PipelineError
from stagewise.model import randomness
from stagewise.model.module import journal
from stagewise.model.module.blocks import Block, HookKey, calls_through
from stagewise.model.module.journal import Codec, Common, Entry
from stagewise.model.module.ledger import Ledger
from stagewise.model.module.stand_in import QUERIES, StandIn
from stagewise.model.scope import ANCHOR, Call, Scope, after
from stagewise.values import mutable
from stagewise.values.nested import children, map_tensors, rebuilt, tensors_in

_ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
_RETURNED = "the end of forward"


class Handover(NamedTuple):
    """What crosses a cut."""

    journal: list[bytes]
    tensors: dict[int, Tensor]
    resume: str
    """The unit at which the sender stopped."""


class Run(TorchFunctionMode):
    """`arrive(unit)` is called before each unit that the journal lacks. It may raise, or extend the journal.

    `caching`: what a unit changes in place within its arguments is a cache of its own, and stays with it.
    """

    def __init__(self, scope: Scope, common: Common, arrive: Callable[[str], None], caching: bool) -> None:
        super().__init__()
        self._scope, self._arrive = scope, arrive
        self._ledger = Ledger(scope.rng_key.device)
        self._codec = Codec(self._ledger, common)
        self._to_replay: deque[Entry] = deque()
        self._handover: Handover | None = None  # until its tensors have been grafted
        self._resume = ""
        self._written: list[Entry] = []
        self._calls: Counter[int] = Counter()
        self._caching = caching
        self._local = WeakIdKeyDictionary()  # what has a history, but none that leads to a weight
        self._latest = "the start"
        self._region: object = None  # the checkpoint that the latest entry was made in

    def take(self, handover: Handover) -> None:
        self._to_replay.extend(entry for data in handover.journal for entry in journal.loads(data))
        self._handover, self._resume, self._scope.muted = handover, handover.resume, True

    def give(self, resume: str, wanted: Collection[str] | None) -> Handover:
        """What this rank has added to the journal since it last gave, and the tensors that are still needed."""
        if why := self.obstacle():
            raise ConfigError(f"A stage cannot begin at {resume}: {why}")
        written, self._written = self._written, []
        with private.plain_tensors():
            return Handover([journal.dumps(written)], self._ledger.reachable(wanted), resume or _RETURNED)

    def obstacle(self) -> str:
        """Why the forward cannot be cut at this moment, if it cannot."""
        if private.in_custom_function():
            return (
                "it is called within a custom autograd function, such as a checkpoint with use_reentrant=True. "
                "Pass use_reentrant=False, or move the function into the module."
            )
        if self._region is not None and self._region is private.checkpoint_region():
            return "a checkpoint spans it and what runs before it. Checkpoint each module alone, or use recompute=."
        return ""

    def call(self, blocks: Sequence[Block], forward: Callable[..., Any], call: Call) -> Any:
        """Run `forward`, in which the blocks are called."""
        self._generators = randomness.Follower(self._scope.rng_key)
        self._note_local(call)
        with calls_through(blocks, self._call_unit):
            output = self._within(False, functools.partial(forward, *call.args, **call.kwargs))
        self.catch_up(_RETURNED)
        with private.plain_tensors():
            self._check_followed(tensors_in(output))
        return output

    def catch_up(self, unit: str) -> None:
        """Replay ends here, and must end where the sender stopped."""
        if self._resume:
            if self._to_replay or self._resume != unit:
                raise _diverged(self._to_replay[0].name if self._to_replay else self._resume, unit)
            self._graft()
            self._resume, self._scope.muted = "", False

    def close(self) -> None:
        """Let go of all that leads back here, since a cycle would keep the forward's tensors.

        A checkpoint that was given a block's `forward` still calls it through this run, in backward.
        """
        self._ledger.clear()
        self._scope = Scope(self._scope.rng_key)
        del self._arrive

    # Operations between units

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._scope.outer:
            return function(*args, **kwargs)
        with private.plain_tensors():
            self._graft()
            tensors = tensors_in((args, kwargs) if kwargs else args)
            derived = any(tensor in self._ledger or id(tensor) in self._codec.keys for tensor in tensors)
            if not self._resume and function not in QUERIES:
                self._check_followed(tensors)
            real = self._real((args, kwargs)) if derived else (args, kwargs)
        if function in QUERIES:
            return function(*real[0], **real[1])
        # The observer is told of replayed operations too, so that every stage numbers the calls alike.
        compute = self._scope.observer.operation(function) if self._scope.observer else function
        if not derived:
            return self._note_local(compute(*args, **kwargs))
        name = _name(function)
        if self._resume:
            return self._replay(name, dict(enumerate(tensors)))
        if function in _ESCAPES and private.in_custom_function():
            raise _unfollowed(self._latest)
        inputs = {id(tensor): ((i,), tensor) for i, tensor in enumerate(tensors)}
        return self._record(name, inputs, lambda: compute(*real[0], **real[1]), unit=False)  # type: ignore[arg-type]

    def _check_followed(self, tensors: list[Tensor]) -> None:
        """A tensor with a history came from somewhere, and a later stage would lose its gradient.

        An empty one has none to lose; some versions of torch's checkpoint use one.
        """
        for tensor in tensors:
            if (
                tensor.grad_fn
                and tensor.numel()
                and not (self._is_derived(tensor) or tensor in self._local or isinstance(tensor, StandIn))
            ):
                raise _unfollowed(self._latest)

    def _note_local(self, value: Any) -> Any:
        with private.plain_tensors():
            for tensor in tensors_in(value):
                if tensor.requires_grad:
                    self._local[tensor] = None
        return value

    # Units

    def _call_unit(self, block: Block, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._scope.outer:
            return inner(*args, **kwargs)
        name = block.unit(self._calls[id(block)])
        self._calls[id(block)] += 1
        self._latest = self._scope.place = name
        roots: dict[Any, Any] = {**dict(enumerate(args)), **kwargs, "sw.stash": self._scope.stashed, **block.writers}
        result = self._within(True, self._run_or_replay, name, block, inner, Call(args, kwargs), roots)
        self._scope.place = after(name)
        return result

    def _run_or_replay(self, name: str, block: Block, inner: Any, call: Call, roots: dict[Hashable, Any]) -> Any:
        while not self._to_replay:
            self.catch_up(name)
            self._arrive(name)
            if not self._resume:
                return self._run_unit(name, block, inner, call, roots)
        while (entry := self._to_replay[0]).hook and entry.name == name:
            self._within(False, block.fire, entry.hook, self._replay(name, roots))
        return self._replay(name, roots)

    def _run_unit(
        self, name: str, block: Block, inner: Callable[..., Any], call: Call, roots: dict[Hashable, Any]
    ) -> Any:
        inputs = mutable.walk(roots.items())
        with private.plain_tensors():
            self._check_followed(tensors_in(call))
            # Lists and dicts are passed as they are, since the unit may write to them.
            real = Call(
                self._real_within_tuples(call.args), {k: self._real_within_tuples(v) for k, v in call.kwargs.items()}
            )

        def run(*args: Any, **kwargs: Any) -> Any:
            with block.hooks_through(functools.partial(self._fire, name, inputs)):
                return inner(*args, **kwargs)

        chosen = run if any(block.tables) else inner
        return self._record(name, inputs, lambda: self._scope.run_unit(name, block.modules[0], real, chosen), unit=True)

    def _fire(self, name: str, inputs: dict[int, Any], key: HookKey, hook: Any, module: nn.Module, *given: Any) -> Any:
        """A forward hook is how outer code sees into a unit, so it runs as outer code, on later stages too."""
        with private.plain_tensors():
            given = self._hand(given, inputs)
            self._log(Entry(name, self._codec.write(given, inputs), hook=key), other_draws=True)
        return self._real_within_tuples(self._within(False, hook, module, *given))

    def _within(self, unit: bool, run: Callable[..., Any], *args: Any) -> Any:
        """Within a unit the mode is taken off, where it can be, since it slows every operation."""
        switch = not unit or private.innermost_mode() is self
        self._scope.outer = not unit
        if switch:
            self.__exit__(None, None, None) if unit else self.__enter__()
        try:
            return run(*args)
        finally:
            self._scope.outer = unit
            if switch:
                self.__enter__() if unit else self.__exit__(None, None, None)

    # The journal

    def _record(
        self, name: str, inputs: dict[int, tuple[mutable.Path, Any]], run: Callable[[], Any], unit: bool
    ) -> Any:
        with private.plain_tensors():
            own = [(path, t) for path, t in inputs.values() if isinstance(t, Tensor) and not self._is_derived(t)]
            versions = [private.version(tensor) for _, tensor in own]
        owners = [(path, value) for path, value in inputs.values() if not isinstance(value, Tensor)]
        watch = mutable.Watch(mutable.store_of(value) for _, value in owners)
        result = run()
        with private.plain_tensors():
            # A view of an input could be written through later.
            viewed = {id(private.base(t)) for t in tensors_in(result) if id(t) not in inputs} if own else ()
            adopted = tuple(
                (path, self._ledger.adopt(tensor, place=_place(path) if self._caching and len(path) > 1 else ""))
                for (path, tensor), version in zip(own, versions, strict=True)
                if private.version(tensor) != version or id(private.base(tensor)) in viewed
            )
            result = self._hand(result, inputs)
            try:
                writes = [
                    (owners[at][0], watch.before[at], mutable.content(watch.stores[at])) for at in watch.changed()
                ]
                text, changes = self._codec.write(result, inputs), tuple(self._changes(writes, inputs))
            except Exception:  # no matter, unless a later stage replays this
                text, changes = None, ()
            self._log(Entry(name, text, None, changes, adopted), other_draws=unit)
        return result

    def _changes(self, writes: list[tuple[mutable.Path, Any, Any]], inputs: dict[int, Any]) -> Iterator[journal.Text]:
        for path, old, new in writes:
            removed, added = mutable.difference(old, new)
            parts = [{key: value} for key, value in added.items()] if isinstance(added, dict) else [added]
            for part in parts or [added]:
                keys = (*path, *part) if isinstance(part, dict) else path
                yield self._codec.write((path, (removed, part)), inputs, _place(keys))

    def _log(self, entry: Entry, other_draws: bool) -> None:
        """Skipped work would leave the generators elsewhere, so their state is part of the journal."""
        moves = self._generators.moved(other_draws)
        self._written.append(entry._replace(rng_key=moves) if any(moves) else entry)
        self._region = private.checkpoint_region()

    def _replay(self, name: str, roots: dict[Hashable, Any]) -> Any:
        if not self._to_replay or self._to_replay[0].name != name:
            raise _diverged(self._to_replay[0].name if self._to_replay else self._resume, name)
        entry = self._to_replay.popleft()
        with private.plain_tensors():
            for path, description in entry.adopted:
                self._ledger.readopt(mutable.follow(roots, path), description)
            result = self._codec.read(entry.result, name, roots)
            writes = [self._codec.read(text, name, roots) for text in entry.writes]
            for store, change in [(mutable.store_of(mutable.follow(roots, path)), change) for path, change in writes]:
                mutable.patch(store, change)
            self._generators.follow(entry.rng_key)
            self._region = private.checkpoint_region()
            self._graft()
        return result

    def _graft(self) -> None:
        """As soon as the journal has run out, since a checkpoint saves its arguments before it calls the unit."""
        if self._handover and not self._to_replay and not private.in_custom_function():
            handover, self._handover = self._handover, None
            with private.plain_tensors():
                self._ledger.graft(handover.tensors, ANCHOR)
            handover.tensors.clear()

    def _is_derived(self, tensor: Tensor) -> bool:
        return tensor in self._ledger or id(tensor) in self._codec.keys

    def _real(self, value: Any) -> Any:
        return map_tensors(self._ledger.real, value)

    def _real_within_tuples(self, value: Any) -> Any:
        if isinstance(value, tuple) and tensors_in(value):
            return rebuilt(value, [self._real_within_tuples(item) for item in value])
        return self._ledger.real(value) if isinstance(value, Tensor) else value

    def _hand(self, value: Any, inputs: dict[int, Any]) -> Any:
        """Lists and dicts keep their identity, and get the handed tensors in place of their own."""
        if isinstance(value, Tensor):
            common = id(value) in self._codec.keys or (id(value) in inputs and value not in self._ledger)
            return value if common else self._ledger.hand(value)
        if id(value) in inputs or not tensors_in(value):
            return value
        if isinstance(value, tuple):
            return rebuilt(value, [self._hand(item, inputs) for item in value])
        for key, item in children(value) or () if isinstance(value, list | dict) else ():
            value[key] = self._hand(item, inputs)
        return value


def _place(path: mutable.Path) -> str:
    """The same for every unit and index, so that one discovery serves all layers."""
    return ".".join(key for key in path if isinstance(key, str)) or "an argument"


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "an operation")
    return (
        f"Tensor.{function.__self__.__name__}"
        if name in ("__get__", "__set__") and hasattr(function.__self__, "__name__")
        else name
    )


def _diverged(expected: str, found: str) -> PipelineError:
    return ConfigError(
        f"The model's forward ran differently on two stages: one came to {expected} where the other came to {found}. "
        "Its control flow must depend only on the batch, the weights and seeded random draws, not on the time, "
        "the process, or state that a later part of the forward changes."
    )


def _unfollowed(unit: str) -> PipelineError:
    return ConfigError(
        f"Near {unit}, the model's forward comes by a tensor in a way that later stages cannot follow: through a "
        "global, a callback, or a custom autograd function that works outside torch. Return the tensor from its "
        "module, or call the function from within one of the model's blocks."
    )
