"""`Pipe`, the result of tracing a model and cutting it into stages."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

import stagewise as sw
from stagewise.compat.overrides import Guard
from stagewise.compat.pipelining import originals, ties
from stagewise.compat.pipelining.info import PipeInfo
from stagewise.compat.pipelining.stage import TracedStage
from stagewise.compat.pipelining.tracing import Policy, SplitPoint, split_points, trace


class Pipe(nn.Module):
    """A traced model whose `split_gm` has one child for each stage.

    If several stages use a parameter, the first of them keeps the model's parameter, and each later one gets a copy.
    `replicated_params` lists such parameters, with their name in each stage.
    """

    def __init__(self, split_gm: fx.GraphModule, info: PipeInfo) -> None:
        super().__init__()
        self.split_gm = split_gm
        self.num_stages = info.num_stages
        self.__info = info
        ties.replicate(info.ties, list(split_gm.children()))
        places: dict[str, dict[str, str]] = {}
        for stage, stage_ties in enumerate(info.ties):
            for name, key in stage_ties.items():
                places.setdefault(key, {})[f"submod_{stage}"] = name
        self.replicated_params = list(places.values())
        _GUARD.fix(self)

    @staticmethod
    def from_tracing(
        mod: nn.Module,
        example_args: tuple[Any, ...],
        example_kwargs: dict[str, Any] | None = None,
        split_policy: Policy | None = None,
    ) -> "Pipe":
        """Make a pipe as `pipeline` does without a `split_spec`."""
        return Pipe(*trace(mod, tuple(example_args), dict(example_kwargs or {}), split_policy))

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run all stages in this process. The result is a flat tuple, even of one output."""
        _GUARD.check(self)
        values = self.__info.bind(args, kwargs)
        with ties.LocalCopies(self.__info.ties, dict(enumerate(self.split_gm.children()))).retied():
            return self.split_gm(*[values.get(name) for name in self.__info.routes[0].arrives])

    def get_stage_module(self, stage_idx: int) -> nn.Module:
        if not 0 <= stage_idx < self.num_stages:
            raise sw.ConfigError(f"There is no stage {stage_idx}. Give a number from 0 to {self.num_stages - 1}.")
        return self.split_gm.get_submodule(f"submod_{stage_idx}")

    def info(self) -> PipeInfo:
        """Return what `build_stage` needs to know of the pipe. The result keeps no stage's weights alive."""
        _GUARD.check(self)
        return self.__info

    def build_stage(
        self, stage_index: int, device: torch.device | str, group: dist.ProcessGroup | None = None
    ) -> TracedStage:
        """Move one stage's module to `device`, and wrap it for a schedule that runs on the process group `group`."""
        return TracedStage(self.get_stage_module(stage_index), stage_index, self.info(), device, group)

    def print_readable(self) -> None:
        self.split_gm.print_readable()

    def __str__(self) -> str:
        return str(self.split_gm)

    def __repr__(self) -> str:
        return repr(self.split_gm)


_GUARD = Guard(Pipe, originals.PIPE_UNUSED, originals.PIPE_FIXED)


def pipeline(
    module: nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: dict[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
    split_policy: Policy | None = None,
) -> Pipe:
    """Export `module` with one example microbatch, and cut it into stages that use the module's parameters.

    A stage begins at each `pipe_split()` in the forward, and wherever `split_spec` or `split_policy` says. Empty
    stages are dropped. Tracing fixes the example's shapes and the module's train or eval mode.

    This raises `RuntimeError` if the model cannot be exported, and `sw.ConfigError` if it cannot be cut as asked.
    """
    with split_points(module, split_spec, split_policy):
        return Pipe.from_tracing(module, mb_args, mb_kwargs, split_policy)
