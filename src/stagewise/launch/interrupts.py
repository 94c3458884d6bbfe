"""Handle Ctrl-C during a call of the pipeline.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. In the middle of a call, that would leave
messages half sent, and some ranks updated and others not. So the first Ctrl-C takes effect once the call has
finished, and only a second one cuts the call short.
"""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple


def defers(handler: Callable[..., None]) -> Callable[..., None]:
    """Mark a signal handler that waits for a safe moment by itself, so that the pipeline's calls leave it in place."""
    vars(handler)["defers_interrupts"] = True
    return handler


def announce(text: str) -> None:
    """Print from a signal handler, which must not fail even if it has interrupted a write to the same stream."""
    with contextlib.suppress(RuntimeError, OSError, ValueError):  # logging could fail in the same way
        print(text, file=sys.stderr, flush=True)


class DeferredInterrupt:
    """Holds back a Ctrl-C that arrives during one call."""

    def __init__(self, call: str, in_job: bool) -> None:
        self._call = call
        # A job's launcher may pass one Ctrl-C on twice, as torchrun does, so there a quick repeat does not count.
        self._echo_seconds = 1.0 if in_job else 0.0
        self._first_time = 0.0
        self.pending = False
        """Whether a Ctrl-C is waiting for the end of the call."""
        self.repeated = False
        """Whether a second Ctrl-C has cut the call short."""

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Replace the program's SIGINT handler within the block, and call it afterwards if there was a Ctrl-C."""
        original = signal.getsignal(signal.SIGINT)
        on_main_thread = threading.current_thread() is threading.main_thread()  # no other thread is ever interrupted
        if not (on_main_thread and callable(original)) or hasattr(original, "defers_interrupts"):
            yield
            return
        signal.signal(signal.SIGINT, self._on_sigint)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._on_sigint:  # under torchrun, `on_ranks` may have set another
                signal.signal(signal.SIGINT, original)
            if self.pending and not self.repeated:
                original(signal.SIGINT, sys._getframe())

    @defers
    def _on_sigint(self, *_: object) -> None:
        if not self.pending:
            self._first_time = time.monotonic()
            self.pending = True
            announce(
                f"Ctrl-C: waiting for {self._call} to finish, so that the pipeline stays alive with whole weights. "
                "A second Ctrl-C ends the pipeline at once."
            )
        elif time.monotonic() - self._first_time >= self._echo_seconds:
            self.repeated = True
            raise KeyboardInterrupt


class Arrival(NamedTuple):
    """What one process of a job tells the others when it begins a call."""

    call: str
    interrupted: bool
    """Whether this process's previous call ended with a Ctrl-C."""
    pending: bool
    """Whether a Ctrl-C has arrived since this call began."""


def must_give_up(arrivals: Sequence[Arrival]) -> list[bool]:
    """Return for each process whether it has begun a call that the others have skipped because of a Ctrl-C.

    The signal may find one process at the end of a step, and another already at the start of the next:

        process 0:   step 1 ......... ^C ..| KeyboardInterrupt, save
        process 1:   step 1 ...| step 2 ^C .......................... must give up step 2, so that it can save too
    """
    calls_after_interrupt = {arrival.call for arrival in arrivals if arrival.interrupted}
    skipped_calls = {arrival.call for arrival in arrivals} - calls_after_interrupt if calls_after_interrupt else set()
    return [not arrival.interrupted and (arrival.pending or arrival.call in skipped_calls) for arrival in arrivals]
