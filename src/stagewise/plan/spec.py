"""A plan's fields, and the lookups that follow directly from them.

The forecast, the validation and the summary each read a `PlanSpec`. `Plan` extends it with what those three provide.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from stagewise.plan.actions import Action, Edge, Orders
from stagewise.plan.costs.machine import Machine
from stagewise.plan.costs.per_worker import per_worker
from stagewise.plan.grid import Grid, owners
from stagewise.plan.named import NAMED
from stagewise.plan.programs.collectives import WeightGroups
from stagewise.plan.programs.streams import ASYNCHRONOUS, Stream
from stagewise.plan.schedule import Schedule
from stagewise.plan.units import Unit, Value, tensors_of


@dataclass(frozen=True, repr=False)
class PlanSpec:
    """The data of a plan. `Plan` describes each field. The fields' names are part of the stored format."""

    units: tuple[Unit, ...]
    split: tuple[int, ...]
    placement: tuple[int, ...]
    schedule: str | Schedule
    microbatches: int
    recompute: tuple[str, ...]
    tuned: Orders | None = None
    machine: Machine | None = None
    reason: str = ""
    remarks: tuple[str, ...] = ()
    grid: Grid = field(default=Grid(), metadata={"since_version": 2})
    update_every: int | None = field(default=None, metadata={"since_version": 2})
    reshard: int = field(default=16, metadata={"since_version": 4})
    offload: str = field(default="never", metadata={"since_version": 6})

    def __post_init__(self) -> None:
        if self.tuned is not None:  # Equal orders must compare equal, whether they came as lists or as tuples.
            object.__setattr__(self, "tuned", tuple(map(tuple, self.tuned)))

    @property
    def ranks(self) -> int:
        """The number of pipeline ranks."""
        return max(self.placement) + 1

    @functools.cached_property
    def stream(self) -> Stream | None:
        """The asynchronous schedule that the plan runs, or None if its schedule is synchronous."""
        if not isinstance(self.schedule, str) or self.schedule not in ASYNCHRONOUS:
            return None
        return Stream.of(self.schedule, self.ranks, self.microbatches, self.update_every)

    @functools.cached_property
    def stages(self) -> list[range]:
        """For each stage, the positions of its units in `units`."""
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(self.split, initial=0))))

    @functools.cached_property
    def stage_ranks(self) -> list[tuple[int, ...]]:
        """For each stage, the ranks that run it. A spread stage has several, of which the first updates its weights."""
        tuned_stages = [{action.stage for action in order} for order in self.tuned or ()]
        return [
            (home, *(rank for rank, stages in enumerate(tuned_stages) if stage in stages and rank != home))
            for stage, home in enumerate(self.placement)
        ]

    @functools.cached_property
    def rank_stages(self) -> list[list[int]]:
        """For each rank, the stages that it runs."""
        return [[stage for stage, ranks in enumerate(self.stage_ranks) if rank in ranks] for rank in range(self.ranks)]

    @functools.cached_property
    def unit_stages(self) -> dict[str, int]:
        """The stage of each unit, by the unit's name."""
        return {self.units[i].name: stage for stage, positions in enumerate(self.stages) for i in positions}

    @functools.cached_property
    def unit_ranks(self) -> dict[str, int]:
        """The rank of each unit, by the unit's name."""
        return {name: self.placement[stage] for name, stage in self.unit_stages.items()}

    @functools.cached_property
    def crossings(self) -> dict[Edge, tuple[Value, ...]]:
        """The values that pass from one stage to another, by `(source stage, reading stage)`."""
        starts = [stage.start for stage in self.stages]
        crossing: dict[Edge, dict[Value, None]] = {}  # The inner dicts serve as ordered sets.
        for stage, positions in enumerate(self.stages):
            for value in (value for position in positions for value in self.units[position].reads):
                if value.source < positions.start:
                    crossing.setdefault((bisect.bisect(starts, value.source) - 1, stage), {})[value] = None
        return {edge: tuple(values) for edge, values in sorted(crossing.items())}

    @functools.cached_property
    def users(self) -> dict[str, tuple[int, ...]]:
        """The stages that use each parameter and buffer, by its name."""
        users: dict[str, tuple[int, ...]] = {}
        for stage, positions in enumerate(self.stages):
            for name in tensors_of(self.units[positions.start : positions.stop]):
                users[name] = (*users.get(name, ()), stage)
        return users

    @functools.cached_property
    def holders(self) -> dict[str, tuple[int, ...]]:
        """The ranks that store each parameter and buffer, by its name. The first of them updates it."""
        ranks = functools.cache(lambda stages: tuple({r: None for stage in stages for r in self.stage_ranks[stage]}))
        return {name: ranks(stages) for name, stages in self.users.items()}

    @functools.cached_property
    def tp_units(self) -> Sequence[Unit]:
        """The units with the sizes, costs and footprints that they have on one worker."""
        return per_worker(self.units, self.grid, self.machine)

    @functools.cached_property
    def owners(self) -> dict[str, int]:
        """The data-parallel replica that owns each parameter. A frozen one has an owner only if weights are sharded."""
        sizes = {
            name: size.bytes
            for name, size in tensors_of(self.tp_units).items()
            if (size.trained or (self.grid.shard == "parameters" and size.parameters)) and name not in self.grid.experts
        }
        return owners(sizes, self.holders, self.grid.replicas)

    @property
    def reshards(self) -> bool:
        """Whether ZeRO holds gradients, and under ZeRO-3 weights, whole only while their part of a stage runs."""
        return self.reshard > 0 and self.grid.shards_gradients

    @property
    def offloads_optimizer(self) -> bool:
        """Whether the optimizer's state and the masters live and step in host memory."""
        return self.offload in ("optimizer", "all")

    @property
    def offloads_frozen(self) -> bool:
        """Whether frozen weights wait in host memory, and are on the device only while their part of a stage runs."""
        return self.offload in ("frozen", "all")

    @functools.cached_property
    def parts(self) -> list[list[range]]:
        """For each stage, the positions of the units of each part whose weights come and go together."""
        is_cut = self.reshards or (self.offloads_frozen and self.reshard > 0)
        return [_parts(self.units, stage, self.reshard) if is_cut else [stage] for stage in self.stages]

    @functools.cached_property
    def weight_groups(self) -> WeightGroups:
        """The groups of parameters that are gathered and reduced together."""
        names = (name for name, size in tensors_of(self.units).items() if size.parameters)
        holders = {self.users[name]: self.holders[name] for name in names}
        return WeightGroups(holders, self.grid.replicas, self.grid.shard, self.reshards, self.offloads_frozen)

    @property
    def holds_activations(self) -> bool:
        """Whether all forwards come before any backward, so that a loss can wait for the whole batch at no cost."""
        return self.schedule == "gpipe"

    def recomputes(self, stage: int, microbatch: int, microbatches: int) -> bool:
        """Tell whether a stage recomputes a microbatch's activations during backward.

        Args:
            stage: The stage's index.
            microbatch: The microbatch's index.
            microbatches: The number of microbatches in the batch.

        Returns:
            True if the activations are recomputed, and False if they are kept or offloaded.
        """
        mode = self.recompute[stage]
        return mode == "always" or (mode == "except_last" and microbatch < microbatches - 1)

    def orders(self, microbatches: int, backward: bool = True) -> Orders:
        """List the actions that each rank runs for one batch.

        Args:
            microbatches: The number of microbatches in the batch. `tuned` applies only if that is the plan's number.
                A `Schedule` object serves at most its own number.
            backward: False to list only forwards, as for inference.

        Returns:
            For each rank, its `(kind, stage, microbatch)` actions in order.
        """
        if not backward:
            gpipe = _named_orders("gpipe", self.placement, microbatches)
            return [[action for action in order if action.kind == "F"] for order in gpipe]
        if self.tuned and self.microbatches == microbatches:
            return self.tuned
        if isinstance(self.schedule, Schedule):
            return [[action for action in order if action.microbatch < microbatches] for order in self.schedule.orders]
        return _named_orders(self.schedule, self.placement, microbatches)


def _parts(units: Sequence[Unit], stage: range, most: int) -> list[range]:
    """Cut a stage into at most so many parts with about equal bytes of parameters, where cuts are allowed."""
    sizes = [sum(size.bytes for size in units[position].tensors.values() if size.parameters) for position in stage]
    share = sum(sizes) / most
    starts, filled = [stage.start], 0
    for position, size in zip(stage, sizes, strict=True):
        if size and filled >= share and not units[position].joined:
            starts.append(position)
            filled = 0
        filled += size
    return list(itertools.starmap(range, itertools.pairwise([*starts, stage.stop])))


@functools.lru_cache(16)  # The planner asks for the same orders for every partition that it tries.
def _named_orders(name: str, placement: Sequence[int], microbatches: int) -> tuple[tuple[Action, ...], ...]:
    return tuple(map(tuple, NAMED[name].order(placement, microbatches)))
