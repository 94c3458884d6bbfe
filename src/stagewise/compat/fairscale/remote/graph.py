"""The graph of `RemoteModule`s that a `DistributedPipeline` runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.nn import RemoteModule

import stagewise as sw


class Source(NamedTuple):
    """One of a node's outputs, or without a node, one of the model's arguments."""

    producer: "Node | None"
    output_idx: int


@dataclass(eq=False)
class Node:
    module: RemoteModule
    inputs: list[Source]
    num_outputs: int | None = None

    @property
    def place(self) -> tuple[str, str]:
        return self.module.get_module_rref().owner_name(), self.module.device


class PipelineModulesGraph(nn.Module):
    """Remote modules, and where each gets its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def add_layer(self, module: RemoteModule, inputs: Iterable[Any], num_outputs: int | None = None) -> None:
        """An input is the position of a model argument, a module that was added, or `(module, output_index)`.

        `num_outputs` says that the module returns a tuple of so many.
        """
        if not isinstance(module, RemoteModule):
            raise TypeError(f"A layer of the graph is a RemoteModule, but got a {type(module).__name__}.")
        self.nodes.append(Node(module, [self._source(entry) for entry in inputs], num_outputs))

    def add_sequence(
        self,
        modules: Sequence[RemoteModule],
        first_module_inputs: Iterable[Any],
        last_module_num_outputs: int | None = None,
    ) -> None:
        """Add modules of which each gets the previous one's result."""
        for position, module in enumerate(modules):
            inputs = [modules[position - 1]] if position else first_module_inputs
            self.add_layer(module, inputs, last_module_num_outputs if position == len(modules) - 1 else None)

    def _source(self, entry: Any) -> Source:
        if isinstance(entry, int):
            return Source(None, entry)
        module, index = entry if isinstance(entry, tuple | list) else (entry, 0)
        node = next((node for node in reversed(self.nodes) if node.module is module), None)
        if node is None:
            raise sw.ConfigError("An input comes from a module that is not in the graph. Add that module first.")
        if not 0 <= index < (node.num_outputs or 1):
            raise sw.ConfigError(
                f"An input is output {index} of a module with num_outputs={node.num_outputs}. Add it with more."
            )
        return Source(node, index)


def chains(nodes: Sequence[Node]) -> list[list[Node]]:
    """The partitions: runs of nodes in one place, each of which only passes its result to the next."""
    readers: dict[Node | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            readers[source.producer].append(node)
    found: list[list[Node]] = []
    ending_at: dict[Node, list[Node]] = {}
    for node in nodes:
        tail = node.inputs[0].producer if len(node.inputs) == 1 else None
        if tail is not None and len(readers[tail]) == 1 and tail.num_outputs is None and tail.place == node.place:
            chain = ending_at.pop(tail)
        else:
            found.append(chain := [])
        chain.append(node)
        ending_at[node] = chain
    return found
