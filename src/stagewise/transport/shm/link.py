"""A two-way link between two processes of one host, with messages in shared memory and notices on a Unix socket.

    sender      copies the message into one of its segments, marks the segment full, and sends a notice
    receiver    reads the notice, copies the message out, and marks the segment free for the next message

The notice for a new segment carries the segment's file descriptor. Most messages need no notice, since only their
tensors' data differs from what a free segment held last. The sender then writes the message's number into the segment,
where the receiver looks for it, and uses the socket only to wake a receiver that is asleep.
"""

import errno
import os
import socket
import sys
from collections.abc import Callable

import torch

from stagewise.transport.shm.segment import (
    AWAKE,
    FREE,
    NOTICE,
    STATE,
    EncodedMessage,
    Segment,
    fence,
    nameless_file,
    signature_of,
)
from stagewise.values.message import Message

SEGMENTS = 8
"""The most messages that may be in flight on a link, which bounds a fast sender's memory."""

_MIN_SEGMENTS = 4
"""Until a link has this many segments, a small message of a new layout gets a new one and overwrites no other.

Messages of a few layouts can then alternate, and each finds a segment that needs only its tensors' data replaced.
"""
_BULK, _BROADCAST = -1, -2  # the segment indices for a bulk message, which is used once, and for a `Broadcaster`
_WAKE_UP = NOTICE.pack(-3, 0, 0, 0, 0)
_DESCRIPTOR_BYTES = socket.CMSG_LEN(4)
_TRUNCATED = int(socket.MSG_CTRUNC)  # a plain int, since the enum's `&` would run Python for each notice


WaitUntil = Callable[[Callable[[], bool]], object]
"""A function that returns once the given condition holds. The owner of a link decides what to do meanwhile."""


