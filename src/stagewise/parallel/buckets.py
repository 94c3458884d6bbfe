"""Run a collective on many named tensors, packed into flat buckets.

A bucket for a reduce-scatter or an all-gather has a row for each replica, with that replica's shard of every tensor.
Shards that are one shorter than others are padded:

                 | a     | b   | c |
    replica 0    | a0 a1 | b0  | c0|
    replica 1    | a2 a3 | b1  | . |

A large tensor has a bucket to itself, and is not copied if its memory already has this layout. A function that starts
collectives returns another that waits for them. All members must pass the same names, shapes and dtypes.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise.parallel.shards import Division
from stagewise.plan.programs.buckets import buckets
from stagewise.transport.collectives.base import Collectives, Wait

_ALIGNMENT = 16  # elements; a GPU's matrix product is slower if its result is not aligned

Allocate = Callable[[str, int, torch.dtype], Tensor]
Named = dict[str, Tensor]
Pending = Callable[[], Named]
Take = Callable[[str], Tensor]
"""Hands a tensor over. It is called bucket by bucket, so that a tensor can be freed as soon as it has been used."""


class Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def specs_of(tensors: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: Spec(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def reduce(
    group: Collectives, specs: Mapping[str, Spec], device: torch.device, take: Take, root: int | None
) -> Pending:
    """Sum the tensors on `root`, or on all members if that is None. The other members get no results."""
    waits: list[Wait] = []
    sums: Named = {}
    for names in _buckets(specs, group.size, device):
        flat = _flattened([take(name) for name in names])
        waits.append(group.all_reduce(flat) if root is None else group.reduce(flat, root))
        if root in (None, group.rank):
            sums |= _views(flat, {name: specs[name].shape for name in names})
    return _pending(waits, sums)


class GradientBuckets:
    """The buckets of one all-reduce. A gradient that is computed in its `memory` need not be copied into them.

    `allocate` returns a flat tensor, given a name for it, its length and its dtype.
    """

    def __init__(self, group: Collectives, specs: Mapping[str, Spec], device: torch.device, allocate: Allocate) -> None:
        self._group, self._specs, self._allocate = group, specs, allocate
        self._buckets = list(_buckets(specs, group.size, device, in_place=True))
        self._bucket_of = {name: names for names in self._buckets for name in names}
        self._flats: Named = {}
        self._views: Named = {}

    def memory(self, name: str) -> Tensor:
        if name not in self._views:
            names = self._bucket_of[name]
            sizes = [self._specs[member].shape.numel() for member in names]
            padded = [size + -size % _ALIGNMENT for size in sizes[:-1]] + sizes[-1:]
            flat = self._flats[names[0]] = self._allocate(names[0], sum(padded), self._specs[name].dtype)
            for member, size, part in zip(names, sizes, flat.split(padded), strict=True):
                # Views would share a version counter, and so one gradient's change would look like every other's.
                self._views[member] = part[:size].view(self._specs[member].shape).data
        return self._views[name]

    def all_reduce(self, take: Take) -> Pending:
        waits: list[Wait] = []
        for names in self._buckets:
            for name in names:
                gradient = take(name)
                if len(names) == 1 and gradient.is_contiguous():
                    self._views[name], self._flats[name] = gradient, gradient.view(-1)
                elif not gradient.is_set_to(self.memory(name)):
                    self.memory(name).copy_(gradient)
            waits.append(self._group.all_reduce(self._flats.pop(names[0])))
        return _pending(waits, self._views)


def broadcast(group: Collectives, tensors: Mapping[str, Tensor], device: torch.device, root: int) -> Pending:
    """Overwrite the tensors with the root's."""
    waits: list[Wait] = []
    copies: list[tuple[Tensor, Tensor]] = []
    for names in _buckets(specs_of(tensors), group.size, device):
        flat = _flattened([tensors[name] for name in names])
        waits.append(group.broadcast(flat, root))
        if group.rank != root and (len(names) > 1 or not tensors[names[0]].is_contiguous()):
            views = _views(flat, {name: tensors[name].shape for name in names})
            copies += [(tensors[name], views[name]) for name in names]
    return _pending(waits, dict(tensors), copies)


