"""What a pipeline needs from a launch."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stagewise.errors import ConfigError, RankLost
from stagewise.model import blueprint
from stagewise.model.front import Front
from stagewise.model.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.checkpoints import Request

Arguments = tuple[Any, ...]


class Launch(ABC):
    caller = 0
    """The worker that this process is, if it is one."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._ended: Exception | None = None
        self._saver: int | None = None

    def call(self, method: str, *args: Any) -> Any:
        """Call a method that gives the same result on every worker."""
        return self._guarded(method, lambda: self._run(method, [args] * self.workers))[0]

    def gather(self, method: str, *args: Any) -> list[Any]:
        """Call a method, and get every worker's result."""
        return self._guarded(method, lambda: self._gathered(self._run(method, [args] * self.workers, bulk=True)))

    def scatter(self, method: str, make: Callable[[], list[Any]]) -> None:
        """Call a method with an argument for each worker. Of several calling processes, only the first makes them."""
        parts = self._guarded(method, lambda: self._scattered(make))
        self._guarded(method, lambda: self._run(method, [(part,) for part in parts], bulk=True))

    def broadcast(self, value: Any) -> Any:
        """The first calling process's value."""
        return value

    def save(self, request: Request) -> None:
        self.call("save", request)
        self._saver = os.getpid() if request.background else None  # a fork, such as a loader's worker, must not wait

    def wait_for_save(self) -> None:
        if self._saver == os.getpid() and self._ended is None:
            self._saver = None
            self.call("wait_for_save")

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
                self._end(ConfigError(f"The pipeline was closed when {type(error).__name__} ended a call of {method}."))
            raise

    @abstractmethod
    def _run(self, method: str, arguments: list[Arguments], bulk: bool = False) -> list[Any]:
        """The results of the workers that this process calls. `bulk`: arguments or results may be large."""

    @abstractmethod
    def _release(self) -> None: ...

    def _gathered(self, results: list[Any]) -> list[Any]:
        return results

    def _scattered(self, make: Callable[[], list[Any]]) -> list[Any]:
        return make()

    def _cause(self, error: RankLost) -> RankLost:
        """The first loss, of which this one may be a consequence."""
        return error


def copies(front: Front, options: Options, devices: list[torch.device]) -> list[tuple[Front, Options]]:
    """For ranks in the caller's process: a model for each, without its weights, or else the caller's own."""
    if not options.copy:
        return [(front, options)] * len(devices)
    parts = [*front.root.modules(), *front.captured]
    with copying():
        drawn = blueprint.for_this_process((front, options), Tensors(front.root), parts)
        return [drawn.build(blueprint.copier(device)) for device in devices]


@contextlib.contextmanager
def copying() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"The model, a function in the options or an argument cannot be copied: {type(error).__name__}: {error}. "
            "Each must be something that cloudpickle can pickle, so keep files, locks and connections out of them."
        ) from error
