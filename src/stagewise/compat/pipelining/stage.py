"""A stage: a module, its position, and how it is called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import fx, nn

import stagewise as sw
from stagewise.compat.pipelining.inputs import Inputs
from stagewise.compat.pipelining.partition import Route
from stagewise.compat.pipelining.ties import Tie


class Stage:
    ties: Sequence[Tie] = ()

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str | int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not 0 <= stage_index < num_stages:
            raise sw.ConfigError(f"There is no stage {stage_index}. Give a number from 0 to {num_stages - 1}.")
        self.submod, self.stage_index, self.num_stages = submodule, stage_index, num_stages
        self.device, self.group = torch.device(device), group
        self.group_rank, self.group_size = dist.get_rank(group), dist.get_world_size(group)
        if self.group_size > num_stages:
            raise RuntimeError(
                f"The group has {self.group_size} processes, but there are only {num_stages} stages. "
                "Cut the model into more stages, or give a smaller group."
            )
        self.is_first, self.is_last = stage_index == 0, stage_index == num_stages - 1
        self.has_trained = False
        self.runners: dict[Any, Any] = {}
        """Kept with the stage, because a program may make a new schedule for every batch."""

    def run(self, module: nn.Module, received: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The next stage's arguments; or at the last stage, the output. `kwargs` come from this process's `step`."""
        result = module(*received, **kwargs)
        return result if self.is_last else tuple(result) if type(result) in (tuple, list) else (result,)


class PipelineStage(Stage):
    """A stage made by hand. Shapes may change with every microbatch, so the examples are not needed."""

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str | int,
        input_args: Any = None,
        output_args: Any = None,
        output_grads: Any = None,
        input_grads: Any = None,
        group: dist.ProcessGroup | None = None,
        dw_builder: Any = None,
        get_mesh: Any = None,
    ) -> None:
        if dw_builder is not None:
            raise sw.ConfigError("dw_builder is not covered. Leave it out: Stagewise puts weight gradients off itself.")
        super().__init__(submodule, stage_index, num_stages, device, group)


class PipeInfo(NamedTuple):
    routes: list[Route]
    inputs: Inputs
    ties: list[Tie]

    @property
    def num_stages(self) -> int:
        return len(self.routes)


class TracedStage(Stage):
    """An input that a later stage needs comes from the first stage's `step`, or as a keyword from its own."""

    def __init__(
        self,
        stage_module: nn.Module,
        stage_index: int,
        pipe_info: PipeInfo,
        device: torch.device | str | int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(stage_module, stage_index, pipe_info.num_stages, device, group)
        self.pipe_info, self.ties = pipe_info, pipe_info.ties
        if not any(parameter.is_meta for parameter in stage_module.parameters()):
            stage_module.to(self.device)
        for module in stage_module.modules():
            if isinstance(module, fx.GraphModule):
                _retarget(module, self.device)

    def run(self, module: nn.Module, received: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        route, inputs = self.pipe_info.routes[self.stage_index], self.pipe_info.inputs
        given = inputs.bind(received if self.is_first else (), kwargs)
        values = dict.fromkeys(route.arrives) if self.is_first else dict(zip(route.arrives, received, strict=True))
        values |= given
        inputs.check({name: values[name] for name in (*given, *route.takes)})
        return route.run(module, values)


def build_stage(
    stage_module: nn.Module,
    stage_index: int,
    pipe_info: PipeInfo,
    device: torch.device | str | int,
    group: dist.ProcessGroup | None = None,
) -> TracedStage:
    """As `Pipe.build_stage`, for a stage's module that has been wrapped."""
    return TracedStage(stage_module, stage_index, pipe_info, device, group)


def _retarget(module: fx.GraphModule, device: torch.device) -> None:
    """Export writes the device that it saw into the operations."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda argument: device if isinstance(argument, torch.device) else argument
        )
    module.recompile()
