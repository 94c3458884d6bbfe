"""The workers that differ in one coordinate only: a pipeline's ranks, a rank's replicas, or its slices."""

from collections.abc import Mapping, Sequence
from typing import Any

from stagewise.errors import RankLost
from stagewise.transport.base import Pending, Transport
from stagewise.values.message import Message, pack, unpack


class Group(Transport):
    """A transport among `members`, on which `rank`, `ranks` and each peer are positions in that list."""

    def __init__(self, transport: Transport, members: Sequence[int]) -> None:
        super().__init__(members.index(transport.rank), len(members), transport.device, transport.activity)
        self.name, self.members, self._transport = transport.name, members, transport
        self.partners = [peer for turn in range(self.ranks) if (peer := (turn - self.rank) % self.ranks) != self.rank]
        """The others, as in a tournament: in each turn, a member's partner has that member as its partner."""

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        self._transport.send(self.members[peer], message, bulk)

    def receive(self, peer: int) -> Pending:
        return self._transport.receive(self.members[peer])

    def flush(self) -> None:
        self._transport.flush()

    def give(self, peer: int, value: Any) -> None:
        self.send(peer, pack(value), bulk=True)

    def take(self, peer: int) -> Any:
        return unpack(self.receive(peer)())

    def swap(self, topic: str, messages: Mapping[int, Message], bulk: bool = False) -> dict[int, Message]:
        """Give each of those peers its parcel, and get one back. The order needs no buffering."""
        posted = {}
        for peer in filter(messages.__contains__, self.partners):
            if peer < self.rank:
                posted[peer] = self.receive(peer)
            self.send(peer, messages[peer]._replace(note=topic), bulk)
            if peer > self.rank:
                posted[peer] = self.receive(peer)
        got = {peer: wait() for peer, wait in posted.items()}
        self.flush()
        for peer, message in got.items():
            if message.note != topic:
                own, other = self.members[self.rank], self.members[peer]
                raise RankLost(
                    other,
                    f"The processes are out of step: rank {own} is in {topic}, but rank {other} is in "
                    f"{message.note}. Every process must make the same calls in the same order.",
                )
        return got

    def exchange(self, topic: str, message: Message, bulk: bool = False) -> list[Any]:
        """Give all the same parcel, and get every member's value."""
        got = self.swap(topic, dict.fromkeys(self.partners, message), bulk) | {self.rank: message}
        return [unpack(got[member]) for member in range(self.ranks)]
