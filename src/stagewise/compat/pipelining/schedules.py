"""The schedule classes. Each names one of Stagewise's schedules, and keeps the original's rules for its arguments."""

from collections.abc import Sequence
from typing import Any

import stagewise as sw
from stagewise.compat.pipelining.base import Kind, Loss, Schedule
from stagewise.compat.pipelining.stage import Stage


def _check_one_for_each_stage(name: str, count: int, stage: Stage) -> None:
    stages = stage.num_stages
    if count < stages:
        raise sw.ConfigError(f"{name} got {count} microbatches for {stages} stages. Give at least {stages}.")


def _check_rounds(name: str, count: int, stage: Stage) -> None:
    rounds = max(1, count // stage.group_size)
    if count % rounds:
        raise sw.ConfigError(
            f"{name} cannot divide {count} microbatches into {rounds} equal rounds. "
            f"Give a multiple of the {stage.group_size} processes."
        )


class PipelineScheduleSingle(Schedule):
    """The base of the schedules with one stage in each process. `Schedule` describes the arguments after `stage`."""

    def __init__(self, stage: Stage, *args: Any, **kwargs: Any) -> None:
        self._stage = stage
        super().__init__([stage], *args, **kwargs)


class PipelineScheduleMulti(Schedule):
    """The base of the schedules with several stages in each process. `Schedule` describes the arguments.

    `backward_requires_autograd` and `defer_pp_recv` tune the original's runtime, and have no effect here.
    """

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
    """Runs all forwards, and then all backwards."""

    _stagewise_kind = Kind("gpipe")


class _ScheduleForwardOnly(ScheduleGPipe):
    """Runs no backward, even in `step`. Programs import it from the original under this private name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_backward = False


class Schedule1F1B(PipelineScheduleSingle):
    """Alternates one forward with one backward, once the pipeline is full."""

    _stagewise_kind = Kind("1f1b", check_microbatches=_check_one_for_each_stage)


class ScheduleLoopedBFS(PipelineScheduleMulti):
    """Runs all microbatches through one of a process's stages before it turns to the next."""

    _stagewise_kind = Kind("breadth_first", loops=True)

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
    """Runs 1F1B on stages that are dealt out to the processes in a loop."""

    _stagewise_kind = Kind("interleaved", loops=True, check_microbatches=_check_rounds)


class ScheduleInterleavedZeroBubble(PipelineScheduleMulti):
    """Runs interleaved 1F1B, and defers weight gradients to fill the bubbles."""

    _stagewise_kind = Kind("interleaved_zb", loops=True, check_microbatches=_check_rounds)


class ScheduleZBVZeroBubble(PipelineScheduleMulti):
    """Runs a zero-bubble schedule on two stages in each process, which are placed in a V."""

    _stagewise_kind = Kind("zb_v")


class ScheduleDualPipeV(PipelineScheduleMulti):
    """Runs DualPipeV on two stages in each process, which are placed in a V."""

    _stagewise_kind = Kind("dualpipe_v", check_microbatches=_check_one_for_each_stage)


def get_schedule_class(schedule_name: str) -> type[Schedule]:
    """Return the schedule class for a name such as "1F1B". The name lacks the leading `Schedule`, and ignores case."""
    bases = PipelineScheduleSingle, PipelineScheduleMulti
    built_in = [kind for base in bases for kind in (base, *base.__subclasses__()) if kind.__module__ == __name__]
    classes = {kind.__name__.removeprefix("Schedule"): kind for kind in built_in}
    for name, kind in classes.items():
        if name.lower() == schedule_name.lower():
            return kind
    raise sw.ConfigError(f"There is no schedule {schedule_name!r}. Choose from: {', '.join(classes)}.")
