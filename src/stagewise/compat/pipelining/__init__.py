"""The API of `torch.distributed.pipelining`, on Stagewise. PiPPy's adapter is built on it too."""

from stagewise.compat.paths import mirror
from stagewise.compat.pipelining.partition import CUT, pipe_split
from stagewise.compat.pipelining.pipe import Pipe
from stagewise.compat.pipelining.schedules import (
    Schedule1F1B,
    ScheduleDualPipeV,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    ScheduleLoopedBFS,
    ScheduleZBVZeroBubble,
)
from stagewise.compat.pipelining.schedules import _ScheduleForwardOnly as _ScheduleForwardOnly
from stagewise.compat.pipelining.stage import PipelineStage, build_stage
from stagewise.compat.pipelining.tracing import SplitPoint, annotate_split_points, pipeline

__all__ = [
    "Pipe",
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "SplitPoint",
    "annotate_split_points",
    "build_stage",
    "pipe_split",
    "pipeline",
]

mirror(
    __name__,
    {
        "_IR": {each.__name__: each for each in (Pipe, SplitPoint, annotate_split_points, pipeline)}
        | {"pipe_split": pipe_split, "aten_pipe_split_alias": CUT},
        "microbatch": [],
        "schedules": [],
        "stage": [],
    },
    native="Use stagewise.Pipeline(model); see docs/compat.md.",
    original="torch.distributed.pipelining",
)
