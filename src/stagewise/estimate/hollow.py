"""Run a model on *hollow* tensors, which have sizes but no values.

Meta and fake tensors fail on many models, which look at their masks, their positions or their routing. So here only
what derives from the weights, or is large, is hollow, and all else is computed for real. A hollow tensor is a plain
CPU tensor with its true sizes, on memory that is never touched and so costs nothing.
"""

import mmap
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.runtime.tracking.meter import storages_in
from stagewise.values.nested import leaves, map_tensors, tensors_in

_MOST_REALS, _MOST_INTEGERS = 2**20, 2**26
"""The most elements of a tensor that is computed for real. An attention mask has the square of a sequence's length."""
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE lets Linux map more memory than it has
_VALUE_TAGS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
_CHOOSING = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "multinomial")
_NONFINITE_TESTS = ("isnan", "isinf", "isposinf", "isneginf")


class ValuesNeeded(PipelineError):
    """The model needs the values of a hollow tensor. The message says for what, such as "calls .tolist()"."""


class Hollow(private.DispatchMode):
    """While entered, an operation that reads a hollow or a meta tensor returns hollow tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._address_space = memoryview(b"")
        self._meta_results: dict[Hashable, Any] = {}

    def __contains__(self, value: Any) -> bool:
        """Return whether any tensor in a nested value is hollow or on the meta device."""
        return any(key in self._storages or data.device.type == "meta" for key, data in storages_in(value).items())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new hollow tensor."""
        with private.plain_tensors():
            return self._hollow_like(torch.empty(shape, dtype=dtype, device="meta"))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with private.plain_tensors():
            if not hasattr(function, "overloadpacket"):  # such as torch.cond, whose branches would run for real
                raise ValuesNeeded(f"calls {function.__name__}")
            is_view = function.is_view or torch.Tag.inplace_view in function.tags
            if is_view or kwargs.get("device") == torch.device("meta"):
                return function(*args, **kwargs)
            name = function.overloadpacket.__name__
            read = args[1:] if name.startswith("new_") or name.endswith("_like") else args
            has_values = (read, kwargs) not in self
            if written := private.written_arguments(function, args, kwargs):
                if has_values:
                    return function(*args, **kwargs)
                self._storages.update(storages_in(written))  # a tensor that gets hollow values becomes hollow
                if name.endswith("_") and isinstance(args[0], Tensor):
                    return args[0]
            elif has_values:
                return self._run_on_values(function, args, kwargs)
            return self._run_without_values(function, name, args, kwargs)

    def _run_on_values(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute an operation on real tensors, unless its result would be large."""
        try:
            meta_result = self._run_on_meta(function, args, kwargs)
        except Exception:  # this is expected if the result's size depends on the values
            meta_result = None
        if all(map(_is_small, tensors_in(meta_result))):
            return function(*args, **kwargs)
        return map_tensors(self._hollow_like, meta_result)

    def _run_without_values(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return hollow results, or guessed ones, for an operation that reads a hollow tensor."""
        if name == "masked_select" and args[1] not in self:
            tensor, mask = torch.broadcast_tensors(*args)
            return self._hollow_like(tensor.new_empty(int(mask.sum()), device="meta"))
        if name == "index" and args[1] not in self:
            args = args[0], [part for index in args[1] for part in _as_indices(index)]
        try:
            meta_result = self._run_on_meta(function, args, kwargs)
        except Exception as error:
            if any(tag in function.tags for tag in _VALUE_TAGS):
                raise ValuesNeeded(f"calls {'.item() or bool()' if 'scalar' in name else name}") from error
            raise
        if (out := kwargs.get("out")) is not None:
            return out if out.shape == meta_result.shape else out.set_(self._hollow_like(meta_result))

        def result(meta: Tensor) -> Tensor:
            guessed = _guess(function, args, kwargs, meta) if _is_small(meta) else None
            return self._hollow_like(meta) if guessed is None else guessed

        return map_tensors(result, meta_result)

    def _run_on_meta(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result as meta tensors. It is cached, since meta kernels are slow and a model repeats itself."""
        if function is private.GROUPED_PRODUCT:
            return _grouped_product_on_meta(*args[:3])
        key = function, *((path, _key(leaf)) for path, leaf in leaves((args, kwargs)))
        if key not in self._meta_results:
            meta_args, meta_kwargs = map_tensors(_on_meta, (args, kwargs))
            if "device" in kwargs:
                meta_kwargs = meta_kwargs | {"device": "meta"}
            self._meta_results[key] = function(*meta_args, **meta_kwargs)
        return self._meta_results[key]

    def _hollow_like(self, meta: Tensor) -> Tensor:
        """Return a hollow tensor with these sizes and strides. All hollow tensors share one range of addresses."""
        if not meta.numel():
            return torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
        elements = 1 + sum((length - 1) * stride for length, stride in zip(meta.shape, meta.stride(), strict=True))
        size = elements * meta.itemsize
        if size > len(self._address_space):
            self._address_space = memoryview(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE | _NO_RESERVE))
        storage = torch.frombuffer(self._address_space, dtype=torch.uint8, count=size).untyped_storage()
        self._storages[id(storage)] = storage
        return torch.empty(0, dtype=meta.dtype, device="cpu").set_(storage, 0, meta.shape, meta.stride())


def _guess(function: Any, args: Any, kwargs: dict[str, Any], meta: Tensor) -> Tensor | None:
    """Guess the values of a result like `meta` that models branch on, or return None if there is no telling.

    No value is NaN or infinite, and every index is chosen equally often, as a balanced router chooses experts.
    """
    name = function.overloadpacket.__name__
    if name in _NONFINITE_TESTS:
        return torch.zeros(meta.shape, dtype=torch.bool, device="cpu")
    if not (name in _CHOOSING and meta.dtype == torch.int64 and args[0].is_floating_point() and args[0].ndim):
        return None
    scores = args[0]
    named = dict(zip(private.argument_names(function), args, strict=False)) | kwargs
    dim = -1 if named.get("dim") is None else named["dim"]
    indices = torch.arange(meta.numel(), device="cpu") % scores.shape[dim]
    if meta.ndim < scores.ndim:
        return indices.view(meta.shape)
    return indices.view(meta.movedim(dim, -1).shape).movedim(-1, dim).contiguous()


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_REALS if tensor.is_floating_point() or tensor.is_complex() else _MOST_INTEGERS)


def _key(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_indices(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """Turn a boolean mask into indices, whose shape tells a meta kernel how many elements are selected."""
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else (index,)


def _grouped_product_on_meta(a: Tensor, b: Tensor, offsets: Any = None) -> Tensor:
    """Stand in for torch's meta kernel of the grouped matrix product, which takes only bfloat16."""
    shape = [a.shape[-2], b.shape[-1]]
    if a.ndim == b.ndim:
        shape.insert(0, len(a if a.ndim == 3 else offsets))
    return a.new_empty(shape, device="meta")
