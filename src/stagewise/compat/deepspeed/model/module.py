"""A list of layers, of which each process builds, registers and runs its own stage's."""

import bisect
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn

from stagewise.compat.deepspeed.accelerator import get_local_rank, own_device, set_random_seed
from stagewise.compat.deepspeed.distributed.grid import PipelineParallelGrid
from stagewise.compat.deepspeed.distributed.topology import PipeDataParallelTopology, ProcessTopology
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.model.partition import partition, trainable_elements
from stagewise.compat.deepspeed.model.specs import LayerSpec, TiedLayerSpec


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Not the reentrant kind, which loses the gradients of a group whose inputs need none."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


class Tie(NamedTuple):
    """An attribute of a tied module."""

    key: str
    attribute: str
    stages: list[int]
    whole_at: list[int]
    """The positions of the layers that are the module itself, with no `forward_fn`."""


class PipelineModule(nn.Module):
    """Subclasses in the wild rely on DeepSpeed's underscored names, so those are kept too."""

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = checkpoint,
        checkpointable_layers: list[str] | None = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        if checkpointable_layers is not None and not isinstance(checkpointable_layers, list):
            raise ConfigAssertionError(f"checkpointable_layers is {checkpointable_layers!r}. Give a list of names.")
        self.loss_fn, self.dynamic_shape = loss_fn, dynamic_shape
        self.seed_layers, self.seed_fn, self.base_seed, self.micro_offset = seed_layers, seed_fn, base_seed, 0
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.activation_checkpoint_func, self.checkpointable_layers = activation_checkpoint_func, checkpointable_layers
        self._topo = _topology(num_stages, topology)
        self._grid = grid = PipelineParallelGrid(self._topo)
        self.world_group, self.world_size = dist.group.WORLD, grid.world_size
        self.global_rank, self.local_rank = grid.global_rank, get_local_rank()
        self.num_stages, self.stage_id = grid.stages.size, grid.stage_id
        self._layer_specs = list(layers)
        self._partition_layers(method=partition_method)
        self._warn_of_sharing()
        self.tied_modules = nn.ModuleDict()
        self.forward_funcs = [self._built(position) for position in range(self._local_start, self._local_stop)]
        self.to(own_device())
        self._synchronize_tied_weights()

    def forward(self, forward_input: Any) -> Any:
        self.micro_offset += 1
        value, count = forward_input, len(self.forward_funcs)
        interval = self.activation_checkpoint_interval if torch.is_grad_enabled() else 0
        size = interval or count or 1
        for start in range(0, count, size):
            layers = self.forward_funcs[start : start + size]
            run = functools.partial(self._run, layers, self._local_start + start, self.micro_offset)
            value = self._recomputed(run, value) if interval and self._is_checkpointable(layers) else run(value)
        return value

    def topology(self) -> ProcessTopology:
        return self._topo

    def mpu(self) -> PipelineParallelGrid:
        return self._grid

    def partitions(self) -> list[int]:
        return self.parts

    def num_pipeline_stages(self) -> int:
        return self.num_stages

    def stage_owner(self, layer_idx: int) -> int:
        if layer_idx not in range(len(self._layer_specs)):
            raise ConfigAssertionError(f"There is no layer {layer_idx}. Give a position in the list of layers.")
        return bisect.bisect_right(self.parts, layer_idx) - 1

    def set_checkpoint_interval(self, interval: int) -> None:
        self.activation_checkpoint_interval = interval

    def get_additional_losses(self) -> Mapping[str, Tensor] | None:
        """A subclass may return figures of the latest microbatch, whose means the engine reports."""
        return None

    def own_modules(self) -> dict[int, nn.Module]:
        """This stage's layers that are modules, by their position in the whole list."""
        layers = enumerate(self.forward_funcs, self._local_start)
        return {position: layer for position, layer in layers if isinstance(layer, nn.Module)}

    def other_parameters(self) -> set[nn.Parameter]:
        """Those of the layers that were given as modules, and that only other stages run."""
        given = nn.ModuleList(layer for layer in self._layer_specs if isinstance(layer, nn.Module))
        return {*given.parameters()} - {*self.parameters()}

    def ties(self) -> list[Tie]:
        """The same in every process."""
        uses: dict[str, dict[int, TiedLayerSpec]] = {}
        for position, layer in enumerate(self._layer_specs):
            if isinstance(layer, TiedLayerSpec):
                uses.setdefault(layer.key, {})[position] = layer
        return [
            Tie(key, attribute, sorted(set(map(self.stage_owner, at))), [i for i in at if at[i].forward_fn is None])
            for key, at in uses.items()
            for attribute in at[min(at)].tied_weight_attr
        ]

    def tied_weight(self, tie: Tie) -> Tensor:
        return attrgetter(tie.attribute)(self.tied_modules[tie.key])

    def _partition_layers(self, method: str = "uniform") -> None:
        self.parts = partition(self._layer_specs, self.num_stages, method, self._count_layer_params)
        self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])

    def _set_bounds(self, start: int, stop: int) -> None:
        self._local_start, self._local_stop = start, stop

    def _count_layer_params(self) -> list[int]:
        return list(map(trainable_elements, self._layer_specs))

    def _warn_of_sharing(self) -> None:
        stages: dict[Tensor, int] = {}
        for position, layer in enumerate(self._layer_specs):
            own, stage = layer.parameters() if isinstance(layer, nn.Module) else (), self.stage_owner(position)
            if any([stages.setdefault(p, stage) != stage for p in own if p.requires_grad]):  # noqa: C419
                message = f"Layer {position} shares a parameter with an earlier stage, and each will train its own copy"
                warnings.warn(f"{message}, as in DeepSpeed. Use TiedLayerSpec to keep them equal.", stacklevel=3)

    def _built(self, position: int) -> Callable[[Any], Any]:
        layer = self._layer_specs[position]
        self._seed(self.base_seed + position)
        if isinstance(layer, PipelineModule):
            raise NotCoveredError(f"Layer {position} is a PipelineModule. Put its layers into this one's list.")
        if isinstance(layer, TiedLayerSpec):
            if layer.key not in self.tied_modules:
                self.tied_modules[layer.key] = layer.build()
            module = self.tied_modules[layer.key]
            return module if layer.forward_fn is None else functools.partial(layer.forward_fn, module)
        if isinstance(layer, LayerSpec):
            layer = layer.build()
        if isinstance(layer, nn.Module):
            self.add_module(str(position), layer)
        return layer

    def _synchronize_tied_weights(self) -> None:
        for tie in (tie for tie in self.ties() if self.stage_id in tie.stages):
            first, *others = map(self._grid.stage_to_global, tie.stages)
            weight = self.tied_weight(tie).detach()
            message = weight.to(own_device()).contiguous()
            if self.global_rank == first:
                for other in others:
                    dist.send(message, other)
            else:
                dist.recv(message, first)
                weight.copy_(message)

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or set_random_seed)(seed)

    def _run(self, layers: Sequence[Callable[[Any], Any]], start: int, calls: int, value: Any) -> Any:
        for position, layer in enumerate(layers, start):
            self._seed(self.base_seed * (calls + 1) + position)
            value = layer(value)
        return value

    def _recomputed(self, run: Callable[[Any], Any], value: Any) -> Any:
        """A checkpoint function finds tensors only among its own arguments."""
        if isinstance(value, tuple):
            return self.activation_checkpoint_func(lambda *items: run(items), *value)
        return self.activation_checkpoint_func(run, value)

    def _is_checkpointable(self, funcs: Sequence[Any]) -> bool:
        if self.checkpointable_layers is not None:
            return all(type(layer).__name__ in self.checkpointable_layers for layer in funcs)
        return any(True for layer in funcs if isinstance(layer, nn.Module) for _ in layer.parameters())


def _topology(stages: int | None, topology: ProcessTopology | None) -> ProcessTopology:
    if stages is None and topology is None:
        raise ConfigRuntimeError("PipelineModule does not know how many stages there are. Give num_stages or topology.")
    if not dist.is_initialized():
        raise ConfigAssertionError("There is no process group yet. Call deepspeed.init_distributed() first.")
    if topology is not None:
        return topology
    if stages is None or stages < 1 or dist.get_world_size() % stages:
        raise ConfigRuntimeError(
            f"num_stages={stages} does not divide the job's {dist.get_world_size()} processes. Start a multiple of "
            "num_stages, with stagewise launch or torchrun."
        )
    return PipeDataParallelTopology(stages, dist.get_world_size() // stages)
