"""The processes that call `fit`: under torchrun one for each worker, which must all decide alike; else just one."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stagewise.errors import RankLost
from stagewise.fit.loaders import Loaders
from stagewise.launch import interrupts
from stagewise.launch.base import Launch
from stagewise.launch.torchrun import Torchrun
from stagewise.options import Options
from stagewise.parallel.context import rank_error
from stagewise.runtime.worker import Worker

T = TypeVar("T")


class Callers:
    def __init__(self, launch: Launch, options: Options) -> None:
        self._launch, self._several, self.rank = launch, isinstance(launch, Torchrun), launch.caller
        self._process = launch.processes[self.rank] if isinstance(launch, Torchrun) else 0
        count, replicas = options.workers if self._several else 1, options.replicas if options.own_shares else 1
        self.shares = [rank // options.tensor_parallel % replicas for rank in range(count)]
        """Which share of the data each process goes through: its replica's, or the only one."""
        self.signal = 0
        """The signal that the processes know one of them to have got."""
        self.received = 0
        """The signal that this one has got."""
        self.loaders = Loaders(lambda: bool(self.received))

    def share(self, topic: str, work: Callable[[], T]) -> list[T]:
        """Run `work` in every process, for however long it takes. If it fails anywhere, raise everywhere."""
        if not self._several:
            results = [work()]
            self.signal = self.received
            return results
        try:
            own = work()
        except RankLost:
            raise
        except Exception as error:
            self._launch.call(Worker.share, topic, (None, 0, rank_error(self._process, topic, error)))
            raise
        outcomes = self._launch.call(Worker.share, topic, (own, self.received, None))
        if failure := next((failure for _, _, failure in outcomes if failure), None):
            raise failure
        self.signal = max(received for _, received, _ in outcomes)
        return [result for result, _, _ in outcomes]

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Note SIGTERM and Ctrl-C, and let them take their course only on leaving. A second Ctrl-C acts at once."""

        @interrupts.defers
        def note(number: int, frame: Any) -> None:
            # torchrun passes a signal on twice, so there a second Ctrl-C would be no sign of impatience.
            if self.received and number == signal.SIGINT and not self._several:
                raise KeyboardInterrupt
            if number == signal.SIGINT and not (self.received or self.rank):
                second = "" if self._several else " A second Ctrl-C does not wait."
                interrupts.announce(f"Ctrl-C: fit will finish the step and save.{second}")
            self.received = int(number)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handled = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        before: dict[int, Any] = {number: signal.signal(number, note) for number in handled}
        try:
            with self.loaders.guarded() if handled else contextlib.nullcontext():
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if pending := self.signal or self.received:
            if not callable(before.get(pending)):
                raise SystemExit(128 + pending)  # unlike dying at once, this closes the pipeline
            before[pending](pending, None)
