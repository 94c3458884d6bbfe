"""Tell a slow pipeline from a stuck one.

A timeout on each receive would blame the wrong rank, and would go off during any long but healthy wait.
So each rank judges its own actions and reports to the job's key-value store, and a rank that has been
waiting for a while reads the reports.
"""

import contextlib
import itertools
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import torch.distributed as dist

from stagewise.errors import RankLost

TICK = 0.25
"""Seconds between two looks at the other ranks while waiting."""

ALLOWANCE = 1800.0
"""Seconds that start-up, planning, or a wait for processes to join a call may take, unless `timeout` is longer."""


class Activity:
    """What a rank is doing, and for how long it may."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.allowance = timeout, max(timeout, ALLOWANCE)
        self.limit = timeout
        self.limit_changed: Callable[[], None] = lambda: None
        self._task: tuple[object, float, int] | None = None

    def begin(self, task: object) -> None:
        self._task = task, time.monotonic(), threading.get_ident()

    def end(self) -> None:
        self._task = None

    @contextlib.contextmanager
    def unhurried(self) -> Iterator[None]:
        before, self.limit = self.limit, self.allowance
        self.limit_changed()
        try:
            yield
        finally:
            self.limit = before
            self.limit_changed()

    def overdue(self) -> str:
        """A report with the rank's Python stack if it has overstayed, else nothing."""
        limit, task = self.limit, self._task
        if task is None or time.monotonic() - task[1] <= limit:
            return ""
        stack = "".join(traceback.format_stack(sys._current_frames().get(task[2])))
        return f"has been in {task[0]} for more than {limit:g} s. Raise timeout= if that is normal. It is at:\n{stack}"


class Heart:
    """Publishes a rank's state at intervals, and at once when its limit changes."""

    def __init__(self, store: dist.Store, rank: int, activity: Activity) -> None:
        self._store, self._key, self._activity = store, f"pulse/{rank}", activity
        self._counts, self._lock, self._stopped = itertools.count(), threading.Lock(), threading.Event()
        activity.limit_changed = self._publish  # or a rank that stops just after planning keeps planning's allowance
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1.0)

    def _beat(self) -> None:
        self._publish()
        while not self._stopped.wait(_interval(self._activity.timeout)):
            self._publish()

    def _publish(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # the store ends with the job
            self._store.set(self._key, json.dumps([next(self._counts), self._activity.limit, self._activity.overdue()]))


class Monitor:
    """Reads what the ranks publish."""

    def __init__(self, store: dist.Store, ranks: int, timeout: float) -> None:
        self._store, self._ranks, self._timeout = store, ranks, timeout
        self._seen: dict[int, tuple[int, float]] = {}

    def check(self) -> None:
        """Raise `RankLost` if a rank is stuck or silent."""
        keys, now = [f"pulse/{rank}" for rank in range(self._ranks)], time.monotonic()
        try:
            reports = self._store.multi_get(keys) if self._store.check(keys) else []
        except RuntimeError as error:
            raise RankLost(0, f"The job's store, which rank 0 or its launcher keeps, is gone: {error}") from None
        for rank, (count, limit, overdue) in enumerate(map(json.loads, reports)):
            if overdue:
                raise RankLost(rank, f"Rank {rank} {overdue}")
            if self._seen.get(rank, (None,))[0] != count:
                self._seen[rank] = count, now
            elif now - self._seen[rank][1] > limit + _interval(self._timeout):
                raise RankLost(rank, f"Rank {rank} has been silent for more than {limit:g} s: stopped, or cut off.")


def _interval(timeout: float) -> float:
    return min(2.0, max(timeout / 4, 0.05))
