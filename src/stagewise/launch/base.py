"""`Launch`, the interface through which a pipeline calls its workers, and what all launches have in common."""

import contextlib
import copy
import gc
import inspect
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from stagewise import private
from stagewise.errors import ConfigError, RankLost
from stagewise.launch.interrupts import DeferredInterrupt
from stagewise.model.front import FrontEnd
from stagewise.model.state import blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.saving.checkpoints import SaveRequest
from stagewise.runtime.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")
Arguments = tuple[Any, ...]
Share = dict[str, Any]
"""What one worker gets from `Launch.scatter`, such as its part of a state dict."""

_NOT_COLLECTIVE = {
    Worker.device_type,
    Worker.follow,
    Worker.initial_settings,
    Worker.loss_scale,
    Worker.lr,
    Worker.plan,
    Worker.batch_of,
    Worker.steps,
    Worker.transport,
}
"""These methods do not communicate, so under torchrun one process may call them without the others."""


class Launch(ABC):
    """Starts the workers, and calls a method of `Worker` on all of them, as in `launch.call(Worker.zero_grad)`.

    A *caller* is a process that runs the user's script. Under torchrun, every process is a caller and holds one worker.
    Under the other launches, a single caller drives all workers. The class attributes describe that single caller.

    A lost rank, or an interrupt in the middle of a call, ends the launch. Every later call raises an error saying why.
    """

    several_callers = False
    caller = 0
    """The index of this process among the callers. Under torchrun, it is the global rank of this process's worker."""
    processes: Sequence[int] = (0,)
    """Each caller's process number in the job."""
    coordinates: Sequence[tuple[int, int, int]] = ((0, 0, 0),)
    """Each caller's pipeline rank, data-parallel rank and tensor-parallel rank."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.started = False
        """The pipeline sets this after start-up. Until then there is no work to lose, so Ctrl-C acts at once."""
        self._end_reason: Exception | None = None
        self._saving_pid: int | None = None
        self._lock = threading.RLock()
        self._in_call = self._interrupted = False

    def call(self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `method` on every worker, and return one result: this process's worker's, or else the first worker's."""
        with self._calling(method):
            return self._run(method, self._same_for_all(method, args, kwargs))[0]

    def each(self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call `method` on every worker, and return the results of the workers that this process drives."""
        with self._calling(method):
            return self._run(method, self._same_for_all(method, args, kwargs))

    def gather(self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call `method` on every worker, and return all results in the order of the global ranks, in every caller."""
        with self._calling(method):
            return self._gather_results(self._run(method, self._same_for_all(method, args, kwargs), bulk=True))

    def scatter(self, method: Callable[[Worker, Share], None], make_arguments: Callable[[], list[Share]]) -> None:
        """Call `method` with a different dict on each worker. Only the first caller runs `make_arguments`."""
        with self._calling(method):
            self._run(method, [(argument,) for argument in self._scatter_arguments(make_arguments)], bulk=True)

    def broadcast(self, value: R) -> R:
        """Return the first caller's `value`."""
        return value

    def mesh(self, device_type: str, grid: torch.Tensor, names: tuple[str, ...]) -> DeviceMesh:
        """Return a `DeviceMesh` over a grid of process numbers. It has process groups only if those are a whole job."""
        return private.mesh_without_groups(device_type, grid, names, self.processes[self.caller])

    def save(self, request: SaveRequest) -> None:
        """Save a checkpoint, and remember whether it is still being written in the background."""
        with self.uninterrupted("save"):
            self.call(Worker.save, request)
            # The process id is kept because a fork, such as a data loader's worker, must not wait for the save.
            self._saving_pid = os.getpid() if request.background else None

    def wait_for_save(self) -> None:
        """Wait for a save that this process has started in the background, and raise its error if it failed."""
        if self._saving_pid == os.getpid() and self._end_reason is None:
            with self.uninterrupted("wait_for_save"):
                self._saving_pid = None
                self.call(Worker.wait_for_save)

    @contextlib.contextmanager
    def uninterrupted(self, call: str, collective: bool = True) -> Iterator[None]:
        """Make other threads' calls, and a first Ctrl-C, wait until the block has ended.

        `call` names the block in messages. Every caller must enter a `collective` block. Blocks may be nested, and only
        the outermost has any effect. So a public call puts its calls of the workers and its bookkeeping in one block.
        """
        with self._lock:
            if self._in_call or not self.started:
                yield
                return
            interrupt = DeferredInterrupt(call, self.several_callers)
            with interrupt.listening():
                try:
                    self._in_call = True
                    if collective:
                        self._meet_other_callers(call, interrupt)
                    yield
                finally:
                    self._in_call = False
                    self._interrupted |= interrupt.pending
                    if interrupt.repeated:
                        self._end(_cut_short("a second Ctrl-C", call))

    def finish(self) -> None:
        """Wait for a save in the background to complete or fail, and then close."""
        with contextlib.closing(self):
            self.wait_for_save()

    def restart(self) -> None:
        """Start new workers in place of lost ones. Only the local and Ray launches can."""
        raise NotImplementedError

    def close(self) -> None:
        """End the workers at once."""
        self._end(
            ConfigError("The pipeline is closed. Make a new one, or call it before close() or the end of `with`.")
        )

    def _end(self, reason: Exception) -> None:
        if self._end_reason is None:
            self._end_reason = reason
            self._release()

    def _same_for_all(self, method: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> list[Arguments]:
        """Return the arguments once for each worker. `Worker.call` takes no keywords, so they become positional."""
        if kwargs:
            args = inspect.signature(method).bind(None, *args, **kwargs).args[1:]
        return [args] * self.world_size

    @contextlib.contextmanager
    def _calling(self, method: Callable[..., Any]) -> Iterator[None]:
        with self.uninterrupted(method.__name__, method not in _NOT_COLLECTIVE), self._guarded(method.__name__):
            yield

    @contextlib.contextmanager
    def _guarded(self, call: str) -> Iterator[None]:
        """Refuse to enter if the launch has ended, and end it if the block leaves the workers out of step."""
        if self._end_reason is not None:
            raise copy.copy(self._end_reason)  # the stored error must not collect tracebacks, which hold tensors
        try:
            yield
        except RankLost as error:
            cause = self._root_cause(error)
            self._end(RankLost(cause.rank, f"The pipeline ended in an earlier call. {cause}"))
            raise cause from error.__cause__
        except BaseException as error:
            if not isinstance(error, Exception):  # an interrupt or an exit has left the workers in mid-call
                self._end(_cut_short(type(error).__name__, call))
            raise

    @abstractmethod
    def _run(self, method: Callable[..., R], arguments: list[Arguments], bulk: bool = False) -> list[R]:
        """Call `method` on the workers that this process drives, and return their results.

        `arguments` has an entry for each global rank. `bulk` says that the arguments or the results may be large.
        """

    @abstractmethod
    def _release(self) -> None:
        """End the workers that this process drives, and free what they hold."""

    def _meet_other_callers(self, call: str, interrupt: DeferredInterrupt) -> None:  # noqa: B027
        """Wait until every caller has begun a call. A single caller has nobody to wait for."""

    def _gather_results(self, results: list[R]) -> list[R]:
        return results

    def _scatter_arguments(self, make_arguments: Callable[[], list[Share]]) -> list[Share]:
        return make_arguments()

    def _root_cause(self, error: RankLost) -> RankLost:
        """Return the error for the rank that was lost first, since `error` may be a consequence of that loss."""
        return error


def _cut_short(cause: str, call: str) -> ConfigError:
    return ConfigError(f"The pipeline was closed when {cause} ended a call of {call}. Make a new one.")


def model_copies(front: FrontEnd, options: Options, devices: list[torch.device]) -> list[tuple[FrontEnd, Options]]:
    """Return a model and options for each worker in the caller's process.

    Each is a copy without the weights, which are loaded later. With `copy=False`, each is the caller's original.
    """
    if not options.copy:
        return [(front, options)] * len(devices)
    return weightless_copies(front, options, map(blueprint.copier, devices))


def weightless_copies(
    front: FrontEnd, options: Options, copiers: Iterable[Callable[[torch.Tensor], torch.Tensor]]
) -> list[tuple[FrontEnd, Options]]:
    """Copy the model with its parameters and buffers absent, and the options, whose functions may refer to it.

    There is one copy for each of `copiers`, which is given the model's other tensors to copy.
    """
    parts = [*front.root.modules(), *front.captured]
    with copying():
        template = blueprint.for_this_process((front, options), Tensors(front.root), parts)
        return [template.build(copier) for copier in copiers]


def close_workers(workers: Sequence[Worker]) -> None:
    """Free the tensors of workers that live in the caller's process."""
    references = [reference for worker in workers for reference in worker.close()]
    if any(reference() is not None for reference in references):
        gc.collect()  # the model or the optimizer is part of a reference cycle


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """Turn a failure to copy or pickle the user's objects into a `ConfigError` that gives the remedy."""
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"The model, a function in the options or an argument cannot be copied: {type(error).__name__}: {error}. "
            "Each must be something that cloudpickle can pickle, so keep files, locks and connections out of them."
        ) from error
