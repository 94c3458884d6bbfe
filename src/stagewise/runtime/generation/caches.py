"""Recognise the KV caches of transformers whose rows can be taken apart, and join such caches."""

import sys
from typing import Any

import torch
from torch import Tensor

from stagewise.model.module.stand_in import StandIn
from stagewise.values import mutable

_LIBRARY = "transformers.cache_utils"


def is_cache(value: Any) -> bool:
    return isinstance(value, sys.modules[_LIBRARY].Cache)


def is_plain(value: Any) -> bool:
    """Return whether the value is a cache whose only tensors are keys and values that grow with each token."""
    library = sys.modules[_LIBRARY]
    if type(value) is library.EncoderDecoderCache:
        return is_plain(value.self_attention_cache) and is_plain(value.cross_attention_cache)
    if type(value) is not library.DynamicCache:
        return False
    if any(type(layer) not in (library.DynamicLayer, library.DynamicSlidingWindowLayer) for layer in value.layers):
        return False
    paths = [path for path, item in mutable.walk([("", value)]).values() if isinstance(item, Tensor) and item.ndim]
    return all(path[-1] in ("keys", "values") for path in paths)


def join(cache: Any, parts: list[Any]) -> None:
    """Fill an empty cache with the rows of some plain ones. Those give up each layer's tensors as it is joined."""
    for first, *others in zip(*(part.layers for part in parts), strict=True):
        if first.get_seq_length():
            first.keys = _concatenated([first.keys, *(layer.keys for layer in others)])
            first.values = _concatenated([first.values, *(layer.values for layer in others)])
            for layer in others:
                layer.keys = layer.values = None
    vars(cache).update(vars(parts[0]))


def _concatenated(parts: list[Tensor]) -> Tensor:
    first = parts[0]
    if isinstance(first, StandIn):  # the layer is another rank's
        return StandIn.of(
            (sum(part.shape[0] for part in parts), *first.shape[1:]), first.dtype, first.device, first.place
        )
    return torch.cat(parts)
