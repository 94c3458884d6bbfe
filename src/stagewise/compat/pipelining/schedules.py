"""The schedule classes. Each names one of Stagewise's schedules, and keeps the original's rules for its arguments."""

from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.pipelining.base import Loss, Schedule
from stagewise.compat.pipelining.stage import Stage


class PipelineScheduleSingle(Schedule):
    """For one stage in each process. Its other arguments are those of `Schedule`."""

    def __init__(self, stage: Stage, *args: Any, **kwargs: Any) -> None:
        super().__init__([stage], *args, **kwargs)


class PipelineScheduleMulti(Schedule):
    """For several stages in each process. The two last options tune the original's runtime, and do nothing here."""

    def __init__(
        self,
        stages: Sequence[Stage],
        *args: Any,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(stages, *args, **kwargs)


class ScheduleGPipe(PipelineScheduleSingle):
    _name = "gpipe"


class _ScheduleForwardOnly(ScheduleGPipe):
    step = Schedule.eval


class Schedule1F1B(PipelineScheduleSingle):
    _name = "1f1b"

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        _check_one_for_each_stage(self, count, stages)


class ScheduleLoopedBFS(PipelineScheduleMulti):
    _name, _loops = "breadth_first", True

    def __init__(
        self,
        stages: Sequence[Stage],
        n_microbatches: int,
        loss_fn: Loss | None = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        **options: bool,
    ) -> None:
        super().__init__(stages, n_microbatches, loss_fn, None, None, output_merge_spec, scale_grads, **options)


class ScheduleInterleaved1F1B(PipelineScheduleMulti):
    _name, _loops = "interleaved", True

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        _check_rounds(self, count, ranks)


class ScheduleInterleavedZeroBubble(PipelineScheduleMulti):
    _name, _loops = "interleaved_zb", True

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        _check_rounds(self, count, ranks)


class ScheduleZBVZeroBubble(PipelineScheduleMulti):
    _name = "zb_v"


class ScheduleDualPipeV(PipelineScheduleMulti):
    _name = "dualpipe_v"

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        _check_one_for_each_stage(self, count, stages)


def get_schedule_class(schedule_name: str) -> type[Schedule]:
    """The class whose name, less a leading `Schedule`, is that one in any case."""
    bases = PipelineScheduleSingle, PipelineScheduleMulti
    ours = [kind for base in bases for kind in (base, *base.__subclasses__()) if kind.__module__ == __name__]
    classes = {kind.__name__.removeprefix("Schedule"): kind for kind in ours}
    for name, kind in classes.items():
        if name.lower() == schedule_name.lower():
            return kind
    raise sw.ConfigError(f"There is no schedule {schedule_name!r}. Choose from: {', '.join(classes)}.")


def _check_one_for_each_stage(schedule: Schedule, count: int, stages: int) -> None:
    if count < stages:
        raise sw.ConfigError(
            f"{type(schedule).__name__} got {count} microbatches for {stages} stages. Give at least {stages}."
        )


def _check_rounds(schedule: Schedule, count: int, ranks: int) -> None:
    if count % (rounds := max(1, count // ranks)):
        raise sw.ConfigError(
            f"{type(schedule).__name__} cannot divide {count} microbatches into {rounds} equal rounds. "
            f"Give a multiple of the {ranks} processes."
        )
