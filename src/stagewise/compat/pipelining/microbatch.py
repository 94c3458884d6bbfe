"""Cut arguments into microbatches, and join the outputs."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import stagewise as sw
from stagewise.compat.nested import items_of, map_leaves, rebuilt


@dataclass(frozen=True)
class TensorChunkSpec:
    """Gives the dimension along which a tensor is cut or joined. None in place of a spec keeps the tensor whole."""

    split_dim: int

    @staticmethod
    def from_tuple(chunk_dims: Sequence[Any]) -> Any:
        """Turn each dimension in a tuple or dict into a spec, and leave each None as it is."""
        return map_leaves(lambda dim: None if dim is None else TensorChunkSpec(dim), chunk_dims)

    from_dict = from_tuple


@dataclass(frozen=True)
class _CustomReducer:
    """A merge spec that folds the microbatches' outputs with `reduce_fn`, starting from `init_value`."""

    init_value: Any
    reduce_fn: Callable[[Any, Any], Any]


class _Replicate:
    """A spec that keeps a tensor whole, as None does. Programs import it from the original under this private name."""


sum_reducer = _CustomReducer(0.0, operator.add)
_debug_mask_minibatches = False
"""The originals' switch pads each microbatch to the whole batch. `mirror` refuses an assignment to it."""
_ROWS = TensorChunkSpec(0)


def split_args_kwargs_into_chunks(
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    chunks: int,
    args_chunk_spec: Any = None,
    kwargs_chunk_spec: Any = None,
) -> tuple[list[tuple[Any, ...]], list[dict[str, Any]]]:
    """Return a list of each microbatch's positional arguments, and a list of each microbatch's keywords."""
    args_chunks = split_value(tuple(args), chunks, args_chunk_spec or _ROWS)
    kwargs_chunks = split_value(dict(kwargs or {}), chunks, kwargs_chunk_spec or _ROWS)
    return args_chunks, kwargs_chunks


def merge_chunks(chunks: list[Any], chunk_spec: Any = None) -> Any:
    """Join the microbatches' outputs into the whole batch's output, by default along dimension 0."""
    return _merge(chunks, chunk_spec or _ROWS)


def split_value(value: Any, count: int, spec: Any = _ROWS) -> list[Any]:
    """Cut the tensors within `value` as `spec` says, and return `count` values of the same structure.

    `spec` is one spec for all tensors, or a container like `value`. Scalars and other objects go to every microbatch.
    """
    if items := items_of(value):
        columns = [split_value(item, count, _spec_of(spec, key)) for key, item in items.items()]
        return [rebuilt(value, parts) for parts in zip(*columns, strict=True)]
    if type(value).__name__ == "BlockMask" and value.shape[0] > 1:
        raise sw.ConfigError("A BlockMask with several rows cannot be cut. Make each microbatch's inside the stage.")
    dim = getattr(spec, "split_dim", None)  # A program may have taken its specs from PyTorch's own module.
    if dim is None or not (isinstance(value, Tensor) and value.ndim):
        return [value] * count
    if value.size(dim) < count:
        raise sw.ConfigError(
            f"A tensor of shape {list(value.shape)} cannot be cut into {count} microbatches along dimension "
            f"{dim}. Give a larger batch, fewer microbatches or a chunk spec."
        )
    return list(value.tensor_split(count, dim))


def _merge(parts: list[Any], spec: Any) -> Any:
    first = parts[0]
    items = items_of(first)
    if items is not None:
        return rebuilt(first, [_merge([part[key] for part in parts], _spec_of(spec, key)) for key in items])
    if hasattr(spec, "reduce_fn"):
        return functools.reduce(spec.reduce_fn, parts, spec.init_value)
    if not isinstance(first, Tensor):
        # A plain value on which all microbatches agree is returned once. Anything else becomes a list.
        is_constant = isinstance(first, int | float | str | None) and parts.count(first) == len(parts)
        return first if is_constant else parts
    if getattr(spec, "split_dim", None) is not None:
        return torch.cat(parts, spec.split_dim) if first.ndim else torch.stack(parts)
    if not all(torch.equal(part, first) for part in parts):
        raise sw.ConfigError("An output differs between microbatches. Give it a TensorChunkSpec in output_merge_spec.")
    return first


def _spec_of(spec: Any, key: Any) -> Any:
    """Return the spec for one item of a container. An item that a container of specs leaves out is cut by rows."""
    specs = items_of(spec)
    return spec if specs is None else specs.get(key, _ROWS)
