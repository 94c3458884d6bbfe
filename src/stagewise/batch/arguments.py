"""A call's arguments, and the wrappers with which a user says how an argument is cut into microbatches."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.model.module.step import Step
from stagewise.model.scope import Call
from stagewise.model.state import blueprint
from stagewise.utils import accelerator
from stagewise.values.nested import leaves, map_leaves, map_tensors, tensors_in

T = TypeVar("T")

SMALL_BYTES = 2**22
"""The host may want to read a microbatch's tensors up to this size, such as its labels and masks."""
_SIMPLE = (Tensor, int, float, str, type(None))
"""Arguments of these types are immutable or are copied by `copy_to_device`, so they need no deep copy."""


class Whole:
    """Mark an argument that goes uncut to every microbatch.

    By default, tensors are cut along dimension 0, and so is a list with an entry for each row. Wrap one that has no
    batch dimension, such as an attention mask that all rows share. The model receives the value without the wrapper.

    Args:
        value: A tensor, a list, or any other value. Nothing within a container is cut.

    The wrapper itself raises no error. Without it, a call raises `sw.ConfigError` if the arguments disagree on the
    number of rows and planning finds no other cut that works.

    Example:
        mask = torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        pipe.train_step(x, mask=sw.Whole(mask), target=y)
    """

    def __init__(self, value: Any) -> None:
        self.value = value


class Microbatches:
    """Mark an argument or target that is already cut, with one part for each microbatch.

    The parts may differ in shape. Each part gets a forward of its own, and the loss is still the whole batch's.
    Arguments that are not wrapped follow the parts of the model's first input if those add up to their rows, and are
    otherwise cut evenly. `pipe(...)` also returns an `sw.Microbatches` if the parts' outputs cannot be joined.

    Args:
        parts: What each microbatch receives for this argument, in order: a tensor, a container, or an `sw.Along`.
            They are kept as a list in the attribute `parts`.

    Raises:
        sw.ConfigError: From the call that receives the wrapper, if it has no parts, if two wrappers have different
            numbers of parts, or if the arguments that are not wrapped cannot be divided among the parts.

    Example:
        short, long = torch.randn(4, 16, 8), torch.randn(2, 64, 8)
        pipe.train_step(sw.Microbatches([short, long]), target=sw.Microbatches([y_short, y_long]))
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts)


class Along:
    """Mark an argument or target whose batch dimension is `dim`, so that it is cut along that dimension.

    The model receives the value without the wrapper.

    Args:
        x: A tensor, or a tuple, list or mapping of tensors, all of which have their rows along `dim`.
        dim: The batch dimension. It may be negative.

    Raises:
        sw.ConfigError: If `dim` is not an integer, or if `x` has no tensor with a dimension, has a tensor that lacks
            `dim`, or contains an `sw.Along`, `sw.Whole` or `sw.Microbatches`.

    Example:
        # An LSTM in torch's default layout takes [length, rows, features].
        pipe.train_step(sw.Along(x, 1), sw.Along((h0, c0), 1), target=y)
    """

    def __init__(self, x: Any, dim: int) -> None:
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise ConfigError(f"sw.Along takes an integer as dim, but got {dim!r}. Write sw.Along(x, 1), for example.")
        contents = [leaf for _, leaf in leaves(x)]
        for leaf in contents:
            if isinstance(leaf, Whole | Microbatches | Along):
                raise ConfigError(
                    f"sw.Along cannot hold an sw.{type(leaf).__name__}. Wrap each tensor once. "
                    "The parts of an sw.Microbatches may each be an sw.Along."
                )
        tensors = [leaf for leaf in contents if has_dimensions(leaf)]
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
    """The number of rows. It is 0 until `Rows` or `joined` has made the batch."""

    @property
    def has_step(self) -> bool:
        """Whether the batch is for a step function, and not for the model's own forward."""
        return bool(self.args) and isinstance(self.args[0], Step)

    def leaves(self) -> dict[str, Any]:
        """Return every leaf of the arguments and the target by its path, such as `argument 0['mask']`."""
        named = {f"argument {i}": value for i, value in enumerate(self.args)} | self.kwargs
        roots = named if self.target is None else named | {"target": self.target}
        return {path: leaf for name, value in roots.items() for path, leaf in leaves(value, name)}

    def at(self, path: str) -> Any:
        """Return the leaf at a path of `leaves`, or None if there is none."""
        if path in self.kwargs or path == "target":  # the usual case, which needs no walk through the batch
            return self.kwargs.get(path, self.target)
        return self.leaves().get(path)

    def call(self, device: torch.device) -> Call:
        """Return a copy of the arguments on `device` for one forward, which may change them in place."""
        args, kwargs = self.args, self.kwargs
        if not all(isinstance(value, _SIMPLE) for value in (*args, *kwargs.values())):
            args, kwargs = blueprint.for_arguments((args, kwargs), args[:1] if self.has_step else ())()
        return Call(
            tuple([copy_to_device(value, device) for value in args]),
            {name: copy_to_device(value, device) for name, value in kwargs.items()},
        )


