"""What runs in the workers: a partition, and the functions that the engine has each rank call."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.colossalai.passes import topology_of
from stagewise.compat.pipelining.microbatch import leaves, map_leaves
from stagewise.compat.pipelining.resident import Resident, weighted

Call = tuple[Any, dict[str, Any]]


class Recipe(NamedTuple):
    partition_fn: Callable[[int, int, int], nn.Module]
    chunk: int
    stages: int
    criterion: Callable[[Any, Any], Tensor] | None
    metric: Callable[[Any, Any], Any] | None
    data_process_func: Callable[[int, Any], Call] | None


class Partition(Resident):
    def __init__(self, recipe: Recipe, stage: int) -> None:
        super().__init__(recipe.partition_fn(stage, recipe.chunk, recipe.stages))
        if not isinstance(self.module, nn.Module):
            raise sw.ConfigError(f"partition_fn returned a {type(self.module).__name__}. Return a module.")
        self.recipe, self.stage = recipe, stage
        self.topology = topology_of(self.module)
        if self.topology and len(self.topology.routes) != recipe.stages:
            raise sw.ConfigError(
                f"The model is cut into {len(self.topology.routes)} partitions, but the engine has {recipe.stages} "
                "stages. Cut it by partition_fn's third argument."
            )
        self.results: dict[int, list[Any]] = {}
        self.optimizer: torch.optim.Optimizer | None = None

    def forward(self, received: Any, ending: tuple[int, int, Any] | None = None) -> Any:
        """The last stage gets the microbatch's number, their count and the labels."""
        self.vary_draws()
        if not self.topology:
            result = self._call(*_arguments(received))
        else:
            route = self.topology.routes[self.stage]
            given = [_here(value) for value in received] if self.stage else _values(received)
            values = self.topology.defaults | dict(zip(route.arrives, given, strict=False))
            if len(given) > len(route.arrives) or values.keys() < set(route.arrives):
                raise sw.ConfigError(f"The batch has {len(given)} values. Give the traced ones: {[*route.arrives]}.")
            result = route.run(lambda *args: self._call(list(args), {}), values)
        return result if ending is None else self._finish(result, *ending)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if process := self.recipe.data_process_func:
            args, kwargs = process(self.stage, (args, kwargs) if not self.stage else kwargs or args)
        return self.module(*args, **kwargs)

    def _finish(self, output: Any, microbatch: int, count: int, labels: Any) -> Tensor:
        criterion, metric = self.recipe.criterion, self.recipe.metric
        if criterion is None:
            loss, self.results[microbatch] = output, _values(map_leaves(_on_cpu, output))
        else:
            loss, figure = criterion(output, labels), metric and metric(output, labels)
            self.results[microbatch] = [loss.item(), figure.item() if isinstance(figure, Tensor) else figure]
        if not torch.is_grad_enabled():
            return torch.zeros(())
        tensors = [leaf for leaf in leaves(loss) if isinstance(leaf, Tensor)]
        if not tensors or any(tensor.numel() != 1 for tensor in tensors):
            raise sw.ConfigError(
                f"Training needs a scalar, but got the shapes {[list(tensor.shape) for tensor in tensors]}. "
                "Give a criterion that returns one, or pass forward_only=True."
            )
        return torch.stack([weighted(tensor, count) for tensor in tensors]).sum()


Layers = Any
"""A rank's partitions, in a `ModuleDict`."""


def results(layers: Layers, _: Any) -> list[list[Any]]:
    """Each microbatch's, from the rank of the last stage."""
    last = list(layers.values())[-1]
    found, last.results = last.results, {}
    return [found[microbatch] for microbatch in sorted(found)]


def tensors(gradients: bool, layers: Layers, _: Any) -> dict[int, list[Any]]:
    return {
        layer.stage: [_on_cpu(own.grad if gradients else own) for own in layer.module.parameters()]
        for layer in layers.values()
    }


def make_optimizer(make: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer], layers: Layers, _: Any) -> None:
    parameters = list(layers.parameters())
    next(iter(layers.values())).optimizer = make(parameters) if parameters else None


def step(layers: Layers, _: Any) -> None:
    if optimizer := next(iter(layers.values())).optimizer:
        optimizer.step()
        optimizer.zero_grad()


def _arguments(value: Any) -> Call:
    """Dicts hold keywords, also within a tuple or list."""
    items = value if isinstance(value, tuple | list) else [value]
    kwargs = {name: own for item in items if isinstance(item, Mapping) for name, own in item.items()}
    return [item for item in items if not isinstance(item, Mapping)], kwargs


def _values(value: Any) -> list[Any]:
    args, kwargs = _arguments(value)
    return [*args, *kwargs.values()]


def _here(value: Any) -> Any:
    """An earlier partition may have read a tensor's device, to make others on."""
    return torch.device("cuda") if isinstance(value, torch.device) and value.type == "cuda" else value


def _on_cpu(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
