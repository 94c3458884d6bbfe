"""Shared memory between the processes of one host."""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable

import torch

from stagewise.errors import RankLost
from stagewise.transport import descriptors
from stagewise.transport.base import Pending, Transport
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.shm.link import Link
from stagewise.values.message import Message

_SPIN = 0.02  # seconds; waking from sleep costs more than most waits within a step last


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SharedMemoryTransport(Transport):
    """A posted receive is only noted. Whenever a rank waits, it takes in whatever has arrived for one."""

    name = "shared memory"

    def __init__(
        self,
        rank: int,
        connections: dict[int, socket.socket],
        device: torch.device,
        activity: Activity,
        check: Callable[[float], None],
    ) -> None:
        super().__init__(rank, len(connections) + 1, device, activity)
        self._links = {peer: Link(connection, device) for peer, connection in connections.items()}
        self._peers = {link.fileno(): peer for peer, link in self._links.items()}
        self._posted: dict[int, deque[list[Message]]] = {peer: deque() for peer in connections}
        self._poll = select.poll()
        self._check = check
        self._spin = _SPIN if self.ranks <= cores() else 0.0

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        start = checked = 0.0

        def pause() -> None:
            nonlocal start, checked
            if not start:
                start = checked = time.monotonic()
            self._take_in(0.001 if time.monotonic() - start > self._spin else 0.0)
            if time.monotonic() - checked > TICK:
                checked = time.monotonic()
                self._check(checked - start)
                if _has_ended(self._links[peer]):
                    raise _gone(peer)

        try:
            self._links[peer].send(message, bulk, pause)
        except ConnectionError:
            raise _gone(peer) from None
        except OSError:
            with descriptors.explained(self.rank):
                raise

    def receive(self, peer: int) -> Pending:
        box: list[Message] = []
        if not self._posted[peer]:
            self._poll.register(self._links[peer].connection, select.POLLIN)
        self._posted[peer].append(box)

        def wait() -> Message:
            start = time.monotonic()
            while not box:
                waited = time.monotonic() - start
                if not self._take_in(TICK if waited >= self._spin else 0.0) and waited > TICK:
                    self._check(waited)
            return box.pop()

        return wait

    def reaches(self, peer: int) -> bool:
        return peer in self._links

    def attend(self) -> bool:
        """Take in what has arrived, for a rank that waits for something else. True if more is expected."""
        while any(self._posted.values()):
            if not self._take_in(0.0):
                return True
        return False

    def _take_in(self, seconds: float) -> bool:
        events = self._poll.poll(1e3 * seconds)
        for descriptor, _ in events:
            peer = self._peers[descriptor]
            try:
                self._posted[peer].popleft().append(self._links[peer].receive())
            except ConnectionError:
                raise _gone(peer) from None
            except OSError:
                with descriptors.explained(self.rank):
                    raise
            if not self._posted[peer]:
                self._poll.unregister(descriptor)
        if not events and not seconds:
            os.sched_yield()
        return bool(events)

    def close(self) -> None:
        for link in self._links.values():
            link.close()


def _has_ended(link: Link) -> bool:
    poll = select.poll()
    poll.register(link, select.POLLHUP)
    return bool(poll.poll(0))


def _gone(peer: int) -> RankLost:
    return RankLost(peer, f"Rank {peer} has gone: its process ended, or it closed the pipeline.")
