"""Deliver many named tensors along an axis, in buckets.

Only the sender knows what it has, so a gradient that just one replica made needs no agreement beforehand.
The order of arrival is fixed, and with it the order of every sum.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise.parallel.group import Group
from stagewise.values.message import Message, pack, unpack

_BUCKET = {"cpu": 2**22, "cuda": 2**25}  # bytes
_SMALL = 2**17  # bytes; below that, a copy is cheaper than a transfer of its own

Item = tuple[Any, Tensor]


def deliver(
    group: Group, topic: str, outgoing: Mapping[int, Sequence[Item]], take: Callable[[Any, Tensor], Any]
) -> None:
    """Every member calls this, with what it has for each other one. `take` may keep what it is given."""
    limit = _BUCKET[group.device.type]
    for peer in group.partners:
        left, more = deque(outgoing.get(peer, ())), True
        while left or more:
            bucket = list(_bucket(left, limit))
            bulk = sum(_bytes(tensor) for _, tensor in bucket) > 2 * limit
            more, *arrived = unpack(group.swap(topic, {peer: _packed(bucket, bool(left))}, bulk)[peer])
            for key, tensor in _items(*arrived):
                take(key, tensor)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _bucket(left: deque[Item], limit: int) -> Iterator[Item]:
    size = 0
    while left and (not size or size + _bytes(left[0][1]) <= limit):
        size += _bytes(left[0][1])
        yield left.popleft()


def _packed(bucket: list[Item], more: bool) -> Message:
    large: list[Item] = []
    small: dict[Any, list[Item]] = {}
    for key, tensor in bucket:
        joins = tensor.layout == torch.strided and tensor.nbytes < _SMALL and tensor.is_contiguous()
        (small.setdefault((tensor.dtype, tensor.device), []) if joins else large).append((key, tensor))
    joined = [
        ([(key, tensor.shape) for key, tensor in items], torch.cat([tensor.view(-1) for _, tensor in items]))
        for items in small.values()
    ]
    return pack([more, large, joined])


def _items(large: list[Item], joined: list[tuple[list[tuple[Any, torch.Size]], Tensor]]) -> Iterator[Item]:
    yield from large
    for shapes, flat in joined:
        for (key, shape), piece in zip(shapes, flat.split([shape.numel() for _, shape in shapes]), strict=True):
            yield key, piece.view(shape).clone()
