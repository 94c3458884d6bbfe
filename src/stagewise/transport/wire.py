"""Parcels as messages of torch.distributed: headers and CPU tensors on gloo, GPU tensors on NCCL if there is one.

A parcel is a frame of fixed size, then whatever of its header did not fit in that, then its tensors, uncopied.
"""

import contextlib
import datetime
import hashlib
import hmac
import struct
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.errors import RankLost
from stagewise.transport.layout import Header, as_bytes, dump_header, load_header, put_together, take_apart
from stagewise.values.message import Message

_NEVER = datetime.timedelta(days=3650)  # for gloo's own timeout: `Monitor` judges instead
_FRAME = 1024
_SIZES = struct.Struct("qq?32s")  # header bytes, structure bytes, whether it is bulk, and the seal
_BRIEF = 2**16  # bytes that cross in one go
_UNUSED_TAG = 1

Posted = list[tuple[Any, Tensor]]
"""Transfers that are under way, and the memory of each."""


class Arrival(NamedTuple):
    header: Header
    structure: bytes
    payload: list[Tensor]

    def message(self, device: torch.device) -> Message:
        pairs = zip(self.payload, self.header.layouts, strict=True)
        payload = [dense.to(device) if layout.at_home else dense for dense, layout in pairs]
        return put_together(self.header, self.structure, payload, device)


class Wire:
    """`gloo` is a group for messages to lower ranks and one for those to higher ranks, which may be the same."""

    def __init__(self, gloo: Sequence[Any], nccl: Any, key: bytes, device: torch.device) -> None:
        self.rank, self.ranks, self.device = gloo[0].rank(), gloo[0].size(), device
        self._gloo, self._nccl, self._key = gloo, nccl, key
        self._landing = torch.device("cpu") if nccl is None else device
        self._counts = Counter[tuple[int, int]]()

    def messages(self, peer: int, message: Message, bulk: bool) -> list[Tensor]:
        header, payload = take_apart(message, self.device)
        text, structure = dump_header(header), message.structure
        sizes = _SIZES.pack(len(text), len(structure), bulk, self._seal(self.rank, peer, text, structure))
        frames = torch.frombuffer(bytearray((sizes + text + structure).ljust(_FRAME)), dtype=torch.uint8)
        payload = [dense if dense.device == self._landing else dense.cpu() for dense in payload]
        return [frames[:_FRAME], *_with_end([frames[_FRAME:]]), *_with_end(payload)]

    def post(self, peer: int, messages: list[Tensor]) -> Posted:
        with _blaming(peer):
            return [(self._group(part, self.rank < peer).send([part], peer, 0), part) for part in messages]

    def finish(self, peer: int, posted: Posted) -> None:
        with _blaming(peer):
            for work, part in reversed(posted):
                work.wait() if part.is_cuda else work.wait(_NEVER)  # given a limit, NCCL would wait for the device

    def fetch(self, peer: int, asked: threading.Event | None = None) -> Arrival:
        """A bulk parcel takes no memory until it is `asked` for."""
        self._fill(peer, [frame := torch.empty(_FRAME, dtype=torch.uint8)])
        first, second, bulk, seal = _SIZES.unpack_from(frame.numpy().data)
        if bulk and asked:
            asked.wait()
        rest = torch.empty(max(_SIZES.size + first + second - _FRAME, 0), dtype=torch.uint8)
        self._fill(peer, _with_end([rest]))
        data = frame.numpy().tobytes()[_SIZES.size :] + rest.numpy().tobytes()
        text, structure = data[:first], data[first : first + second]
        if not hmac.compare_digest(seal, self._seal(peer, self.rank, text, structure)):
            raise RankLost(peer, f"What came as a message of rank {peer} is not from this job, and was not read.")
        header = load_header(text)
        payload = [layout.empty(self._landing) for layout in header.layouts]
        self._fill(peer, _with_end(payload))
        return Arrival(header, structure, payload)

    def cut(self) -> None:
        """Make every wait on gloo fail. It cannot cancel one, but it closes all its connections when one times out."""
        for group in self._gloo:
            for peer in set(range(self.ranks)) - {self.rank}:  # a connection that is closed already refuses at once
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(datetime.timedelta(0, 0.001))
        self._gloo, self._nccl = (), None

    def _fill(self, peer: int, buffers: list[Tensor]) -> None:
        with _blaming(peer):
            posted = [(self._group(part, peer < self.rank).recv([part], peer, 0), part) for part in buffers]
        self.finish(peer, posted)

    def _group(self, part: Tensor, upwards: bool) -> Any:
        return self._nccl if part.is_cuda else self._gloo[upwards]

    def _seal(self, sender: int, receiver: int, header: bytes, structure: bytes) -> bytes:
        """Both are pickles, and gloo takes a connection from anyone. The count keeps one from being played again."""
        self._counts[sender, receiver] += 1
        place = f"{sender} {receiver} {self._counts[sender, receiver]} {len(header)} ".encode()
        return hashlib.blake2b(place + header + structure, key=self._key, digest_size=32).digest()


def _with_end(tensors: list[Tensor]) -> list[Tensor]:
    """Gloo never wakes a receiver whose connection breaks in mid-message. So it waits for one more byte instead."""
    parts = [as_bytes(dense) for dense in tensors if dense.numel()]
    long = sum(len(part) for part in parts if part.is_cpu) > _BRIEF
    return [*parts, torch.zeros(1, dtype=torch.uint8, device="cpu")] if long else parts


@contextlib.contextmanager
def _blaming(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(peer, f"The connection to rank {peer} broke: {error}") from None
