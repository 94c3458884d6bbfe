"""Run a trainer's method in the pipeline's workers, and give the trainer that method's effects.

The *host* is the object whose method runs: a `Trainer`, or a `LightningModule`. `stand_in.py` is the workers' side.
"""

import dis
import functools
import inspect
import itertools
import logging
import math
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.integrations import residents
from stagewise.integrations.model import PipelinedModel
from stagewise.integrations.packing import Codec, Packed, merged
from stagewise.integrations.stand_in import Change, Invoke, NeedsOrder, NotSent, RemoteStep, Snapshot

logger = logging.getLogger(__name__)


class Call(NamedTuple):
    """A call of the method that has yet to run."""

    arguments: Any
    snapshot: Snapshot
    key: tuple[Any, ...]
    """The switches that may decide whether the step keeps the rows apart."""


class Result(NamedTuple):
    """What one call has returned."""

    value: Any
    deferred: list[tuple[tuple[str, ...], tuple[Any, ...], dict[str, Any]]]
    """The calls that the host is still to make, each as a path of attributes and the arguments."""

    def make_calls(self, host: Any) -> None:
        for path, args, kwargs in self.deferred:
            functools.reduce(getattr, path, host)(*args, **kwargs)


class Host(NamedTuple):
    """An adapter's description of its host."""

    instance: Any
    cls: type
    """The class of its stand-ins."""
    attributes: Callable[[], Mapping[str, Any]]
    """Returns the attributes that a step may read and change."""
    provided: Collection[str]
    """The names of the attributes and methods that the adapter gives each stand-in itself."""
    device: torch.device


class RemoteMethod:
    """One method of a host. `invoke` calls it in the workers of `model`. Its name is the first of `names`."""

    def __init__(self, host: Host, model: PipelinedModel, invoke: Invoke, *names: str) -> None:
        self._host, self._model, self._invoke, self._names = host, model, invoke, names
        self._read, self._only_appended = _attributes_used(host.cls, names, host.provided)
        self._unpicklable: set[str] = set()
        self._small: set[str] = set()
        """The attributes that might have been large, and are not."""
        self._large: dict[str, residents.Sender] = {}
        self.in_order = False
        """Whether each batch must have a pass of its own, since it depends on what the one before has changed."""
        self._may_cut = True
        model.host_class = host.cls

    def prepare(self, arguments: Any, given: Any = None, switches: Iterable[Any] = ()) -> Call:
        """Return a call with the host as it is now. `given` goes to `invoke` too, and may hold `switches`."""
        attributes = self._host.attributes()
        names = sorted(self._read & attributes.keys())
        key = *self._names, *map(_coarse, [*map(attributes.get, names), *switches])
        return self._refreshed(Call(arguments, Snapshot({}, {}, self._codec.pack(given), frozenset()), key), names)

    def __call__(self, arguments: Any, given: Any = None, switches: Iterable[Any] = ()) -> Result:
        """Run the method at once, without gradients."""
        return self.run([self.prepare(arguments, given, switches)], factor=None)[0]

    def run(self, calls: list[Call], factor: float | None) -> list[Result]:
        """Run the calls, and add `factor` times their losses' gradients to the pipeline's, unless that is None."""
        with self._model.calling() as pipe:
            ranks = pipe.plan.ranks
        calls, results = list(calls), list[Result]()
        missed: set[str] = set()
        while calls:
            # A few batches would leave most ranks idle, so each is then cut into rows, as long as that is exact.
            is_few = len(calls) + len(results) < ranks and self._may_cut and self._model.job.replicas == 1
            count = 1 if self.in_order or is_few else len(calls)
            try:
                new_results, changed = self._run_pass(calls[:count], factor, gives_up_cutting=is_few and len(calls) > 1)
            except NotSent as missing:
                changed, new_results = {missing.args[0]}, []
                self._add_attribute(missing.args[0], again=missing.args[0] in missed)
                missed |= changed
            except NeedsOrder as cause:
                warn_of_order(str(cause))
                self.in_order, changed, new_results = True, set(), []
            results += new_results
            if new_results:
                missed.clear()
            calls = [self._refreshed(call, changed) for call in calls[len(new_results) :]]
        return results

    @property
    def _codec(self) -> Codec:
        return Codec(self._host.instance, self._model.model, self._host.device)

    def _run_pass(
        self, calls: list[Call], factor: float | None, gives_up_cutting: bool
    ) -> tuple[list[Result], set[str]]:
        """Return the calls' results, and the names of the attributes that they have changed."""
        step = RemoteStep(self._invoke, [call.snapshot for call in calls], 1.0 if factor is None else factor)
        with self._model.calling(changes_weights=True) as pipe, self._model.job.in_step():  # it may change buffers
            batches = [call.arguments for call in calls]
            key = calls[0].key, *sorted(calls[0].snapshot.unsent)  # a probe fails on what has not been sent
            outcome = pipe.run(step, batches, backward=factor is not None, cut_as=key)
        if gives_up_cutting and outcome.microbatches == 1:
            self._may_cut = False
        changes = outcome.values[-1].changes
        for name, change in changes.items():
            self._apply(name, change, calls[change.since].snapshot)
        return [Result(*self._codec.unpack(reply.result)) for reply in outcome.values], set(changes)

    def _apply(self, name: str, change: Change, snapshot: Snapshot) -> None:
        codec, attributes = self._codec, self._host.attributes()
        value = codec.unpack(change.value)
        if change.is_rebound or name not in attributes:
            setattr(self._host.instance, name, value)
        elif isinstance(value, Tensor):
            attributes[name].copy_(value)
        elif (new := merged(name, codec.unpack(snapshot.attributes[name]), value, attributes[name])) is value:
            setattr(self._host.instance, name, new)

    def _add_attribute(self, name: str, again: bool) -> None:
        """Send an attribute from now on that the workers lack: a large one, or one that the search has missed."""
        if again:
            raise ConfigError(
                f"{self._names[0]} reads self.{name}, which cannot be pickled for the pipeline's workers. Use it in a "
                "callback or a hook instead."
            )
        logger.info("%s reads self.%s, which is sent to the workers from now on.", self._names[0], name)
        self._read.add(name)
        self._only_appended.discard(name)
        self._small.add(name)
        if residents.may_be_large(self._host.attributes()[name]):
            packed = self._pack(name)
            if packed and packed.size > residents.LARGE:
                self._large.setdefault(name, residents.Sender()).resend()

    def _refreshed(self, call: Call, names: Iterable[str]) -> Call:
        """Return the call with the present values of these attributes."""
        attributes, small, large = self._host.attributes(), dict(call.snapshot.attributes), dict(call.snapshot.large)
        for name in names:
            if name in self._large:
                large[name] = self._large[name].resident(attributes[name], self._codec)
            elif (name in self._small or not residents.may_be_large(attributes[name])) and (packed := self._pack(name)):
                small[name] = packed
        unsent = frozenset(attributes.keys() - small.keys() - large.keys())
        return call._replace(snapshot=Snapshot(small, large, call.snapshot.given, unsent))

    def _pack(self, name: str) -> Packed | None:
        value = self._host.attributes()[name]
        if name in self._only_appended and type(value) is list:
            value = []  # a list that collects an epoch's outputs would otherwise travel whole with every batch
        try:
            return None if name in self._unpicklable else self._codec.pack(value)
        except ConfigError:
            raise
        except Exception as error:  # it matters only if the method comes to read it
            logger.debug("self.%s cannot be sent to the workers: %s", name, error)
            self._unpicklable.add(name)
            return None


