"""Tell a slow pipeline from a stuck one, and let a failure overtake the work that is under way.

A timeout on each receive would blame the wrong rank, and would go off during any long but healthy wait.
So each rank judges its own actions and posts a report, and whoever has been waiting for a while reads them.
"""

import contextlib
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stagewise.errors import RankLost
from stagewise.transport.bulletin import Bulletin, Unanswered, cut_off

TICK = 0.25
"""Seconds between two looks at the other ranks while waiting."""

ALLOWANCE = 1800.0
"""Seconds that start-up, planning, or a wait for processes to join a call may take, unless `timeout` is longer."""

_IMPORTING = 60.0  # seconds for which an unhurried rank may hold the interpreter, and so be silent
_STACK = 20_000  # characters
_SHOWN = 16  # ranks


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
        if task is None or time.monotonic() - task[1] <= limit:
            return ""
        stack = "".join(traceback.format_stack(sys._current_frames().get(task[2])))[-_STACK:]
        return f"has been in {task[0]} for more than {limit:g} s. Raise timeout= if that is normal. It is at:\n{stack}"


class _Report(NamedTuple):
    beat: int
    limit: float
    """For its silence."""
    doing: str
    overdue: str
    alarm: int


class Heart:
    """Posts a rank's report at intervals. During a long round, it also listens for the others' alarms."""

    def __init__(self, bulletin: Bulletin, rank: int, activity: Activity) -> None:
        self._bulletin, self._rank, self._activity = bulletin, rank, activity
        self._beats, self._lock, self._stopped = itertools.count(), threading.Lock(), threading.Event()
        self._due = 0.0
        activity.changed = self._post
        self._post()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1.0)

    def _beat(self) -> None:
        activity, known = self._activity, -1
        while not self._stopped.wait(min(TICK, _interval(activity.timeout))):
            lasting, known = activity.call and activity.round == known, activity.round
            if lasting or time.monotonic() > self._due:
                self._post()
            with self._lock, contextlib.suppress(RankLost, Unanswered):  # the store ends with the job
                for report in filter(None, self._bulletin.read() if lasting else ()):
                    activity.alarm = max(activity.alarm, _Report(*report).alarm)

    def _post(self) -> None:
        activity = self._activity
        with self._lock, contextlib.suppress(RankLost, Unanswered):
            self._due = time.monotonic() + _interval(activity.timeout) - TICK
            silence = min(activity.limit, max(activity.timeout, _IMPORTING))
            report = _Report(next(self._beats), silence, activity.doing(), activity.overdue(), activity.alarm)
            self._bulletin.post(self._rank, report)


class Monitor:
    """Reads what the ranks post."""

    def __init__(self, bulletin: Bulletin, timeout: float) -> None:
        self._bulletin, self._timeout = bulletin, timeout
        self._seen: dict[int, tuple[_Report, float]] = {}

    def check(self) -> None:
        """Raise `RankLost` if a rank is stuck or silent, or the bulletin is."""
        try:
            reports, now = self._bulletin.read(), time.monotonic()
        except Unanswered as unanswered:
            if unanswered.seconds > self._timeout + _interval(self._timeout):
                raise cut_off(unanswered.seconds) from None
            return
        for rank, fields in enumerate(reports):
            if fields and (rank not in self._seen or self._seen[rank][0].beat != fields[0]):
                self._seen[rank] = _Report(*fields), now
        for rank, (report, since) in self._seen.items():
            silence = f"has been silent for more than {report.limit:g} s: stopped, or cut off.\n"
            if fault := report.overdue or (silence if now - since > report.limit + _interval(self._timeout) else ""):
                raise stuck(rank, fault, {rank: report.doing for rank, (report, _) in sorted(self._seen.items())})


def stuck(rank: int, fault: str, doings: dict[int, str]) -> RankLost:
    nearest = sorted(sorted(doings, key=lambda other: abs(other - rank))[:_SHOWN])
    lines = "\n".join(f"  rank {other}: {doings[other]}" for other in nearest)
    return RankLost(rank, f"Rank {rank} {fault}When last heard of, the ranks were:\n{lines}")


def _interval(timeout: float) -> float:
    return min(2.0, max(timeout / 4, 0.05))
