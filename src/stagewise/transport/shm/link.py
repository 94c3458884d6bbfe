"""A two-way link between two processes of one host: parcels in shared memory, notices on a socket.

The sender copies a parcel into a segment of its own and sends a notice; the receiver copies it out, which
frees the segment for the next.
"""

import errno
import os
import socket
import sys
from collections.abc import Callable

import torch

from stagewise.transport.shm.segment import NOTICE, Contents, Segment, likeness
from stagewise.values.message import Message

SEGMENTS = 8
"""How many parcels may be under way. It bounds a fast sender's memory."""

_KINDS = 4  # segments that are made before any is rewritten, so that each kind of parcel can keep one
_BULK, _BOARD = -1, -2
_DESCRIPTOR = socket.CMSG_LEN(4)
_TRUNCATED = int(socket.MSG_CTRUNC)  # the flag itself would run Python for each notice


class Link:
    """Raises `ConnectionError` once the other process has gone."""

    def __init__(self, connection: socket.socket, device: torch.device) -> None:
        self.connection, self._device = connection, device
        self._outgoing: dict[int, Segment] = {}
        self._incoming: dict[int, Segment] = {}

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message, bulk: bool, pause: Callable[[], None]) -> None:
        """`pause` is called again and again while the receiver is too far behind."""
        like = None if bulk else likeness(message)
        for known in self._outgoing.values() if like else ():
            if known.likeness == like and not known.memory[0]:
                known.fill(message.tensors)
                self.connection.sendall(known.notice)
                return
        contents = Contents(message, self._device)
        index = _BULK if bulk else self._free(pause, small=contents.end < 2**20)
        segment = _post([self], index, self._outgoing.get(index), contents, like)
        if not bulk:
            self._outgoing[index] = segment
        while bulk and segment.memory[0]:
            pause()

    def _free(self, pause: Callable[[], None], small: bool) -> int:
        if small and len(self._outgoing) < _KINDS:
            return len(self._outgoing)
        while True:
            for index in range(SEGMENTS):
                if index not in self._outgoing or not self._outgoing[index].memory[0]:
                    return index
            pause()

    def receive(self) -> Message:
        """Blocks until a notice comes."""
        notice, fresh, flags, _ = self.connection.recvmsg(NOTICE.size, _DESCRIPTOR)
        if not notice:
            raise ConnectionResetError
        if flags & _TRUNCATED:  # the kernel has dropped the new segment, and the old one holds an old parcel
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        index = NOTICE.unpack(notice)[0]
        for _, _, data in fresh:
            descriptor = int.from_bytes(data, sys.byteorder)
            try:
                self._incoming[index] = Segment(descriptor)
            finally:
                os.close(descriptor)
        segment = self._incoming.pop(index) if index == _BULK else self._incoming[index]
        return segment.read(notice, None if index == _BOARD else self._device)

    def close(self) -> None:
        self.connection.close()
        self._outgoing.clear()
        self._incoming.clear()


class Board:
    """Shows one parcel to several links at once. Nothing is copied to a receiver: it reads what it needs in place.

    So the receivers must not change the tensors, and must be done with them before the next `show`.
    """

    def __init__(self, links: list[Link]) -> None:
        self._links = links
        self._segment: Segment | None = None

    def show(self, message: Message) -> None:
        self._segment = _post(self._links, _BOARD, self._segment, Contents(message, torch.device("cpu")), None)


def _post(
    links: list[Link], index: int, segment: Segment | None, contents: Contents, like: list[object] | None
) -> Segment:
    """Write to the segment, or to a new one if it is too small, and tell the links."""
    fresh: list[int] = []
    if segment is None or len(segment.memory) < contents.end:
        segment, *fresh = Segment.new(contents.end)
    try:
        segment.write(index, contents, like)
        for link in links:
            socket.send_fds(link.connection, [segment.notice], fresh) if fresh else link.connection.sendall(
                segment.notice
            )
    finally:
        for descriptor in fresh:
            os.close(descriptor)
    return segment
