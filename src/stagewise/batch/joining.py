"""Join microbatches into the batch that they were cut from, or could have been."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagewise.batch import collators
from stagewise.batch.arguments import Batch, unwrapped
from stagewise.batch.cuts import LIST, MEDIA, ROWS, WHOLE, Cut, Reading
from stagewise.batch.tree import Node, Tree
from stagewise.errors import ConfigError, listing
from stagewise.values.nested import children, rebuilt


def joined(microbatches: Sequence[Batch], reading: Reading, model: nn.Module | None) -> Batch:
    """Concatenate the microbatches into one batch. Raise `ConfigError` if an argument cannot be joined."""
    rows = sum(microbatch.rows for microbatch in microbatches)
    if len(microbatches) == 1:
        args, kwargs, target = unwrapped(microbatches[0][:3])
        return Batch(args, kwargs, target, rows)
    if reading.uncut:
        raise _join_error("the arguments", "no way to cut them into rows is known")
    if len({len(microbatch.args) for microbatch in microbatches}) > 1:
        raise _join_error("the positional arguments", "their number differs")
    # The keywords may differ, since a processor leaves out the image arguments where there are no images.
    keywords = dict.fromkeys(name for microbatch in microbatches for name in microbatch.kwargs)
    trees = []
    for microbatch in microbatches:
        kwargs = {name: microbatch.kwargs.get(name) for name in keywords}
        trees.append(Tree(microbatch._replace(kwargs=kwargs), model))
    joiner = _Joiner(dict(reading.cuts), {node.name for node in trees[0].target_nodes()})
    *values, target = [joiner.join(nodes) for nodes in zip(*(tree.roots for tree in trees), strict=True)]
    count = len(microbatches[0].args)
    return Batch(tuple(values[:count]), dict(zip(keywords, values[count:], strict=True)), target, rows)


class _Joiner:
    """Joins one argument after another, and checks that all inputs have the same rows. Targets may have others."""

    def __init__(self, cuts: dict[str, Cut], target_names: set[str]) -> None:
        self._cuts = cuts
        self._target_names = target_names
        self._first_input: tuple[str, list[int]] | None = None

    def join(self, nodes: Sequence[Node]) -> Any:
        """Join one argument, given its node in each microbatch."""
        first = nodes[0]
        values = [node.value for node in nodes]
        cut = first.wrapper_cut or self._cuts.get(first.name)
        if all(value is None for value in values):
            return None
        if (cut and cut.kind in MEDIA) or (cut is None and first.keyword in collators.MEDIA_KEYWORDS):
            return _concatenated(first.name, [value for value in values if value is not None], 0)
        if cut is None and first.children:
            names = [[child.name for child in node.children] for node in nodes]
            if any(child_names != names[0] for child_names in names):
                raise _join_error(first.name, "its keys or its length differ")
            columns = zip(*(node.children for node in nodes), strict=True)
            return rebuilt(first.value, [self.join(column) for column in columns])
        if cut is None:
            cut = ROWS if first.is_tensor else WHOLE
        if cut == WHOLE:
            if not all(_equal(value, first.value) for value in values):
                raise _join_error(first.name, "it has no rows, and differs between them")
            return unwrapped(first.value)
        if cut == LIST or cut.kind == "tokens":
            return _concatenated(first.name, values, cut.dim)
        if cut.kind != "rows":
            return collators.joined_boundaries(cut, values)
        result = _concatenated(first.name, values, cut.dim)
        if first.name not in self._target_names:
            self._check_rows(first.name, [value.shape[cut.dim] for value in values])
        return result

    def _check_rows(self, name: str, sizes: list[int]) -> None:
        """Refuse inputs whose rows differ. They may be packed, like ids with offsets that point into them."""
        if self._first_input is None:
            self._first_input = name, sizes
        first_name, first_sizes = self._first_input
        if sizes != first_sizes:
            raise _join_error(name, f"it has {listing(sizes)} rows where {first_name} has {listing(first_sizes)}")


def _concatenated(name: str, values: list[Any], dim: int) -> Any:
    if all(isinstance(value, list | tuple) for value in values):
        entries = list(itertools.chain(*values))
        return tuple(entries) if isinstance(values[0], tuple) else entries
    if not any(all(isinstance(value, kind) and value.ndim > dim for value in values) for kind in (Tensor, np.ndarray)):
        raise _join_error(name, "not all of them have rows in it")
    shapes = [list(value.shape) for value in values]
    if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise _join_error(name, f"its shapes {listing(shapes)} differ in more than dimension {dim}")
    if isinstance(values[0], Tensor):
        return torch.cat(values, dim)
    return np.concatenate(values, dim)


def _equal(a: Any, b: Any) -> bool:
    """Return whether two microbatches have the same value for an uncut argument. NaNs in tensors count as equal."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if (items := children(a)) is not None:
        b_items = dict(children(b) or ())
        return len(items) == len(b_items) and all(key in b_items and _equal(item, b_items[key]) for key, item in items)
    # Each replica has its own copy of an object, and most classes compare by identity, so compare the attributes.
    if a.__eq__(b) is NotImplemented and hasattr(a, "__dict__"):
        return _equal(vars(a), vars(b))
    return bool(a == b)


def _join_error(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"The microbatches cannot be joined into one batch in {name}: {cause}. "
        "Pass parts that differ only in their rows, for example by padding them to one length."
    )
