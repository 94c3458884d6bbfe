"""PiPPy's stage classes, whose names and arguments differ from those of `torch.distributed.pipelining`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stagewise.compat.pipelining import Pipe
from stagewise.compat.pipelining.stage import Stage, TracedStage


class PipelineStage(TracedStage):
    """One stage of a traced `Pipe`."""

    def __init__(
        self, pipe: Pipe, stage_index: int, device: torch.device | str | int, group: dist.ProcessGroup | None = None
    ) -> None:
        super().__init__(pipe.get_stage_module(stage_index), stage_index, pipe.info(), device, group)


class ManualPipelineStage(Stage):
    """A stage whose module the program has built by hand. The module is moved to `device`.

    Shapes may change with every microbatch, so the examples `input_args` and `output_args` are ignored.
    """

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str | int,
        num_microbatches: int,
        input_args: Any,
        output_args: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(submodule.to(device), stage_index, num_stages, device, group)
        self.chunks = num_microbatches
