"""Measure real training steps, and then put everything back as it was."""

from collections.abc import Callable

from stagewise.parallel import gradients
from stagewise.plan.step import Memory, Span, Step
from stagewise.runtime import passes, update
from stagewise.runtime.attributes import stores_of
from stagewise.runtime.backup import Backup
from stagewise.runtime.measure import clock
from stagewise.runtime.meter import Meter, bytes_in
from stagewise.runtime.part import Part
from stagewise.runtime.work import Work
from stagewise.values import mutable

_TIMED = 3  # steps, of which the middle one counts


def profile(part: Part, prepare: Callable[[], Work]) -> Step:
    """One step warms up, some are timed, and a last one, which counting slows down, shows the memory."""
    team, work = part.team, prepare()  # planning, and the first pass under a plan, may move what is to be put back
    attributes = mutable.Watch(stores_of(part.front.root.modules()))
    passes.run(part, work, keep_buffers=False)
    attributes.revert()
    parameters = part.holdings.parameters

    def step(spans: list[Span] | None = None) -> int:
        work = prepare()
        work.spans = spans
        found = passes.run(part, work, keep_buffers=False).gradients
        size = bytes_in(found)
        while part.optimization and found:
            name, gradient = found.popitem()
            parameters[name].grad = gradient
            del gradient
        if part.optimization:
            update.step(part, scheduling=False)
        return size

    def timed() -> list[list[Span]]:
        team.share("profile", lambda: None)
        spans: list[Span] = []
        start = clock(team.device)
        step(spans)
        end = clock(team.device)
        own = [Span(action, first - start, last - start) for action, first, last in spans], end - start
        ranks = team.share("profile", lambda: own)
        drained = max((actions[-1].end for actions, _ in ranks if actions), default=0.0)
        return [[*actions, Span(None, min(drained, end), end)] for actions, end in ranks]

    backup = team.agree("profile", lambda: Backup(part, weights=True, gradients=False))
    try:
        gradients.take(parameters)
        step()
        steps = sorted((timed() for _ in range(_TIMED)), key=lambda spans: max(own[-1].end for own in spans))
        with Meter(team.device) as meter:
            found = step()
        state = bytes_in(list(part.optimization.optimizer.state.values())) if part.optimization else 0
        weights, passing = bytes_in([part.tensors[name] for name in part.holdings.held]), meter.peak + part.spares.bytes
        found = min(max(found, part.spares.bytes), passing)
        memory = team.share("profile", lambda: Memory(weights, found, state, passing - found))
    finally:
        backup.restore()
    return team.lead("profile", lambda: Step(steps[_TIMED // 2], memory))
