"""The adapter for PiPPy's API of mid-2024. It is a thin layer over the adapter for `torch.distributed.pipelining`."""

from stagewise.compat.paths import mirror
from stagewise.compat.pipelining import Pipe, SplitPoint, annotate_split_points, microbatch, pipe_split
from stagewise.compat.pippy import schedules, stages
from stagewise.compat.pippy.policies import split_into_equal_size, split_on_size_threshold
from stagewise.compat.pippy.schedules import Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B, ScheduleLoopedBFS
from stagewise.compat.pippy.stages import ManualPipelineStage
from stagewise.compat.pippy.tracing import ArgsChunkSpec, KwargsChunkSpec, pipeline

__all__ = [
    "ArgsChunkSpec",
    "KwargsChunkSpec",
    "ManualPipelineStage",
    "Pipe",
    "PipelineStage",
    "Schedule1F1B",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleLoopedBFS",
    "SplitPoint",
    "annotate_split_points",
    "pipe_split",
    "pipeline",
    "split_into_equal_size",
    "split_on_size_threshold",
]

_TRACING = "ArgsChunkSpec", "KwargsChunkSpec", "Pipe", "SplitPoint", "annotate_split_points", "pipe_split", "pipeline"
_CHUNKS = "TensorChunkSpec", "merge_chunks", "split_args_kwargs_into_chunks", "sum_reducer"

mirror(
    __name__,
    {
        "IR": {name: globals()[name] for name in _TRACING},
        "ModelSplit": [split_into_equal_size, split_on_size_threshold],
        "PipelineSchedule": [
            schedules.PipelineScheduleMulti,
            schedules.PipelineScheduleSingle,
            Schedule1F1B,
            ScheduleGPipe,
            ScheduleInterleaved1F1B,
            ScheduleLoopedBFS,
        ],
        "PipelineStage": [ManualPipelineStage, stages.PipelineStage],
        "microbatch": {name: getattr(microbatch, name) for name in _CHUNKS},
    },
    native="Use stagewise.Pipeline(model); see docs/compat.md.",
)
# `mirror` has just bound this name to the module `pippy.PipelineStage`, but programs expect the class.
PipelineStage = stages.PipelineStage
