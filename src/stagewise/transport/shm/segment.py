"""A segment is a piece of shared memory that holds one message.

    | state | awake | tensor | tensor | ... | header | structure |

Segments have no name. They are passed as file descriptors, so no other process can open them, and they vanish with
the last process that uses them, however it ends. They do not lie in /dev/shm, which a container may keep small.
"""

import ctypes
import itertools
import math
import mmap
import os
import struct
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.transport.layout import Header, Layout, dump_header, load_header, put_together, take_apart
from stagewise.values.message import Message

NOTICE = struct.Struct("qqqqq")
"""The segment's index, a serial number, and the offsets of the header, of the structure and of the end."""

STATE, AWAKE = 0, 1
"""The positions of two words. The state is `FREE`, `ANNOUNCED`, or the number of a message that has no notice."""
FREE, ANNOUNCED = 0, -1

_ALIGN = 64
_LOCK = threading.Lock()
_serials = itertools.count()


class EncodedMessage:
    """A message that is ready to be written to a segment, where its header and structure span `start:end`."""

    def __init__(self, message: Message, device: torch.device) -> None:
        self.header, self.payload = take_apart(message, device)
        self.pickled_header, self.structure = dump_header(self.header), message.structure
        self.start = _ALIGN + sum(map(_aligned_size, self.header.layouts))
        self.end = self.start + len(self.pickled_header) + len(self.structure)


def signature_of(message: Message) -> list[Any] | None:
    """Return a value that is equal for messages that differ only in their tensors' data.

    Successive messages between two stages mostly do. The result is None if a tensor cannot simply be copied.
    """
    signature: list[Any] = [message.note, message.structure]
    for tensor in message.tensors:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or tensor.requires_grad:
            return None
        signature += tensor.dtype, tensor.shape, tensor.stride(), tensor.device
    return signature


class Segment:
    """One process's mapping of a segment.

    Both ends remember the latest message's header and tensor views, and reuse them if the next message is alike.
    """

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self.words = memoryview(self.memory)[:_ALIGN].cast("q")
        self.notice = b""
        self.signature: list[Any] | None = None
        """At the sender, the signature of the messages for which `fill` alone is enough."""
        self._header, self._structure = Header(None, (), ()), b""
        self._views: list[Tensor] = []
        self._plain = True
        """Whether the payload has every tensor of the message as it is, with none expanded or pickled."""

    def write(self, index: int, encoded: EncodedMessage, signature: list[Any] | None) -> None:
        """Write a whole message, and make a new `notice` for it."""
        self._lay_out(encoded.header, encoded.structure)
        self.memory[encoded.start : encoded.end] = encoded.pickled_header + encoded.structure
        self.notice = NOTICE.pack(index, next(_serials), encoded.start, encoded.end - len(self._structure), encoded.end)
        self.signature = signature if self._plain else None
        for view, dense in zip(self._views, encoded.payload, strict=True):
            _copy_in_one_thread(view, dense)
        self.words[STATE] = ANNOUNCED

    def fill(self, tensors: Sequence[Tensor], number: int) -> None:
        """Overwrite only the tensors' data, and then give the segment the message's number."""
        for view, tensor in zip(self._views, tensors, strict=True):
            view.copy_(tensor)
        fence()
        self.words[STATE] = number

    def read(self, notice: bytes, device: torch.device | None) -> Message:
        """Copy the message to `device`, and mark the segment free. With no device, return views and copy nothing."""
        if notice != self.notice:
            _, _, header_start, structure_start, end = NOTICE.unpack(notice)
            self._lay_out(load_header(self.memory[header_start:structure_start]), self.memory[structure_start:end])
            self.notice = notice
        header = self._header
        if device is None:
            payload = [view.detach() for view in self._views]
        elif device.type == "cpu":
            payload = list(map(Tensor.clone, self._views))
        else:
            payload = [layout.empty(device).copy_(v) for layout, v in zip(header.layouts, self._views, strict=True)]
        fence()
        self.words[STATE] = FREE
        if self._plain:
            return Message(self._structure, payload, header.note)
        return put_together(header, self._structure, payload, device or torch.device("cpu"))

    def _lay_out(self, header: Header, structure: bytes) -> None:
        """Remember the header and the structure, and make new views of the memory if the layouts have changed."""
        if header.layouts != self._header.layouts:
            self._views = []
            offset = _ALIGN
            with torch.inference_mode(False):  # the views outlive the caller's mode
                for layout in header.layouts:
                    flat = torch.frombuffer(
                        self.memory, dtype=layout.dtype, count=max(math.prod(layout.shape), 1), offset=offset
                    )
                    self._views.append(flat.as_strided(layout.shape, layout.stride))
                    offset += _aligned_size(layout)
        self._header, self._structure = header, structure
        self._plain = all(encoding is None for encoding in header.encodings)


def _copy_in_one_thread(view: Tensor, dense: Tensor) -> None:
    """Copy between tensors of one layout.

    After `copy_`, torch's threads would spin for milliseconds. A caller's would then take the cores from its workers.
    """
    if dense.is_cpu and dense.data_ptr() and not dense.is_neg():
        ctypes.memmove(view.data_ptr(), dense.data_ptr(), dense.nbytes)
    else:
        view.copy_(dense)


def fence() -> None:
    """Keep the processor from reordering reads and writes of memory across this call, as an ARM processor might.

    Python has no such call. But a release of a lock is ordered after all before it, and a later acquisition before all
    after it.
    """
    with _LOCK:
        pass
    with _LOCK:
        pass


def nameless_file() -> int:
    """Return the descriptor of a new, empty file that has no path."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stagewise")
    descriptor, path = tempfile.mkstemp(prefix="stagewise-")
    os.unlink(path)
    return descriptor


def _aligned_size(layout: Layout) -> int:
    return (math.prod(layout.shape) * layout.dtype.itemsize // _ALIGN + 1) * _ALIGN
