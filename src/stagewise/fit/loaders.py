"""Outlive a data loader's workers, which die of the SIGTERM that a job scheduler sends to every process.

Torch then raises from its handler of SIGCHLD, wherever the main thread is: in a step, or in the save that SIGTERM asks
for. So that error is deferred until the next fetch, where it counts only if no signal has come. This works for any
loader, however it is wrapped. The workers are not made immune to SIGTERM, since torch ends a stuck one with it.
"""

import contextlib
import logging
import signal
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

from stagewise.utils.polling import wait_until

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0
"""A loader's workers may get the signal this much earlier than this process does."""


class LoaderGuard:
    """Defers errors about a loader's dead workers. `signalled()` says whether this process has been told to end."""

    def __init__(self, signalled: Callable[[], bool]) -> None:
        self._signalled = signalled
        self._guarding = self._fetching = False
        self._wrapped_handlers: dict[Any, Any] = {}
        """Maps each SIGCHLD handler that was installed here to the handler that it wraps."""
        self._deferred_errors: list[Exception] = []
        self._after_guard = contextlib.ExitStack()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Defer the errors within the block. Only the main thread may call this."""
        self._guarding = True
        try:
            with self._after_guard:
                self._after_guard.callback(self._deferred_errors.clear)
                self._wrap_handler()
                yield
        finally:
            self._guarding = False
            if (handler := signal.getsignal(signal.SIGCHLD)) in self._wrapped_handlers:
                signal.signal(signal.SIGCHLD, self._wrapped_handlers[handler])

    def fetch(self, batches: Iterator[Any], end: object) -> Any:
        """Return the next batch, or `end` if there is none or this process has been told to end."""
        if not self._guarding:
            return next(batches, end)
        if self._signalled():
            return end
        try:
            try:
                self._fetching = True  # the error must interrupt a fetch, which may be waiting for the dead worker
                if self._deferred_errors:
                    raise self._deferred_errors.pop()
                return next(batches, end)
            finally:
                self._wrap_handler()  # torch installs its handler when the first workers start
                self._fetching = False
        except (RuntimeError, OSError, EOFError) as error:
            if not self._is_due_to_signal(error):
                raise
            return end

    def call(self, callback: Callable[[Any], Any], report: object) -> Any:
        """Run a callback, which may use a loader of its own. Return None if the signal has killed that loader."""
        if not self._guarding:
            return callback(report)
        try:
            return callback(report)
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
            self._after_guard.callback(batches.close)
        else:
            batches.close()

    def _is_due_to_signal(self, error: Exception) -> bool:
        """Wait a little for this process to get the signal too, and return whether it has."""
        if not wait_until(self._signalled, _GRACE_SECONDS):
            return False
        logger.info("Ignoring a data loader's error, because the process has been told to end: %s", error)
        self._deferred_errors.append(error)  # its traceback keeps the loader from closing before the save
        return True

    def _wrap_handler(self) -> None:
        inner = signal.getsignal(signal.SIGCHLD)
        if not callable(inner) or inner in self._wrapped_handlers:
            return

        def handler(number: int, frame: Any) -> None:
            try:
                inner(number, frame)
            except RuntimeError as error:
                if self._fetching or not self._guarding:
                    raise
                self._deferred_errors.append(error)

        self._wrapped_handlers[handler] = inner
        signal.signal(signal.SIGCHLD, handler)
