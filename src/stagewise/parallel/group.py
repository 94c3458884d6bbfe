"""Process groups: the workers of one pipeline, the replicas of one pipeline rank, or its tensor-parallel ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from stagewise.errors import RankLost
from stagewise.transport.base import Pending, Transport
from stagewise.values.message import Message, pack, unpack


class Group(Transport):
    """A process group over the global ranks in `members`.

    It is a transport whose `rank` and peers are positions in `members`. So in the pipeline group, they are `pp_rank`s.
    """

    def __init__(self, transport: Transport, members: Sequence[int]) -> None:
        super().__init__(members.index(transport.rank), len(members), transport.device, transport.activity)
        self.name, self.members, self._transport = transport.name, members, transport
        opponents = [(turn - self.rank) % self.ranks for turn in range(self.ranks)]
        self.peers = [peer for peer in opponents if peer != self.rank]
        """The other members, in the order of a round-robin tournament, so that pairwise transfers cannot deadlock.

            turn      0  1  2  3
            rank 0    -  1  2  3
            rank 1    3  0  -  2
            rank 2    -  3  0  1
            rank 3    1  2  -  0
        """

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        self._transport.send(self.members[peer], message, bulk)

    def receive(self, peer: int) -> Pending:
        return self._transport.receive(self.members[peer])

    def flush(self) -> None:
        self._transport.flush()

    def send_object(self, peer: int, value: Any) -> None:
        """Send any picklable value as a bulk message. The peer must call `recv_object`."""
        self.send(peer, pack(value), bulk=True)

    def recv_object(self, peer: int) -> Any:
        """Wait for the value that the peer passes to `send_object`, and return it."""
        return unpack(self.receive(peer)())

    def gather_object(self, value: Any, root: int = 0) -> list[Any]:
        """Return every member's value on `root`, in the order of their ranks, and an empty list on the others."""
        if self.rank != root:
            self.send_object(root, value)
            return []
        return [value if peer == root else self.recv_object(peer) for peer in range(self.ranks)]

    def swap(self, topic: str, messages: Mapping[int, Message], bulk: bool = False) -> dict[int, Message]:
        """Send each peer in `messages` its message, and return the message that each sends back.

        Of each pair the lower rank sends first, so no buffering is needed. A peer that is in a call with another
        `topic` raises `RankLost`.
        """
        pending = {}
        for peer in filter(messages.__contains__, self.peers):
            if peer < self.rank:
                pending[peer] = self.receive(peer)
            self.send(peer, messages[peer]._replace(note=topic), bulk)
            if peer > self.rank:
                pending[peer] = self.receive(peer)
        received = {peer: wait() for peer, wait in pending.items()}
        self.flush()
        for peer, message in received.items():
            if message.note != topic:
                raise RankLost(
                    self.members[peer],
                    f"The processes are out of step: rank {self.members[self.rank]} is in {topic}, but rank "
                    f"{self.members[peer]} is in {message.note}. Every process must make the same calls in the same "
                    "order.",
                )
        return received

    def all_gather_object(self, topic: str, message: Message, bulk: bool = False) -> list[Any]:
        """All-gather a packed value: return every member's value, this one's included, in the order of their ranks."""
        messages = self.swap(topic, dict.fromkeys(self.peers, message), bulk) | {self.rank: message}
        return [unpack(messages[member]) for member in range(self.ranks)]
