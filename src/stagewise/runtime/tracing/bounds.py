"""Raise an error on the host where a GPU's kernel would trip an assert.

The probe tries subsets of the rows and cuts that may be wrong, so an index may well be out of range there, as a label
that points to another row is. On the CPU that is an exception, from which the probe learns. On a GPU it is a
device-side assert, after which the process cannot use the GPU any more.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.runtime.tracing.means import arguments_of
from stagewise.values.nested import tensors_in

_ALONG_DIM = ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy")
_BY_LIST = ("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put")


class _Range(NamedTuple):
    """Values that a kernel asserts to lie from `low` to `high`, both included."""

    values: Tensor
    low: float
    high: float


class CheckedBounds(private.DispatchMode):
    """A dispatch mode that checks the arguments of operations on GPUs before they run. Each check waits for the GPU."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(tensor.is_cuda for tensor in tensors_in(args)):
            check(function, args, kwargs)
        return function(*args, **kwargs)


def check(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise an `IndexError` if the operator would refuse the values in its arguments."""
    name = function.__name__.partition(".")[0].strip("_")
    for values, low, high in _ranges(name, arguments_of(function, args, kwargs)):
        outside = values[~((values >= low) & (values <= high))]
        if outside.numel():
            raise IndexError(f"{name} is given {outside[0].item()}, which is out of bounds for {low} to {high}")


def _ranges(name: str, named: dict[str, Any]) -> Iterator[_Range]:
    """Yield what an operator requires of its arguments' values."""
    if name in (*_ALONG_DIM, "index_reduce", "index_fill"):
        size = named["self"].size(named["dim"]) if named["self"].ndim else 1
        yield _Range(named["index"], -size if name == "index_fill" else 0, size - 1)
    elif name in _BY_LIST:
        dim = 0
        for index in named["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < named["self"].ndim:
                yield _Range(index, -named["self"].size(dim), named["self"].size(dim) - 1)
            dim += index.ndim if is_mask else 1
    elif name in ("take", "put"):
        yield _Range(named["index"], -named["self"].numel(), named["self"].numel() - 1)
    elif name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield _Range(named["indices"], 0, len(named["weight"]) - 1)
        if "offsets" in named:
            yield _Range(named["offsets"], 0, len(named["indices"]))
    elif name in ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"):
        labels = named["target"]
        labels = labels[labels != named["ignore_index"]] if "ignore_index" in named else labels
        yield _Range(labels, 0, named["self"].size(min(named["self"].ndim - 1, 1)) - 1)
    elif name == "masked_scatter":
        selected = torch.broadcast_tensors(named["mask"], named["self"])[0].sum()
        yield _Range(selected, 0, named["source"].numel())
    elif name == "binary_cross_entropy":
        yield _Range(named["self"], 0, 1)
        yield _Range(named["target"], 0, 1)
    elif name == "repeat_interleave" and named.get("output_size") is not None:
        yield _Range(named["repeats"].sum(), named["output_size"], named["output_size"])
    elif name == "assert_async":
        yield _Range(named["self"].bool().long(), 1, 1)
