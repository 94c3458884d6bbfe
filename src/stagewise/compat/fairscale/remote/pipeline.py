"""`DistributedPipeline`. Its modules and gradients live in PyTorch's RPC, so it is driven through that."""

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
from stagewise.compat.fairscale.remote.partition import Chain, Task, joined, loss_of
from stagewise.compat.fairscale.seeds import seed_of


@dataclass(eq=False)
class Partition:
    nodes: list[Node]
    chain: Any
    """A reference to its modules, on their worker."""


class DistributedPipeline(nn.Module):
    """Runs a graph of `RemoteModule`s on microbatches. Every gradient goes into the distributed autograd context."""

    def __init__(self, graph: PipelineModulesGraph, chunks: int = 1, checkpoint: str = "except_last") -> None:
        super().__init__()
        self.chunks, self.checkpoint, self.graph = checked_count(chunks), checked_mode(checkpoint), graph
        if not graph.nodes:
            raise sw.ConfigError("The graph has no modules. Give it some, with add_layer or add_sequence.")
        self.partitions = [Partition(nodes, _remote_chain(nodes)) for nodes in chains(graph.nodes)]
        self._needed = _leading_to(graph.nodes[-1], self.partitions)
        self._calls = 0

    def forward(self, *inputs: Value) -> Any:
        """A reference to the whole batch's output, on the last partition's worker."""
        read = [source.output_idx for node in self.graph.nodes for source in node.inputs if source.producer is None]
        if len(inputs) <= max(read, default=0):
            raise TypeError(f"The graph reads {max(read, default=0) + 1} arguments, but got {len(inputs)}.")
        self._calls += 1
        outputs = self._run(scatter(inputs, self.chunks), seed_of(self._calls))
        return rpc.remote(self._needed[-1].chain.owner(), joined, args=(outputs,))

    def parameter_rrefs(self) -> list[Any]:
        """For a `DistributedOptimizer`."""
        modules = dict.fromkeys(node.module for partition in self.partitions for node in partition.nodes)
        return [reference for module in modules for reference in module.remote_parameters()]

    def train(self, mode: bool = True) -> Self:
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

    def _run(self, microbatches: list[Any], seed: int) -> list[list[Any]]:
        """References to each microbatch's outputs.

        A task is sent once its inputs exist and its device is free. One that waited on its worker would hold
        an RPC thread, and enough of those would leave none to hand the inputs over.
        """
        made: dict[Node | None, list[Any]] = {partition.nodes[-1]: [] for partition in self._needed}
        made[None] = microbatches
        running: dict[tuple[str, str], tuple[Node, Any]] = {}
        finished = queue.SimpleQueue[tuple[str, str]]()
        while len(outputs := made[self._needed[-1].nodes[-1]]) < len(microbatches):
            for position, partition in reversed(list(enumerate(self._needed))):
                head, tail = partition.nodes[0], partition.nodes[-1]
                index, place = len(made[tail]), head.place
                ready = index < len(microbatches) and all(index < len(made[node]) for node, _ in head.inputs)
                if ready and place not in running:
                    inputs = [made[node][index][output] for node, output in head.inputs]
                    recompute = self.training and recomputes(self.checkpoint, index, len(microbatches))
                    task = Task(inputs, seed + index * len(self._needed) + position, torch.is_grad_enabled(), recompute)
                    future = rpc.rpc_async(place[0], _run_task, args=(partition.chain, task))
                    running[place] = tail, future
                    future.add_done_callback(lambda _, place=place: finished.put(place))
            tail, future = running.pop(finished.get())
            try:
                made[tail].append(future.wait())
            except Exception:
                for _ in running:  # leave nothing under way
                    finished.get()
                raise
        return outputs


def DistributedLoss(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[Any, Any], Any]:
    """A function from references to an output and a target, to a reference to their `loss(*args, **kwargs)`."""
    function = loss(*args, **kwargs)

    def remote_loss(input_rref: Any, target_rref: Any) -> Any:
        return rpc.remote(input_rref.owner(), loss_of, args=(function, input_rref, target_rref))

    return remote_loss


def _run_task(chain: Any, task: Task) -> list[Any]:
    return chain.local_value().run(task)


def _remote_chain(nodes: list[Node]) -> Any:
    worker, device = nodes[0].place
    modules = [node.module.get_module_rref() for node in nodes]
    return rpc.remote(worker, Chain, args=(modules, device, nodes[-1].num_outputs))


def _leading_to(last: Node, partitions: list[Partition]) -> list[Partition]:
    """Those that the output depends on. Any other would never send back the gradient that its source waits for."""
    wanted: set[Node | None] = {last}
    needed: list[Partition] = []
    for partition in reversed(partitions):
        if partition.nodes[-1] in wanted:
            wanted.update(source.producer for source in partition.nodes[0].inputs)
            needed.insert(0, partition)
    return needed


def _refuse_move() -> NoReturn:
    raise TypeError("A DistributedPipeline cannot be moved. Name the device in each RemoteModule's placement.")
