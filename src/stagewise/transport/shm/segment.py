"""A piece of shared memory that holds one parcel.

Segments have no name: they pass as file descriptors, so nothing else can open them, and they vanish with
the last process, however it ends. Nor do they lie in /dev/shm, which a container may keep small.
"""

import itertools
import mmap
import os
import struct
import tempfile
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from stagewise.transport.layout import Header, Layout, dump_header, load_header, put_together, take_apart
from stagewise.values.message import Message

NOTICE = struct.Struct("qqqqq")  # the segment's index, a serial number, and where header and structure begin and end

_ALIGN = 64
_serials = itertools.count()


class Contents:
    """A parcel as it will lie in a segment: after the flag the tensors, then the header and the structure."""

    def __init__(self, message: Message, device: torch.device) -> None:
        self.header, self.payload = take_apart(message, device)
        self.text, self.structure = dump_header(self.header), message.structure
        self.start = _ALIGN + sum(map(_room, self.header.layouts))
        self.end = self.start + len(self.text) + len(self.structure)


def likeness(message: Message) -> list[Any] | None:
    """Equal for parcels that differ only in their tensors' data, as those of one edge mostly do."""
    found: list[Any] = [message.note, message.structure]
    for tensor in message.tensors:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or tensor.requires_grad:
            return None
        found += tensor.dtype, tensor.shape, tensor.stride(), tensor.device
    return found


class Segment:
    """Its first byte says whether it is full. Both ends remember the latest parcel, and skip what repeats."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self.notice = b""
        self.likeness: list[Any] | None = None
        self._header, self._structure = Header(None, (), ()), b""
        self._views: list[Tensor] = []
        self._plain = True

    @classmethod
    def new(cls, size: int) -> tuple[Self, int]:
        """With its descriptor, which the caller closes."""
        descriptor = nameless_file()
        try:
            os.ftruncate(descriptor, size + size // 4)  # pages cost nothing until touched, and shapes may grow
            return cls(descriptor), descriptor
        except BaseException:
            os.close(descriptor)
            raise

    def write(self, index: int, contents: Contents, like: list[Any] | None) -> None:
        self._lay_out(contents.header, contents.structure)
        self.memory[contents.start : contents.end] = contents.text + contents.structure
        self.notice = NOTICE.pack(
            index, next(_serials), contents.start, contents.end - len(self._structure), contents.end
        )
        self.likeness = like if self._plain else None
        self.fill(contents.payload)

    def fill(self, tensors: Sequence[Tensor]) -> None:
        for view, tensor in zip(self._views, tensors, strict=True):
            view.copy_(tensor)
        self.memory[0] = 1

    def read(self, notice: bytes, device: torch.device | None) -> Message:
        """Copy the parcel out; or, without a device, lend views of it."""
        if notice != self.notice:
            _, _, start, middle, end = NOTICE.unpack(notice)
            self._lay_out(load_header(self.memory[start:middle]), self.memory[middle:end])
            self.notice = notice
        header = self._header
        if device is None:
            payload = [view.detach() for view in self._views]
        elif device.type == "cpu":
            payload = list(map(Tensor.clone, self._views))
        else:
            payload = [layout.empty(device).copy_(v) for layout, v in zip(header.layouts, self._views, strict=True)]
        self.memory[0] = 0
        if self._plain:
            return Message(self._structure, payload, header.note)
        return put_together(header, self._structure, payload, device or torch.device("cpu"))

    def _lay_out(self, header: Header, structure: bytes) -> None:
        if header.layouts != self._header.layouts:
            self._views, offset = [], _ALIGN
            with torch.inference_mode(False):  # they outlive the caller's mode
                for layout in header.layouts:
                    count = max(layout.elements, 1)
                    flat = torch.frombuffer(self.memory, dtype=layout.dtype, count=count, offset=offset)
                    self._views.append(flat.as_strided(layout.shape, layout.stride))
                    offset += _room(layout)
        self._header, self._structure, self._plain = header, structure, not any(f is not None for f in header.forms)


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stagewise")
    descriptor, path = tempfile.mkstemp(prefix="stagewise-")
    os.unlink(path)
    return descriptor


def _room(layout: Layout) -> int:
    return (layout.elements * layout.dtype.itemsize // _ALIGN + 1) * _ALIGN
