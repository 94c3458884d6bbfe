"""Shared memory within each host, and gloo between hosts."""

from stagewise.transport.base import Pending, Transport
from stagewise.transport.gloo import GlooTransport
from stagewise.transport.shm.transport import SharedMemoryTransport
from stagewise.values.message import Message


class MixedTransport(Transport):
    name = "shared memory and gloo"

    def __init__(self, near: SharedMemoryTransport, far: GlooTransport) -> None:
        super().__init__(far.rank, far.ranks, far.device, far.activity)
        self._near, self._far = near, far
        far.meanwhile = near.attend  # a neighbour's send may wait for that; gloo needs no such help

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        self._to(peer).send(peer, message, bulk)

    def receive(self, peer: int) -> Pending:
        return self._to(peer).receive(peer)

    def flush(self) -> None:
        self._far.flush()

    def close(self) -> None:
        self._near.close()
        self._far.close()

    def _to(self, peer: int) -> Transport:
        return self._near if self._near.reaches(peer) else self._far
