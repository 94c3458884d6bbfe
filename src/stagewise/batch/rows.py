"""Cut a batch into microbatches, or select rows from it, as a `Reading` prescribes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from stagewise.batch import collators
from stagewise.batch.arguments import Batch, unwrapped
from stagewise.batch.cuts import LIST, ROWS, WHOLE, Cut, Reading
from stagewise.batch.readings import check_filled, disagreement, unchecked
from stagewise.batch.tree import Node, Tree, rows_of
from stagewise.errors import ConfigError, listing
from stagewise.values.nested import rebuilt


class Rows:
    """A batch seen as rows under a reading. The constructor raises `ConfigError` if the reading does not fit.

    The batch may also be one that `take` or `cut` has returned under the same reading.
    """

    def __init__(self, batch: Batch, reading: Reading, model: nn.Module | None) -> None:
        self._tree = tree = Tree(batch, model)
        self.is_precut = any(node.is_precut for node in tree.nodes)
        """Whether the batch contains `Microbatches`, in which case the user has chosen the cut."""
        if reading.uncut and self.is_precut:
            reading = unchecked(batch, model)
        self._uncut = reading.uncut
        self._cuts = dict(reading.cuts)
        self._layout = collators.Layout(tree, self._cuts, model)
        counts: dict[str, int] = {}
        if self._layout.documents:
            counts["the flattened sequence"] = len(self._layout.documents) - 1
        for root in tree.roots:
            self._count(root, counts)
        check_filled(tree, counts)
        if error := disagreement(counts):
            raise ConfigError(error)
        self.count = next(iter(counts.values()), 1)
        """The number of rows, or of documents in a flattened batch."""
        self._part_sizes: list[int] = []
        if self.is_precut:
            self._part_sizes = self._sizes_of_parts(counts)
            self.count = sum(self._part_sizes)

    def take(self, indices: Sequence[int]) -> Batch:
        """Return a batch of these rows, which may be in any order and may repeat."""
        if self.is_precut:
            raise ValueError("Rows cannot be taken from a batch that the user has cut. Take them from a microbatch.")
        if not indices or not all(0 <= index < self.count for index in indices):
            raise IndexError(f"Cannot take the rows {list(indices)} from a batch of {self.count}.")
        return self._batches([list(indices)], range(1))[0]

    def sizes(self, count: int) -> list[int]:
        """Return the number of rows in each of `count` microbatches.

        There are fewer microbatches if the rows run out. If the user has cut the batch, its parts decide instead.
        """
        if self.is_precut:
            return list(self._part_sizes)
        return even(self.count, min(count, self.count))

    def cut(self, count: int) -> list[Batch]:
        """Return the microbatches that `sizes` describes. Their tensors are views of the batch's."""
        return self.cut_to(self.sizes(count))

    def cut_to(self, sizes: Sequence[int]) -> list[Batch]:
        """Return microbatches with these numbers of rows."""
        return self._batches(_ranges(0, sizes), range(len(sizes)))

    def cut_for(self, replica: int, replicas: int, count: int, multiple: int = 1) -> list[Batch]:
        """Return one replica's microbatches: its rows in at most `count` pieces, or its share of the user's parts.

        The number of rows in each piece is a multiple of `multiple`, which must divide the batch's rows.
        """
        if self.is_precut:
            parts = _ranges(0, even(len(self._part_sizes), replicas))[replica]
            groups = _ranges(0, self._part_sizes)[parts.start : parts.stop]
        else:
            share = _ranges(0, even(self.count // multiple, replicas))[replica]
            sizes = [multiple * size for size in even(len(share), min(count, len(share)))]
            groups = _ranges(multiple * share.start, sizes)
            parts = range(len(groups))
        if not groups:
            return []
        return self._batches(groups, parts)

    def _cut_of(self, node: Node) -> Cut | None:
        """Return how the node is cut, or None if its children or the user's parts decide that."""
        if node.is_precut:
            return None
        if self._uncut or node.value is None:
            return WHOLE
        if cut := node.wrapper_cut or self._cuts.get(node.name):
            return cut
        if node.children:
            return None
        return ROWS if node.is_tensor else WHOLE

    def _count(self, node: Node, counts: dict[str, int]) -> None:
        """Add the number of rows of each cut tensor or list under `node` to `counts`."""
        cut = self._cut_of(node)
        if cut is None:
            for child in node.children:
                self._count(child, counts)
        elif cut.kind == "rows":
            counts[node.name] = node.value.shape[cut.dim]
        elif cut == LIST:
            counts[node.name] = len(node.value)

    def _sizes_of_parts(self, counts: dict[str, int]) -> list[int]:
        """Return the number of rows in each of the user's microbatches.

        `counts` has the rows of the arguments that are not yet cut. Those follow the parts of the main input only,
        since the parts of another input, such as patches of images, may add up to the rows by chance.
        """
        nodes = self._tree.by_importance()
        targets = self._tree.target_nodes()
        precut = [node for node in targets + nodes if node.is_precut]
        parts = len(precut[0].value.parts)
        if not counts:
            # Targets come first, since the loss is a mean over their rows, and packed inputs may have other rows.
            part_rows = [rows_of([node.value.parts[index] for node in precut]) for index in range(parts)]
            return [1 if rows is None else rows for rows in part_rows]
        main = next(node for node in nodes if node.is_tensor or node.name in counts or _part_rows(node))
        if sum(_part_rows(main)) == self.count:
            return _part_rows(main)
        if parts > self.count:
            names = listing(dict.fromkeys(node.name for node in precut))
            raise ConfigError(
                f"{names} has {parts} parts, but {listing(counts)} has only {self.count} rows. Give all cut."
            )
        sizes = even(self.count, parts)
        for node in targets:
            if sum(_part_rows(node)) == self.count and _part_rows(node) != sizes:
                raise ConfigError(
                    f"The parts of {node.name} have {listing(_part_rows(node))} entries, which may or may not be the "
                    f"rows of {listing(counts)}. Give those in sw.Microbatches too."
                )
        return sizes

    def _batches(self, groups: Sequence[Sequence[int]], parts: range) -> list[Batch]:
        """Return a batch for each group of row indices. `parts` has each group's index into any `Microbatches`."""
        args = [self._column(node, groups, parts) for node in self._tree.args]
        kwargs = {node.name: self._column(node, groups, parts) for node in self._tree.kwargs}
        targets = self._column(self._tree.target, groups, parts)
        batches = []
        for index, group in enumerate(groups):
            keywords = {name: column[index] for name, column in kwargs.items()}
            batches.append(Batch(tuple([column[index] for column in args]), keywords, targets[index], len(group)))
        return batches

    def _column(self, node: Node, groups: Sequence[Sequence[int]], parts: range) -> Sequence[Any]:
        """Return the node's value in each microbatch."""
        value = node.value
        cut = self._cut_of(node)
        if node.is_precut:
            return [unwrapped(value.parts[index]) for index in parts]
        if cut is None:
            columns = [self._column(child, groups, parts) for child in node.children]
            return [_with_items(node, items) for items in zip(*columns, strict=True)]
        if cut == WHOLE:
            return [unwrapped(value)] * len(groups)
        if cut == LIST:
            return [_entries(value, group) for group in groups]
        if cut.kind != "rows":
            return [self._layout.take(node, cut, group) for group in groups]
        if not isinstance(groups[0], range):
            return [value.index_select(cut.dim, torch.tensor(group, device=value.device)) for group in groups]
        sizes = [len(group) for group in groups]
        if sum(sizes) < self.count:
            value = value.narrow(cut.dim, groups[0].start, sum(sizes))
        return value.split(sizes, cut.dim)


def even(total: int, count: int) -> list[int]:
    """Return `count` sizes that add up to `total` and differ by one at most, the larger ones first."""
    return [total // count + (i < total % count) for i in range(count)]


def _ranges(start: int, sizes: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=start))]


def _part_rows(node: Node) -> list[int]:
    """Return the rows of each part, or an empty list unless the node is `Microbatches` with a tensor in every part."""
    if not node.is_precut:
        return []
    rows: list[Any] = [rows_of(part) for part in node.value.parts]
    return [] if None in rows else rows


def _with_items(node: Node, items: Sequence[Any]) -> Any:
    """Rebuild a container from new items. If nothing in it is cut, reuse it, since it may not be copyable."""
    if not any(inner.is_tensor or inner.is_list or inner.is_precut or inner.wrapper_cut for inner in node.walk()):
        return node.value
    return rebuilt(node.value, list(items))


def _entries(value: Any, rows: Sequence[int]) -> Any:
    if isinstance(value, np.ndarray):
        return value[list(rows)]
    entries = [value[row] for row in rows]
    return tuple(entries) if isinstance(value, tuple) else entries
