"""What a pipeline needs from a launch."""

import contextlib
import functools
import gc
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from stagewise.errors import ConfigError, RankLost
from stagewise.launch.interrupts import Arrival, Deferral, must_give_up
from stagewise.model.front import Front
from stagewise.model.state import blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.saving.checkpoints import Request
from stagewise.runtime.worker import Worker

Arguments = tuple[Any, ...]
Method = TypeVar("Method", bound=Callable[..., Any])

_UNSHARED = {"plan", "lr", "steps", "transport", "loss_scale", "device_type", "reading", "follow", "initial_settings"}
"""The workers' methods that exchange nothing, so that one of several calling processes may call them alone."""

_ECHO = 1.0
"""Seconds within which a job's launcher may pass one Ctrl-C on twice, as torchrun does."""


class Launch(ABC):
    caller = 0
    """The worker that this process is, if it is one."""
    several_callers = False
    """Whether each worker's process makes the calls for itself."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._ended: Exception | None = None
        self._saver: int | None = None
        self.started = False
        """Until then there is no work to lose, so Ctrl-C acts at once."""
        self._lock = threading.RLock()
        self._in_call = self._interrupted = False

    def call(self, method: str, *args: Any) -> Any:
        """Call a method that gives the same result on every worker."""
        return self._guarded(method, lambda: self._run(method, [args] * self.workers))[0]

    def each(self, method: str, *args: Any) -> list[Any]:
        """Call a method, and get the results of the workers that this process calls."""
        return self._guarded(method, lambda: self._run(method, [args] * self.workers))

    def gather(self, method: str, *args: Any) -> list[Any]:
        """Call a method, and get every worker's result."""
        return self._guarded(method, lambda: self._gathered(self._run(method, [args] * self.workers, bulk=True)))

    def scatter(self, method: str, make: Callable[[], list[Any]]) -> None:
        """Call a method with an argument for each worker. Of several calling processes, only the first makes them."""
        self._guarded(method, lambda: self._run(method, [(part,) for part in self._scattered(make)], bulk=True))

    def broadcast(self, value: Any) -> Any:
        """The first calling process's value."""
        return value

    def save(self, request: Request) -> None:
        with self.uninterrupted("save"):
            self.call("save", request)
            # A fork, such as a loader's worker, must not wait.
            self._saver = os.getpid() if request.background else None

    def wait_for_save(self) -> None:
        if self._saver == os.getpid() and self._ended is None:
            with self.uninterrupted("wait_for_save"):
                self._saver = None
                self.call("wait_for_save")

    @contextlib.contextmanager
    def uninterrupted(self, call: str, shared: bool = True) -> Iterator[None]:
        """Keep other threads' calls and a first Ctrl-C waiting. All calling processes make a `shared` call."""
        with self._lock:
            if self._in_call or not self.started:
                yield
                return
            deferral = Deferral(call, _ECHO if self.several_callers else 0.0)
            with deferral.listening():
                try:
                    self._in_call = True
                    if self.several_callers and shared:
                        self._meet(call, deferral)
                    yield
                finally:
                    self._in_call = False
                    self._interrupted |= deferral.pending
                    if deferral.repeated:
                        self._end(_cut_short("a second Ctrl-C", call))

    def finish(self) -> None:
        """Close, once a save in the background is complete or has failed."""
        with contextlib.closing(self):
            self.wait_for_save()

    def restart(self) -> None:
        """Start new workers in place of lost ones."""
        raise NotImplementedError

    def close(self) -> None:
        self._end(
            ConfigError("The pipeline is closed. Make a new one, or call it before close() or the end of `with`.")
        )

    def _end(self, reason: Exception) -> None:
        if self._ended is None:
            self._ended = reason
            self._release()

    def _guarded(self, method: str, action: Callable[[], Any]) -> Any:
        with self.uninterrupted(method, shared=method not in _UNSHARED):
            if self._ended is not None:
                raise type(self._ended)(*self._ended.__reduce__()[1])
            try:
                return action()
            except RankLost as error:
                cause = self._cause(error)
                self._end(RankLost(cause.rank, f"The pipeline ended in an earlier call. {cause}"))
                raise cause from error.__cause__
            except BaseException as error:
                if not isinstance(error, Exception):  # the ranks have been left in mid-call
                    self._end(_cut_short(type(error).__name__, method))
                raise

    def _meet(self, call: str, deferral: Deferral) -> None:
        """Wait for the other calling processes, and give the call up if a Ctrl-C has made them skip it."""

        def arrivals() -> list[Arrival]:
            return self._guarded(
                call, lambda: self._exchanged(call, Arrival(call, self._interrupted, deferral.pending))
            )

        while len({(arrival.call, arrival.interrupted) for arrival in arrivals()}) > 1:
            leaving = must_give_up(arrivals())  # once more, since the signal may have come during the wait
            if leaving[self.caller]:
                self._interrupted = True
                raise KeyboardInterrupt
            if not any(leaving):  # if the calls differ, they will say so themselves
                break
        self._interrupted = False

    @abstractmethod
    def _run(self, method: str, arguments: list[Arguments], bulk: bool = False) -> list[Any]:
        """The results of the workers that this process calls. `bulk`: arguments or results may be large."""

    @abstractmethod
    def _release(self) -> None: ...

    def _exchanged(self, call: str, value: Any) -> list[Any]:
        """Return every calling process's value, at the start of a call."""
        return [value]

    def _gathered(self, results: list[Any]) -> list[Any]:
        return results

    def _scattered(self, make: Callable[[], list[Any]]) -> list[Any]:
        return make()

    def _cause(self, error: RankLost) -> RankLost:
        """The first loss, of which this one may be a consequence."""
        return error


def uninterrupted(method: Method) -> Method:
    """Decorate a method of the pipeline, so that Ctrl-C comes neither between its calls nor before its bookkeeping."""

    @functools.wraps(method)
    def whole(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        with pipeline._launch.uninterrupted(method.__name__.replace("__call__", "pipe(...)").lstrip("_")):
            return method(pipeline, *args, **kwargs)

    return cast(Method, whole)


def _cut_short(cause: str, call: str) -> ConfigError:
    return ConfigError(f"The pipeline was closed when {cause} ended a call of {call}. Make a new one.")


def copies(front: Front, options: Options, devices: list[torch.device]) -> list[tuple[Front, Options]]:
    """For ranks in the caller's process: a model for each, without its weights, or else the caller's own."""
    if not options.copy:
        return [(front, options)] * len(devices)
    parts = [*front.root.modules(), *front.captured]
    with copying():
        drawn = blueprint.for_this_process((front, options), Tensors(front.root), parts)
        return [drawn.build(blueprint.copier(device)) for device in devices]


def close_workers(workers: Sequence[Worker]) -> None:
    """Free the tensors of ranks in the caller's process."""
    references = [reference for worker in workers for reference in worker.close()]
    if any(reference() is not None for reference in references):
        gc.collect()  # the model or the optimizer is in a cycle of its own


@contextlib.contextmanager
def copying() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"The model, a function in the options or an argument cannot be copied: {type(error).__name__}: {error}. "
            "Each must be something that cloudpickle can pickle, so keep files, locks and connections out of them."
        ) from error
