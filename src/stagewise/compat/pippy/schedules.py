"""PiPPy's schedules, which sum the microbatches' gradients."""

from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.pipelining.base import Loss, Schedule
from stagewise.compat.pipelining.stage import Stage, TracedStage


class _PippySchedule(Schedule):
    """A schedule that sums gradients, and cuts the arguments in the way that was in force during tracing."""

    def __init__(self, stages: Sequence[Stage], n_microbatches: int, loss_fn: Loss | None, merge_spec: Any) -> None:
        args_spec = kwargs_spec = None
        if isinstance(stages[0], TracedStage):
            args_spec, kwargs_spec = stages[0].pipe_info.inputs.chunk_specs
        super().__init__(stages, n_microbatches, loss_fn, args_spec, kwargs_spec, merge_spec, scale_grads=False)


class PipelineScheduleSingle(_PippySchedule):
    """The base of the schedules with one stage in each process."""

    def __init__(
        self, stage: Stage, n_microbatches: int, loss_fn: Loss | None = None, output_merge_spec: Any = None
    ) -> None:
        super().__init__([stage], n_microbatches, loss_fn, output_merge_spec)


class PipelineScheduleMulti(_PippySchedule):
    """The base of the schedules with at least two stages in each process."""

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
    """Runs all forwards, and then all backwards."""

    _name = "gpipe"


class Schedule1F1B(PipelineScheduleSingle):
    """Alternates one forward with one backward, once the pipeline is full."""

    _name = "1f1b"


class ScheduleLoopedBFS(PipelineScheduleMulti):
    """Runs all microbatches through one of a process's stages before it turns to the next."""

    _name = "breadth_first"


class ScheduleInterleaved1F1B(PipelineScheduleMulti):
    """Runs 1F1B on stages that are dealt out to the processes in a loop."""

    _name = "interleaved"

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        if count % ranks:
            raise sw.ConfigError(f"ScheduleInterleaved1F1B got {count} microbatches. Give a multiple of {ranks} ranks.")
