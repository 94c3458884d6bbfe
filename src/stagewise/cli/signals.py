"""The signals that ask a command to stop, for the commands that must first end the processes that they have started."""

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Within the block, call `handler` for SIGINT, SIGTERM and SIGHUP."""
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP must stay ignored.
        stop_signals.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handler) for number in stop_signals}
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
