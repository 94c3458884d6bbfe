"""Tell a slow pipeline from a stuck one, and let a failure overtake the work that is under way.

A timeout on each receive would blame the wrong rank, and would go off during any long but healthy wait.
So each rank judges its own actions and posts a report, and whoever has been waiting for a while reads them.
"""

import contextlib
import itertools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stagewise.errors import RankLost
from stagewise.transport.health.liveness import PATIENCE, Process, pid_namespace, serve_store
from stagewise.transport.health.status_store import StatusStore, Unanswered, cut_off

TICK = 0.25
"""Seconds between two looks at the other ranks while waiting."""

ALLOWANCE = 1800.0
"""Seconds that start-up, planning, or a wait for processes to join a call may take, unless `timeout` is longer."""

STOPPED = 60.0
"""Seconds of silence after which a rank whose process does not run is given up, unless `timeout` is shorter."""

_GAP = 1.5  # seconds that may pass between two looks of a process that waits
_STACK = 20_000  # characters
_SHOWN = 16  # ranks


class Stopwatch:
    """Counts only the time that this process has seen pass, so that a job may be suspended and resumed.

    Of the time between two readings, at most `longest` seconds count.
    """

    def __init__(self, longest: float = _GAP) -> None:
        self._longest, self._seconds, self._last = longest, 0.0, time.monotonic()

    def read(self, at_most: float = math.inf) -> float:
        """Return the seconds so far. Give the age of what is being timed, and the count starts again with the next."""
        now = time.monotonic()
        self._seconds = min(self._seconds + min(now - self._last, self._longest), at_most)
        self._last = now
        return self._seconds


class Activity:
    """What a rank is doing, and for how long it may."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.allowance = timeout, max(timeout, ALLOWANCE)
        self.limit = timeout
        self.changed: Callable[[], None] = lambda: None
        """Called when the others must hear at once."""
        self.call = ""
        self.round = 0
        """How often all ranks have compared outcomes. A failure concerns the work since then."""
        self.alarm = -1
        """The latest round in which any rank is known to have failed."""
        self._task: tuple[object, float, int] | None = None
        self._latest: tuple[object, float, int] | None = None
        self._stopwatch = Stopwatch(max(timeout / 4, _GAP))  # a gap may also be the task's own hold on the GIL

    def begin(self, task: object) -> None:
        self._task = self._latest = task, time.monotonic(), threading.get_ident()

    def end(self) -> None:
        self._task = None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For others, in the middle of a task. That is no fault of this rank's, so the task's time starts again."""
        task, self._task = self._task, None
        try:
            yield
        finally:
            if task:
                self.begin(task[0])

    def raise_alarm(self) -> None:
        self.alarm = self.round
        self.changed()

    @contextlib.contextmanager
    def unhurried(self) -> Iterator[None]:
        before, self.limit = self.limit, self.allowance
        self.changed()
        try:
            yield
        finally:
            self.limit = before
            self.changed()

    def doing(self) -> str:
        task, latest = self._task, self._latest
        if task or not self.call:
            return f"in {task[0]}" if task else "between calls"
        return f"waiting in {self.call}" + (f", after {latest[0]}" if latest else "")

    def overdue(self) -> str:
        """A report with the rank's Python stack if it has overstayed, else nothing."""
        limit, task = self.limit, self._task
        if task is None or self._stopwatch.read(time.monotonic() - task[1]) <= limit:
            return ""
        stack = "".join(traceback.format_stack(sys._current_frames().get(task[2])))[-_STACK:]
        return f"has been in {task[0]} for more than {limit:g} s. Raise timeout= if that is normal. It is at:\n{stack}"


class _Report(NamedTuple):
    beat: int
    limit: float
    """For its silence, as long as its process runs."""
    doing: str
    overdue: str
    alarm: int
    process: Process


def announce(status_store: StatusStore, rank: int, pid: int, timeout: float) -> None:
    """Post the first report for a child process, which cannot until it has imported torch and joined the others."""
    status_store.post(rank, _Report(-1, max(timeout, ALLOWANCE), "starting", "", -1, Process(pid_namespace(), pid)))


