"""The keeper: a process that runs torchrun on one host, and ends all of its descendants when the launcher has gone.

Neither ssh nor torchrun would see to that: sshd sends no signal when a client leaves, and may take hours to notice
one that is cut off. So the launcher writes heartbeats to the keeper's standard input, and the keeper stops when that
input ends or falls silent.
"""

import contextlib
import ctypes
import json
import logging
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from stagewise.cli.launch import torchrun
from stagewise.cli.launch.orders import GRACE, Orders

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1

# These are options of Linux's prctl.
_SET_PDEATHSIG = 1
_SET_CHILD_SUBREAPER = 36


def main() -> NoReturn:
    """Read the orders from standard input, run torchrun in a child process, and exit with its status."""
    orders = Orders(*json.loads(sys.stdin.buffer.readline()))
    _prctl(_SET_CHILD_SUBREAPER, 1)  # Orphans become this process's children, so none can escape it.
    child = os.fork()
    if child == 0:
        _become_torchrun(orders)
    signals: list[int] = []
    for signum in _STOP_SIGNALS:
        signal.signal(signum, lambda number, _: signals.append(number))
    running = {child}  # This holds torchrun's process id until the process has been reaped.
    try:
        sys.exit(_watch(running, orders.patience, signals))
    finally:
        _end_children(running)


def _become_torchrun(orders: Orders) -> NoReturn:
    """Run torchrun in the forked child, which gets SIGTERM if the keeper dies, and must not read its heartbeats."""
    status = 1
    try:
        _prctl(_SET_PDEATHSIG, signal.SIGTERM)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        status = torchrun.run(orders)
    except Exception as error:  # For example, the port is taken or the program does not exist.
        print(f"Torchrun failed: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def _watch(running: set[int], patience: float | None, signals: list[int]) -> int:
    """Wait for torchrun to end, for a signal or for the launcher to go, and return the status to exit with."""
    last_heartbeat = time.monotonic()
    while not signals:
        if statuses := _reap(running):
            return statuses[0] if statuses[0] >= 0 else 128 - statuses[0]
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not os.read(0, 4096):
                break
            last_heartbeat = time.monotonic()
        elif patience and time.monotonic() - last_heartbeat > patience:
            break
    return 128 + (signals[0] if signals else signal.SIGHUP)


def _end_children(running: set[int]) -> None:
    """Send each child SIGTERM once, and SIGKILL after `GRACE` seconds. Return when no child is left."""
    deadline = time.monotonic() + GRACE
    signalled: set[int] = set()
    while children := running | _children(os.getpid()):
        # Once its processes have finished, torchrun waits for the other hosts, and hears no signal meanwhile.
        idle = {child for child in running if sys.platform == "linux" and not _children(child)}
        late = time.monotonic() > deadline
        for child in children:
            try:
                if late or child in idle:
                    os.kill(child, signal.SIGKILL)
                elif child not in signalled:
                    os.kill(child, signal.SIGTERM)
            except OSError as error:
                logger.debug("Cannot signal process %s: %s", child, error)
        signalled |= children
        time.sleep(_POLL_SECONDS)
        _reap(running)


def _reap(running: set[int]) -> list[int]:
    """Reap every child that has ended. Remove those that are in `running` from it, and return their exit codes."""
    statuses = []
    with contextlib.suppress(ChildProcessError):  # No child is left.
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            if pid in running:
                running.remove(pid)
                statuses.append(os.waitstatus_to_exitcode(status))
    return statuses


def _children(parent: int) -> set[int]:
    """Return the ids of a process's children. Without Linux's /proc, none are found."""
    children = set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # The process has just ended.
            # In `stat`, the program's name in parentheses is followed by the state and then the parent's id.
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.add(int(path.name))
    return children


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
