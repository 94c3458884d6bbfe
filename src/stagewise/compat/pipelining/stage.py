"""The stage classes, which pair a module with its position in the pipeline."""

from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

import stagewise as sw
from stagewise.compat.overrides import Guard
from stagewise.compat.pipelining import originals
from stagewise.compat.pipelining.info import PipeInfo


class Stage:
    """The base of all stages. The module's results go to the next stage as positional arguments."""

    pipe_info: PipeInfo | None = None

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
        self.submod = submodule
        self.stage_index = stage_index
        self.num_stages = num_stages
        self.device = device if isinstance(device, torch.device) else torch.device(device)
        self.group = group
        self.group_rank = dist.get_rank(group)
        self.group_size = dist.get_world_size(group)
        if self.group_size > num_stages:
            raise RuntimeError(
                f"The group has {self.group_size} processes, but there are only {num_stages} stages. "
                "Cut the model into more stages, or give a smaller group."
            )
        self._stagewise_runners: dict[Any, Any] = {}
        """The `Runner`s are kept here, because a program may make a new schedule for every batch."""
        STAGE_GUARD.fix(self)

    @property
    def is_first(self) -> bool:
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        return self.stage_index == self.num_stages - 1


STAGE_GUARD = Guard(Stage, originals.STAGE_UNUSED, originals.STAGE_FIXED)


class PipelineStage(Stage):
    """A stage whose module the program has built by hand.

    Shapes may change with every microbatch, so the example inputs, outputs and gradients are ignored, as is `get_mesh`.
    """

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


class TracedStage(Stage):
    """A stage of a `Pipe`.

    If a later stage needs a model input, the program passes it to `step` either in the first stage's process, or as a
    keyword in the later stage's process.
    """

    def __init__(
        self,
        stage_module: nn.Module,
        stage_index: int,
        pipe_info: PipeInfo,
        device: torch.device | str | int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.pipe_info = pipe_info
        super().__init__(stage_module, stage_index, pipe_info.num_stages, device, group)
        if not any(parameter.is_meta for parameter in stage_module.parameters()):
            stage_module.to(self.device)
        for module in stage_module.modules():
            if isinstance(module, fx.GraphModule):
                _retarget(module, self.device)


build_stage = TracedStage
"""This builds a stage as `Pipe.build_stage` does, from a stage module that the program may have wrapped, as in DDP."""


def _retarget(module: fx.GraphModule, device: torch.device) -> None:
    """Replace every device in the graph by `device`. Export writes the example's device into the operations."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda argument: device if isinstance(argument, torch.device) else argument
        )
    module.recompile()
