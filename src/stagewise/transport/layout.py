"""Serialize a message as a header, which travels on a CPU channel, and a payload of dense tensors.

A tensor's memory order is kept, since kernels and random draws depend on it. A transposed or channels-last tensor
arrives as such, an expanded one travels without its repetitions, and a strided view loses only its gaps.
"""

import functools
import pickle
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from stagewise.values.message import Message


class Layout(NamedTuple):
    """What a receiver must know to allocate one dense tensor of the payload."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    on_device: bool
    """Whether the tensor is on the sending rank's device. If not, it arrives on the CPU."""

    def empty(self, device: torch.device) -> Tensor:
        """Allocate the tensor for a rank that computes on `device`."""
        return torch.empty_strided(
            self.shape, self.stride, dtype=self.dtype, device=device if self.on_device else "cpu"
        )


class Header(NamedTuple):
    """The message's note, and how to rebuild its tensors from the payload."""

    note: Hashable
    layouts: tuple[Layout, ...]
    encodings: tuple[tuple[int, ...] | bytes | None, ...]
    """For each tensor of the message: None if the payload has it as it is, a shape to expand to, or its pickle."""


def take_apart(message: Message, device: torch.device) -> tuple[Header, list[Tensor]]:
    """Return the message's header, and the dense tensors that `header.layouts` describes.

    Subclasses and sparse, nested or quantized tensors are pickled into the header instead.
    """
    encodings: list[tuple[int, ...] | bytes | None] = []
    payload = []
    for tensor in message.tensors:
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.is_quantized
        ):
            encodings.append(cloudpickle.dumps((tensor.detach().cpu(), tensor.device == device)))
            continue
        tensor = tensor.detach().resolve_conj().resolve_neg() if tensor.is_complex() else tensor.detach()
        dense = tensor if tensor.is_contiguous() else _densify(tensor)
        encodings.append(None if dense.shape == tensor.shape else tuple(tensor.shape))
        payload.append(dense)
    layouts = tuple(Layout(t.dtype, tuple(t.shape), t.stride(), t.device == device) for t in payload)
    return Header(message.note, layouts, tuple(encodings)), payload


def put_together(header: Header, structure: bytes, payload: Sequence[Tensor], device: torch.device) -> Message:
    """Rebuild the message that `take_apart` was given. The payload must already be on the right devices."""
    tensors = []
    dense = iter(payload)
    for encoding in header.encodings:
        if isinstance(encoding, bytes):
            tensor, on_device = pickle.loads(encoding)
            tensors.append(tensor.to(device) if on_device else tensor)
        else:
            tensors.append(next(dense) if encoding is None else next(dense).expand(encoding).detach())
    return Message(structure, tensors, header.note)


def dump_header(header: Header) -> bytes:
    """Pickle a header. Headers repeat from microbatch to microbatch, so plain ones, which hold no data, are cached."""
    return _cached_dumps(header) if all(encoding is None for encoding in header.encodings) else pickle.dumps(header)


def load_header(data: bytes) -> Header:
    return _cached_loads(data) if len(data) < 4096 else pickle.loads(data)


_cached_dumps = functools.lru_cache(256)(pickle.dumps)
_cached_loads = functools.lru_cache(256)(pickle.loads)


def as_bytes(dense: Tensor) -> Tensor:
    """Return a flat uint8 view of a dense tensor's memory, which every backend can send whatever the dtype."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _densify(tensor: Tensor) -> Tensor:
    """Return the tensor without expanded dimensions and without gaps. It is copied only if it has gaps or overlaps."""
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(dimension, 0, 1)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.clone()
