"""The shared-memory transport, which has a `Link` to every other rank on the host."""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from stagewise.errors import RankLost
from stagewise.transport import descriptors
from stagewise.transport.base import Pending, Transport
from stagewise.transport.collectives.base import Collectives
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.shm.collectives import SharedMemoryCollectives, file_size
from stagewise.transport.shm.link import Link
from stagewise.transport.shm.segment import nameless_file
from stagewise.values.message import Message

_SPIN_SECONDS = 0.02  # of busy waiting, since waking from sleep takes longer than most waits within a step last
_LONGEST_NAP = 0.002  # seconds between two looks at a condition


def cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SharedMemoryTransport(Transport):
    """A transport without a thread. `receive` only records the request, unless the message is there already.

    Whenever the rank waits, in a send or for any receive, it completes all receives whose messages have arrived.
    """

    name = "shared memory"

    def __init__(
        self,
        rank: int,
        connections: dict[int, socket.socket],
        device: torch.device,
        activity: Activity,
        check_peers: Callable[[float], None],
    ) -> None:
        super().__init__(rank, len(connections) + 1, device, activity)
        self.links = {peer: Link(connection, device) for peer, connection in connections.items()}
        self._posted: dict[int, deque[list[Message]]] = {}
        """For each peer from which messages are due, an empty list for each, into which the message will be put."""
        self._check_peers = check_peers
        self._spin_seconds = _SPIN_SECONDS if self.ranks <= cores() else 0.0

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        try:
            self.links[peer].send(message, bulk, lambda condition: self._wait_until(condition, peer))
        except ConnectionError:
            raise _peer_gone(peer) from None
        except OSError:
            with descriptors.explained(self.rank):
                raise

    def receive(self, peer: int) -> Pending:
        slot: list[Message] = []
        if peer not in self._posted:
            if (message := self.links[peer].take()) is not None:
                return [message].pop
            self._posted[peer] = deque()
        self._posted[peer].append(slot)

        def wait() -> Message:
            start = time.monotonic()
            while not slot:
                waited = time.monotonic() - start
                if not self._complete_receives(TICK if waited >= self._spin_seconds else 0.0) and waited > TICK:
                    self._check_peers(waited)
            return slot.pop()

        return wait

    def collectives(self, members: Sequence[int]) -> Collectives:
        """Connect a group through one shared file, which the first member makes and hands to the others."""
        first, *others = members
        with descriptors.explained(self.rank):
            descriptor = nameless_file() if self.rank == first else self._receive_descriptor(first)
            try:
                if self.rank == first:
                    os.ftruncate(descriptor, file_size(len(members)))
                    for peer in others:
                        self._send_descriptor(peer, descriptor)
                return SharedMemoryCollectives(members.index(self.rank), members, descriptor, self._wait_until)
            finally:
                os.close(descriptor)

    def _send_descriptor(self, peer: int, descriptor: int) -> None:
        try:
            self.links[peer].send_descriptor(descriptor)
        except ConnectionError:
            raise _peer_gone(peer) from None

    def _receive_descriptor(self, peer: int) -> int:
        descriptor = None
        while descriptor is None:
            self._wait_until(lambda: self._has_event(peer, select.POLLIN), peer)
            try:
                descriptor = self.links[peer].receive_descriptor()
            except ConnectionError:
                raise _peer_gone(peer) from None
        return descriptor

    def _wait_until(self, condition: Callable[[], bool], peer: int) -> None:
        """Wait for something that the peer does without sending a notice, and complete receives meanwhile."""
        start = last_check = time.monotonic()
        while not condition():
            now = time.monotonic()
            self._complete_receives(0.0)
            if now - start > self._spin_seconds:
                time.sleep(min((now - start) / 16, _LONGEST_NAP))
            if now - last_check > TICK:
                last_check = now
                self._check_peers(now - start)
                if self._has_event(peer, select.POLLHUP) and not condition():
                    raise _peer_gone(peer)

    def _has_event(self, peer: int, event: int) -> bool:
        poll = select.poll()
        poll.register(self.links[peer], event)
        return bool(poll.poll(0))

    def progress(self) -> bool:
        """Complete the receives whose messages have arrived, without blocking. Return whether any are still open."""
        while self._posted:
            if not self._complete_receives(0.0):
                return True
        return False

    def _complete_receives(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, read a message from each link that has one, and return whether any had."""
        if self._take_messages():
            return True
        poll, links = select.poll(), {peer: self.links[peer] for peer in self._posted}
        for link in links.values():
            poll.register(link.connection, select.POLLIN)
        if timeout:
            ready = self._sleep(poll, list(links.values()), timeout)
        elif not (ready := poll.poll(0)):
            os.sched_yield()
            return False
        if self._take_messages():  # these were sent before whatever the sockets have
            return True
        descriptors_ready = {descriptor for descriptor, _ in ready}
        for peer, link in links.items():
            if link.fileno() in descriptors_ready:
                self._read_socket(peer)
        return bool(ready)

    def _sleep(self, poll: select.poll, links: list[Link], timeout: float) -> list[tuple[int, int]]:
        """Wait until a link has a message, or for `timeout` seconds, and return the events of the sockets."""
        for link in links:
            link.set_awake(False)
        try:
            return [] if any(link.has_message() for link in links) else poll.poll(1e3 * timeout)
        finally:
            for link in links:
                link.set_awake(True)

    def _take_messages(self) -> bool:
        """Take a message from each link that has one without a notice, and return whether any had."""
        peers = [peer for peer in self._posted if self.links[peer].has_message()]
        for peer in peers:
            self._deliver(peer, self.links[peer].take())
        return bool(peers)

    def _read_socket(self, peer: int) -> None:
        try:
            self._deliver(peer, self.links[peer].read_socket())
        except ConnectionError:
            raise _peer_gone(peer) from None
        except OSError:
            with descriptors.explained(self.rank):
                raise
        self.links[peer].set_awake(True)  # the segment may be new

    def _deliver(self, peer: int, message: Message | None) -> None:
        if message is not None:
            self._posted[peer].popleft().append(message)
            if not self._posted[peer]:
                del self._posted[peer]

    def close(self) -> None:
        for link in self.links.values():
            link.close()


def _peer_gone(peer: int) -> RankLost:
    return RankLost(peer, f"Rank {peer} has gone: its process ended, or it closed the pipeline.")