class Heartbeat:
    """Posts a rank's report at intervals. During a long round, it also listens for the others' alarms.

    At `address`, ranks on other hosts can find out whether this process runs.
    """

    def __init__(self, status_store: StatusStore, rank: int, activity: Activity, address: str | None = None) -> None:
        self._status_store, self._rank, self._activity = status_store, rank, activity
        self._process, self._responder = Process(pid_namespace(), os.getpid()), None
        if address:
            self._responder = serve_store(address)  # nothing is ever read from it
            self._process = self._process._replace(address=address, port=self._responder.port)
        self._beats, self._lock, self._stopped = itertools.count(), threading.Lock(), threading.Event()
        self._due = 0.0
        activity.changed = self._post
        self._post()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1.0)
        self._responder = None

    def _beat(self) -> None:
        activity, known = self._activity, -1
        while not self._stopped.wait(min(TICK, _interval(activity.timeout))):
            lasting, known = activity.call and activity.round == known, activity.round
            if lasting or time.monotonic() > self._due:
                self._post()
            with self._lock, contextlib.suppress(RankLost, Unanswered):  # the store ends with the job
                for report in _reports(self._status_store.read() if lasting else []).values():
                    activity.alarm = max(activity.alarm, report.alarm)

    def _post(self) -> None:
        activity = self._activity
        with self._lock, contextlib.suppress(RankLost, Unanswered):
            self._due = time.monotonic() + _interval(activity.timeout) - TICK
            state = activity.limit, activity.doing(), activity.overdue(), activity.alarm
            self._status_store.post(self._rank, _Report(next(self._beats), *state, self._process))


class _Watch:
    """A rank's latest report, and how long it has been silent since."""

    def __init__(self, report: _Report) -> None:
        self.report, self._silence = report, Stopwatch()
        self._seen_running = 0.0

    def fault(self, grace: float) -> str:
        """Return what is wrong with the rank, if anything. A report may come `grace` seconds late."""
        report, silence = self.report, self._silence.read() - grace
        if report.overdue:
            return report.overdue
        if silence > report.limit:
            return (
                f"has been silent for more than {report.limit:g} s: stopped, cut off, or in one call that holds the "
                "GIL. Raise timeout= if such a call is normal.\n"
            )
        if silence - self._seen_running > STOPPED:
            start = time.monotonic()
            # An answer that took far longer than it may was interrupted: this process was suspended too.
            if report.process.has_stopped() and time.monotonic() - start < 2 * PATIENCE:
                return f"has been silent for {silence:.0f} s, and its process is stopped, or cut off.\n"
            self._seen_running = silence
        return ""


class Monitor:
    """Reads what the ranks post."""

    def __init__(self, status_store: StatusStore, timeout: float) -> None:
        self._status_store, self._timeout = status_store, timeout
        self._watches: dict[int, _Watch] = {}
        self._unanswered = Stopwatch()

    def check(self) -> None:
        """Raise `RankLost` if a rank is stuck or silent, or the bulletin is."""
        grace = _interval(self._timeout)
        try:
            reports = _reports(self._status_store.read())
        except Unanswered as unanswered:
            seconds = self._unanswered.read(unanswered.seconds)
            if seconds > min(self._timeout, STOPPED) + grace:  # a store needs no GIL to answer
                raise cut_off(seconds) from None
            return
        for rank, report in reports.items():
            if rank not in self._watches or self._watches[rank].report.beat != report.beat:
                self._watches[rank] = _Watch(report)
        for rank, watch in self._watches.items():
            if fault := watch.fault(grace):
                raise stuck(rank, fault, {other: own.report.doing for other, own in self._watches.items()})


def _reports(posted: list[Any]) -> dict[int, _Report]:
    """Return the reports by rank, without what is none."""
    reports = {}
    for rank, fields in enumerate(posted):
        match fields:
            case [int(beat), int(limit) | float(limit), str(doing), str(overdue), int(alarm), [_, _, _, _] as process]:
                reports[rank] = _Report(beat, limit, doing, overdue, alarm, Process(*process))
    return reports


def stuck(rank: int, fault: str, doings: dict[int, str]) -> RankLost:
    nearest = sorted(sorted(doings, key=lambda other: abs(other - rank))[:_SHOWN])
    lines = "\n".join(f"  rank {other}: {doings[other]}" for other in nearest)
    return RankLost(rank, f"Rank {rank} {fault}When last heard of, the ranks were:\n{lines}")


def _interval(timeout: float) -> float:
    return min(2.0, max(timeout / 4, 0.05))
