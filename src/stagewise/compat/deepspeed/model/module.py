"""DeepSpeed's `PipelineModule`: a list of layers, of which each process builds and runs only its stage's."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stagewise.compat.ambient import seed_generators
from stagewise.compat.deepspeed.accelerator import get_local_rank, local_device
from stagewise.compat.deepspeed.distributed.grid import PipelineParallelGrid
from stagewise.compat.deepspeed.distributed.topology import PipeDataParallelTopology, ProcessTopology
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.guards import MODULE_FIXED, MODULE_UNUSED
from stagewise.compat.deepspeed.model.checkpointing import checkpoint, unwrapped
from stagewise.compat.deepspeed.model.partition import partition, positions_of_type, trainable_elements
from stagewise.compat.deepspeed.model.specs import LayerSpec, TiedLayerSpec
from stagewise.compat.deepspeed.model.ties import ties_of, warn_of_untied_sharing
from stagewise.compat.overrides import Guard

logger = logging.getLogger(__name__)


class PipelineModule(nn.Module):
    """One process's stage of a list of layers. All processes must construct it together, from the same list.

    Existing subclasses override and read DeepSpeed's underscored names, such as `_partition_layers` and `_topo`, so
    those are kept too.

    Args:
        layers: Modules, functions and `LayerSpec`s. Each layer gets the previous one's result.
        num_stages: The depth of the pipeline. The job's further processes become data-parallel replicas.
        topology: The grid of processes, in place of `num_stages`.
        loss_fn: A function `(output, labels) -> loss`. Without one, the last layer's output is the loss.
        seed_layers: Whether to call `seed_fn` before building and before running each layer.
        seed_fn: A function of a seed. The default seeds Python, NumPy and torch.
        base_seed: The number from which the layers' seeds derive.
        partition_method: "parameters", "uniform" or "type:REGEX".
        activation_checkpoint_interval: How many layers to recompute together in backward, or 0 for no recomputation.
        activation_checkpoint_func: A function with the signature of `torch.utils.checkpoint.checkpoint`.
        checkpointable_layers: The names of the classes that may be recomputed. By default, any group of layers with
            parameters is recomputed.
        dynamic_shape: This has no effect, since shapes may always change between microbatches.
    """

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
        self.loss_fn = loss_fn
        self.dynamic_shape = dynamic_shape
        self.seed_layers = seed_layers
        self.seed_fn = seed_fn
        self.base_seed = base_seed
        self.micro_offset = 0
        """The number of forwards so far, from which each one's seeds derive."""
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers

        self._topo = _resolve_topology(num_stages, topology)
        self._grid = grid = PipelineParallelGrid(self._topo)
        self.world_group = dist.group.WORLD
        self.world_size = grid.world_size
        self.global_rank = grid.global_rank
        self.local_rank = get_local_rank()
        self.num_stages = grid.pp.size
        self.stage_id = grid.stage_id

        self._layer_specs = list(layers)
        self._num_layers = len(self._layer_specs)
        self._partition_layers(method=partition_method)
        warn_of_untied_sharing(self)
        self.tied_modules = nn.ModuleDict()
        self.forward_funcs: list[Callable[[Any], Any]] = []
        MODULE_GUARD.check(self)
        self._build()
        self.to(local_device())
        self._synchronize_tied_weights()

    def forward(self, forward_input: Any) -> Any:
        """Run this stage's layers on one microbatch."""
        self.micro_offset += 1
        interval = self.activation_checkpoint_interval
        if not interval:
            return self.__run(self.forward_funcs, self._local_start, self.micro_offset, forward_input)
        value = forward_input
        for start in range(0, len(self.forward_funcs), interval):
            layers = self.forward_funcs[start : start + interval]
            run = functools.partial(self.__run, layers, self._local_start + start, self.micro_offset)
            # A checkpoint function finds tensors only among its direct arguments.
            items = value if isinstance(value, tuple) else (value,)
            value = self.activation_checkpoint_func(run, *items) if self._is_checkpointable(layers) else run(*items)
        return value

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile each of this stage's layers by itself, with the arguments of `torch.compile`."""
        for module in self.tied_modules.values():  # A `forward_fn` may call it, and the pipeline must know.
            module.compile(*args, **kwargs)
        for index, layer in enumerate(self.forward_funcs):
            if isinstance(layer, nn.Module):
                layer.compile(*args, **kwargs)
            else:
                self.forward_funcs[index] = torch.compile(layer, *args, **kwargs)

    def topology(self) -> ProcessTopology:
        return self._topo

    def mpu(self) -> PipelineParallelGrid:
        return self._grid

    def partitions(self) -> list[int]:
        """Return the position of each stage's first layer, and then the number of layers."""
        return self.parts

    def num_pipeline_stages(self) -> int:
        return self._topo.get_dim("pipe")

    def stage_owner(self, layer_idx: int) -> int:
        """Return the stage that has the layer at `layer_idx`."""
        if layer_idx not in range(self._num_layers):
            raise ConfigAssertionError(f"There is no layer {layer_idx}. Give a position in the list of layers.")
        return bisect.bisect_right(self.parts, layer_idx) - 1

    def set_checkpoint_interval(self, interval: int) -> None:
        self.activation_checkpoint_interval = interval

    def get_additional_losses(self) -> Mapping[str, Tensor] | None:
        """Override this to return named values of the latest microbatch. The engine reports their means."""
        return None

    def _partition_layers(self, method: str = "uniform") -> None:
        self.parts = partition(
            method, self._num_layers, self.num_stages, self._count_layer_params, self._find_layer_type
        )
        logger.info("The partition method %r gives the stage boundaries %s.", method, self.parts)
        self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])

    def _set_bounds(self, start: int, stop: int) -> None:
        self._local_start = start
        self._local_stop = stop

    def _count_layer_params(self) -> list[int]:
        return list(map(trainable_elements, self._layer_specs))

    def _find_layer_type(self, layername: str) -> list[int]:
        return positions_of_type(self._layer_specs, layername)

    def _build(self) -> None:
        for position in range(self._local_start, self._local_stop):
            self.forward_funcs.append(self.__make_layer(position))

    def _synchronize_tied_weights(self) -> None:
        """Copy each tied weight from the first stage that has it to the later ones."""
        for tie in ties_of(self):
            if self.stage_id not in tie.stages:
                continue
            source, *destinations = map(self._grid.stage_to_global, tie.stages)
            weight = tie.weight(self).detach()
            message = weight.to(local_device()).contiguous()
            if self.global_rank == source:
                for destination in destinations:
                    dist.send(message, destination)
            else:
                dist.recv(message, source)
                weight.copy_(message)

    def _is_checkpointable(self, funcs: Sequence[Any]) -> bool:
        if self.checkpointable_layers is not None:
            return all(type(layer).__name__ in self.checkpointable_layers for layer in funcs)
        return any(isinstance(layer, nn.Module) and list(layer.parameters()) for layer in funcs)

    def __make_layer(self, position: int) -> Callable[[Any], Any]:
        """Build the layer at `position` if it is a spec, register it if it is a module, and return what to call."""
        layer = self._layer_specs[position]
        self.__seed(self.base_seed + position)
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

    def __seed(self, seed: int) -> None:
        if self.seed_layers:
            seed_fn = self.seed_fn or seed_generators
            seed_fn(seed)

    def __run(self, layers: Sequence[Callable[[Any], Any]], start: int, micro_offset: int, *items: Any) -> Any:
        """Run consecutive layers. `micro_offset` is an argument, so that recomputation gets the forward's seeds."""
        value = unwrapped(items)
        for position, layer in enumerate(layers, start):
            self.__seed(self.base_seed * (micro_offset + 1) + position)
            value = layer(value)
        return value


MODULE_GUARD = Guard(PipelineModule, MODULE_UNUSED, MODULE_FIXED)


def _resolve_topology(stages: int | None, topology: ProcessTopology | None) -> ProcessTopology:
    """Return `topology`, or else one with `stages` stages and as many replicas as the job has room for."""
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
