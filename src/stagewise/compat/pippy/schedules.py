"""PiPPy's schedules, which sum the microbatches' gradients."""

from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.pipelining.base import Kind, Loss, Schedule
from stagewise.compat.pipelining.stage import Stage


def _check_multiple(name: str, count: int, stage: Stage) -> None:
    if count % stage.group_size:
        raise sw.ConfigError(f"{name} got {count} microbatches. Give a multiple of {stage.group_size} ranks.")


def _chunk_specs(stage: Stage) -> tuple[Any, Any]:
    """Return how to cut the positional arguments and the keywords, which is the way that was in force in tracing."""
    return stage.pipe_info.chunk_specs if stage.pipe_info else (None, None)


class PipelineScheduleSingle(Schedule):
    """The base of the schedules with one stage in each process."""

    def __init__(
        self, stage: Stage, n_microbatches: int, loss_fn: Loss | None = None, output_merge_spec: Any = None
    ) -> None:
        self._stage = stage
        super().__init__([stage], n_microbatches, loss_fn, *_chunk_specs(stage), output_merge_spec, scale_grads=False)


class PipelineScheduleMulti(Schedule):
    """The base of the schedules with at least two stages in each process."""

    def __init__(
        self, stages: Sequence[Stage], n_microbatches: int, loss_fn: Loss | None = None, output_merge_spec: Any = None
    ) -> None:
        if len(stages) < 2:
            raise sw.ConfigError(
                f"{type(self).__name__} got {len(stages)} stages here. Give at least 2, or use Schedule1F1B."
            )
        super().__init__(
            stages, n_microbatches, loss_fn, *_chunk_specs(stages[0]), output_merge_spec, scale_grads=False
        )


class ScheduleGPipe(PipelineScheduleSingle):
    """Runs all forwards, and then all backwards."""

    _stagewise_kind = Kind("gpipe")


class Schedule1F1B(PipelineScheduleSingle):
    """Alternates one forward with one backward, once the pipeline is full."""

    _stagewise_kind = Kind("1f1b")


class ScheduleLoopedBFS(PipelineScheduleMulti):
    """Runs all microbatches through one of a process's stages before it turns to the next."""

    _stagewise_kind = Kind("breadth_first", loops=True)


class ScheduleInterleaved1F1B(PipelineScheduleMulti):
    """Runs 1F1B on stages that are dealt out to the processes in a loop."""

    _stagewise_kind = Kind("interleaved", loops=True, check_microbatches=_check_multiple)
