"""A schedule is data: each rank's actions in order.

Every schedule keeps one invariant, which `Schedule` checks. Each stage lives on one rank. For every microbatch it
runs one F, and then either one BW, or one B and one W. No ranks wait for each other in a circle. A schedule says
nothing about transfers, because lowering finds a safe order of them for any valid schedule.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stagewise.errors import ConfigError, listing, unknown
from stagewise.plan.actions import KINDS, Action, Orders, chain, ranks_of
from stagewise.plan.named.lines import line, one_f_one_b
from stagewise.plan.pictures import Pictured
from stagewise.plan.pictures.contents import counted, stream_fact, title, unit_time_step
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.programs.streams import ASYNCHRONOUS, Stream
from stagewise.plan.programs.timeline import makespan, simulate
from stagewise.plan.search import peaks
from stagewise.plan.stored import Stored


@dataclass
class Schedule(Stored, Pictured):
    """Each rank's actions in order, checked to be complete and free of deadlock.

    Pass a schedule to `sw.Pipeline(schedule=...)`. `sw.make_schedule` builds the well-known ones. `print` draws its
    timeline, and `repr` lists its actions, with `1B0` for stage 1's `B` of microbatch 0.

    Args:
        orders: For each rank, its `(kind, stage, microbatch)` actions in the order in which it runs them. The kind is
            "F" (forward), "B" (input gradient), "W" (weight gradient) or "BW" (both gradients). Stages and
            microbatches count from 0. Every stage runs every microbatch as F and then BW, or as F, B and W.
        asynchronous: The name of an asynchronous schedule, such as "pipedream". The orders must then be those of
            1F1B, and they show one batch going through an empty pipeline.

    Attributes:
        orders: The actions, as named tuples with `kind`, `stage` and `microbatch`.
        ranks: The number of pipeline ranks.
        stages: The number of stages.
        microbatches: The number of microbatches.
        placement: The rank of each stage.

    Raises:
        ConfigError: An entry is not an action, a rank has no actions, work is missing or repeated, a stage is on
            several ranks, the orders would deadlock, or `asynchronous` is unknown or does not suit the orders.

    Example:
        >>> sw.Schedule([[("F", 0, 0), ("BW", 0, 0)], [("F", 1, 0), ("B", 1, 0), ("W", 1, 0)]])
        rank 0  0F0 0BW0
        rank 1  1F0 1B0 1W0
    """

    _kind = "schedule"
    orders: list[list[Action]]
    asynchronous: str = field(default="", metadata={"since_version": 2})

    def __init__(self, orders: Iterable[Iterable[tuple[str, int, int]]], asynchronous: str = "") -> None:
        self.asynchronous = asynchronous
        self.orders = [[_as_action(entry) for entry in order] for order in orders]
        if not self.orders or not all(self.orders):
            raise ConfigError("A schedule needs at least one rank, and at least one action on every rank.")
        self.ranks = len(self.orders)
        self.stages = 1 + max(action.stage for order in self.orders for action in order)
        self.microbatches = 1 + max(action.microbatch for order in self.orders for action in order)
        faults = list(work_faults(self.orders, self.stages, self.microbatches))
        rank_counts = Counter(stage for order in self.orders for stage in {action.stage for action in order})
        if spread := [stage for stage, count in rank_counts.items() if count > 1]:
            faults.append(f"puts stage {listing(spread)} on several ranks")
        if faults:
            raise ConfigError(f"The schedule {' and '.join(faults)}.")
        ranks = ranks_of(self.orders)
        self.placement = tuple(ranks[stage, 0] for stage in range(self.stages))
        if asynchronous and asynchronous not in ASYNCHRONOUS:
            raise ConfigError(unknown("asynchronous schedule", asynchronous[:60], ASYNCHRONOUS))
        if asynchronous and self.orders != one_f_one_b(line(self.ranks), self.microbatches):
            raise ConfigError(f"{asynchronous} has the orders of 1f1b, and no others.")
        simulate(self.orders, chain(self.stages), lambda action: 1.0)  # This raises if the orders deadlock.

    def _sheet(self) -> Sheet:
        return schedule_sheet(self)

    def __hash__(self) -> int:
        return hash(tuple(map(tuple, self.orders)))

    def __repr__(self) -> str:
        return "\n".join(f"rank {rank}  {' '.join(map(repr, order))}" for rank, order in enumerate(self.orders))


def schedule_sheet(schedule: Schedule, name: str = "A schedule") -> Sheet:
    """Describe a schedule as it runs if F, B and W each take one unit of time on a rank."""
    ranks = schedule.ranks
    step = unit_time_step(schedule.orders, chain(schedule.stages), schedule.stages)
    peak = max(peaks(schedule.orders, [ranks / schedule.stages] * schedule.stages))
    facts = [
        f"With F = B = W = 1 on a rank, a step takes {step.seconds:g} and is {step.idle:.0%} idle.",
        f"At the peak, a rank holds the activations of {counted(round(peak, 2), 'microbatch')}.",
    ]
    if schedule.asynchronous:
        stream = Stream.of(schedule.asynchronous, ranks, schedule.microbatches, None)
        window = stream.window(ranks, ranks + schedule.microbatches)
        time = makespan(simulate(window, chain(ranks), lambda a: {"F": 1, "BW": 2}.get(a.kind, 0), window=True))
        idle = 1 - 3 * schedule.microbatches / time
        facts += [stream_fact(stream), f"When batches follow each other, a step takes {time:g} and is {idle:.0%} idle."]
    return Sheet(title(name, ranks, schedule.microbatches), facts, {"": step})


def _as_action(entry: object) -> Action:
    match entry:
        case (str(kind), int(stage), int(microbatch)) if kind in KINDS and stage >= 0 and microbatch >= 0:
            return Action(kind, stage, microbatch)
    raise ConfigError(f"{entry!r} is not an action. Give (kind, stage, microbatch), with a kind from {KINDS}.")


def work_faults(orders: Orders, stages: int, microbatches: int) -> Iterator[str]:
    """Describe the work that the orders miss or repeat, in phrases that complete "The schedule ..."."""
    counts = Counter(action for order in orders for action in order)
    if stages * microbatches > len(counts) + 10_000:  # Too much is missing to list it.
        yield f"has only {len(counts)} actions for {stages} stages and {microbatches} microbatches"
        return
    expected: Counter[Action] = Counter()
    for stage in range(stages):
        for microbatch in range(microbatches):
            split = ("B", stage, microbatch) in counts or ("W", stage, microbatch) in counts
            expected.update(Action(kind, stage, microbatch) for kind in (("F", "B", "W") if split else ("F", "BW")))
    if missing := expected - counts:
        yield f"misses {listing(missing)}"
    if repeated := counts - expected:
        yield f"repeats the work of {listing(repeated)}"
