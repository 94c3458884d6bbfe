"""The part of a `DistributedPipeline` that runs in the driving process, and sends tasks to the RPC workers."""

import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed import rpc

import stagewise as sw
from stagewise.compat.fairscale.checkpointing import checked_mode, recomputes
from stagewise.compat.fairscale.chunks import Value, checked_count, scatter
from stagewise.compat.fairscale.remote.graph import Node, PipelineModulesGraph, chains
from stagewise.compat.fairscale.remote.partition import Chain, compute_loss, gather_outputs
from stagewise.compat.fairscale.seeds import seed_of
from stagewise.compat.overrides import Guard

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Partition:
    """A chain of the graph's nodes that one task runs."""

    nodes: list[Node]
    chain: Any
    """This is an `RRef` to the `Chain` that holds the nodes' modules on their worker."""


class DistributedPipeline(nn.Module):
    """Runs a graph of `RemoteModule`s on microbatches. Every gradient goes into the distributed autograd context."""

    def __init__(self, graph: PipelineModulesGraph, chunks: int = 1, checkpoint: str = "except_last") -> None:
        super().__init__()
        self.chunks = checked_count(chunks)
        self.checkpoint = checked_mode(checkpoint)
        self.graph = graph
        _GRAPH_GUARD.check(graph)
        if not graph.nodes:
            raise sw.ConfigError("The graph has no modules. Give it some, with add_layer or add_sequence.")
        self.partitions = [Partition(nodes, _remote_chain(nodes)) for nodes in chains(graph.nodes)]
        self.__needed = _needed_partitions(graph.nodes[-1], self.partitions)
        logger.debug("The output depends on %s of %s partitions", len(self.__needed), len(self.partitions))
        self.__calls = 0
        _GUARD.fix(self)

    def forward(self, *inputs: Value) -> Any:
        """Run a batch, and return an `RRef` to its output, which stays on the last partition's worker."""
        _GUARD.check(self)
        sources = [source for node in self.graph.nodes for source in node.inputs]
        required = 1 + max((source.output_idx for source in sources if source.producer is None), default=0)
        if len(inputs) < required:
            raise TypeError(f"The graph reads {required} arguments, but got {len(inputs)}.")
        self.__calls += 1
        outputs = self.__run(scatter(inputs, self.chunks), seed_of(self.__calls))
        return rpc.remote(self.__needed[-1].chain.owner(), gather_outputs, args=(outputs,))

    def parameter_rrefs(self) -> list[Any]:
        """Return an `RRef` to each parameter, for a `DistributedOptimizer`."""
        modules = dict.fromkeys(node.module for partition in self.partitions for node in partition.nodes)
        return [reference for module in modules for reference in module.remote_parameters()]

    def train(self, mode: bool = True) -> Self:
        """Set the mode of this module and of all remote modules."""
        super().train(mode)
        torch.futures.wait_all([partition.chain.rpc_async().set_mode(mode) for partition in self.partitions])
        return self

    def cuda(self, device: Any = None) -> NoReturn:
        _refuse_move()

    def cpu(self) -> NoReturn:
        _refuse_move()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        if {"device", "tensor"} & kwargs.keys() or (args and isinstance(args[0], torch.device | int | str | Tensor)):
            _refuse_move()
        return super().to(*args, **kwargs)

    def __run(self, microbatches: list[Any], seed: int) -> list[list[Any]]:
        """Run every microbatch through the partitions, and return the `RRef`s to each microbatch's outputs.

        A task is sent only when its inputs exist and its device is free. A task that waited on its worker would hold
        an RPC thread, and enough waiting tasks would leave no thread to hand the inputs over.
        """
        # Each partition's results so far are listed under its last node, and the model's arguments under None.
        results: dict[Node | None, list[Any]] = {partition.nodes[-1]: [] for partition in self.__needed}
        results[None] = microbatches
        outputs = results[self.__needed[-1].nodes[-1]]
        count = len(microbatches)
        running: dict[tuple[str, str], tuple[Node, Any]] = {}
        finished = queue.SimpleQueue[tuple[str, str]]()
        while len(outputs) < count:
            # Where partitions share a device, the later one goes first.
            for position, partition in reversed(list(enumerate(self.__needed))):
                head, tail = partition.nodes[0], partition.nodes[-1]
                place = head.place
                microbatch = len(results[tail])
                ready = microbatch < count and all(microbatch < len(results[node]) for node, _ in head.inputs)
                if ready and place not in running:
                    task = {
                        "inputs": [results[node][microbatch][output] for node, output in head.inputs],
                        "seed": seed + microbatch * len(self.__needed) + position,
                        "grad_enabled": torch.is_grad_enabled(),
                        "recompute": self.training and recomputes(self.checkpoint, microbatch, count),
                    }
                    future = rpc.rpc_async(partition.chain.owner(), _run_task, (partition.chain,), task)
                    running[place] = tail, future
                    future.add_done_callback(lambda _, place=place: finished.put(place))
            tail, future = running.pop(finished.get())
            try:
                results[tail].append(future.wait())
            except Exception:
                for _ in running:  # Wait for the other tasks, so that none outlives this call.
                    finished.get()
                raise
        return outputs


_PLACE = "Place the modules through RemoteModule, or the nodes of a stagewise.Graph with rank=."
_GUARD = Guard(DistributedPipeline, {"DataConsumer Partition input_consumers": _PLACE}, {"partitions": _PLACE})
_GRAPH_GUARD = Guard(
    PipelineModulesGraph,
    unused={
        "partition_graph model_input_consumers _compile _trace_modules": _PLACE,
        "_data_source_spec_to_data_source _find_node _find_or_add": "Override add_layer, or build a stagewise.Graph.",
    },
)


def DistributedLoss(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[Any, Any], Any]:
    """Build `loss(*args, **kwargs)`, and return a function that applies it on the worker that has the output.

    That function takes `RRef`s to an output and a target, and returns an `RRef` to the loss.
    """
    function = loss(*args, **kwargs)

    def remote_loss(input_rref: Any, target_rref: Any) -> Any:
        return rpc.remote(input_rref.owner(), compute_loss, args=(function, input_rref, target_rref))

    return remote_loss


def _run_task(chain: Any, **task: Any) -> list[Any]:
    return chain.local_value().run(**task)


def _remote_chain(nodes: list[Node]) -> Any:
    worker, device = nodes[0].place
    modules = [node.module.get_module_rref() for node in nodes]
    return rpc.remote(worker, Chain, args=(modules, device, nodes[-1].num_outputs))


def _needed_partitions(last: Node, partitions: list[Partition]) -> list[Partition]:
    """Return the partitions on which the result of `last` depends.

    Any other partition must not run: it would never send back the gradients that distributed autograd then waits for.
    """
    wanted: set[Node | None] = {last}
    needed: list[Partition] = []
    for partition in reversed(partitions):
        if partition.nodes[-1] in wanted:
            wanted.update(source.producer for source in partition.nodes[0].inputs)
            needed.insert(0, partition)
    return needed


def _refuse_move() -> NoReturn:
    raise TypeError("A DistributedPipeline cannot be moved. Name the device in each RemoteModule's placement.")
