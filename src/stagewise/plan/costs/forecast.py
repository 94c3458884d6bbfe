"""How long a plan's step will take, and how much memory, from its units' costs and footprints."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from stagewise.plan.actions import KINDS, Action, ranks_of
from stagewise.plan.costs.machine import Machine
from stagewise.plan.costs.replicas import Replicas
from stagewise.plan.costs.room import Room
from stagewise.plan.programs.timeline import simulate
from stagewise.plan.step import Memory, Span, Step
from stagewise.plan.units import LARGE, Cost, Size, tensors_of, total

if TYPE_CHECKING:
    from stagewise.plan.plan import Plan

_UNMEASURED = Cost(1e-3, 1e-3, 1e-3, 2e-3)
_UNDER_WAY = 2  # messages on each edge, as a rule


class Score(NamedTuple):
    """Lower is better."""

    excess: float
    """The bytes by which the ranks go over their limits, together."""
    seconds: float
    """Of a step; infinite if there is an excess."""


class Forecast:
    def __init__(self, plan: "Plan") -> None:
        self._plan = plan
        self._machine = plan.machine or Machine((1.0,) * plan.ranks, (0,) * plan.ranks)
        self._orders = plan.orders(plan.microbatches)
        self._timed = self._orders
        if stream := plan.stream:  # a step in the midst of training, with as many microbatches under way as ever
            start = stream.every * (plan.ranks + 1)
            self._timed = stream.window(start, start + plan.microbatches)
            self._orders = plan.orders(max(plan.microbatches, plan.ranks))
        self._spread = ranks_of(self._orders) if any(len(ranks) > 1 for ranks in plan.stage_ranks) else {}
        self._received, self._incoming, self._outgoing = ([0] * len(plan.split) for _ in range(3))
        for (source, reader), values in plan.crossings.items():
            size = sum(plan.units[position].footprint.result for position in {value.source for value in values})
            self._received[reader] += size
            if len({*plan.stage_ranks[source], *plan.stage_ranks[reader]}) > 1:
                self._outgoing[source] += size
                self._incoming[reader] += size
        self._work = [total(plan.slice_units[i].cost or _UNMEASURED for i in stage) for stage in plan.stages]
        self._replicas = Replicas(plan, self._machine)
        self.cost, self._peak = functools.cache(self._cost), functools.cache(self._activations)

    # Time

    def seconds(self, action: Action) -> float:
        kind, stage, microbatch = action
        plan = self._plan
        if kind not in KINDS:  # a copy takes about a third as long as an update
            update = self.updates[stage]
            return {"U": update + self._replicas.reducing(stage), "S": update / 3, "P": update / 2}.get(kind[0], 0.0)
        way = plan.recompute[stage]
        if way == "except_last" and not plan.recomputes(stage, microbatch, plan.microbatches):
            way = "never"
        return getattr(self.cost(stage, self._spread.get((stage, microbatch), plan.placement[stage]), way), kind)

    def _cost(self, stage: int, rank: int, way: str) -> Cost:
        """A stage's actions as the engine would see them. Each end of a transfer is charged with half of it."""
        machine = self._machine
        forward, backward, weight, both = (seconds / machine.speeds[rank] for seconds in self._work[stage])
        fetching, scattering = self._replicas.fetching(stage), self._replicas.scattering(stage, rank)
        passing = machine.action_seconds + fetching + (self._incoming[stage] + self._outgoing[stage]) / machine.link / 2
        before = after = 0.0
        if way == "offload" and machine.host_link:  # the copies run beside the work, and only their excess counts
            copying = self.rooms[stage].saved / machine.host_link
            before = after = max(0.0, copying - forward)
        elif way in ("always", "except_last"):
            before = forward + machine.action_seconds + fetching
        before += passing
        weight += machine.action_seconds / 4
        return Cost(forward + passing + after, backward + before, weight + scattering, both + before + scattering)

    @functools.cached_property
    def updates(self) -> list[float]:
        """Each rank's seconds after the last action. A tie's gradients go to its first holder, and its weights back."""
        machine, update, seconds = self._machine, self._machine.update, []
        for rank, speed in enumerate(machine.speeds):
            stepping = sum(update.tensor_seconds + update.byte_seconds * size for size in self._replicas.updated(rank))
            seconds.append(stepping / speed + self._replicas.publishing(rank))
        for name, (first, *others) in self._plan.holders.items():
            for rank in [first] * len(others) + others if self._sizes[name].trained else ():
                seconds[rank] += 2 * machine.latency + self._sizes[name].bytes / machine.link
        return seconds

    @functools.cached_property
    def _timeline(self) -> dict[Action, tuple[float, float]]:
        plan = self._plan
        return simulate(self._timed, list(plan.crossings), self.seconds, self._machine.latency, bool(plan.stream))

    @functools.cached_property
    def _reductions(self) -> list[tuple[float, float]]:
        """When each rank sums its gradients with the other replicas, while others may still be at work."""
        ends = [self._timeline[order[-1]][1] for order in self._timed]
        return [
            (end, end + (0 if self._plan.stream else self._replicas.reducing(rank))) for rank, end in enumerate(ends)
        ]

    @property
    def step_seconds(self) -> float:
        return self._machine.step_seconds + max(end for _, end in self._reductions) + max(self._closing)

    @property
    def _closing(self) -> list[float]:
        """An asynchronous schedule has its updates among its actions."""
        return [0.0] * self._plan.ranks if self._plan.stream else self.updates

    # Memory

    @functools.cached_property
    def rooms(self) -> list[Room]:
        units, rooms = self._plan.slice_units, []
        for stage, received in zip(self._plan.stages, self._received, strict=True):
            footprints = [units[position].footprint for position in stage]
            rooms.append(Room.of(footprints, received, received if footprints[0].saved else 0))
        return rooms

    @functools.cached_property
    def _sizes(self) -> dict[str, Size]:
        return tensors_of(self._plan.slice_units)

    @functools.cached_property
    def _fleeting(self) -> list[int]:
        """The bytes of each stage's gradients that autograd makes in its first BW. Others may keep their memory."""
        found = [0] * len(self._plan.split)
        for name, (stage, *others) in () if self._replicas.shards_gradients else self._plan.users.items():
            size = self._sizes[name]
            found[stage] += size.bytes if size.trained and size.bytes < LARGE and not others else 0
        return found

    @functools.cached_property
    def lasting(self) -> list[Memory]:
        """What each rank holds whatever it does, and as `activations` the optimizer's workspace."""
        plan, update = self._plan, self._machine.update
        updated = [self._replicas.updated(rank) or [0] for rank in range(plan.ranks)]
        messages = [0] * plan.ranks
        for stage, ranks in enumerate(plan.stage_ranks):
            for rank in ranks:
                messages[rank] += _UNDER_WAY * (self._incoming[stage] + self._outgoing[stage])
        return [
            Memory(
                weights=self._replicas.weights(rank) + (plan.stream.copies(rank) * sum(own) if plan.stream else 0),
                gradients=self._replicas.gradients(rank),
                optimizer=round(update.state * sum(own)),
                activations=round(update.scratch * (sum if update.together else max)(own)),
                messages=passing,
            )
            for rank, (own, passing) in enumerate(zip(updated, messages, strict=True))
        ]

    def memory(self, rank: int, ways: Sequence[str]) -> Memory:
        """The rank's peak, if the stages recomputed in those ways."""
        own = tuple((stage, ways[stage]) for stage, ranks in enumerate(self._plan.stage_ranks) if rank in ranks)
        return self.lasting[rank]._replace(activations=max(self._peak(rank, own), self.lasting[rank].activations))

    def _activations(self, rank: int, ways: tuple[tuple[int, str], ...]) -> int:
        order, last = self._orders[rank], self._plan.microbatches - 1
        usual = {stage: self.rooms[stage].effects(way) for stage, way in ways}
        final = {stage: self.rooms[stage].effects(way, last=True) for stage, way in ways}
        firsts = (next(a for a in order if a.stage == stage and a.kind[0] == "B") for stage in usual)
        late = {order.index(first): self._fleeting[first.stage] for first in firsts if first.kind == "BW"}
        held, peak = sum(self.rooms[stage].waiting for stage in usual) - sum(late.values()), 0
        for position, (kind, stage, microbatch) in enumerate(order):  # much of a large plan's search is spent here
            if position in late:
                held += late[position]
            during, after = (final if microbatch == last else usual)[stage][kind]
            if held + during > peak:
                peak = held + during
            held += after
        return peak

    @functools.cached_property
    def memories(self) -> list[Memory]:
        return [self.memory(rank, self._plan.recompute) for rank in range(self._plan.ranks)]

    @property
    def excess(self) -> int:
        return sum(max(0, own.total - limit) for own, limit in zip(self.memories, self._machine.limits, strict=True))

    @functools.cached_property
    def score(self) -> Score:
        return Score(self.excess, math.inf) if self.excess else Score(0, self.step_seconds)

    def step(self) -> Step:
        first = self._machine.step_seconds
        last = first + max(end for _, end in self._reductions)
        spans = []
        for order, (start, end), update in zip(self._timed, self._reductions, self._closing, strict=True):
            back = next(action.microbatch for action in order if action.kind == "F") - self._plan.ranks
            shown = {a: a._replace(microbatch=a.microbatch - back) if self._plan.stream else a for a in order}
            own = [Span(shown[a] if a.kind in KINDS else None, *(first + t for t in self._timeline[a])) for a in order]
            reduction = [Span(None, first + start, first + end)] if end > start else []
            spans.append([*own, *reduction, Span(None, last, last + update)])
        return Step(spans, self.memories)
