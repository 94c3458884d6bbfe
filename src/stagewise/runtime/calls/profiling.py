"""Measure real training steps, and then put everything back as it was."""

from collections.abc import Callable

from stagewise.parallel import gradients
from stagewise.plan.step import Memory, Span, Step
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes, update
from stagewise.runtime.steps.backup import Backup
from stagewise.runtime.surveying.measure import clock
from stagewise.runtime.tracking.attributes import stores_of
from stagewise.runtime.tracking.meter import Meter, bytes_in
from stagewise.values import mutable

_TIMED = 3  # steps, of which the middle one counts


def profile(part: RankState, prepare: Callable[[], StepInputs]) -> Step:
    """One step warms up, some are timed, and a last one, which counting slows down, shows the memory."""
    context, step_inputs = (
        part.context,
        prepare(),
    )  # planning, and the first pass under a plan, may move what is to be put back
    attributes = mutable.Watch(stores_of(part.front.root.modules()))
    passes.run(part, step_inputs, keep_buffers=False)
    attributes.revert()
    parameters = part.param_placement.parameters

    def step(spans: list[Span] | None = None) -> int:
        step_inputs = prepare()
        step_inputs.spans = spans
        found = passes.run(part, step_inputs, keep_buffers=False).gradients
        size = bytes_in(found)
        while part.optimization and found:
            name, gradient = found.popitem()
            parameters[name].grad = gradient
            del gradient
        if part.optimization:
            update.step(part, scheduling=False)
        return size

    def timed() -> list[list[Span]]:
        context.all_gather_pp("profile", lambda: None)
        spans: list[Span] = []
        start = clock(context.device)
        step(spans)
        end = clock(context.device)
        own = [Span(action, first - start, last - start) for action, first, last in spans], end - start
        ranks = context.all_gather_pp("profile", lambda: own)
        drained = max((actions[-1].end for actions, _ in ranks if actions), default=0.0)
        return [[*actions, Span(None, min(drained, end), end)] for actions, end in ranks]

    backup = context.run_on_all("profile", lambda: Backup(part, weights=True, gradients=False))
    try:
        gradients.take(parameters)
        step()
        steps = sorted((timed() for _ in range(_TIMED)), key=lambda spans: max(own[-1].end for own in spans))
        with Meter(context.device) as meter:
            found = step()
        state = bytes_in(list(part.optimization.optimizer.state.values())) if part.optimization else 0
        weights, passing = (
            bytes_in([part.tensors[name] for name in part.param_placement.held]),
            meter.peak + part.grad_pool.bytes,
        )
        found = min(max(found, part.grad_pool.bytes), passing)
        memory = context.all_gather_pp("profile", lambda: Memory(weights, found, state, passing - found))
    finally:
        backup.restore()
    return context.broadcast("profile", lambda: Step(steps[_TIMED // 2], memory))
