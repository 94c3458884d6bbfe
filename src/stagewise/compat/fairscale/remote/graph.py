"""The graph of `RemoteModule`s that a `DistributedPipeline` runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.nn import RemoteModule

import stagewise as sw


class Source(NamedTuple):
    """Says where an input comes from: an output of `producer`, or a model argument if `producer` is None."""

    producer: "Node | None"
    output_idx: int


@dataclass(eq=False)
class Node:
    """One call of a remote module. `num_outputs` is the length of the tuple that it returns, or None for one value."""

    module: RemoteModule
    inputs: list[Source]
    num_outputs: int | None = None

    @property
    def place(self) -> tuple[str, str]:
        """The name of the module's RPC worker, and its device there."""
        return self.module.get_module_rref().owner_name(), self.module.device


class PipelineModulesGraph(nn.Module):
    """Lists a model's remote modules, and where each gets its arguments. The last node gives the model's output."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def add_layer(self, module: RemoteModule, inputs: Iterable[Any], num_outputs: int | None = None) -> None:
        """Add a call of `module`. Give `num_outputs` if the module returns a tuple of that length.

        Each of `inputs` is the position of a model argument, a module that was added before, or
        `(module, output_index)`.
        """
        if not isinstance(module, RemoteModule):
            raise TypeError(f"A layer of the graph is a RemoteModule, but got a {type(module).__name__}.")
        self.nodes.append(Node(module, [self.__source(entry) for entry in inputs], num_outputs))

    def add_sequence(
        self,
        modules: Sequence[RemoteModule],
        first_module_inputs: Iterable[Any],
        last_module_num_outputs: int | None = None,
    ) -> None:
        """Add a sequence of modules, in which each module after the first takes the previous one's result."""
        inputs = first_module_inputs
        for position, module in enumerate(modules):
            is_last = position == len(modules) - 1
            self.add_layer(module, inputs, last_module_num_outputs if is_last else None)
            inputs = [module]

    def __source(self, entry: Any) -> Source:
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
    """Group the nodes into partitions.

    A partition is a chain of nodes on one device, in which each node's whole result is the next node's only input, and
    goes nowhere else.
    """
    readers: dict[Node | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            readers[source.producer].append(node)
    partitions: list[list[Node]] = []
    ending_at: dict[Node, list[Node]] = {}
    for node in nodes:
        tail = node.inputs[0].producer if len(node.inputs) == 1 else None
        if tail is not None and len(readers[tail]) == 1 and tail.num_outputs is None and tail.place == node.place:
            chain = ending_at.pop(tail)
        else:
            chain = []
            partitions.append(chain)
        chain.append(node)
        ending_at[node] = chain
    return partitions
