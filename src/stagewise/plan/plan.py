"""A plan: partition, placement, schedule and recomputation for one model on one set of ranks."""

import bisect
import functools
import itertools
from dataclasses import dataclass

from stagewise.plan.actions import Action, Edge
from stagewise.plan.check import check
from stagewise.plan.named import RECIPES
from stagewise.plan.program import Program, lower
from stagewise.plan.schedule import Schedule
from stagewise.plan.timeline import makespan, simulate
from stagewise.plan.units import Cost, Unit, Value, parameters, total

# What the engine itself spends, as measured roughly on a CPU. They only tip close choices.
ACTION_SECONDS = 40e-6
TRANSFER_SECONDS = 60e-6

_UNMEASURED = Cost(1e-3, 1e-3, 1e-3, 2e-3)


@dataclass(frozen=True)
class Plan:
    """What was chosen and why. Print it to see."""

    units: tuple[Unit, ...]
    split: tuple[int, ...]
    """How many units each stage has."""
    placement: tuple[int, ...]
    """The rank of each stage."""
    schedule: str | Schedule
    microbatches: int
    recompute: str
    tuned: Schedule | None = None
    """An order fitted to the measured costs. It replaces `schedule` for batches with as many microbatches."""
    reason: str = ""
    remarks: tuple[str, ...] = ()

    @functools.cached_property
    def stages(self) -> list[range]:
        """Each stage's units, by position."""
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.split, initial=0))))

    @functools.cached_property
    def unit_stages(self) -> dict[str, int]:
        """The stage of each unit, by name."""
        return {self.units[position].name: stage for stage, own in enumerate(self.stages) for position in own}

    @functools.cached_property
    def unit_ranks(self) -> dict[str, int]:
        """The rank of each unit, by name."""
        return {name: self.placement[stage] for name, stage in self.unit_stages.items()}

    @functools.cached_property
    def crossings(self) -> dict[Edge, tuple[Value, ...]]:
        """The values that go from each stage to each other."""
        starts = [stage.start for stage in self.stages]
        found: dict[Edge, dict[Value, None]] = {}
        for stage, positions in enumerate(self.stages):
            for value in (value for position in positions for value in self.units[position].reads):
                if value.source < positions.start:
                    found.setdefault((bisect.bisect(starts, value.source) - 1, stage), {})[value] = None
        return {edge: tuple(values) for edge, values in sorted(found.items())}

    @functools.cached_property
    def users(self) -> dict[str, tuple[int, ...]]:
        """The stages that use each parameter and buffer."""
        found: dict[str, dict[int, None]] = {}
        for stage, positions in enumerate(self.stages):
            for name in (name for position in positions for name in self.units[position].tensors):
                found.setdefault(name, {})[stage] = None
        return {name: tuple(stages) for name, stages in found.items()}

    @functools.cached_property
    def _costs(self) -> list[Cost]:
        return [total(self.units[position].cost or _UNMEASURED for position in stage) for stage in self.stages]

    def recomputes(self, microbatch: int, microbatches: int) -> bool:
        return self.recompute == "always" or (self.recompute == "except_last" and microbatch < microbatches - 1)

    def orders(self, microbatches: int, backward: bool = True) -> list[list[Action]]:
        """Each rank's actions for a batch that was cut into that many microbatches."""
        if not backward:
            orders = RECIPES["gpipe"].order(self.placement, microbatches)
            return [[action for action in order if action.kind == "F"] for order in orders]
        if self.tuned and self.tuned.microbatches == microbatches:
            return self.tuned.orders
        if isinstance(self.schedule, Schedule):
            return [[action for action in order if action.microbatch < microbatches] for order in self.schedule.orders]
        return RECIPES[self.schedule].order(self.placement, microbatches)

    def programs(self, microbatches: int, backward: bool = True) -> list[Program]:
        """Each rank's program, checked."""
        edges = list(self.crossings)
        programs = lower(self.orders(microbatches, backward), edges, self._seconds)
        check(programs, edges, len(self.split), microbatches, backward)
        return programs

    def step_seconds(self) -> float:
        """The simulated time of one step's forward and backward."""
        orders = self.orders(self.microbatches)
        return makespan(simulate(orders, list(self.crossings), self._seconds, TRANSFER_SECONDS))

    def stage_costs(self) -> list[Cost]:
        """As the engine would see them, for the search."""
        return [
            Cost(*(self._seconds(Action(kind, stage, 0)) for kind in Cost._fields)) for stage in range(len(self.split))
        ]

    def _seconds(self, action: Action) -> float:
        cost = self._costs[action.stage]
        again = action.kind[0] == "B" and self.recomputes(action.microbatch, self.microbatches)
        return getattr(cost, action.kind) + (cost.F if again else 0.0) + ACTION_SECONDS

    def __repr__(self) -> str:
        name = "own schedule" if isinstance(self.schedule, Schedule) else self.schedule
        name += ", reordered to fit the costs," if self.tuned else ""
        measured = all(unit.cost for unit in self.units)
        rows = [("stage", "rank", "units", "parameters", "ms/microbatch" if measured else "")]
        for stage, positions in enumerate(self.stages):
            units, cost = self.units[positions.start : positions.stop], self._costs[stage]
            span = units[0].name if len(units) == 1 else f"{units[0].name} .. {units[-1].name}"
            time = f"{1e3 * (cost.F + cost.BW):.2f}" if measured else ""
            rows.append((str(stage), str(self.placement[stage]), span, f"{parameters(units):,}", time))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        head = f"{name} on {max(self.placement) + 1} ranks, {self.microbatches} microbatches"
        return "\n".join([f"{head}, recompute {self.recompute}", *table, self.reason, *self.remarks]).rstrip()
