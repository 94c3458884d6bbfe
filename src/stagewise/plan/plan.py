"""A plan: partition, placement, schedule and recomputation for one model on one set of ranks."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace

from stagewise.plan.actions import Action, Edge, Orders
from stagewise.plan.costs.forecast import Forecast
from stagewise.plan.costs.machine import Machine
from stagewise.plan.costs.tensor_parallel import one_slice
from stagewise.plan.grid import SECOND, Grid, owners
from stagewise.plan.named import NAMED
from stagewise.plan.pictures import Pictured
from stagewise.plan.pictures.contents import of_plan
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.programs.check import check
from stagewise.plan.programs.lowering import Program, lower
from stagewise.plan.programs.streams import ASYNCHRONOUS, Stream
from stagewise.plan.schedule import Schedule
from stagewise.plan.step import Step
from stagewise.plan.stored import Stored
from stagewise.plan.stored.faults import faults
from stagewise.plan.units import Unit, Value, tensors_of


@dataclass(frozen=True, repr=False)
class Plan(Stored, Pictured):
    """What was chosen and why. Print it to see."""

    _kind, _newest = "plan", 2
    units: tuple[Unit, ...]
    split: tuple[int, ...]
    """How many units each stage has."""
    placement: tuple[int, ...]
    """The rank of each stage. That of a spread stage is its home, which updates its weights."""
    schedule: str | Schedule
    microbatches: int
    recompute: tuple[str, ...]
    """For each stage: "never", "always", "except_last" or "offload"."""
    tuned: Orders | None = None
    """Orders fitted to the costs, for batches of `microbatches`. They may spread a stage's microbatches over ranks."""
    machine: Machine | None = None
    """None until the units' costs are known."""
    reason: str = ""
    remarks: tuple[str, ...] = ()
    grid: Grid = field(default=Grid(), metadata=SECOND)
    update_every: int | None = field(default=None, metadata=SECOND)
    """For an asynchronous schedule, in place of its usual number of microbatches."""

    def __post_init__(self) -> None:
        if self.tuned is not None:  # so that equal orders compare equal, whatever sequences they came in
            object.__setattr__(self, "tuned", tuple(map(tuple, self.tuned)))

    @property
    def ranks(self) -> int:
        return max(self.placement) + 1

    @functools.cached_property
    def stream(self) -> Stream | None:
        """None under a synchronous schedule."""
        if not isinstance(self.schedule, str) or self.schedule not in ASYNCHRONOUS:
            return None
        return Stream.of(self.schedule, self.ranks, self.microbatches, self.update_every)

    @functools.cached_property
    def predicted(self) -> Step | None:
        """A training step on a batch like the one planned with. None until that has been measured."""
        return self.forecast.step() if self.machine else None

    @functools.cached_property
    def forecast(self) -> Forecast:
        return Forecast(self)

    @functools.cached_property
    def stages(self) -> list[range]:
        """Each stage's units, by position."""
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.split, initial=0))))

    @functools.cached_property
    def stage_ranks(self) -> list[tuple[int, ...]]:
        """The ranks that run each stage, its home first."""
        found = [{home: None} for home in self.placement]
        for rank, order in enumerate(self.tuned or ()):
            for stage in {action.stage for action in order}:
                found[stage][rank] = None
        return list(map(tuple, found))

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
    def holders(self) -> dict[str, tuple[int, ...]]:
        """The ranks that need each parameter and buffer. The first updates it."""
        ranks = functools.cache(lambda stages: tuple({r: None for stage in stages for r in self.stage_ranks[stage]}))
        return {name: ranks(stages) for name, stages in self.users.items()}

    @functools.cached_property
    def slice_units(self) -> Sequence[Unit]:
        """The units with the sizes, costs and footprints that they have in one slice."""
        return one_slice(self.units, self.grid, self.machine)

    @functools.cached_property
    def owners(self) -> dict[str, int]:
        """The replica that owns each parameter. Frozen ones have an owner only if the weights are sharded."""
        sizes, every = tensors_of(self.slice_units), self.grid.shard == "parameters"
        owned = {name: size.bytes for name, size in sizes.items() if size.trained or (every and size.parameters)}
        return owners(owned, self.holders, self.grid.replicas)

    @property
    def holds_activations(self) -> bool:
        """Whether all forwards come before any backward, so that a loss can wait for the whole batch at no cost."""
        return self.schedule == "gpipe"

    def with_split(self, split: tuple[int, ...]) -> "Plan":
        return self._keeping([], replace(self, split=split))

    def with_recompute(self, ways: tuple[str, ...]) -> "Plan":
        return self._keeping(["holders", "owners"], replace(self, recompute=ways))

    def _keeping(self, cached: list[str], other: "Plan") -> "Plan":
        """The planner tries hundreds of plans, and need not work out for each what they have in common."""
        known = {name: vars(self)[name] for name in cached if name in vars(self)}
        vars(other).update(known, slice_units=self.slice_units)
        return other

    def recomputes(self, stage: int, microbatch: int, microbatches: int) -> bool:
        way = self.recompute[stage]
        return way == "always" or (way == "except_last" and microbatch < microbatches - 1)

    def orders(self, microbatches: int, backward: bool = True) -> Orders:
        """Each rank's actions for a batch that was cut into that many microbatches."""
        if not backward:
            return [[a for a in order if a.kind == "F"] for order in _named("gpipe", self.placement, microbatches)]
        if self.tuned and self.microbatches == microbatches:
            return self.tuned
        if isinstance(self.schedule, Schedule):
            return [[action for action in order if action.microbatch < microbatches] for order in self.schedule.orders]
        return _named(self.schedule, self.placement, microbatches)

    def programs(self, microbatches: int, backward: bool = True) -> list[Program]:
        """Each rank's program, checked."""
        edges = list(self.crossings)
        programs = lower(self.orders(microbatches, backward), edges, self.forecast.seconds)
        check(programs, edges, len(self.split), microbatches, backward)
        return programs

    def _sheet(self) -> Sheet:
        return of_plan(self)

    def _faults(self) -> Iterator[str]:
        return faults(self)

    def __getstate__(self) -> dict[str, object]:
        """Without what is cached."""
        return {own.name: getattr(self, own.name) for own in fields(self)}


@functools.lru_cache(16)  # the planner asks again for every partition
def _named(name: str, placement: Sequence[int], microbatches: int) -> tuple[tuple[Action, ...], ...]:
    return tuple(map(tuple, NAMED[name].order(placement, microbatches)))
