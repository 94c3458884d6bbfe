"""A call's arguments, and the wrappers with which a user says how one of them is cut."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.model.scope import Call
from stagewise.model.state import blueprint
from stagewise.values.nested import leaves, map_leaves, map_tensors, tensors_in

_SIMPLE = (Tensor, int, float, str, type(None))


class Whole:
    """An argument that goes uncut to every microbatch."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Microbatches:
    """An argument or target that is cut already: one part, of any shape, for each microbatch."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts)


class Along:
    """An argument or target whose rows lie along dimension `dim`, which may be negative.

    `x` is a tensor, or a tuple, list or mapping of tensors. For an LSTM in torch's default layout:

        pipe.train_step(sw.Along(x, 1), sw.Along((h0, c0), 1), target=y)

    It raises `sw.ConfigError` if `x` has no tensor, or one that lacks the dimension.
    """

    def __init__(self, x: Any, dim: int) -> None:
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise ConfigError(f"sw.Along takes an integer as dim, but got {dim!r}. Write sw.Along(x, 1), for example.")
        found = [leaf for _, leaf in leaves(x)]
        for leaf in found:
            if isinstance(leaf, Whole | Microbatches | Along):
                raise ConfigError(
                    f"sw.Along cannot hold an sw.{type(leaf).__name__}. Wrap each tensor once. "
                    "The parts of an sw.Microbatches may each be an sw.Along."
                )
        tensors = [leaf for leaf in found if has_dimensions(leaf)]
        if not tensors:
            raise ConfigError(
                f"sw.Along got a {type(x).__name__} that has no tensor with a dimension. "
                "Give it a tensor, or a tuple, list or mapping of tensors."
            )
        for tensor in tensors:
            if not -tensor.ndim <= dim < tensor.ndim:
                raise ConfigError(
                    f"sw.Along got dim={dim} for a tensor of shape {list(tensor.shape)}. "
                    f"Give a dimension from {-tensor.ndim} to {tensor.ndim - 1}."
                )
        self.value = x
        self.dim = dim
        self.rows = tensors[0].shape[dim]


class Batch(NamedTuple):
    """The arguments of one call, and the target for its loss."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None
    rows: int = 0
    """Known once it is a microbatch."""

    def leaves(self) -> dict[str, Any]:
        """Everything in it, by a name that the user will know."""
        named = {f"argument {i}": value for i, value in enumerate(self.args)} | self.kwargs
        roots = named if self.target is None else named | {"target": self.target}
        return {path: leaf for name, value in roots.items() for path, leaf in leaves(value, name)}

    def at(self, path: str) -> Any:
        """The leaf of that name, or None."""
        if path in self.kwargs or path == "target":  # as it mostly is, and much quicker
            return self.kwargs.get(path, self.target)
        return self.leaves().get(path)

    def call(self, device: torch.device) -> Call:
        """The arguments for one forward, which it may change as it likes."""
        args, kwargs = self.args, self.kwargs
        if not all(isinstance(value, _SIMPLE) for value in (*args, *kwargs.values())):
            args, kwargs = blueprint.for_arguments((args, kwargs), ())()
        return Call(tuple([own_copy(a, device) for a in args]), {k: own_copy(v, device) for k, v in kwargs.items()})


def own_copy(value: Any, device: torch.device) -> Any:
    """Microbatches are views of one tensor, so a layer that changed one in place would spoil the others' backward."""
    if not isinstance(value, Tensor):
        return map_tensors(lambda tensor: own_copy(tensor, device), value)
    if value.requires_grad:
        value = value.detach().requires_grad_()
    elif device.type == "cuda" and value.is_cpu and value.layout == torch.strided:
        return value.clone().pin_memory().to(device, non_blocking=True)  # from other memory, the host would wait
    return value.to(device, copy=True)


def is_empty(batch: Batch) -> bool:
    """Return whether the batch has no arguments, or no rows in any of them."""
    found = batch.leaves().values()
    sizes = []
    for leaf in found:
        if isinstance(leaf, Microbatches):
            sizes.append(len(leaf.parts))
        elif isinstance(leaf, Along):
            sizes.append(leaf.rows)
        elif has_dimensions(leaf):
            sizes.append(len(leaf))
    return not found or (bool(sizes) and not any(sizes))


def summary(batch: Batch) -> dict[str, str]:
    """Enough of a batch to notice, cheaply, that two processes have different ones."""

    def brief(tensor: Tensor) -> str:
        if tensor.layout != torch.strided or not tensor.numel():
            return f"shape {list(tensor.shape)}"
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // 1021 + 1].clone(memory_format=torch.contiguous_format)
        return f"shape {list(tensor.shape)}, checksum {zlib.crc32(sample.cpu().view(torch.uint8).numpy().data):08x}"

    def tensors(leaf: Any) -> list[Tensor]:
        if isinstance(leaf, Microbatches):
            return tensors_in(unwrapped(leaf.parts))
        return tensors_in(unwrapped(leaf))

    return {name: "; ".join(map(brief, tensors(leaf))) or "no tensor" for name, leaf in batch.leaves().items()}


def unwrapped(value: Any) -> Any:
    """Return the value without the `Whole` and `Along` wrappers in it."""

    def bare(leaf: Any) -> Any:
        if isinstance(leaf, Whole | Along):
            return unwrapped(leaf.value)
        return leaf

    return map_leaves(bare, value)


def has_dimensions(value: Any) -> bool:
    """Return whether the value is a tensor that could have rows, which a scalar cannot."""
    return isinstance(value, Tensor) and value.ndim > 0
