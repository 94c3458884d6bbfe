"""Find what torch's built-in means divide by, so that each can be treated as a sum divided by a count.

A mean that is written by hand needs none of this, since its sum and its count are separate operations. The probe checks
every count from here against real values, so a wrong one costs speed but never exactness.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.runtime.tracing.watching import name_of
from stagewise.values.nested import tensors_in

_OVER_LABELS = ("cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd", "linear_cross_entropy")
_OPERATOR_REDUCTIONS = ("none", "mean", "sum")


def arguments_of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name. Positional ones whose names are unknown are left out."""
    return dict(zip(_argument_names(function), args, strict=False)) | kwargs


def reduction_of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str:
    """Return how a call reduces ("mean", "batchmean", "sum" or "none"), or "" if it does not declare that."""
    name = name_of(function)
    if name in ("mean", "nanmean", "sum"):
        return name.removeprefix("nan")
    if "reduction" not in _argument_names(function):
        return ""
    reduction = arguments_of(function, args, kwargs).get("reduction", "mean")
    return _OPERATOR_REDUCTIONS[reduction] if isinstance(reduction, int) else reduction


def count_of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | int:
    """Return what a mean divides by, up to a factor that is the same for all microbatches."""
    if labels := labels_of(function, args, kwargs):
        return count_labels(*labels)
    name = name_of(function)
    tensors = tensors_in((args, kwargs))
    if name == "nanmean":
        return (~tensors[0].isnan()).sum()
    if name == "ctc_loss":
        return tensors[0].shape[1]
    if kwargs.get("reduction") == "batchmean":
        return len(tensors[0])
    return max(tensor.numel() for tensor in tensors[:2])


def labels_of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """Return the arguments for `count_labels` if the call is a mean over integer labels, and otherwise None.

    The call may have trace nodes in place of its tensors.
    """
    if name_of(function) not in _OVER_LABELS:
        return None
    named = arguments_of(function, args, kwargs)
    if named["target"].dtype.is_floating_point:
        return None
    return named["target"], named.get("ignore_index"), named.get("weight")


def count_labels(labels: Tensor, ignore_index: int | None, class_weights: Tensor | None) -> Tensor:
    """Return what cross-entropy divides by: the number of labels that are not ignored, or their total weight."""
    valid = labels != (-100 if ignore_index is None else ignore_index)
    if class_weights is None:
        return valid.sum()
    # Clamp the labels, and leave it to the loss itself to report one that is out of range.
    weights = class_weights.detach().to(labels.device, torch.float64)[labels.long().clamp(0, len(class_weights) - 1)]
    return (weights * valid).sum()


@functools.lru_cache(256)
def _argument_names(function: Callable[..., Any]) -> tuple[str, ...]:
    if inspect.isfunction(function):
        return tuple(inspect.signature(function, follow_wrapped=False).parameters)
    return tuple(private.argument_names(function))