def copy_to_device(value: Any, device: torch.device) -> Any:
    """Return the value with each of its tensors copied to `device`, and detached from the caller's graph.

    Microbatches are views of one tensor, so a layer that changed one in place would spoil the backward of the others.
    """
    if not isinstance(value, Tensor):
        return map_tensors(lambda tensor: copy_to_device(tensor, device), value)
    if value.requires_grad:
        value = value.detach().requires_grad_()
    elif value.device != device and value.is_cpu and _is_dense(value):
        return accelerator.staged(value, device).to(device, non_blocking=True)
    return value.to(device, copy=True)


def on_host(microbatches: list[Batch]) -> list[Batch]:
    """Return the microbatches with their small tensors on the CPU."""
    return with_tensors_on_host(microbatches, lambda tensor: _is_dense(tensor) and tensor.nbytes <= SMALL_BYTES)


def with_tensors_on_host(value: T, is_wanted: Callable[[Tensor], bool] = lambda _: True) -> T:
    """Return a nested value with its tensors on the CPU. The host waits for the GPU only once."""
    tensors = [tensor for tensor in tensors_in(value) if not tensor.is_cpu and is_wanted(tensor)]
    if not tensors:
        return value
    copies = dict(zip(map(id, tensors), accelerator.to_host(tensors), strict=True))
    return map_tensors(lambda tensor: copies.get(id(tensor), tensor), value)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def is_empty(batch: Batch) -> bool:
    """Return whether the batch has no arguments, or no rows in any of them."""
    contents = batch.leaves().values()
    sizes = []
    for leaf in contents:
        if isinstance(leaf, Microbatches):
            sizes.append(len(leaf.parts))
        elif isinstance(leaf, Along):
            sizes.append(leaf.rows)
        elif has_dimensions(leaf):
            sizes.append(len(leaf))
    return not contents or (bool(sizes) and not any(sizes))


def summary(batch: Batch) -> dict[str, str]:
    """Return each argument's shapes and sampled checksums, which show cheaply that two processes' batches differ."""

    def describe(tensor: Tensor) -> str:
        if tensor.layout != torch.strided or not tensor.numel():
            return f"shape {list(tensor.shape)}"
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // 1021 + 1].clone(memory_format=torch.contiguous_format)
        return f"shape {list(tensor.shape)}, checksum {zlib.crc32(sample.cpu().view(torch.uint8).numpy().data):08x}"

    def tensors(leaf: Any) -> list[Tensor]:
        return tensors_in(unwrapped(leaf.parts if isinstance(leaf, Microbatches) else leaf))

    return {name: "; ".join(map(describe, tensors(leaf))) or "no tensor" for name, leaf in batch.leaves().items()}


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
