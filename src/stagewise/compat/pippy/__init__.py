"""The adapter for PiPPy's API of mid-2024. It is a thin layer over the adapter for `torch.distributed.pipelining`."""

from stagewise.compat.paths import mirror
from stagewise.compat.pipelining import SplitPoint, annotate_split_points, microbatch, pipe_split
from stagewise.compat.pippy import schedules, stages
from stagewise.compat.pippy.policies import split_by_graph, split_into_equal_size, split_on_size_threshold
from stagewise.compat.pippy.schedules import Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B, ScheduleLoopedBFS
from stagewise.compat.pippy.tracing import ArgsChunkSpec, KwargsChunkSpec, Pipe, pipeline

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
    "split_by_graph",
    "split_into_equal_size",
    "split_on_size_threshold",
]

_TRACING = "ArgsChunkSpec", "KwargsChunkSpec", "Pipe", "SplitPoint", "annotate_split_points", "pipe_split", "pipeline"
_CHUNKS = "TensorChunkSpec", "_debug_mask_minibatches", "merge_chunks", "split_args_kwargs_into_chunks", "sum_reducer"

mirror(
    __name__,
    {
        "IR": {name: globals()[name] for name in _TRACING},
        "_IR": {name: globals()[name] for name in _TRACING},
        "ManualPipelineStage": [stages.ManualPipelineStage],
        "ModelSplit": [split_by_graph, split_into_equal_size, split_on_size_threshold],
        "PipelineSchedule": [
            schedules.PipelineScheduleMulti,
            schedules.PipelineScheduleSingle,
            Schedule1F1B,
            ScheduleGPipe,
            ScheduleInterleaved1F1B,
            ScheduleLoopedBFS,
        ],
        "PipelineStage": [stages.ManualPipelineStage, stages.PipelineStage],
        "_PipelineStage": [stages.PipelineStage],
        "microbatch": {name: getattr(microbatch, name) for name in _CHUNKS},
    },
    native="Use stagewise.Pipeline(model); see docs/compat.md.",
    sealed=["IR", "_IR", "ModelSplit", "PipelineSchedule", "_PipelineStage", "microbatch"],
)
# `mirror` has just bound these names to modules, but programs expect the classes.
ManualPipelineStage = stages.ManualPipelineStage
PipelineStage = stages.PipelineStage