def reduce_scatter(
    group: Collectives, specs: Mapping[str, Spec], device: torch.device, take: Take, divisions: Mapping[str, Division]
) -> Pending:
    """Sum the tensors, and give each member its shard of each sum."""
    waits: list[Wait] = []
    shards: Named = {}
    for names in _buckets(specs, group.size, device):
        wholes = {name: take(name) for name in names}
        rows = _as_rows(wholes, divisions)
        if rows is None:
            rows = _empty_rows(names, divisions, specs[names[0]].dtype, device)
            for name, columns in _columns(rows, names, divisions):
                for in_bucket, in_whole in divisions[name].pairs(columns, wholes[name]):
                    in_bucket.copy_(in_whole)
        del wholes
        row = torch.empty_like(rows[0])
        waits.append(group.reduce_scatter(row, rows.view(-1)))
        shards |= {name: divisions[name].in_row(part, group.rank) for name, part in _columns(row, names, divisions)}
    return _pending(waits, shards)


def all_gather(
    group: Collectives, shards: Named, device: torch.device, wholes: Named, divisions: Mapping[str, Division]
) -> Pending:
    """Fill `wholes` from the members' shards. The shards travel in the dtype of the wholes."""
    waits: list[Wait] = []
    copies: list[tuple[Tensor, Tensor]] = []
    for names in _buckets(specs_of(wholes), group.size, device):
        dtype = wholes[names[0]].dtype
        rows = _as_rows({name: wholes[name] for name in names}, divisions)
        if rows is not None:
            row = shards[names[0]].to(rows.device, dtype).reshape(-1)
        else:
            rows = _empty_rows(names, divisions, dtype, device)
            row = rows[group.rank]
            for name, part in _columns(row, names, divisions):
                divisions[name].in_row(part, group.rank).copy_(shards[name])
            for name, columns in _columns(rows, names, divisions):
                copies += [(whole, part) for part, whole in divisions[name].pairs(columns, wholes[name])]
        waits.append(group.all_gather(rows.view(-1), row))
    return _pending(waits, wholes, copies)


def one_at_a_time(group: Collectives, tensors: Named, device: torch.device, start: Callable[[Named], Pending]) -> None:
    """Start a collective and wait for it, bucket by bucket, so that only one bucket's copy takes memory.

    A tensor that has been offloaded to host memory takes part through a copy on the device.
    """
    for names in _buckets(specs_of(tensors), group.size, device):
        offloaded = {name: tensors[name].to(device) for name in names if tensors[name].device.type != device.type}
        start({name: tensors[name] for name in names} | offloaded)()
        for name in list(offloaded):
            tensors[name].copy_(offloaded.pop(name))


def _buckets(
    specs: Mapping[str, Spec], members: int, device: torch.device, in_place: bool = False
) -> Iterator[list[str]]:
    by_dtype: dict[torch.dtype, dict[str, int]] = {}
    for name, (shape, dtype) in specs.items():
        by_dtype.setdefault(dtype, {})[name] = shape.numel() * dtype.itemsize
    for sizes in by_dtype.values():
        yield from buckets(sizes, members, device.type != "cpu", in_place)


def _pending(waits: list[Wait], results: Named, copies: list[tuple[Tensor, Tensor]] | None = None) -> Pending:
    """Return the function that waits, copies each pair's second tensor to its first, and returns the results."""

    def wait() -> Named:
        while waits:
            waits.pop(0)()
        for target, source in copies or ():
            target.copy_(source)
        return results

    return wait


def _flattened(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].contiguous().view(-1)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _views(flat: Tensor, shapes: dict[str, torch.Size]) -> Named:
    parts = flat.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _as_rows(wholes: Named, divisions: Mapping[str, Division]) -> Tensor | None:
    """Return the bucket as a view of its only tensor, or None if it needs memory of its own."""
    (name, whole), *others = wholes.items()
    division = divisions[name]
    if others or division.dim > 0 or len(whole) % division.count or not whole.is_contiguous():
        return None
    return whole.view(division.count, -1)


def _empty_rows(
    names: list[str], divisions: Mapping[str, Division], dtype: torch.dtype, device: torch.device
) -> Tensor:
    width = sum(divisions[name].padded_size for name in names)
    return torch.empty(divisions[names[0]].count, width, dtype=dtype, device=device)


def _columns(rows: Tensor, names: list[str], divisions: Mapping[str, Division]) -> Iterator[tuple[str, Tensor]]:
    """Yield each name with the columns that the tensor has in a bucket, or in one row of it."""
    return zip(names, rows.split([divisions[name].padded_size for name in names], -1), strict=True)