def warn_of_order(cause: str) -> None:
    warnings.warn(f"The accumulation batches run one at a time, since {cause}.", stacklevel=1)


def _coarse(value: Any) -> Any:
    """Return a flag or a text as it is, and for a number whether it is 0, 1, or of which order of magnitude."""
    if isinstance(value, bool | str | None):
        return value
    if not isinstance(value, int | float):
        return ()
    return repr(value) if value in (0, 1) or not math.isfinite(value) else math.floor(math.log10(abs(value)))


def _attributes_used(cls: type, methods: Iterable[str], provided: Collection[str]) -> tuple[set[str], set[str]]:
    """Return the names that some methods of `cls` and those that they call may read, and those only appended to.

    This is a guess from the code, which spares the passes that would find each name out.
    """
    names, read_whole, pending = set(methods), set(), list(methods)
    while pending:
        name = pending.pop()
        for code in _codes_of(vars(base)[name] for base in cls.__mro__ if name in vars(base)):
            for first, second in itertools.pairwise(dis.get_instructions(code)):
                if first.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") and first.argval not in provided:
                    if second.argval not in ("append", "extend"):
                        read_whole.add(first.argval)
                    if first.argval not in names:
                        names.add(first.argval)
                        pending.append(first.argval)
    return names, names - read_whole


def _codes_of(members: Iterable[Any]) -> Iterator[types.CodeType]:
    """Yield the code of methods and properties, with that of the functions within them."""
    getters: list[Any] = [member.fget if isinstance(member, property) else member for member in members]
    functions = map(inspect.unwrap, filter(inspect.isfunction, getters))
    pending = [function.__code__ for function in functions if isinstance(function, types.FunctionType)]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
