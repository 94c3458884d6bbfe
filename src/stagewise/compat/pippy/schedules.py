"""PiPPy's schedules, which sum the microbatches' gradients."""

from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.pipelining.base import Loss, Schedule
from stagewise.compat.pipelining.stage import Stage, TracedStage


class _Summing(Schedule):
    def __init__(self, stages: Sequence[Stage], n_microbatches: int, loss_fn: Loss | None, merge_spec: Any) -> None:
        args, kwargs = stages[0].pipe_info.inputs.chunk_specs if isinstance(stages[0], TracedStage) else (None, None)
        super().__init__(stages, n_microbatches, loss_fn, args, kwargs, merge_spec, scale_grads=False)


class PipelineScheduleSingle(_Summing):
    def __init__(
        self, stage: Stage, n_microbatches: int, loss_fn: Loss | None = None, output_merge_spec: Any = None
    ) -> None:
        super().__init__([stage], n_microbatches, loss_fn, output_merge_spec)


class PipelineScheduleMulti(_Summing):
    _loops = True

    def __init__(
        self, stages: Sequence[Stage], n_microbatches: int, loss_fn: Loss | None = None, output_merge_spec: Any = None
    ) -> None:
        if len(stages) < 2:
            raise sw.ConfigError(
                f"{type(self).__name__} got {len(stages)} stages here. Give at least 2, or use Schedule1F1B."
            )
        super().__init__(stages, n_microbatches, loss_fn, output_merge_spec)


class ScheduleGPipe(PipelineScheduleSingle):
    _name = "gpipe"


class Schedule1F1B(PipelineScheduleSingle):
    _name = "1f1b"


class ScheduleLoopedBFS(PipelineScheduleMulti):
    _name = "breadth_first"


class ScheduleInterleaved1F1B(PipelineScheduleMulti):
    _name = "interleaved"

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        if count % ranks:
            raise sw.ConfigError(f"ScheduleInterleaved1F1B got {count} microbatches. Give a multiple of {ranks} ranks.")
