"""The interface that every transport has."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from stagewise.transport.health.heartbeat import Activity
from stagewise.values.message import Message

Pending = Callable[[], Message]
"""A posted receive. Call it, once, to wait for the parcel."""


class Transport(ABC):
    """Parcels between two ranks arrive in the order sent, without tags.

    Any `send` may block until the peer calls `receive`, and any `receive` until the peer calls `send`.
    Callers must therefore follow one order that all ranks share. A wait never lasts for ever: it
    raises `RankLost` when a rank has died or overstayed the timeout.
    """

    name: str
    address: str | None = None
    """Where the ranks on other hosts reach this one's host, if there are any and the store's route tells."""

    def __init__(self, rank: int, ranks: int, device: torch.device, activity: Activity) -> None:
        self.rank, self.ranks, self.device, self.activity = rank, ranks, device, activity

    @abstractmethod
    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        """Leave the tensors unchanged until `flush`. `bulk`: a rare, large parcel, for which no buffer is kept."""

    @abstractmethod
    def receive(self, peer: int) -> Pending:
        """The parcel's tensors are new. Those that were on the sender's device are on this rank's."""

    def flush(self) -> None:  # noqa: B027
        """Wait until nothing that was sent is read from any more."""

    def close(self) -> None:  # noqa: B027
        """Release everything. Peers that still wait for this rank get an error."""
