"""`pipe.profile`: measure real training steps, and then put everything back as it was."""

import functools

from stagewise.batch.arguments import Batch
from stagewise.model.state import gradients
from stagewise.plan.parts import joined_spans
from stagewise.plan.profile import Profile
from stagewise.plan.step import Memory, Span, Step
from stagewise.runtime.calls.decisions import CallSpec
from stagewise.runtime.calls.runner import BatchRunner
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.model_state.rollback import Backup
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes, update
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.steps.passes import Outcome, Replan
from stagewise.runtime.steps.weighing import Weighing
from stagewise.runtime.tracking.meter import Meter, bytes_in
from stagewise.utils.accelerator import clock

_TIMED = 3  # steps, of which the median counts


def profile(rank: RankState, runner: BatchRunner, batch: Batch) -> Profile:
    """Return the plan with a measured step. All workers must call this."""
    measured = runner.run(CallSpec("profile", "gradients"), batch, functools.partial(_measure, rank, runner.weighing))
    return Profile(rank.partition.chosen, measured)


def _measure(rank: RankState, weighing: Weighing, local_batch: LocalBatch, first: StepInputs) -> Step | Replan:
    """Warm up with one step, time a few, and count memory in a last one, since counting slows it down."""
    context, optimization, placement = rank.context, rank.training.optimization, rank.model.param_placement
    # The first pass may ask for tensors to be moved, after which a backup would be of no use.
    if isinstance(result := passes.attempt(rank, first, commit_state=False), Replan):
        return result
    del result
    replans: list[Replan] = []

    def step(spans: list[Span] | None = None) -> int:
        """Run a training step, and return the bytes of its gradients."""
        result: StepInputs | Outcome | Replan = weighing.step_inputs(local_batch, "gradients")
        if isinstance(result, StepInputs):
            result.spans = spans
            result = passes.attempt(rank, result, commit_state=False)
        if not isinstance(result, Outcome):
            replans.append(result)
            return 0
        size = bytes_in(result.gradients)
        if optimization:
            for name in list(result.gradients):
                gradients.accumulate(placement.local[name], result.gradients.pop(name))
            update.step(rank, scheduling=False)
        return size

    def timed_step() -> list[list[Span]]:
        """Return each rank's spans, of which the last is the update's."""
        context.all_gather_pp("profile", lambda: None)
        spans: list[Span] = []
        start = clock(context.device)
        step(spans)
        duration = clock(context.device) - start
        if len(rank.plan.stages) > len(rank.partition.chosen.stages):
            spans = joined_spans(rank.partition.chosen, spans)
        from_start = [Span(action, begin - start, end - start) for action, begin, end in spans]
        ranks = context.all_gather_pp("profile", lambda: (from_start, duration))
        drained = max((actions[-1].end for actions, _ in ranks if actions), default=0.0)
        return [[*actions, Span(None, min(drained, end), end)] for actions, end in ranks]

    backup = context.run_on_all("profile", lambda: Backup(rank.model, optimization, copy_gradients=False))
    try:
        gradients.pop_all(placement.local)
        step()
        steps = sorted((timed_step() for _ in range(_TIMED)), key=lambda ranks: max(spans[-1].end for spans in ranks))
        with Meter(context.device) as meter:
            gradient_bytes = step()
        state_bytes = bytes_in(list(optimization.state().values()), context.device) if optimization else 0
        weight_bytes = bytes_in(placement.stored(), context.device)
        pooled = rank.partition.grad_pool.bytes
        gradient_bytes = min(max(gradient_bytes, pooled), meter.peak + pooled)
        used = Memory(weight_bytes, gradient_bytes, state_bytes, meter.peak + pooled - gradient_bytes)
        memory = context.all_gather_pp("profile", lambda: used)
    finally:
        backup.restore()
    if replans:
        return replans[0]
    return context.broadcast("profile", lambda: Step(steps[_TIMED // 2], memory))
