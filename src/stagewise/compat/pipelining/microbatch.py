"""Cut arguments into microbatches, and join the outputs."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import stagewise as sw


@dataclass(frozen=True)
class TensorChunkSpec:
    """The dimension along which a tensor is cut or joined. With None in its place, the tensor stays whole."""

    split_dim: int

    @staticmethod
    def from_tuple(chunk_dims: Sequence[Any]) -> Any:
        return map_leaves(lambda dim: None if dim is None else TensorChunkSpec(dim), chunk_dims)

    from_dict = from_tuple


@dataclass(frozen=True)
class _CustomReducer:
    """Joins an output by folding its parts."""

    init_value: Any
    reduce_fn: Callable[[Any, Any], Any]


class _Replicate:
    """Keeps a tensor whole."""


sum_reducer = _CustomReducer(0.0, operator.add)
_ROWS = TensorChunkSpec(0)


def split_args_kwargs_into_chunks(
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    chunks: int,
    args_chunk_spec: Any = None,
    kwargs_chunk_spec: Any = None,
) -> tuple[list[tuple[Any, ...]], list[dict[str, Any]]]:
    """Each microbatch's positional arguments, and each one's keywords."""
    return cut(tuple(args), chunks, args_chunk_spec or _ROWS), cut(
        dict(kwargs or {}), chunks, kwargs_chunk_spec or _ROWS
    )


def merge_chunks(chunks: list[Any], chunk_spec: Any = None) -> Any:
    """The whole batch's output."""
    return _joined(chunks, chunk_spec or _ROWS)


def cut(value: Any, count: int, spec: Any = _ROWS) -> list[Any]:
    if items := _items(value):
        columns = [cut(item, count, _spec_of(spec, key)) for key, item in items.items()]
        return [_rebuilt(value, parts) for parts in zip(*columns, strict=True)]
    if type(value).__name__ == "BlockMask" and value.shape[0] > 1:
        raise sw.ConfigError("A BlockMask with several rows cannot be cut. Make each microbatch's inside the stage.")
    if not (isinstance(value, Tensor) and value.ndim and isinstance(spec, TensorChunkSpec)):
        return [value] * count
    if value.size(spec.split_dim) < count:
        raise sw.ConfigError(
            f"A tensor of shape {list(value.shape)} cannot be cut into {count} microbatches along dimension "
            f"{spec.split_dim}. Give a larger batch, fewer microbatches or a chunk spec."
        )
    return list(value.tensor_split(count, spec.split_dim))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    items = _items(value)
    return function(value) if items is None else _rebuilt(value, [map_leaves(function, x) for x in items.values()])


def leaves(value: Any) -> list[Any]:
    items = _items(value)
    return [value] if items is None else [leaf for item in items.values() for leaf in leaves(item)]


def detached(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, value)


def _joined(parts: list[Any], spec: Any) -> Any:
    first = parts[0]
    if (items := _items(first)) is not None:
        return _rebuilt(first, [_joined([part[key] for part in parts], _spec_of(spec, key)) for key in items])
    if isinstance(spec, _CustomReducer):
        return functools.reduce(spec.reduce_fn, parts, spec.init_value)
    if not isinstance(first, Tensor):
        return first if isinstance(first, int | float | str | None) and parts.count(first) == len(parts) else parts
    if isinstance(spec, TensorChunkSpec):
        return torch.cat(parts, spec.split_dim) if first.ndim else torch.stack(parts)
    if not all(torch.equal(part, first) for part in parts):
        raise sw.ConfigError("An output differs between microbatches. Give it a TensorChunkSpec in output_merge_spec.")
    return first


def _spec_of(spec: Any, key: Any) -> Any:
    specs = _items(spec)
    return spec if specs is None else specs.get(key, _ROWS)


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, tuple | list) and not isinstance(value, torch.Size) else None


def _rebuilt(like: Any, items: Sequence[Any]) -> Any:
    if not isinstance(like, dict):
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    result = copy.copy(like)
    for key, item in zip(like, items, strict=True):
        result[key] = item
    return result
