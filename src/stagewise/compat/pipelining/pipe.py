"""`Pipe`, the result of tracing a model and cutting it into stages."""

from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

import stagewise as sw
from stagewise.compat.pipelining import partition, ties
from stagewise.compat.pipelining.inputs import Inputs
from stagewise.compat.pipelining.stage import PipeInfo, TracedStage


class Pipe(nn.Module):
    """A traced model whose `split_gm` has one child for each stage.

    If several stages use a parameter, the first of them keeps the model's parameter, and each later one gets a copy.
    `replicated_params` lists such parameters, with their name in each stage.
    """

    def __init__(self, split_gm: fx.GraphModule, routes: list[partition.Route], inputs: Inputs) -> None:
        super().__init__()
        self.split_gm = split_gm
        self.num_stages = len(routes)
        modules = dict(enumerate(split_gm.children()))
        self._info = PipeInfo(routes, inputs, partition.ties(split_gm))
        for tie in self._info.ties:
            ties.replicate(tie, modules)
        self.replicated_params = [{f"submod_{stage}": name for stage, name in tie} for tie in self._info.ties]

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run all stages in this process. The result is a flat tuple, even of one output."""
        values = self._info.inputs.bind(args, kwargs)
        with ties.LocalCopies(self._info.ties, dict(enumerate(self.split_gm.children()))).retied():
            return self.split_gm(*[values.get(name) for name in self._info.routes[0].arrives])

    def get_stage_module(self, stage_idx: int) -> nn.Module:
        if not 0 <= stage_idx < self.num_stages:
            raise sw.ConfigError(f"There is no stage {stage_idx}. Give a number from 0 to {self.num_stages - 1}.")
        return self.split_gm.get_submodule(f"submod_{stage_idx}")

    def info(self) -> PipeInfo:
        """Return what `build_stage` needs to know of the pipe. The result keeps no stage's weights alive."""
        return self._info

    def build_stage(
        self, stage_index: int, device: torch.device | str, group: dist.ProcessGroup | None = None
    ) -> TracedStage:
        """Move one stage's module to `device`, and wrap it for a schedule that runs on the process group `group`."""
        return TracedStage(self.get_stage_module(stage_index), stage_index, self._info, device, group)

    def print_readable(self) -> None:
        self.split_gm.print_readable()

    def __str__(self) -> str:
        return str(self.split_gm)

    def __repr__(self) -> str:
        return repr(self.split_gm)
