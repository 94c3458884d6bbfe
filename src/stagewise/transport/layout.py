"""How a parcel is written down: a header for the CPU channel, and dense tensors as the payload.

Memory order is kept, since kernels and random draws depend on it: a transposed or channels-last tensor
arrives as such, an expanded one travels as one copy, and a slice loses only its gaps.
"""

import functools
import math
import pickle
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from stagewise.values.message import Message


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    at_home: bool
    """Whether it is on its rank's device. If not, it arrives on the CPU."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device if self.at_home else "cpu")


class Header(NamedTuple):
    note: Hashable
    layouts: tuple[Layout, ...]
    forms: tuple[tuple[int, ...] | bytes | None, ...]
    """For each tensor: None if the payload has it as it is, a shape to expand to, or its whole pickle."""


def take_apart(message: Message, device: torch.device) -> tuple[Header, list[Tensor]]:
    """The header, and the dense tensors that `header.layouts` describes."""
    forms: list[tuple[int, ...] | bytes | None] = []
    payload = []
    for tensor in message.tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or _is_exotic(tensor):
            forms.append(cloudpickle.dumps((tensor.detach().cpu(), tensor.device == device)))
            continue
        tensor = tensor.detach().resolve_conj().resolve_neg() if tensor.is_complex() else tensor.detach()
        dense = tensor if tensor.is_contiguous() else _dense(tensor)
        forms.append(None if dense.shape == tensor.shape else tuple(tensor.shape))
        payload.append(dense)
    layouts = tuple(Layout(t.dtype, tuple(t.shape), t.stride(), t.device == device) for t in payload)
    return Header(message.note, layouts, tuple(forms)), payload


def put_together(header: Header, structure: bytes, payload: Sequence[Tensor], device: torch.device) -> Message:
    tensors, dense = [], iter(payload)
    for form in header.forms:
        if isinstance(form, bytes):
            tensor, at_home = pickle.loads(form)
            tensors.append(tensor.to(device) if at_home else tensor)
        else:
            tensors.append(next(dense) if form is None else next(dense).expand(form).detach())
    return Message(structure, tensors, header.note)


def dump_header(header: Header) -> bytes:
    # Headers repeat from microbatch to microbatch, unless they hold a tensor's data.
    return _dumps(header) if all(form is None for form in header.forms) else pickle.dumps(header)


def load_header(data: bytes) -> Header:
    return _loads(data) if len(data) < 4096 else pickle.loads(data)


_dumps = functools.lru_cache(256)(pickle.dumps)
_loads = functools.lru_cache(256)(pickle.loads)


def as_bytes(dense: Tensor) -> Tensor:
    """The memory of a dense tensor, as every backend can send it."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _is_exotic(tensor: Tensor) -> bool:
    return tensor.is_nested or tensor.is_quantized


def _dense(tensor: Tensor) -> Tensor:
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(dimension, 0, 1)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.clone()
