"""Cut a batch into microbatches."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.errors import ConfigError, listing
from stagewise.model import blueprint
from stagewise.model.scope import Call
from stagewise.values.nested import children, leaves, map_leaves, map_tensors, rebuilt, tensors_in

_SIMPLE = (Tensor, int, float, str, type(None))


class Whole:
    """An argument that goes uncut to every microbatch."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Microbatches:
    """An argument or target that is cut already: one part, of any shape, for each microbatch."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts)


class Batch(NamedTuple):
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


def cut(batch: Batch, count: int) -> list[Batch]:
    """`count` microbatches, or fewer if the rows run out, or as many as the `Microbatches` in it have parts."""
    return cut_to(batch, sizes_for(batch, count))


def sizes_for(batch: Batch, count: int) -> list[int | None]:
    """How many rows of the uncut tensors each microbatch gets."""
    found = batch.leaves()
    if not found:
        raise ConfigError("The batch has no arguments. Pass the model's inputs, as you would to the model.")
    rows = {name: len(leaf) for name, leaf in found.items() if isinstance(leaf, Tensor) and leaf.ndim}
    given = {name: leaf.parts for name, leaf in found.items() if isinstance(leaf, Microbatches)}
    total = _agreed(
        rows,
        "rows",
        "Tensors are cut along dimension 0. Wrap one that has no batch dimension in sw.Whole, "
        "or give it already cut in sw.Microbatches.",
    )
    parts = _agreed({name: len(parts) for name, parts in given.items()}, "parts", "Give each the same number.")
    if total == 0 or parts == 0:
        raise ConfigError(
            f"The batch is empty: {listing(rows if total == 0 else given)} has no rows. Skip such a batch."
        )
    if total is None:
        return [None] * (parts or 1)
    for sizes in ([_rows(part) for part in parts] for parts in given.values()):
        if sum(sizes) == total:
            return [*sizes]
    if parts is not None and parts > total:
        raise ConfigError(
            f"{listing(given)} has {parts} parts, but {listing(rows)} has only {total} rows. Give all cut."
        )
    return [*even(total, parts or min(count, total))]


def even(total: int, count: int) -> list[int]:
    return [total // count + (i < total % count) for i in range(count)]


def share_of(batch: Batch, replica: int, replicas: int) -> Batch | None:
    """A replica's rows, or its parts of what is cut already. None if there are too few for it to get any."""
    sizes: list[Any] = sizes_for(batch, 1)
    given = None in sizes or any(isinstance(leaf, Microbatches) for leaf in batch.leaves().values())
    counts = even(len(sizes) if given else sizes[0], replicas)
    start, stop = sum(counts[:replica]), sum(counts[: replica + 1])

    def narrowed(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf[sum(sizes[:start]) : sum(sizes[:stop])] if given else leaf[start:stop]
        return Microbatches(leaf.parts[start:stop]) if isinstance(leaf, Microbatches) else leaf

    return Batch(*map_leaves(narrowed, batch[:3])) if start < stop else None


def is_empty(batch: Batch) -> bool:
    found = batch.leaves().values()
    sizes = [len(leaf) for leaf in found if isinstance(leaf, Tensor) and leaf.ndim]
    sizes += [len(leaf.parts) for leaf in found if isinstance(leaf, Microbatches)]
    return not found or (bool(sizes) and not any(sizes))


def cut_to(batch: Batch, sizes: list[Any]) -> list[Batch]:
    def column(value: Any) -> Sequence[Any]:
        """The value as each microbatch has it."""
        if isinstance(value, Tensor) and value.ndim:
            return value.split(sizes)
        if isinstance(value, Microbatches):
            return [map_leaves(_unwrapped, part) for part in value.parts]
        if not (items := children(value)) or not any(
            isinstance(x, Tensor | Microbatches | Whole) for _, x in leaves(value)
        ):
            return [_unwrapped(value)] * len(sizes)
        return [rebuilt(value, list(parts)) for parts in zip(*(column(item) for _, item in items), strict=True)]

    rows = [size or 1 for size in sizes]
    if None in sizes:  # the loss is a mean over the target's rows, which packed inputs need not share
        ordered = [leaf for _, leaf in leaves((batch.target, batch.kwargs.get("labels"), batch[:2]))]
        if given := [leaf.parts for leaf in ordered if isinstance(leaf, Microbatches)]:
            rows = list(map(_rows, zip(*given, strict=True)))
    return list(map(Batch, *map(column, batch[:3]), rows))


def summary(batch: Batch) -> dict[str, str]:
    """Enough of a batch to notice, cheaply, that two processes have different ones."""

    def brief(tensor: Tensor) -> str:
        if tensor.layout != torch.strided or not tensor.numel():
            return f"shape {list(tensor.shape)}"
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // 1021 + 1].clone(memory_format=torch.contiguous_format)
        return f"shape {list(tensor.shape)}, checksum {zlib.crc32(sample.cpu().view(torch.uint8).numpy().data):08x}"

    def tensors(leaf: Any) -> list[Tensor]:
        return tensors_in(leaf.parts if isinstance(leaf, Microbatches) else _unwrapped(leaf))

    return {name: "; ".join(map(brief, tensors(leaf))) or "no tensor" for name, leaf in batch.leaves().items()}


def _unwrapped(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Whole) else leaf


def _rows(value: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(value) if tensor.ndim), 1)


def _agreed(counts: dict[str, int], what: str, remedy: str) -> int | None:
    if len(set(counts.values())) > 1:
        found = listing(f"{name} has {count}" for name, count in counts.items())
        raise ConfigError(f"The arguments disagree on the number of {what}: {found}. {remedy}")
    return next(iter(counts.values()), None)