class Link:
    """One end of a link. Its methods raise `ConnectionError` once the other process has gone."""

    def __init__(self, connection: socket.socket, device: torch.device) -> None:
        self.connection, self._device = connection, device
        self._outgoing: dict[int, Segment] = {}
        self._incoming: dict[int, Segment] = {}
        self._sent = self._received = 0
        """How many messages this end has sent and received."""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message, bulk: bool, wait_until: WaitUntil) -> None:
        """Send a message. This waits while all segments are full, and for a bulk message until it has been read."""
        signature = None if bulk else signature_of(message)
        for segment in self._outgoing.values():
            if segment.words[STATE] == FREE and signature and segment.signature == signature:
                self._sent += 1
                segment.fill(message.tensors, self._sent)
                fence()  # either this end sees the receiver asleep, or the receiver sees the message first
                if not segment.words[AWAKE]:
                    self._wake(segment)
                return
        encoded = EncodedMessage(message, self._device)
        if bulk:
            single_use = _publish([self], _BULK, None, encoded, None)
            wait_until(lambda: single_use.words[STATE] == FREE)
        else:
            index = self._free_index(wait_until, small=encoded.end < 2**20)
            self._outgoing[index] = _publish([self], index, self._outgoing.get(index), encoded, signature)

    def notify(self, segment: Segment, descriptor: int | None) -> None:
        """Send the notice for a segment's message, with the segment's `descriptor` if the receiver lacks it."""
        self._sent += 1
        if descriptor is None:
            self.connection.sendall(segment.notice)
        else:
            socket.send_fds(self.connection, [segment.notice], [descriptor])

    def _wake(self, segment: Segment) -> None:
        try:
            self.connection.sendall(_WAKE_UP)
        except ConnectionError:
            if segment.words[STATE] != FREE:  # the receiver may well have taken the message, and finished
                raise

    def _free_index(self, wait_until: WaitUntil, small: bool) -> int:
        """Return the index of a segment that is free or does not exist yet, waiting for one if necessary."""
        if small and len(self._outgoing) < _MIN_SEGMENTS:
            return len(self._outgoing)
        while True:
            for index in range(SEGMENTS):
                if index not in self._outgoing or self._outgoing[index].words[STATE] == FREE:
                    return index
            wait_until(lambda: any(segment.words[STATE] == FREE for segment in self._outgoing.values()))

    def receive(self) -> Message:
        """Block until the next message comes, and return it. This is for a receiver that never calls `take`."""
        message = self.read_socket()
        assert message is not None
        return message

    def has_message(self) -> bool:
        """Return whether the next message has come without a notice."""
        return self._next_segment() is not None

    def take(self) -> Message | None:
        """Return the next message if it has come without a notice, and otherwise None."""
        if (segment := self._next_segment()) is None:
            return None
        fence()
        self._received += 1
        return segment.read(segment.notice, self._device)

    def _next_segment(self) -> Segment | None:
        number = self._received + 1
        for segment in self._incoming.values():
            if segment.words[STATE] == number:
                return segment
        return None

    def set_awake(self, awake: bool) -> None:
        """Tell the sender whether this end looks for messages by itself. At first it does not."""
        for segment in self._incoming.values():
            segment.words[AWAKE] = awake
        fence()

    def read_socket(self) -> Message | None:
        """Block until the socket has something, and return the next message, or None after a needless wake-up.

        A receiver that uses `take` must call that between seeing the socket ready and calling this.
        """
        notice, ancillary = self._read_notice()
        if notice == _WAKE_UP:
            return self.take()
        self._received += 1
        index = NOTICE.unpack(notice)[0]
        for _, _, data in ancillary:
            descriptor = int.from_bytes(data, sys.byteorder)
            try:
                self._incoming[index] = Segment(descriptor)
            finally:
                os.close(descriptor)
        segment = self._incoming.pop(index) if index == _BULK else self._incoming[index]
        return segment.read(notice, None if index == _BROADCAST else self._device)

    def send_descriptor(self, descriptor: int) -> None:
        """Send a file descriptor in place of the next message."""
        socket.send_fds(self.connection, [bytes(NOTICE.size)], [descriptor])

    def receive_descriptor(self) -> int | None:
        """Block until the socket has something, and return what `send_descriptor` sent, or None after a wake-up."""
        _, ancillary = self._read_notice()
        return int.from_bytes(ancillary[0][2], sys.byteorder) if ancillary else None

    def _read_notice(self) -> tuple[bytes, list[tuple[int, int, bytes]]]:
        # `socket.recv_fds` would add about half a microsecond to each notice.
        notice, ancillary, flags, _ = self.connection.recvmsg(NOTICE.size, _DESCRIPTOR_BYTES)
        if not notice:
            raise ConnectionResetError
        if flags & _TRUNCATED:  # the kernel has dropped the new segment, and the old one holds an old message
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return notice, ancillary

    def close(self) -> None:
        self.connection.close()
        self._outgoing.clear()
        self._incoming.clear()


class Broadcaster:
    """Broadcasts a message over several links through a single segment, which the receivers read in place.

    The receivers get views and not copies, so they must not change the tensors, and must have finished with them
    before the next `send`.
    """

    def __init__(self, links: list[Link]) -> None:
        self._links = links
        self._segment: Segment | None = None

    def send(self, message: Message) -> None:
        encoded = EncodedMessage(message, torch.device("cpu"))
        self._segment = _publish(self._links, _BROADCAST, self._segment, encoded, None)


def _publish(
    links: list[Link], index: int, segment: Segment | None, encoded: EncodedMessage, signature: list[object] | None
) -> Segment:
    """Write to the segment, or to a new one if it is missing or too small. Notify the links, and return the segment."""
    descriptor = None
    try:
        if segment is None or len(segment.memory) < encoded.end:
            descriptor = nameless_file()
            os.ftruncate(descriptor, encoded.end * 5 // 4)  # pages cost nothing until touched, and shapes may grow
            segment = Segment(descriptor)
        segment.write(index, encoded, signature)
        for link in links:
            link.notify(segment, descriptor)
    finally:
        if descriptor is not None:
            os.close(descriptor)
    return segment
