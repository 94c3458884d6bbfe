"""Tensors without values, on which a model can run.

Meta and fake tensors fail on many models, which look at their masks, their positions or their routing.
So only what derives from the weights, or is large, is hollow here; all else is computed for real. A hollow
tensor is a plain CPU tensor with its true sizes, on memory that is never touched and so costs nothing.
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
from stagewise.estimate.guesses import guess
from stagewise.runtime.tracking.meter import storages_in
from stagewise.values.nested import leaves, map_leaves, map_tensors, tensors_in

_MOST_REALS, _MOST_INTEGERS = 2**20, 2**26  # elements of a tensor that is computed; a mask has a length squared
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, or Linux would refuse more than it has
_VALUE_TAGS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class ValuesNeeded(PipelineError):
    """The model did something, which is the message, that takes the values of a hollow tensor."""


class Hollow(private.DispatchMode):
    """While entered, an operation on a hollow or meta tensor gives hollow ones."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._addresses = memoryview(b"")
        self._outlines: dict[Hashable, Any] = {}

    def __contains__(self, value: Any) -> bool:
        """Whether any tensor in it is hollow."""
        return any(key in self._storages or own.device.type == "meta" for key, own in storages_in(value).items())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with private.plain_tensors():
            return self._made(torch.empty(shape, dtype=dtype, device="meta"))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.plain_tensors():
            return self._run(function, args, kwargs or {})

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hasattr(function, "overloadpacket"):  # such as torch.cond, whose branches would run for real
            raise ValuesNeeded(f"calls {function.__name__}")
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        if kwargs.get("device") == torch.device("meta"):
            return function(*args, **kwargs)
        name = function.overloadpacket.__name__
        read = args[1:] if name.startswith("new_") or name.endswith("_like") else args
        known = (read, kwargs) not in self
        if written := private.written_arguments(function, args, kwargs):
            if known:
                return function(*args, **kwargs)
            self._storages.update(storages_in(written))
            if name.endswith("_") and isinstance(args[0], Tensor):
                return args[0]
        elif known:
            return self._computed(function, args, kwargs)
        return self._hollowed(function, name, args, kwargs)

    def _computed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            outline = self._outline(function, args, kwargs)
        except Exception:  # the size shows only in the values
            outline = None
        if all(map(_is_small, tensors_in(outline))):
            return function(*args, **kwargs)
        return map_tensors(self._made, outline)

    def _hollowed(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "masked_select" and args[1] not in self:
            tensor, mask = torch.broadcast_tensors(*args)
            return self._made(tensor.new_empty(int(mask.sum()), device="meta"))
        if name == "index" and args[1] not in self:
            args = args[0], [part for index in args[1] for part in _as_numbers(index)]
        try:
            outline = self._outline(function, args, kwargs)
        except Exception as error:
            if any(tag in function.tags for tag in _VALUE_TAGS):
                raise ValuesNeeded(f"calls {'.item() or bool()' if 'scalar' in name else name}") from error
            raise
        if (out := kwargs.get("out")) is not None:
            return out if out.shape == outline.shape else out.set_(self._made(outline))

        def result(form: Tensor) -> Tensor:
            guessed = guess(function, args, kwargs, form) if _is_small(form) else None
            return self._made(form) if guessed is None else guessed

        return map_tensors(result, outline)

    def _outline(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result in meta tensors. Their kernels are slow, and a model repeats itself."""
        if function is private.GROUPED_PRODUCT:
            return _grouped(*args[:3])
        key = function, *((path, _key(leaf)) for path, leaf in leaves((args, kwargs)))
        if key not in self._outlines:
            given, keywords = map_leaves(_on_meta, (args, kwargs))
            self._outlines[key] = function(*given, **keywords | ({"device": "meta"} if "device" in kwargs else {}))
        return self._outlines[key]

    def _made(self, form: Tensor) -> Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, form.stride(), strict=True))
        if not form.numel():
            return torch.empty(form.shape, dtype=form.dtype, device="cpu")
        if (size := span * form.itemsize) > len(self._addresses):
            self._addresses = memoryview(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE | _NO_RESERVE))
        storage = torch.frombuffer(self._addresses, dtype=torch.uint8, count=size).untyped_storage()
        self._storages[id(storage)] = storage
        return torch.empty(0, dtype=form.dtype, device="cpu").set_(storage, 0, form.shape, form.stride())


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_REALS if tensor.is_floating_point() or tensor.is_complex() else _MOST_INTEGERS)


def _key(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
    return leaf


def _as_numbers(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A mask's shape does not tell how many it selects."""
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else (index,)


def _grouped(a: Tensor, b: Tensor, offsets: Any = None) -> Tensor:
    """Torch's meta kernel takes only bfloat16."""
    groups = () if a.ndim != b.ndim else (len(a if a.ndim == 3 else offsets),)
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), device="meta")
