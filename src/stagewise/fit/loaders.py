"""Outlive a data loader's workers, which die of the SIGTERM that a job scheduler sends to every process.

Torch then raises from its handler of SIGCHLD, wherever the main thread is: in a step, or in the save that SIGTERM asks
for. So that error is put off until the next fetch, where it counts only if no signal has come. This works for any
loader, however it is wrapped. The workers are not made immune to SIGTERM, since torch ends a stuck one with it.
"""

import contextlib
import signal
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

_GRACE = 2.0
"""Seconds by which the workers may get the signal before this process does."""


class Loaders:
    """`signalled` says whether this process has been told to end."""

    def __init__(self, signalled: Callable[[], bool]) -> None:
        self._signalled, self._guarding, self._fetching = signalled, False, False
        self._handlers: dict[Any, Any] = {}
        """Each handler that was installed here, with the one that it wraps."""
        self._deaths: list[Exception] = []
        self._later = contextlib.ExitStack()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Put the errors off within this. Only the main thread may call it."""
        self._guarding = True
        try:
            with self._later:
                self._later.callback(self._deaths.clear)
                self._wrap_handler()
                yield
        finally:
            self._guarding = False
            if (handler := signal.getsignal(signal.SIGCHLD)) in self._handlers:
                signal.signal(signal.SIGCHLD, self._handlers[handler])

    def fetch(self, batches: Iterator[Any], end: object) -> Any:
        """Return the next batch, or `end` if there is none or this process has been told to end."""
        if not self._guarding:
            return next(batches, end)
        if self._signalled():
            return end
        try:
            try:
                self._fetching = True  # the error must interrupt a fetch, which may wait for the dead worker
                if self._deaths:
                    raise self._deaths.pop()
                return next(batches, end)
            finally:
                self._wrap_handler()  # torch installs its own when the first workers start
                self._fetching = False
        except (RuntimeError, OSError, EOFError) as error:
            if not self._is_due_to_signal(error):
                raise
            return end

    def call(self, callback: Callable[[], Any]) -> Any:
        """Run a callback, which may go through a loader of its own. Return None if the signal has ended that."""
        if not self._guarding:
            return callback()
        try:
            return callback()
        except RuntimeError as error:
            if "DataLoader worker" not in str(error) or not self._is_due_to_signal(error):
                raise
            warnings.warn(f"A callback was cut short, and fit saves without the rest of it: {error}", stacklevel=1)
            return None
        finally:
            self._wrap_handler()

    def close(self, batches: Generator[Any]) -> None:
        """End a loader's workers. That can hang once they have been killed, so after a signal the save comes first."""
        if self._guarding and self._signalled():
            self._later.callback(batches.close)
        else:
            batches.close()

    def _is_due_to_signal(self, error: Exception) -> bool:
        deadline = time.monotonic() + _GRACE
        while not self._signalled():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        self._deaths.append(error)  # its traceback keeps the loader from closing before the save
        return True

    def _wrap_handler(self) -> None:
        inner = signal.getsignal(signal.SIGCHLD)
        if not callable(inner) or inner in self._handlers:
            return

        def handler(number: int, frame: Any) -> None:
            try:
                inner(number, frame)
            except RuntimeError as error:
                if self._fetching or not self._guarding:
                    raise
                self._deaths.append(error)

        self._handlers[handler] = inner
        signal.signal(signal.SIGCHLD, handler)
