"""The work of computing a loss, with each microbatch's weight found among those of all replicas."""

import dataclasses

from stagewise.runtime import counting, passes, weighing
from stagewise.runtime.intake import Portion
from stagewise.runtime.part import Part
from stagewise.runtime.work import Goal, Work


def weighed(part: Part, portion: Portion, goal: Goal, rule: weighing.Rule, by_rows: bool = False) -> Work:
    team, loss_weight, microbatches = part.team, None if by_rows else part.options.loss_weight, portion.microbatches
    work = Work(goal, microbatches, [1.0] * len(microbatches), part.draws(), portion.counts, team.replica)

    def own() -> list[weighing.Size]:
        return weighing.sizes(rule, microbatches, loss_weight)

    if loss_weight is None and team.replicas == 1:
        sizes = own()
    else:  # it may fail, on one worker or all
        found = team.everyone("weighing microbatches", own)
        sizes = [size for replica in range(team.replicas) for size in found[team.number(0, replica, 0)]]
    work.size = sum(size.rows if size.counted is None else size.counted for size in sizes)
    if loss_weight is None and rule.over == "counted":
        return _counted(part, work, [size.rows for size in sizes])
    return _with(work, weighing.weights(rule, sizes, loss_weight is not None))


def _with(work: Work, weights: list[float]) -> Work:
    own = weights[work.first : work.first + len(work.microbatches)]
    return dataclasses.replace(work, weights=own, all_weights=weights)


def _counted(part: Part, work: Work, rows: list[int]) -> Work:
    own: counting.Counts = {}
    if part.options.compile:
        part.remark("compile", ["a loss whose labels are counted runs the model eagerly. Give loss_weight=."])

    def count(stage: int, microbatch: int) -> counting.Counter:
        own[stage, microbatch] = []
        return counting.Counter(own[stage, microbatch])

    def rescale(stage: int, microbatch: int) -> counting.Rescaler:
        earlier = sum(len(counts[before, microbatch]) for before in range(stage))
        return counting.Rescaler(counting.factors(totals[earlier:], weights[microbatch]))

    passes.run(part, dataclasses.replace(work, goal="loss", around=count), keep_buffers=False)
    found = part.team.everyone("counting labels", lambda: own)
    counts = {key: sizes for counted in found for key, sizes in counted.items()}
    weights, totals = counting.balance(counts, rows)
    return dataclasses.replace(_with(work, weights), around=rescale)
