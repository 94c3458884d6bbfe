"""Keep the processes that call `fit` in agreement. Under torchrun there is one for each worker, and otherwise one."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stagewise.errors import RankError, RankLost
from stagewise.fit.loaders import LoaderGuard
from stagewise.launch import interrupts
from stagewise.launch.base import Launch
from stagewise.options import Options
from stagewise.parallel.context import rank_error
from stagewise.runtime.worker import Worker

T = TypeVar("T")


class Callers:
    """Exchanges results, failures and signals among the processes that call `fit`."""

    def __init__(self, launch: Launch, options: Options) -> None:
        self._launch = launch
        self.rank = launch.caller
        self.shares = [dp_rank if options.batch_per_replica else 0 for _, dp_rank, _ in launch.coordinates]
        """For each process, the share of the data that it goes through: its replica's share, or the only one."""
        self.agreed_signal = 0
        """The number of a signal that any process had received by the latest exchange, or 0. All know the same one."""
        self.received_signal = 0
        """The number of a signal that this process has received, or 0."""
        self.loaders = LoaderGuard(lambda: bool(self.received_signal))

    def all_gather(self, topic: str, work: Callable[[], T]) -> list[T]:
        """Run `work` in every process and return all results. If it fails in any process, raise in all.

        `work` runs outside any call of the workers, and only its outcome goes through `ParallelContext.all_gather`. So
        it has no time limit, it may call the pipeline, and the process in which it fails gets the original exception.
        A failure travels as a value, since it names a process, and the launch would take that number for a rank.
        """
        if not self._launch.several_callers:
            results = [work()]
            self.agreed_signal = self.received_signal
            return results
        try:
            result = work()
        except RankLost:
            raise
        except Exception as error:
            failure = rank_error(self._launch.processes[self.rank], topic, error)
            self._launch.call(Worker.share, topic, lambda: (failure, 0))
            raise
        outcomes = self._launch.call(Worker.share, topic, lambda: (result, self.received_signal))
        for outcome, _ in outcomes:
            if isinstance(outcome, RankError):
                raise outcome
        self.agreed_signal = max(received for _, received in outcomes)
        return [outcome for outcome, _ in outcomes]

    def broadcast(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` in the first process, and give all processes its result or its failure."""
        return self.all_gather(topic, lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Record SIGTERM and Ctrl-C, and let them take effect only after the block. A second Ctrl-C acts at once."""
        in_job = self._launch.several_callers

        @interrupts.defers
        def record(number: int, frame: Any) -> None:
            # torchrun passes a signal on twice, so there a second Ctrl-C would be no sign of impatience.
            if number == signal.SIGINT and self.received_signal and not in_job:
                raise KeyboardInterrupt
            if number == signal.SIGINT and not self.received_signal and self.rank == 0:
                second = "" if in_job else " A second Ctrl-C does not wait."
                interrupts.announce(f"Ctrl-C: fit will finish the step and save.{second}")
            self.received_signal = int(number)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handled = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        old_handlers: dict[int, Any] = {number: signal.signal(number, record) for number in handled}
        try:
            with self.loaders.guarded() if handled else contextlib.nullcontext():
                yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)
        if pending := self.agreed_signal or self.received_signal:
            if not callable(old_handlers.get(pending)):
                raise SystemExit(128 + pending)  # unlike dying at once, this closes the pipeline
            old_handlers[pending](pending, None)
