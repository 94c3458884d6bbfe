"""A schedule is data: each rank's actions in order.

The invariant, for whoever adds one: every stage lives on one rank and runs, for every microbatch,
one F and then either one BW, or one B and one W; and no rank waits in a circle. `Schedule` checks all
of that. Transfers are no concern here: lowering finds a safe order for any valid schedule.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stagewise.errors import ConfigError, listing, unknown
from stagewise.plan.actions import KINDS, Action, Orders, chain, placement_of
from stagewise.plan.grid import SECOND
from stagewise.plan.named.lines import line, one_f_one_b
from stagewise.plan.pictures import Pictured
from stagewise.plan.pictures.contents import of_schedule
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.programs.streams import ASYNCHRONOUS
from stagewise.plan.programs.timeline import simulate
from stagewise.plan.stored import Stored


@dataclass
class Schedule(Stored, Pictured):
    """Each rank's `(kind, stage, microbatch)` actions in order, checked to be complete and free of deadlock."""

    _kind, _newest = "schedule", 2
    orders: list[list[Action]]
    asynchronous: str = field(default="", metadata=SECOND)
    """The name of an asynchronous schedule, whose orders show one batch going through an empty pipeline."""

    def __init__(self, orders: Iterable[Iterable[tuple[str, int, int]]], asynchronous: str = "") -> None:
        self.asynchronous = asynchronous
        self.orders = [[_action(entry) for entry in order] for order in orders]
        if not self.orders or not all(self.orders):
            raise ConfigError("A schedule needs at least one rank, and at least one action on every rank.")
        self.ranks = len(self.orders)
        self.stages = 1 + max(action.stage for order in self.orders for action in order)
        self.microbatches = 1 + max(action.microbatch for order in self.orders for action in order)
        if faults := [*gaps(self.orders, self.stages, self.microbatches), *_spread(self.orders)]:
            raise ConfigError(f"The schedule {' and '.join(faults)}.")
        self.placement = placement_of(self.orders)
        if asynchronous and asynchronous not in ASYNCHRONOUS:
            raise ConfigError(unknown("asynchronous schedule", asynchronous[:60], ASYNCHRONOUS))
        if asynchronous and self.orders != one_f_one_b(line(self.ranks), self.microbatches):
            raise ConfigError(f"{asynchronous} has the orders of 1f1b, and no others.")
        simulate(self.orders, chain(self.stages), lambda action: 1.0)

    def _sheet(self) -> Sheet:
        return of_schedule(self)

    def __hash__(self) -> int:
        return hash(tuple(map(tuple, self.orders)))

    def __repr__(self) -> str:
        return "\n".join(f"rank {rank}  {' '.join(map(repr, order))}" for rank, order in enumerate(self.orders))


def _action(entry: object) -> Action:
    match entry:
        case (str(kind), int(stage), int(microbatch)) if kind in KINDS and stage >= 0 and microbatch >= 0:
            return Action(kind, stage, microbatch)
    raise ConfigError(f"{entry!r} is not an action. Give (kind, stage, microbatch), with a kind from {KINDS}.")


def gaps(orders: Orders, stages: int, microbatches: int) -> Iterator[str]:
    """The work that is not done exactly once."""
    counts = Counter(action for order in orders for action in order)
    if stages * microbatches > len(counts) + 10_000:  # too much to list
        yield f"has only {len(counts)} actions for {stages} stages and {microbatches} microbatches"
        return
    wanted: Counter[Action] = Counter()
    for stage in range(stages):
        for microbatch in range(microbatches):
            split = ("B", stage, microbatch) in counts or ("W", stage, microbatch) in counts
            wanted.update(Action(kind, stage, microbatch) for kind in (("F", "B", "W") if split else ("F", "BW")))
    if missing := wanted - counts:
        yield f"misses {listing(missing)}"
    if repeated := counts - wanted:
        yield f"repeats the work of {listing(repeated)}"


def _spread(orders: Orders) -> Iterator[str]:
    homes = Counter(stage for order in orders for stage in {action.stage for action in order})
    if spread := [stage for stage, ranks in homes.items() if ranks > 1]:
        yield f"puts stage {listing(spread)} on several ranks"
