"""The private names of PyTorch that are needed to take apart a tensor that wraps other tensors, as torchao's do."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Settings(NamedTuple):
    """All of a wrapper but its tensors."""

    cls: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    inner: dict[str, Any]
    """For each inner tensor, its own `Settings` if it is a wrapper too, or else None."""


def is_wrapper(tensor: Tensor) -> bool:
    """Return whether the tensor's class computes every operation itself, so that its own memory means nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def can_flatten(tensor: Any) -> bool:
    """Return whether a wrapper says which tensors it consists of, and all those are dense."""
    if not (hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")):
        return False
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return all(
        isinstance(part, Tensor) and (can_flatten(part) if is_wrapper(part) else part.layout == torch.strided)
        for part in inner
    )


def flatten(wrapper: Any, prefix: str = "") -> tuple[dict[str, Tensor], Settings]:
    """Return a wrapper's plain tensors by their paths, and its settings."""
    names, context = wrapper.__tensor_flatten__()
    parts: dict[str, Tensor] = {}
    inner = dict.fromkeys(names)
    for name in names:
        if is_wrapper(part := getattr(wrapper, name)):
            nested, inner[name] = flatten(part, f"{prefix}{name}.")
            parts |= nested
        else:
            parts[prefix + name] = part
    return parts, Settings(type(wrapper), context, wrapper.shape, wrapper.stride(), inner)


def unflatten(parts: Mapping[str, Tensor], settings: Settings, prefix: str = "") -> Tensor:
    """Undo `flatten`, without copying the tensors."""
    inner = {
        name: unflatten(parts, nested, f"{prefix}{name}.") if nested else parts[prefix + name]
        for name, nested in settings.inner.items()
    }
    return settings.cls.__tensor_unflatten__(inner, settings.context, settings.shape, settings.stride)


def attributes_for_table(module: nn.Module, table: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that give a copy of a module another parameter table, with only that in its state dict."""
    return {"_parameters": table, "_save_to_state_dict": functools.partial(_save_table, module)}


def _save_table(module: nn.Module, *args: Any) -> None:
    nn.Module._save_to_state_dict(module, *args)
