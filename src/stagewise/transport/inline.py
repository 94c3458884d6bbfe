"""All ranks in one process, taking turns.

Each rank has a thread, so that it runs the same blocking code as in a process of its own, but only
one thread runs at a time and the turns are always the same. Nothing is buffered: a send waits for its
receive. An order of transfers that would hang on NCCL therefore fails here too, at once.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from stagewise.errors import RankLost
from stagewise.transport.base import Pending, Transport
from stagewise.transport.health.heartbeat import TICK, Activity, stuck
from stagewise.transport.layout import put_together, take_apart
from stagewise.values.message import Message

T = TypeVar("T")


class Turns:
    """Runs one function for each rank, and passes the turn on whenever a rank must wait."""

    def __init__(self, devices: Sequence[torch.device], timeout: float) -> None:
        self.transports = [InlineTransport(self, rank, devices, timeout) for rank in range(len(devices))]
        self.offers: dict[tuple[int, int], Message] = {}
        self._ready: dict[int, Callable[[], bool]] = {}
        self._signals = [threading.Semaphore(0) for _ in devices]
        self._lost: RankLost | None = None

    def run(self, work: Callable[[int], T]) -> list[T]:
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def play(rank: int) -> None:
            self._signals[rank].acquire()
            try:
                results[rank] = work(rank)
            except BaseException as error:
                errors.append(error)
            del self._ready[rank]
            self._pass_on(rank)

        ranks = range(len(self.transports))
        self._ready = dict.fromkeys(ranks, lambda: True)
        threads = [threading.Thread(target=play, args=(rank,), name=f"rank {rank}", daemon=True) for rank in ranks]
        for thread in threads:
            thread.start()
        self._signals[0].release()
        self._supervise(threads)
        if errors:
            try:
                raise errors[0]
            finally:  # their tracebacks lead back to the list
                errors.clear()
        return [results[rank] for rank in ranks]

    def wait(self, rank: int, ready: Callable[[], bool]) -> None:
        if not self._lost and not ready():
            self._ready[rank] = ready
            self._pass_on(rank)
            self._signals[rank].acquire()
        if self._lost:
            raise self._lost

    def _pass_on(self, rank: int) -> None:
        waiting = sorted(self._ready, key=lambda other: (other <= rank, other))
        able = [other for other in waiting if self._lost or self._ready[other]()]
        if waiting and not able:
            self._lost = RankLost(waiting[0], f"Deadlock: ranks {sorted(waiting)} wait for transfers that never come.")
        if waiting:
            self._signals[(able or waiting)[0]].release()

    def _supervise(self, threads: list[threading.Thread]) -> None:
        try:
            for thread in threads:
                while thread.is_alive():
                    thread.join(TICK)
                    for rank, transport in enumerate(self.transports):
                        if overdue := transport.activity.overdue():
                            raise stuck(rank, overdue, {t.rank: t.activity.doing() for t in self.transports})
        except BaseException:
            self._lost = RankLost(0, "The call was abandoned.")  # the threads end at their next transfer
            raise


class InlineTransport(Transport):
    name = "inline"

    def __init__(self, turns: Turns, rank: int, devices: Sequence[torch.device], timeout: float) -> None:
        super().__init__(rank, len(devices), devices[rank], Activity(timeout))
        self._turns, self._devices = turns, devices
        self.activity.changed = self._spread_alarm

    def _spread_alarm(self) -> None:
        for other in self._turns.transports:
            other.activity.alarm = max(other.activity.alarm, self.activity.alarm)

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        header, payload = take_apart(message, self.device)
        device, offers = self._devices[peer], self._turns.offers
        copies = [layout.empty(device).copy_(dense) for layout, dense in zip(header.layouts, payload, strict=True)]
        offers[self.rank, peer] = put_together(header, message.structure, copies, device)
        self._turns.wait(self.rank, lambda: (self.rank, peer) not in offers)

    def receive(self, peer: int) -> Pending:
        self._turns.wait(self.rank, lambda: (peer, self.rank) in self._turns.offers)
        message = self._turns.offers.pop((peer, self.rank))
        return lambda: message
