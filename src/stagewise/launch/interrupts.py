"""Ctrl-C during a call of the pipeline.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. In the middle of a call, that would leave
messages half sent, and some ranks updated and others not. So the first Ctrl-C takes its course once the call has
finished, and only a second one cuts the call short.
"""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])


def defers(handler: Handler) -> Handler:
    """Mark a signal handler that itself waits for a safe moment, so that calls leave it in place."""
    vars(handler)["defers_interrupts"] = True
    return handler


def announce(text: str) -> None:
    """Print from a signal handler, which must not fail even if it has interrupted a write to the same stream."""
    with contextlib.suppress(RuntimeError, OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


class Deferral:
    """The Ctrl-C of one call. A repeat within `echo` seconds is taken for the same Ctrl-C."""

    def __init__(self, call: str, echo: float) -> None:
        self._call, self._echo = call, echo
        self._first = 0.0
        self.pending = False
        """Whether a Ctrl-C waits for the end of the call."""
        self.repeated = False
        """Whether a second one has cut the call short."""

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Stand in for the program's handler, and on leaving call that if there has been a Ctrl-C."""
        original = signal.getsignal(signal.SIGINT)
        on_main_thread = threading.current_thread() is threading.main_thread()  # no other is ever interrupted
        if not (on_main_thread and callable(original)) or hasattr(original, "defers_interrupts"):
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._note:  # under torchrun, `on_ranks` may have set another
                signal.signal(signal.SIGINT, original)
            if self.pending and not self.repeated:
                original(signal.SIGINT, sys._getframe())

    @defers
    def _note(self, *_: object) -> None:
        if not self.pending:
            self.pending, self._first = True, time.monotonic()
            announce(
                f"Ctrl-C: waiting for {self._call} to finish, so that the pipeline stays alive with whole weights. "
                "A second Ctrl-C ends the pipeline at once."
            )
        elif time.monotonic() - self._first >= self._echo:
            self.repeated = True
            raise KeyboardInterrupt


class Arrival(NamedTuple):
    """How one of several calling processes has come to a call."""

    call: str
    interrupted: bool
    """Whether its previous call ended with a Ctrl-C."""
    pending: bool


def must_give_up(arrivals: Sequence[Arrival]) -> list[bool]:
    """Return for each process whether it is in a call that the others have skipped because of a Ctrl-C.

    The signal may find one process at the end of a step, and another already at the start of the next.
    """
    wanted = {arrival.call for arrival in arrivals if arrival.interrupted}
    return [
        not arrival.interrupted and (arrival.pending or (bool(wanted) and arrival.call not in wanted))
        for arrival in arrivals
    ]
