"""The record of the collectives that a tensor-parallel rank has started within its actions.

These collectives have no header and no handshake, so a rank that fails cannot tell from them what its peers wait for.
It learns that from their logs, which travel with the heartbeat. `parallel.tensor_parallel` shows the whole exchange.
"""

import threading
import zlib
from collections.abc import Callable
from typing import NamedTuple

Entry = tuple[int, str, int, str]
"""The number of actions that had ended before a collective, and its name, its size and its dtype."""

_PUBLISHED = 8192  # entries; CUDA queues about a thousand kernels, so no rank is further ahead of another than that


class FinalLog(NamedTuple):
    """What a rank publishes once it will start no more collectives until the workers meet."""

    meetings: int
    started: int
    latest: list[Entry]

    def after(self, count: int) -> list[Entry]:
        """Return the entries that follow the first `count`."""
        assert self.started - count <= len(self.latest)
        return self.latest[len(self.latest) - max(0, self.started - count) :]


class Progress(NamedTuple):
    """How far a rank has got since the workers last met."""

    group: int
    """The global rank of the first of its tensor-parallel ranks."""
    meetings: int
    actions: int
    collectives: int

    def has_skipped(self, peer: "Progress") -> bool:
        """Return whether this rank has left an action without a collective that the peer has started in it."""
        is_comparable = (self.group, self.meetings) == (peer.group, peer.meetings)
        return is_comparable and self.actions > peer.actions and self.collectives < peer.collectives


class CollectiveLog:
    """The rank writes this, and its heartbeat reads it. It takes no more entries once `is_closed` returns True."""

    def __init__(self, is_closed: Callable[[], bool]) -> None:
        self._is_closed, self._lock = is_closed, threading.Lock()
        self.group = -1
        """As in `Progress`. It is negative without tensor parallelism."""
        self.meetings = self.actions = 0
        self.entries: list[Entry] = []

    def add(self, name: str, size: int, dtype: str) -> bool:
        """Note a collective, and return True. Return False if the log is closed, so that it must not be started."""
        with self._lock:
            if self._is_closed():
                return False
            self.entries.append((self.actions, name, size, dtype))
            return True

    def restart(self) -> None:
        """Forget all entries, since the tensor-parallel ranks have just met."""
        with self._lock:
            self.meetings, self.actions, self.entries = self.meetings + 1, 0, []

    def digest(self) -> int:
        """Return a checksum of the entries, by which ranks can tell whether they have started the same collectives."""
        return zlib.crc32(repr(self.entries).encode())

    def progress(self) -> Progress | None:
        """Return how far the rank has got. A closed log gives None, since the rank skips collectives on purpose."""
        with self._lock:
            progress = Progress(self.group, self.meetings, self.actions, len(self.entries))
            return None if self.group < 0 or self._is_closed() else progress

    def final(self) -> FinalLog | None:
        """Return the log for the other ranks to read, or None if it is not closed yet."""
        with self._lock:
            if self.group < 0 or not self._is_closed():
                return None
            return FinalLog(self.meetings, len(self.entries), self.entries[-_PUBLISHED:])
