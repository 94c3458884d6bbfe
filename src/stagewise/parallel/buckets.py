"""Exchange many named tensors within a process group, packed into buckets.

A receiver need not know beforehand what will come, so a gradient that only one replica computed needs no agreement.
The order of arrival is fixed, and so is the order of every sum that is built on it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.parallel.group import Group
from stagewise.values.message import Message, pack, unpack

_BUCKET_BYTES = {"cpu": 2**22, "cuda": 2**25}
_SMALL_BYTES = 2**17  # below this, copying a tensor into a flat buffer is cheaper than a transfer of its own

Item = tuple[Any, Tensor]
"""A tensor, and the key that tells the receiver what it is."""


def deliver(
    group: Group, topic: str, outgoing: Mapping[int, Sequence[Item]], take: Callable[[Any, Tensor], Any]
) -> None:
    """All-to-all: send each peer its items in `outgoing`, and call `take(key, tensor)` for each item that arrives.

    Every member of the group must call this. `take` may keep the tensor.
    """
    limit = _BUCKET_BYTES[group.device.type]
    for peer in group.peers:
        unsent = deque(outgoing.get(peer, ()))
        peer_has_more = True
        while unsent or peer_has_more:
            bucket = list(_pop_bucket(unsent, limit))
            bulk = sum(_nbytes(tensor) for _, tensor in bucket) > 2 * limit
            reply = group.swap(topic, {peer: _pack_bucket(bucket, has_more=bool(unsent))}, bulk)[peer]
            peer_has_more, separate, flattened = unpack(reply)
            for key, tensor in separate:
                take(key, tensor)
            for shapes, flat in flattened:
                for (key, shape), piece in zip(shapes, flat.split([shape.numel() for _, shape in shapes]), strict=True):
                    take(key, piece.view(shape).clone())


def all_gather(group: Group, topic: str, items: Sequence[Item], take: Callable[[Any, Tensor], Any]) -> None:
    """Like `deliver`, but send the same items to every peer."""
    deliver(group, topic, dict.fromkeys(group.peers, items), take)


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize  # `Tensor.nbytes` refuses a sparse tensor


def _pop_bucket(unsent: deque[Item], limit: int) -> Iterator[Item]:
    """Remove and yield as many items as fit in `limit` bytes, but at least one."""
    size = 0
    while unsent and (not size or size + _nbytes(unsent[0][1]) <= limit):
        size += _nbytes(unsent[0][1])
        yield unsent.popleft()


def _pack_bucket(bucket: list[Item], has_more: bool) -> Message:
    """Pack a bucket, concatenating its small tensors into one flat buffer for each dtype and device."""
    separate: list[Item] = []
    small: dict[Any, list[Item]] = {}
    for key, tensor in bucket:
        if tensor.layout == torch.strided and tensor.nbytes < _SMALL_BYTES and tensor.is_contiguous():
            small.setdefault((tensor.dtype, tensor.device), []).append((key, tensor))
        else:
            separate.append((key, tensor))
    flattened = [
        ([(key, tensor.shape) for key, tensor in items], torch.cat([tensor.view(-1) for _, tensor in items]))
        for items in small.values()
    ]
    return pack([has_more, separate, flattened])
