"""The code that runs in the workers: a partition, and the functions that the engine passes to `on_ranks`."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.colossalai.passes import Topology, topology_of
from stagewise.compat.nested import leaves, map_leaves
from stagewise.compat.pipelining.ties import tied_parameters
from stagewise.compat.resident import Resident, weighted

Call = tuple[Any, dict[str, Any]]


class Recipe(NamedTuple):
    """The engine's arguments that a worker needs to build and run its partitions."""

    partition_fn: Callable[[int, int, int], nn.Module]
    chunk: int
    stages: int
    criterion: Callable[[Any, Any], Tensor] | None
    metric: Callable[[Any, Any], Any] | None
    data_process_func: Callable[[int, Any], Call] | None


class Partition(Resident):
    """One stage's module, called by ColossalAI's conventions. The last stage also computes the loss."""

    def __init__(self, recipe: Recipe, stage: int) -> None:
        super().__init__(recipe.partition_fn(stage, recipe.chunk, recipe.stages))
        if not isinstance(self.module, nn.Module):
            raise sw.ConfigError(f"partition_fn returned a {type(self.module).__name__}. Return a module.")
        self.recipe = recipe
        self.stage = stage
        self.topology = topology_of(self.module)
        if self.topology and len(self.topology.routes) != recipe.stages:
            raise sw.ConfigError(
                f"The model is cut into {len(self.topology.routes)} partitions, but the engine has {recipe.stages} "
                "stages. Cut it by partition_fn's third argument."
            )
        self.results: dict[int, list[Any]] = {}
        """On the last stage, each microbatch's outputs, or its loss and metric."""
        self.optimizer: torch.optim.Optimizer | None = None
        """The whole rank's optimizer, which only its first partition holds."""

    def ties(self) -> dict[Hashable, nn.Parameter]:
        """Each worker builds its partition from a model of its own, so only the topology knows what is tied."""
        return tied_parameters(self.topology.ties[self.stage] if self.topology else {}, self.module)

    def forward(self, received: Any, target: tuple[int, int, Any] | None = None) -> Any:
        """Run one microbatch. Only the last stage gets `target`: the microbatch's index, the count and the labels."""
        self.vary_draws()
        if self.topology:
            output = self._call_traced(self.topology, received)
        else:
            output = self._call(*_split_arguments(received))
        return output if target is None else self._loss(output, *target)

    def _call_traced(self, topology: Topology, received: Any) -> Any:
        """Call a partition from the split pass, and pass on the values that later partitions need."""
        route = topology.routes[self.stage]
        inputs = _argument_values(received) if self.stage == 0 else list(map(_localize_device, received))
        values = topology.defaults | dict(zip(route.arrives, inputs, strict=False))
        if len(inputs) > len(route.arrives) or values.keys() < set(route.arrives):
            raise sw.ConfigError(f"The batch has {len(inputs)} values. Give the traced ones: {[*route.arrives]}.")
        return route.run(lambda *args: self._call(list(args), {}), values)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if process := self.recipe.data_process_func:
            if self.stage == 0:
                args, kwargs = process(self.stage, (args, kwargs))
            else:
                args, kwargs = process(self.stage, kwargs or args)
        return self.module(*args, **kwargs)

    def _loss(self, output: Any, microbatch: int, count: int, labels: Any) -> Tensor:
        """Keep the microbatch's results for the engine, and return the loss, weighted so that gradients are summed."""
        if self.recipe.criterion is None:
            loss = output
            self.results[microbatch] = _argument_values(map_leaves(_cpu_copy, output))
        else:
            loss = self.recipe.criterion(output, labels)
            metric = self.recipe.metric(output, labels) if self.recipe.metric else None
            self.results[microbatch] = [loss.item(), metric.item() if isinstance(metric, Tensor) else metric]
        if not torch.is_grad_enabled():
            return torch.zeros(())
        tensors = [leaf for leaf in leaves(loss) if isinstance(leaf, Tensor)]
        if not tensors or any(tensor.numel() != 1 for tensor in tensors):
            raise sw.ConfigError(
                f"Training needs a scalar, but got the shapes {[list(tensor.shape) for tensor in tensors]}. "
                "Give a criterion that returns one, or pass forward_only=True."
            )
        return torch.stack([weighted(tensor, count) for tensor in tensors]).sum()


Partitions = Any
"""The `ModuleDict` of a rank's partitions that `on_ranks` passes to its function."""


def take_results(partitions: Partitions, _: Any) -> list[list[Any]]:
    """Return each microbatch's results and forget them. Only the rank of the last stage has any."""
    last = list(partitions.values())[-1]
    results = [last.results[microbatch] for microbatch in sorted(last.results)]
    last.results = {}
    return results


def copy_tensors(gradients: bool, partitions: Partitions, _: Any) -> dict[int, list[tuple[Hashable, Any]]]:
    """Return CPU copies of this rank's parameters, or of their gradients, by stage. Each has its tie's key, or None."""
    copies = {}
    for partition in partitions.values():
        keys = {parameter: key for key, parameter in partition.ties().items()}
        copies[partition.stage] = [(keys.get(p), _cpu_copy(p.grad if gradients else p)) for p in partition.parameters()]
    return copies


def make_optimizer(
    factory: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer], partitions: Partitions, _: Any
) -> None:
    """Make one optimizer for all of this rank's parameters, if it has any."""
    parameters = list(partitions.parameters())
    next(iter(partitions.values())).optimizer = factory(parameters) if parameters else None


def step(partitions: Partitions, _: Any) -> None:
    """Step this rank's optimizer, and clear its gradients."""
    if optimizer := next(iter(partitions.values())).optimizer:
        optimizer.step()
        optimizer.zero_grad()


def _split_arguments(value: Any) -> Call:
    """Turn a batch or an output into `(args, kwargs)`. A dict holds keywords, also within a tuple or list."""
    args = []
    kwargs: dict[str, Any] = {}
    items = value if isinstance(value, tuple | list) else [value]
    for item in items:
        if isinstance(item, Mapping):
            kwargs.update(item.items())
        else:
            args.append(item)
    return args, kwargs


def _argument_values(value: Any) -> list[Any]:
    args, kwargs = _split_arguments(value)
    return [*args, *kwargs.values()]


def _localize_device(value: Any) -> Any:
    """Replace a CUDA device by this worker's. An earlier partition may send one that it read from a tensor."""
    return torch.device("cuda") if isinstance(value, torch.device) and value.type == "cuda" else value


def _cpu_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
