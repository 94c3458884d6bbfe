"""A two-way link between two processes of one host: parcels in shared memory, notices on a socket.

The sender copies a parcel into a segment of its own and sends a notice; the receiver copies it out and
clears the segment's first byte. Segments have no name: they pass as file descriptors, so nothing else
can open them, and they vanish with the last process, however it ends.
"""

import mmap
import os
import socket
import struct
import tempfile
from collections.abc import Callable

import torch
from torch import Tensor

from stagewise.transport.layout import Layout, dump_header, load_header, put_together, take_apart
from stagewise.values.parcel import Parcel

SEGMENTS = 8
"""How many parcels may be under way. It bounds a fast sender's memory."""

_NOTICE = struct.Struct("qqqq")  # segment, where the header starts, header bytes, structure bytes
_BULK = -1
_ALIGN = 64


class _Segment:
    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self._layouts: tuple[Layout, ...] = ()
        self._views: list[Tensor] = []

    def views(self, layouts: tuple[Layout, ...]) -> list[Tensor]:
        if layouts != self._layouts:
            self._layouts, self._views, offset = layouts, [], _ALIGN
            with torch.inference_mode(False):  # they outlive the caller's mode
                for layout in layouts:
                    count = max(layout.elements, 1)
                    flat = torch.frombuffer(self.memory, dtype=layout.dtype, count=count, offset=offset)
                    self._views.append(flat.as_strided(layout.shape, layout.stride))
                    offset += _room(layout)
        return self._views


def _room(layout: Layout) -> int:
    return (layout.elements * layout.dtype.itemsize // _ALIGN + 1) * _ALIGN


def _new_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("stagewise")
    else:
        descriptor, path = tempfile.mkstemp(prefix="stagewise-")
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


class Link:
    """Raises `ConnectionError` once the other process has gone."""

    def __init__(self, connection: socket.socket, device: torch.device) -> None:
        self.connection, self._device = connection, device
        self._outgoing: dict[int, _Segment] = {}
        self._incoming: dict[int, _Segment] = {}

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, parcel: Parcel, bulk: bool, pause: Callable[[], None]) -> None:
        """`pause` is called again and again while the receiver is too far behind."""
        header, payload = take_apart(parcel, self._device)
        text = dump_header(header)
        start = _ALIGN + sum(map(_room, header.layouts))
        end = start + len(text) + len(parcel.structure)
        index = _BULK if bulk else self._free(pause)
        segment, fresh = self._outgoing.get(index), []
        if segment is None or len(segment.memory) < end:
            fresh = [_new_file(end + end // 4)]  # pages cost nothing until touched, and shapes may grow
            segment = _Segment(fresh[0])
        try:
            for view, dense in zip(segment.views(header.layouts), payload, strict=True):
                view.copy_(dense)
            segment.memory[start:end] = text + parcel.structure
            segment.memory[0] = 1
            notice = _NOTICE.pack(index, start, len(text), len(parcel.structure))
            if fresh:
                socket.send_fds(self.connection, [notice], fresh)
            else:
                self.connection.sendall(notice)
        finally:
            for descriptor in fresh:
                os.close(descriptor)
        if not bulk:
            self._outgoing[index] = segment
        while bulk and segment.memory[0]:
            pause()

    def _free(self, pause: Callable[[], None]) -> int:
        while True:
            for index in range(SEGMENTS):
                if index not in self._outgoing or not self._outgoing[index].memory[0]:
                    return index
            pause()

    def receive(self) -> Parcel:
        """Blocks until a notice comes."""
        notice, fresh, _, _ = socket.recv_fds(self.connection, _NOTICE.size, 1)
        if not notice:
            raise ConnectionResetError
        index, start, text, structure = _NOTICE.unpack(notice)
        for descriptor in fresh:
            self._incoming[index] = _Segment(descriptor)
            os.close(descriptor)
        segment = self._incoming.pop(index) if index == _BULK else self._incoming[index]
        header = load_header(segment.memory[start : start + text])
        views = zip(header.layouts, segment.views(header.layouts), strict=True)
        payload = [layout.empty(self._device).copy_(view) for layout, view in views]
        parcel = put_together(header, segment.memory[start + text : start + text + structure], payload, self._device)
        segment.memory[0] = 0
        return parcel

    def close(self) -> None:
        self.connection.close()
        self._outgoing.clear()
        self._incoming.clear()
