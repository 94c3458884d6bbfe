"""Gloo, between hosts.

Gloo moves nothing until the receive is posted, and a rank posts one only between two actions, often just before
it needs the value. So a courier for each peer reads ahead, and the link works while the rank computes.
"""

import functools
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from stagewise.transport.base import Pending, Transport
from stagewise.transport.comm_thread import CommThread
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.wire import Arrival, Wire
from stagewise.values.message import Message

T = TypeVar("T")

_AHEAD = 2  # parcels of one peer that may arrive before they are asked for
_UNDER_WAY = 8  # parcels; it bounds a fast sender's memory


class _Inbox:
    def __init__(self) -> None:
        self.comm_thread = CommThread()
        self.ahead: deque[tuple[Future[Arrival], threading.Event]] = deque()

    def next(self, wire: Wire, peer: int) -> Future[Arrival]:
        while len(self.ahead) <= _AHEAD:
            asked = threading.Event()
            self.ahead.append((self.comm_thread.submit(functools.partial(wire.fetch, peer, asked)), asked))
        future, asked = self.ahead.popleft()
        asked.set()
        return future

    def failure(self) -> BaseException | None:
        return self.ahead[-1][0].exception() if self.ahead and self.ahead[-1][0].done() else None


class GlooTransport(Transport):
    """Transfers go on by themselves once they are posted, whatever the rank does or waits for."""

    name = "gloo"

    def __init__(self, wire: Wire, activity: Activity, check: Callable[[float], None]) -> None:
        super().__init__(wire.rank, wire.ranks, wire.device, activity)
        self.meanwhile: Callable[[], bool] = lambda: False
        """Called during a wait. While it returns True, it is called again within a millisecond."""
        self._wire, self._check = wire, check
        self._inboxes = defaultdict[int, _Inbox](_Inbox)
        self._comm_thread = CommThread()
        self._sent: deque[tuple[int, Future[None]]] = deque()
        self._finalizer = weakref.finalize(self, _end, os.getpid(), wire, self._comm_thread, self._inboxes)

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        posted = self._wire.post(peer, self._wire.messages(peer, message, bulk))
        self._sent.append((peer, self._comm_thread.submit(functools.partial(self._wire.finish, peer, posted))))
        self._settle(0 if bulk else _UNDER_WAY)

    def receive(self, peer: int) -> Pending:
        future = self._inboxes[peer].next(self._wire, peer)
        return lambda: self._wait(peer, future).message(self.device)

    def flush(self) -> None:
        self._settle(0)

    def close(self) -> None:
        self._finalizer()

    def _settle(self, limit: int) -> None:
        while len(self._sent) > limit:
            self._wait(*self._sent.popleft())

    def _wait(self, peer: int, future: Future[T]) -> T:
        start = checked = time.monotonic()
        while not future.done() and not wait([future], 0.001 if self.meanwhile() else TICK).done:
            if time.monotonic() - checked >= TICK:
                checked = time.monotonic()
                self._check(checked - start)
                # Gloo never wakes a sender whose connection breaks in mid-message, but the peer's inbox notices.
                if (failure := self._inboxes[peer].failure()) and not wait([future], TICK).done:
                    raise failure
        return future.result()


def _end(owner: int, wire: Wire, comm_thread: CommThread, inboxes: dict[int, _Inbox]) -> None:
    """At exit at the latest: a courier that gloo woke while the interpreter shuts down would abort the process."""
    if os.getpid() != owner:  # a forked copy, such as a data loader's worker
        return
    wire.cut()
    comm_threads, deadline = [comm_thread, *(inbox.comm_thread for inbox in inboxes.values())], time.monotonic() + 1.0
    for inbox in inboxes.values():
        for _, asked in inbox.ahead:
            asked.set()
    inboxes.clear()
    for each in comm_threads:
        each.dismiss()
    for each in comm_threads:
        if each.thread is not threading.current_thread():  # the garbage collector may run on any
            each.thread.join(max(deadline - time.monotonic(), 0.0))
