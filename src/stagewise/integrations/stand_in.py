"""Run a trainer's method in a worker, on a stand-in for the trainer.

A pipeline runs a step several times, on each stage and for planning, and its workers may be other processes. So each
run gets a new stand-in, an instance of the trainer's class that unpacks the trainer's attributes as they are read. What
the method changes in them goes on to the next batch's stand-in, and back to the trainer in the end.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

import stagewise as sw
from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations import residents
from stagewise.integrations.model import HOST_CLASS
from stagewise.integrations.packing import Codec, Packed


class NotSent(ConfigError):
    """The step has read an attribute that the trainer has not sent. The argument is its name."""


class NeedsOrder(ConfigError):
    """An early stage has read an attribute that an earlier batch's step has changed on the last stage."""


class Deferred:
    """Stands for a method with effects outside the step, such as `log`. It notes its calls for the trainer."""

    def __init__(self, calls: list[Any], *path: str) -> None:
        self._calls, self._path = calls, path

    def __getattr__(self, name: str) -> "Deferred":
        if name.startswith("_"):
            raise AttributeError(name)
        return Deferred(self._calls, *self._path, name)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._calls.append((self._path, args, kwargs))


class Invocation(NamedTuple):
    """What an adapter's function gets, in order to call the method."""

    host: Any
    """The stand-in. What the function puts into its `vars` counts as no change, if it does so through `provide`."""
    model: nn.Module
    arguments: Any
    given: Any
    """What the adapter has sent along with this batch."""
    context: sw.StepContext
    calls: list[Any]
    """The list for each `Deferred`."""
    provide: Callable[..., None]


Invoke = Callable[[Invocation], tuple[Tensor | None, Any]]
"""An adapter's function, which calls the method and returns the loss and the result."""


class Snapshot(NamedTuple):
    """The trainer as it was when it came to one batch."""

    attributes: dict[str, Packed]
    large: dict[str, residents.Resident]
    given: Packed
    unsent: frozenset[str]
    """The names of its other attributes."""


class Change(NamedTuple):
    """What the steps so far have done to one attribute."""

    since: int
    """The first batch whose step has changed it."""
    value: Packed
    is_rebound: bool
    """Whether it has been assigned, and not only changed in place."""


class Reply(NamedTuple):
    """What the step of one batch returns."""

    result: Packed
    """The method's result, and its deferred calls."""
    changes: dict[str, Change]
    """The changes of all the batches. Only the last one's reply has them."""


class RemoteStep:
    """The step function of `Pipeline.run` for one window of batches. Each loss is multiplied by `factor`."""

    def __init__(self, invoke: Invoke, snapshots: list[Snapshot], factor: float) -> None:
        self._invoke, self._snapshots, self._factor = invoke, snapshots, factor
        self._changes: dict[int, dict[str, Change]] = {-1: {}}
        """The changes up to each batch. Only the last stage comes to the end of a step, and knows them."""

    def __call__(self, model: nn.Module, arguments: Any, context: sw.StepContext) -> tuple[Tensor | None, Reply]:
        index = context.index
        snapshot, earlier = self._snapshots[index], self._changes.get(index - 1)
        for resident in self._snapshots[0].large.values():  # a trial may begin with any batch
            residents.receive(resident)
        state = _State(model, snapshot, earlier or {}, context)
        calls: list[Any] = []
        given = state.codec.unpack(snapshot.given)
        loss, result = self._invoke(Invocation(state.host, model, arguments, given, context, calls, state.provide))
        if earlier is None and not context.is_trial:
            raise NeedsOrder("the schedule does not run the batches in order on one rank")
        changes = state.changes(index)
        if not context.is_trial:
            self._changes[index] = changes
        packed = state.codec.pack((result, calls), vars(state.host))
        if loss is not None and self._factor != 1:
            loss = loss * self._factor
        return loss, Reply(packed, changes if index == len(self._snapshots) - 1 else {})


class _State:
    """The attributes of one stand-in."""

    def __init__(
        self, model: nn.Module, snapshot: Snapshot, earlier: dict[str, Change], context: sw.StepContext
    ) -> None:
        self._snapshot, self._earlier, self._context = snapshot, earlier, context
        self._shared: dict[str, list[tuple[Tensor, int]]] = {}
        """The tensors of the large attributes that have been read, with their versions then."""
        cls = vars(model)[HOST_CLASS]
        self.host: Any = object.__new__(_stand_in_class(cls))
        self.codec = Codec(self.host, model, context.device)
        self._loaded: dict[str, tuple[Any, Packed]] = {}
        self._provided: set[str] = set()
        self.provide(_stagewise_state=self)
        for name in {*snapshot.attributes, *snapshot.large, *earlier}:
            if _has_default(cls, name):  # Python would find that, and never ask for the instance's value
                self.load(name)

    def provide(self, **attributes: Any) -> None:
        """Give the stand-in attributes that stay in the worker."""
        vars(self.host).update(attributes)
        self._provided.update(attributes)

    def has(self, name: str) -> bool:
        snapshot = self._snapshot
        return any(name in names for names in (self._earlier, snapshot.attributes, snapshot.large, snapshot.unsent))

    def load(self, name: str) -> Any:
        """Give the stand-in the attribute, as the batches before this one have left it, and return it."""
        if (resident := self._snapshot.large.get(name)) and name not in self._earlier:
            if not residents.receive(resident):
                raise NotSent(name)
            value, tensors = residents.load(resident, self.codec, self._context.device)
            self._shared[name] = [(tensor, private.version(tensor)) for tensor in tensors]
            self.provide(**{name: value})
            return value
        if name in self._earlier and self._context.is_replay:
            raise NeedsOrder(f"the step reads self.{name} before the model's last stage, and also changes it")
        if name not in self._earlier and name not in self._snapshot.attributes:
            raise NotSent(name)
        packed = self._earlier[name].value if name in self._earlier else self._snapshot.attributes[name]
        value = vars(self.host)[name] = self.codec.unpack(packed)
        self._loaded[name] = value, self.codec.pack(value)  # equal values need not pickle alike in two processes
        return value

    def changes(self, index: int) -> dict[str, Change]:
        """Return the earlier batches' changes, with this one's."""
        for name, tensors in self._shared.items():
            if any(private.version(tensor) != version for tensor, version in tensors):
                raise ConfigError(
                    f"The step changes self.{name}, which is too large to be sent back from the workers. Change it "
                    "in a callback. If it has batch norm, put it in eval mode."
                )
        changes = dict(self._earlier)
        for name, value in vars(self.host).items():
            if name in self._provided:
                continue
            loaded, before = self._loaded.get(name, (self, None))
            packed = self.codec.pack(value)
            if before is None or not packed.equals(before):
                earlier = changes.get(name, Change(index, packed, False))
                changes[name] = Change(earlier.since, packed, earlier.is_rebound or value is not loaded)
        return changes


def _has_default(cls: type, name: str) -> bool:
    return hasattr(cls, name) and not isinstance(getattr(cls, name), property)


@functools.lru_cache(32)
def _stand_in_class(cls: type) -> type:
    def get_attribute(host: Any, name: str) -> Any:
        state = vars(host)["_stagewise_state"]
        if state.has(name):
            return state.load(name)
        if hasattr(cls, "__getattr__"):  # a module finds its parameters and children in this way
            return cls.__getattr__(host, name)
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")

    return type(cls.__name__, (cls,), {"__getattr__": get_attribute, "__module__": cls.__module__})
