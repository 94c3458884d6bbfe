"""Runs torchrun on one host, and ends it and all that it started when the launcher has gone.

Neither ssh nor torchrun would see to that: sshd sends no signal when a client leaves, and may take hours to notice
one that is cut off. So the launcher keeps writing to our standard input, and its end or silence is the order to stop.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from stagewise.cli.launch import torchrun
from stagewise.cli.launch.orders import GRACE, Orders

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_PAUSE = 0.1  # seconds


def main() -> NoReturn:
    orders = Orders(*json.loads(sys.stdin.buffer.readline()))
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so none can hide
    if not (child := os.fork()):
        _become_torchrun(orders)
    signals: list[int] = []
    for ending in _ENDINGS:
        signal.signal(ending, lambda number, _: signals.append(number))
    running = {child}
    try:
        sys.exit(_watch(running, orders.patience, signals))
    finally:
        _end_children(running)


def _become_torchrun(orders: Orders) -> NoReturn:
    status = 1
    try:
        _prctl(_SET_PDEATHSIG, signal.SIGTERM)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        status = torchrun.run(orders)
    except Exception as error:  # such as a port that is taken, or a program that is not there
        print(f"Torchrun failed: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def _watch(running: set[int], patience: float | None, signals: list[int]) -> int:
    heard = time.monotonic()
    while not signals:
        if statuses := _reap(running):
            return statuses[0] if statuses[0] >= 0 else 128 - statuses[0]
        if select.select([0], [], [], _PAUSE)[0]:
            if not os.read(0, 4096):
                break
            heard = time.monotonic()
        elif patience and time.monotonic() - heard > patience:
            break
    return 128 + (signals[0] if signals else signal.SIGHUP)


def _end_children(running: set[int]) -> None:
    deadline, told = time.monotonic() + GRACE, set[int]()
    while children := running | _children(os.getpid()):
        late = time.monotonic() > deadline
        # Once its processes have finished, torchrun waits for the other hosts, and hears no signal meanwhile.
        idle = {child for child in running if sys.platform == "linux" and not _children(child)}
        for child in children if late else (children - told) | idle:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL if late or child in idle else signal.SIGTERM)
        told |= children
        time.sleep(_PAUSE)
        _reap(running)


def _reap(running: set[int]) -> list[int]:
    """Collect every child that has ended. Those among `running` leave it, and their statuses are returned."""
    statuses = []
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in running:
                running.remove(ended[0])
                statuses.append(os.waitstatus_to_exitcode(ended[1]))
    return statuses


def _children(parent: int) -> set[int]:
    found = set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.add(int(path.name))
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
