"""Cut a batch into microbatches."""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.errors import ConfigError, listing
from stagewise.model import blueprint
from stagewise.model.scope import Call
from stagewise.values.nested import leaves, map_leaves, map_tensors, tensors_in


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

    def call(self, device: torch.device) -> Call:
        """The arguments for one forward, which it may change as it likes."""
        given = self.args, self.kwargs
        if all(isinstance(value, Tensor | int | float | str | None) for value in (*self.args, *self.kwargs.values())):
            return Call(*own_copy(given, device))
        return Call(*own_copy(blueprint.for_arguments(given, ())(), device))


def own_copy(value: Any, device: torch.device) -> Any:
    """Microbatches are views of one tensor, so a layer that changed one in place would spoil the others' backward."""
    return map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad).to(device, copy=True), value)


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
    count = parts or min(count, total)
    return [total // count + (i < total % count) for i in range(count)]


def cut_to(batch: Batch, sizes: list[Any]) -> list[Batch]:
    def parts(leaf: Any) -> Any:
        return Microbatches(leaf.split(sizes)) if isinstance(leaf, Tensor) and leaf.ndim else leaf

    def microbatch(index: int) -> Batch:
        def pick(leaf: Any) -> Any:
            return map_leaves(_unwrapped, leaf.parts[index]) if isinstance(leaf, Microbatches) else _unwrapped(leaf)

        args, kwargs, target = map_leaves(pick, split)
        return Batch(args, kwargs, target, _rows([part[index] for part in given]) if given else sizes[index] or 1)

    split = map_leaves(parts, batch[:3])
    # The loss is a mean over the target's rows, which packed inputs need not share.
    ordered = [leaf for _, leaf in leaves((split[2], split[1].get("labels"), split[:2]))]
    given = [leaf.parts for leaf in ordered if isinstance(leaf, Microbatches)] if None in sizes else []
    return [microbatch(index) for index in range(len(sizes))]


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
