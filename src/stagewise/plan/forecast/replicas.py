"""What data parallelism and ZeRO sharding do to a pipeline rank's memory and time."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagewise.plan.actions import Action
from stagewise.plan.costs.machine import MASTER_CHUNK, Machine, Update
from stagewise.plan.programs.buckets import buckets
from stagewise.plan.programs.collectives import Collective, Gather, Reduce, ReduceTied, Stages
from stagewise.plan.spec import PlanSpec
from stagewise.plan.units import tensors_of

_Bytes = dict[str, int]

_COMPARISON_BYTES = 7  # for each element of a master: its rounded value, a flag, and the weight in float32


class Traffic(NamedTuple):
    """What one worker gives to the collectives between the replicas."""

    calls: int = 0
    bytes: float = 0.0
    """The bytes that it sends, which on a ring are as many as it receives."""
    hops: int = 0
    """The transfers between neighbours on the ring, which follow one another."""


def added(traffic: Iterable[Traffic]) -> Traffic:
    return Traffic(*map(sum, zip(Traffic(), *traffic, strict=True)))


class ReplicaCosts:
    """The bytes that a pipeline rank stores, and the time of its collectives. Each figure is the worst replica's."""

    def __init__(self, plan: PlanSpec, machine: Machine) -> None:
        self._plan, self._grid, self._machine = plan, plan.grid, machine
        self._shard = plan.grid.shard if plan.grid.replicas > 1 else None
        self.sizes = tensors_of(plan.tp_units)
        self._plain = {name: size.bytes for name, size in self.sizes.items()}
        self._wide = self._plain | {name: 2 * size.bytes for name, size in self.sizes.items() if size.is_narrow}
        """Each tensor's bytes if trained 16-bit ones are in float32, as their gradients and their masters are."""
        self.held: list[list[str]] = [[] for _ in machine.speeds]
        """The names of each rank's parameters and buffers."""
        for name in self.sizes:
            for rank in plan.holders[name]:
                self.held[rank].append(name)
        self._updated = functools.cache(self._updated_by)
        self.traffic = functools.cache(self._traffic_of)

    # Memory

    def weight_bytes(self, rank: int) -> int:
        """Return the peak bytes of weights and buffers, with autocast's 16-bit copies of the trained weights.

        Under ZeRO-3 those copies are what is gathered. They count at full size, since some weights need that.
        """
        held = self.held[rank]
        if self._shard == "parameters":
            parameters = self._replicated(self._parameters(held))
            buffers = self._bytes(held) - self._bytes(parameters)
            whole = self._whole_at_once(rank, parameters, self._plain)
            return buffers + sum(self._shards(parameters, self._plain)) + whole
        trained = (self.sizes[name] for name in self._trained(held))
        float32_elements = (tensor.parameters for tensor in trained if tensor.bytes == 4 * tensor.parameters)
        return self._bytes(held) + (2 * sum(float32_elements) if self._grid.precision else 0)

    def gradient_bytes(self, rank: int, order: Sequence[Action]) -> int:
        """Return the peak bytes of gradients, on a rank that runs its actions in this order.

        Autograd widens a 16-bit gradient before it adds it to the sum, so the largest of those counts twice.
        """
        trained, wide = self._trained(self.held[rank]), self._wide
        widened = max((wide[name] for name in self._narrow(trained)), default=0)
        if not self._plan.reshards:
            return self._bytes(trained, wide) + widened
        early: set[str] = set()  # these gradients are complete in B, and yet are reduced only after W
        for stage in {action.stage for action in order if action.kind == "B"}:
            units = (self._plan.tp_units[position] for position in self._plan.stages[stage])
            early.update(tensors_of(unit for unit in units if unit.cost and not unit.cost.W))
        late = [name for name in trained if name not in early]
        whole = self._bytes(trained, wide) - self._bytes(late, wide) + self._whole_at_once(rank, late, wide)
        return sum(self._shards(trained, wide)) + whole + widened

    def reduced_bytes(self, rank: int) -> int:
        """Return the bytes that come on top of the whole gradients as a step ends: shards, or 16-bit buckets."""
        trained = self._trained(self.held[rank])
        if self._shard:
            return 0 if self._plan.reshards else sum(self._shards(self._replicated(trained), self._wide))
        shared = (
            name for name in self._replicated(trained) if self._grid.replicas > 1 or len(self._plan.holders[name]) > 1
        )
        return self._bytes(self._narrow(shared))

    def updated_bytes(self, rank: int) -> list[int]:
        """Return the size of each parameter, master, or shard of either, that the rank's optimizer updates."""
        return self._shards(self._updated(rank), self._wide if self._grid.precision else self._plain)

    def master_bytes(self, rank: int) -> int:
        """Return the bytes of the float32 masters of 16-bit weights."""
        if not (self._grid.precision and any(self._machine.update)):
            return 0
        return sum(self._shards(self._narrow(self._updated(rank)), self._wide))

    def workspace_bytes(self, rank: int, update: Update) -> int:
        """Return the temporary bytes of the optimizer's step, with those that its 16-bit weights add."""
        updated = self.updated_bytes(rank) or [0]
        scratch = round(update.scratch * (sum(updated) if update.together else max(updated)))
        narrow = self._shards(self._narrow(self._updated(rank)), self._plain)
        if not (narrow and any(update)):
            return scratch
        if self._grid.precision:
            return max(scratch, _COMPARISON_BYTES * min(max(narrow) // 2, MASTER_CHUNK))
        return scratch + sum(narrow)  # the optimizer gets the gradients in 16 bits

    def updated_gradient_bytes(self, rank: int) -> int:
        """Return the bytes of the gradients that the rank's optimizer reads."""
        return sum(self._shards(self._updated(rank), self._wide))

    def version_bytes(self, rank: int) -> int:
        """Return the bytes of a version of the weights that an asynchronous schedule stashes or predicts."""
        return sum(self._shards(self._updated(rank), self._plain))

    # Time

    def update_traffic(self, rank: int) -> Traffic:
        """Return the traffic of the all-gather that follows the update under ZeRO-1 and ZeRO-2."""
        if self._shard not in ("optimizer", "gradients"):
            return Traffic()
        return self._ring({name: self.sizes[name].bytes for name in self._replicated(self._trained(self.held[rank]))})

    def all_reduce_traffic(self, rank: int) -> Traffic:
        """Return the traffic of an asynchronous schedule's update, which reduces all of the rank's gradients."""
        return self._reduction(self.held[rank])

    def seconds(self, traffic: Traffic) -> float:
        link = self._machine.replica_link or self._machine.link
        return self._machine.collective_seconds(traffic.calls, traffic.hops) + traffic.bytes / link

    def _traffic_of(self, collective: Collective, rank: int) -> Traffic:
        """Return the traffic between the replicas that one instruction causes."""
        if isinstance(collective, Gather) and self._shard == "parameters":
            sizes = {name: self.sizes[name] for name in self._replicated(self.groups[collective.stages])}
            if self._grid.precision:
                return self._ring({name: min(size.bytes, 2 * size.parameters) for name, size in sizes.items()})
            return self._ring({name: size.bytes for name, size in sizes.items()})
        if isinstance(collective, Reduce):
            return self._reduction(self.groups[collective.stages])
        if isinstance(collective, ReduceTied) and not self._shard and collective.ranks[0] == rank:
            return self._reduction([name for name in self.held[rank] if self._plan.holders[name] == collective.ranks])
        return Traffic()

    def _reduction(self, names: Iterable[str]) -> Traffic:
        """Return the traffic of a reduce-scatter under ZeRO, and otherwise of an all-reduce, which is twice that."""
        trained = self._trained(names)
        sizes = {name: self.sizes[name].bytes for name in self._replicated(trained)}
        calls, size, hops = self._ring(sizes, in_place=not self._shard)
        traffic = Traffic(calls, size, hops) if self._shard else Traffic(calls, 2 * size, 2 * hops)
        copies = self._grid.replicas // self._grid.expert_parallel
        experts = [name for name in trained if name not in sizes and copies > 1]  # each is all-reduced among its copies
        size = 2 * self._bytes(experts) * (1 - 1 / copies)
        return added([traffic, Traffic(len(experts), size, 2 * len(experts) * (copies - 1))])

    def _ring(self, sizes: dict[str, int], in_place: bool = False) -> Traffic:
        """Return the traffic of a reduce-scatter or an all-gather of tensors with these bytes."""
        replicas = self._grid.replicas
        if replicas == 1:
            return Traffic()
        shares = [sizes]
        if self._shard and self._machine.whole_owners:  # each owner has buckets of its own
            shares = self._by_owner(sizes, sizes)
        on_gpu = bool(self._machine.host_link)
        calls = sum(len(buckets(share, replicas, on_gpu, in_place)) for share in shares)
        return Traffic(calls, sum(sizes.values()) * (1 - 1 / replicas), calls * (replicas - 1))

    @functools.cached_property
    def groups(self) -> dict[Stages, list[str]]:
        """The names of the parameters, grouped by the stages that use them."""
        groups: dict[Stages, list[str]] = {}
        for name in self._parameters(self.sizes):
            groups.setdefault(self._plan.users[name], []).append(name)
        return groups

    def _whole_at_once(self, rank: int, names: Sequence[str], sizes: _Bytes) -> int:
        """Return the most bytes of these tensors that are whole at once.

        With resharding, they are those of the part of a stage that runs, and of one that is under way on the link.
        """
        return self.in_two_parts(rank, names, sizes) if self._plan.reshards else self._bytes(names, sizes)

    def in_two_parts(self, rank: int, names: Sequence[str], sizes: _Bytes | None = None) -> int:
        """Return the most bytes of these tensors that any two parts of the rank's stages use."""
        plan, counted = self._plan, set(names)
        parts = (
            plan.tp_units[part.start : part.stop] for stage in plan.rank_stages[rank] for part in plan.parts[stage]
        )
        largest = sorted(self._bytes(counted.intersection(tensors_of(units)), sizes) for units in parts)[-2:]
        return min(sum(largest), self._bytes(names, sizes))

    def _shards(self, names: Iterable[str], sizes: _Bytes) -> list[int]:
        """Return the sizes of what the fullest replica stores of these tensors."""
        if not self._shard:
            return [sizes[name] for name in names]
        names = list(names)
        experts = [sizes[name] for name in names if name in self._grid.experts]
        if not self._machine.whole_owners:
            return experts + [-(-sizes[name] // self._grid.replicas) for name in self._replicated(names)]
        shares = [list(share.values()) for share in self._by_owner(self._replicated(names), sizes)]
        return experts + max(shares, key=sum, default=[])

    def _by_owner(self, names: Iterable[str], sizes: _Bytes) -> list[_Bytes]:
        """Group these tensors, with their sizes, by the replica that owns them."""
        by_owner: dict[int, _Bytes] = {}
        for name in names:
            by_owner.setdefault(self._plan.owners[name], {})[name] = sizes[name]
        return list(by_owner.values())

    def _replicated(self, names: Iterable[str]) -> list[str]:
        """Leave out the experts that expert parallelism divides."""
        return [name for name in names if name not in self._grid.experts]

    def _bytes(self, names: Iterable[str], sizes: _Bytes | None = None) -> int:
        return sum(map((sizes or self._plain).__getitem__, names))

    def _narrow(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._wide[name] != self._plain[name]]

    def _updated_by(self, rank: int) -> list[str]:
        return [name for name in self._trained(self.held[rank]) if self._plan.holders[name][0] == rank]

    def _parameters(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.sizes[name].parameters]

    def _trained(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.sizes[name].trained]
