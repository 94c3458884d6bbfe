"""The adapter for `torch.distributed.pipelining`, on which PiPPy's adapter is built. See docs/compat.md.

`tracing` exports a model, and `partition` cuts the graph into the stage modules of a `Pipe`. A program wraps its
modules in the classes of `stage`, and hands those to a class of `schedules`. That class's `step`, in `base`, runs
them on an `sw.Pipeline` through `runner`.
"""

from stagewise.compat.paths import mirror
from stagewise.compat.pipelining.partition import CUT, pipe_split
from stagewise.compat.pipelining.pipe import Pipe, pipeline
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
from stagewise.compat.pipelining.tracing import SplitPoint, annotate_split_points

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
        "_IR": {
            "Pipe": Pipe,
            "SplitPoint": SplitPoint,
            "annotate_split_points": annotate_split_points,
            "aten_pipe_split_alias": CUT,
            "pipe_split": pipe_split,
            "pipeline": pipeline,
        },
        # These three are real files. Listing them makes them refuse the names that they do not cover.
        "microbatch": [],
        "schedules": [],
        "stage": [],
    },
    native="Use stagewise.Pipeline(model); see docs/compat.md.",
    original="torch.distributed.pipelining",
    sealed=["_IR", "microbatch", "schedules", "stage"],
)
