"""A batch as a tree of named arguments.

`Batch.leaves` does not serve for cutting, since a list with an entry for each row is cut as one argument.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from stagewise.batch.arguments import Along, Batch, Microbatches, Whole, has_dimensions
from stagewise.batch.cuts import WHOLE, Cut
from stagewise.values.nested import children, leaves


class Node(NamedTuple):
    """An argument, or an item within a container that is an argument."""

    name: str
    """The path that the user would write, such as `argument 0['mask']`. Wrappers do not appear in it."""
    keyword: str
    """The node's key in a mapping, or its parameter's name in the model's forward. It is empty for a list's entry."""
    value: Any
    """The value without its `Whole` or `Along`."""
    wrapper_cut: Cut | None = None
    """The cut that the user's `Whole` or `Along` prescribes, if there is one."""
    children: Sequence["Node"] = ()

    @property
    def is_tensor(self) -> bool:
        """Whether the value is a tensor that could be cut."""
        return self.wrapper_cut != WHOLE and has_dimensions(self.value)

    @property
    def is_list(self) -> bool:
        """Whether the value could have an entry for each row. Named tuples and `torch.Size` do not count."""
        return self.wrapper_cut is None and _is_list(self.value)

    @property
    def is_precut(self) -> bool:
        """Whether the user has already cut the value, by passing `Microbatches`."""
        return isinstance(self.value, Microbatches)

    def walk(self) -> Iterator["Node"]:
        """Yield this node and its descendants, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


class Tree:
    """The nodes of a batch. `model` only supplies the names of positional arguments, and may be None."""

    def __init__(self, batch: Batch, model: nn.Module | None) -> None:
        self._parameters = _parameter_names(getattr(type(model), "forward", None))
        keywords = dict(enumerate(self._parameters))
        self.args = [node_of(f"argument {i}", keywords.get(i, ""), value) for i, value in enumerate(batch.args)]
        self.kwargs = [node_of(name, name, value) for name, value in batch.kwargs.items()]
        self.target = node_of("target", "", batch.target)
        self.roots = [*self.args, *self.kwargs, self.target]
        self.nodes = [node for root in self.roots for node in root.walk()]

    def by_importance(self) -> list[Node]:
        """Return the nodes with the model's main input first, whatever the order of the keywords in the call."""
        order = {name: place for place, name in enumerate(self._parameters)} | {"input_ids": -1}
        kwargs = sorted(self.kwargs, key=lambda node: order.get(node.keyword, len(order)))
        roots = [*self.args, *kwargs, self.target]
        return [node for root in roots for node in root.walk()]

    def target_nodes(self) -> list[Node]:
        """Return the nodes that the loss compares the output with: the target's, and then those of `labels`."""
        roots = [self.target, *(node for node in self.kwargs if node.keyword == "labels")]
        return [node for root in roots for node in root.walk()]


def node_of(name: str, keyword: str, value: Any, dim: int | None = None) -> Node:
    """Build the tree of one value. `dim` is the dimension of an enclosing `Along`, if there is one."""
    if has_dimensions(value):
        if dim is None:
            return Node(name, keyword, value)
        return Node(name, keyword, value, Cut("rows", dim % value.ndim))
    if isinstance(value, Whole):
        return Node(name, keyword, value.value, WHOLE)
    if isinstance(value, Along):
        return node_of(name, keyword, value.value, value.dim)
    if value is None or (_is_list(value) and not _has_tensors(value)):
        return Node(name, keyword, value)
    items = []
    for key, item in children(value) or ():
        items.append(node_of(f"{name}[{key!r}]", key if isinstance(key, str) else "", item, dim))
    return Node(name, keyword, value, None, items)


def is_unwrapped(node: Node | None) -> bool:
    """Return whether the argument is present, and no wrapper says how any part of it is cut."""
    return node is not None and not any(inner.wrapper_cut or inner.is_precut for inner in node.walk())


def rows_of(part: Any) -> int | None:
    """Return the number of rows in the first tensor of a part of `Microbatches`, or None if it has no tensor."""
    for _, leaf in leaves(part):
        if isinstance(leaf, Along):
            return leaf.rows
        if has_dimensions(leaf):
            return len(leaf)
    return None


def _is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list) or type(value) is tuple


def _has_tensors(value: Any) -> bool:
    return any(has_dimensions(leaf) or isinstance(leaf, Whole | Along | Microbatches) for _, leaf in leaves(value))


@functools.lru_cache(maxsize=64)
def _parameter_names(forward: Any) -> tuple[str, ...]:
    """Return the names of the parameters that may be passed by position, without `self`."""
    if not inspect.isfunction(forward):
        return ()
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD)
