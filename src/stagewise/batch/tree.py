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
    """An argument, or an item within one."""

    name: str
    """The path that the user would write, such as `argument 0['mask']`. Wrappers leave no trace in it."""
    keyword: str
    """Its key in a mapping, or its parameter's name in the model's forward. An entry of a list has none."""
    value: Any
    """The value without its `Whole` or `Along`."""
    stated: Cut | None = None
    """What the user's wrapper says."""
    children: Sequence["Node"] = ()

    @property
    def is_tensor(self) -> bool:
        """Whether it is a tensor that could be cut."""
        return self.stated != WHOLE and has_dimensions(self.value)

    @property
    def is_list(self) -> bool:
        """Whether it could have an entry for each row. A named tuple or a `torch.Size` has other meanings."""
        return self.stated is None and _is_list(self.value)

    @property
    def is_given(self) -> bool:
        """Whether the user has cut it."""
        return isinstance(self.value, Microbatches)

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


class Tree:
    """The nodes of a batch. `model` only lends names to positional arguments, and may be None."""

    def __init__(self, batch: Batch, model: nn.Module | None) -> None:
        self._parameters = _parameter_names(getattr(type(model), "forward", None))
        self.args = []
        for position, value in enumerate(batch.args):
            keyword = ""
            if position < len(self._parameters):
                keyword = self._parameters[position]
            self.args.append(node_of(f"argument {position}", keyword, value))
        self.kwargs = [node_of(name, name, value) for name, value in batch.kwargs.items()]
        self.target = node_of("target", "", batch.target)
        self.roots = [*self.args, *self.kwargs, self.target]
        self.nodes = [node for root in self.roots for node in root.walk()]

    def by_importance(self) -> list[Node]:
        """Return the nodes with the model's main input first, whatever the order of the keywords in the call."""
        order = ["input_ids", *self._parameters]

        def place(node: Node) -> int:
            if node.keyword in order:
                return order.index(node.keyword)
            return len(order)

        roots = [*self.args, *sorted(self.kwargs, key=place), self.target]
        return [node for root in roots for node in root.walk()]

    def answers(self) -> list[Node]:
        """Return the nodes that the loss compares the output with: the target's, and then those of `labels`."""
        roots = [self.target, *(node for node in self.kwargs if node.keyword == "labels")]
        return [node for root in roots for node in root.walk()]


def node_of(name: str, keyword: str, value: Any, dim: int | None = None) -> Node:
    """Build the tree of one value. `dim` is that of an `Along` around it."""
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
    below = []
    for key, item in children(value) or ():
        below.append(node_of(f"{name}[{key!r}]", key if isinstance(key, str) else "", item, dim))
    return Node(name, keyword, value, None, below)


def rows_of(part: Any) -> int | None:
    """Return the rows of the first tensor in a part that the user has cut, or None if it has no tensor."""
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
