"""The inline transport, in which all ranks live in one process and take turns.

Each rank has a thread, so that it runs the same blocking code as in a process of its own. Only one thread runs at a
time, and the order of the turns is deterministic. Nothing is buffered: a send waits for its receive. An order of
transfers that would hang on NCCL therefore fails here too, and at once.
"""

import functools
import itertools
import os
import queue
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from stagewise.errors import RankLost
from stagewise.transport.base import Pending, Transport
from stagewise.transport.collectives.base import Collectives
from stagewise.transport.collectives.shared import SharedCollectives, Signature
from stagewise.transport.comm_thread import CommThread
from stagewise.transport.health.heartbeat import TICK, Activity, stuck_error
from stagewise.transport.layout import put_together, take_apart
from stagewise.values.message import Message

T = TypeVar("T")


@dataclass
class _Turn:
    """One turn of a group's collective: its slots, the member that began it, and how many have yet to write."""

    slots: Tensor
    signature: Signature
    first: int
    missing: int


class InlineScheduler:
    """A cooperative scheduler for the ranks' threads, which passes the turn on whenever a rank must wait."""

    def __init__(self, devices: Sequence[torch.device], timeout: float) -> None:
        self.transports = [InlineTransport(self, rank, devices, timeout) for rank in range(len(devices))]
        self.offers: dict[tuple[int, int], Message] = {}
        """The messages that have been sent and not yet received, by sender and receiver."""
        self.turns: dict[Sequence[int], _Turn] = {}
        """The turn that some members of a group have begun and others not, by the group's members."""
        self._can_resume: dict[int, Callable[[], bool]] = {}
        """For each rank that has not finished, the condition that it waits for."""
        self._wakeups: list[queue.SimpleQueue[None]] = [queue.SimpleQueue() for _ in devices]
        """Each is used as a semaphore, since `threading`'s own takes several times as long to wake a thread."""
        self._lost: RankLost | None = None
        self._threads: dict[int, list[CommThread]] = {}
        """The ranks' threads, by process id, since a fork has none of its parent's.

        They last from call to call, because torch keeps its plans for cuDNN's kernels for each thread.
        """
        self._stop_threads = weakref.finalize(self, _stop, self._threads)

    def close(self) -> None:
        """Let the threads end, and drop the tensors of any transfers that were cut short."""
        self._stop_threads()
        self.offers.clear()
        self.turns.clear()

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Call `work(rank)` for every rank, and return the results in rank order, or raise the first error.

        The calling thread meanwhile watches the ranks, and raises `RankLost` if one exceeds its timeout.
        """
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def run_rank(rank: int) -> None:
            self._wakeups[rank].get()
            try:
                results[rank] = work(rank)
            except BaseException as error:
                errors.append(error)
            del self._can_resume[rank]
            self._pass_turn(rank)

        ranks = range(len(self.transports))
        self._can_resume = dict.fromkeys(ranks, lambda: True)
        if os.getpid() not in self._threads:
            self._threads[os.getpid()] = [CommThread(f"rank {rank}") for rank in ranks]
        calls = [self._threads[os.getpid()][rank].submit(functools.partial(run_rank, rank)) for rank in ranks]
        self._wakeups[0].put(None)
        try:
            while wait(calls, TICK).not_done:
                for rank, transport in enumerate(self.transports):
                    if overdue := transport.activity.overdue():
                        raise stuck_error(rank, overdue, {t.rank: t.activity.status() for t in self.transports})
        except BaseException:
            self._lost = RankLost(0, "The call was abandoned.")  # the threads end at their next transfer
            raise
        if errors:
            try:
                raise errors[0]
            finally:  # the tracebacks lead back to the list, and that cycle would keep their frames' tensors
                errors.clear()
        return [results.pop(rank) for rank in ranks]

    def wait(self, rank: int, condition: Callable[[], bool]) -> None:
        """Let the other ranks run until the condition holds. Raise `RankLost` if it never can."""
        if not self._lost and not condition():
            self._can_resume[rank] = condition
            self._pass_turn(rank)
            self._wakeups[rank].get()
            self._can_resume[rank] = lambda: True  # the condition may hold tensors
        if self._lost:
            raise self._lost

    def _pass_turn(self, rank: int) -> None:
        """Wake the next rank after `rank` that can resume. If none can, wake one to raise the deadlock."""
        in_turn = itertools.chain(range(rank + 1, len(self._wakeups)), range(rank + 1))
        for peer in filter(self._can_resume.__contains__, in_turn):
            if self._lost or self._can_resume[peer]():
                self._wakeups[peer].put(None)
                return
        if waiting := sorted(self._can_resume):
            self._lost = RankLost(waiting[0], f"Deadlock: ranks {waiting} wait for transfers that never come.")
            self._wakeups[waiting[0]].put(None)


def _stop(threads: dict[int, list[CommThread]]) -> None:
    for thread in threads.pop(os.getpid(), ()):
        thread.stop()


class InlineTransport(Transport):
    """One rank's end of the inline transport. It copies every tensor, as a transfer between processes would."""

    name = "inline"

    def __init__(self, scheduler: InlineScheduler, rank: int, devices: Sequence[torch.device], timeout: float) -> None:
        super().__init__(rank, len(devices), devices[rank], Activity(timeout))
        self._scheduler, self._devices = scheduler, devices
        self.activity.on_alarm = self._spread_alarm
        self.activity.final_logs = lambda ranks: [scheduler.transports[rank].activity.log.final() for rank in ranks]

    def _spread_alarm(self) -> None:
        """Tell all ranks of this rank's failure, as the heartbeat does between processes."""
        for transport in self._scheduler.transports:
            transport.activity.alarm = max(transport.activity.alarm, self.activity.alarm)

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        header, payload = take_apart(message, self.device)
        device = self._devices[peer]
        copies = [layout.empty(device).copy_(dense) for layout, dense in zip(header.layouts, payload, strict=True)]
        self._scheduler.offers[self.rank, peer] = put_together(header, message.structure, copies, device)
        self._scheduler.wait(self.rank, lambda: (self.rank, peer) not in self._scheduler.offers)

    def receive(self, peer: int) -> Pending:
        self._scheduler.wait(self.rank, lambda: (peer, self.rank) in self._scheduler.offers)
        message = self._scheduler.offers.pop((peer, self.rank))
        return lambda: message

    def collectives(self, members: Sequence[int]) -> Collectives:
        return _InlineCollectives(self._scheduler, self.rank, tuple(members), self._devices[members[0]])


class _InlineCollectives(SharedCollectives):
    """Each turn gets new slots, on the device of the group's first member."""

    def __init__(self, scheduler: InlineScheduler, rank: int, members: tuple[int, ...], device: torch.device) -> None:
        super().__init__(members.index(rank), members)
        self._scheduler, self._device = scheduler, device

    def _slots(self, signature: Signature, length: int) -> Tensor:
        turns = self._scheduler.turns
        if self._members not in turns:
            slots = torch.empty(self.size, length, dtype=signature[2], device=self._device)
            turns[self._members] = _Turn(slots, signature, self.rank, self.size)
        turn = turns[self._members]
        if turn.signature != signature:
            raise self._out_of_step(turn.first, signature)
        return turn.slots

    def _barrier(self, signature: Signature) -> None:
        turns = self._scheduler.turns
        turn = turns[self._members]
        turn.missing -= 1
        if not turn.missing:
            del turns[self._members]
        self._scheduler.wait(self._members[self.rank], lambda: not turn.missing)
