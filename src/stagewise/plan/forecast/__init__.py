"""Predict the time and peak memory of a plan's training step from its units' costs and footprints."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stagewise.plan.actions import KINDS, Action, ranks_of
from stagewise.plan.costs.activations import StageActivations
from stagewise.plan.costs.machine import Machine
from stagewise.plan.forecast.links import Links
from stagewise.plan.forecast.offloading import OffloadCosts
from stagewise.plan.forecast.replicas import ReplicaCosts, Traffic, added
from stagewise.plan.programs.timeline import Timeline, simulate
from stagewise.plan.spec import PlanSpec
from stagewise.plan.step import Memory, Span, Step
from stagewise.plan.units import LARGE, Cost, Unit, total

_UNMEASURED = Cost(1e-3, 1e-3, 1e-3, 2e-3)
_MESSAGES_IN_FLIGHT = 2  # on each edge, as a rule
_PINNED = 1.5  # what offloaded activations take for each of their bytes, since sizes are rounded up to powers of two
_SLOT_OVERHEAD = 2**26  # bytes for cuBLAS's workspace, and for rounding, in each memory pool of CUDA graphs


def _weight_gradient_deviation(unit: Unit, microbatches: int) -> float:
    """Return the standard deviation of a unit's W, if its weight gradients wait to be joined into one product.

    Every nth W then does the work of n, and the others do none. Only half of that deviation is counted, since the long
    actions come at regular intervals. None is counted if the only long one is the step's last.
    """
    others = unit.footprint.waiting / max(unit.footprint.deferred, 1)  # This is n - 1.
    return unit.cost.W * math.sqrt(others) / 2 if unit.cost and others < microbatches - 1 else 0.0


class Score(NamedTuple):
    """What the planner compares plans by. Lower is better."""

    excess: float
    """The bytes by which the ranks exceed their memory limits, added up."""
    seconds: float
    """The time of a step. It is infinite if there is an excess."""

    def __str__(self) -> str:
        return "does not fit" if self.excess else f"{1e3 * self.seconds:,.1f} ms"


class Forecast:
    """The cost model for one plan. Its figures are computed on demand, since most plans are discarded early.

    A recomputation `mode` is one of the values in `Plan.recompute`.
    """

    def __init__(self, plan: PlanSpec) -> None:
        self._plan = plan
        self.machine = plan.machine or Machine((1.0,) * plan.ranks, (0,) * plan.ranks)
        """The plan's machine, or a stand-in that lets lowering order the transfers of an unmeasured plan."""
        self._memory_orders = self._timed_orders = plan.orders(plan.microbatches)
        if plan.stream:  # Predict a step in the steady state, when the pipeline is already full.
            start = plan.stream.every * (plan.ranks + 1)
            self._timed_orders = plan.stream.window(start, start + plan.microbatches)
            self._memory_orders = plan.orders(max(plan.microbatches, plan.ranks))
        self._spread_ranks = ranks_of(self._memory_orders) if any(len(r) > 1 for r in plan.stage_ranks) else {}
        # For one microbatch: the bytes that each stage reads from other stages, and those that it sends or receives.
        self._input_bytes, self._transfer_bytes = [0] * len(plan.split), [0] * len(plan.split)
        for (source, reader), values in plan.crossings.items():
            size = sum(plan.units[position].sent_bytes for position in {value.source for value in values})
            self._input_bytes[reader] += size
            if len({*plan.stage_ranks[source], *plan.stage_ranks[reader]}) > 1:
                self._transfer_bytes[source] += size
                self._transfer_bytes[reader] += size
        self._stage_units = [plan.tp_units[stage.start : stage.stop] for stage in plan.stages]
        self._unit_costs = [total(unit.cost or _UNMEASURED for unit in units) for units in self._stage_units]
        self._replicas = ReplicaCosts(plan, self.machine)
        self._offload = OffloadCosts(plan, self.machine, self._replicas)
        self._variances: dict[tuple[str, int], float] = {}
        self.cost = functools.cache(self._stage_cost)
        self._cached_peak = functools.cache(self._activation_peak)

    # Time

    def seconds(self, action: Action) -> float:
        """Return how long an action takes, which may also be one of an asynchronous schedule's changes of weights."""
        kind, stage, microbatch = action
        if kind not in KINDS:  # Stashing copies the weights, which takes about a third as long as an update.
            update = self.update_seconds[stage]
            all_reduce = self._replicas.seconds(self._replicas.all_reduce_traffic(stage)) if kind == "U" else 0.0
            times = {"U": update + all_reduce, "S": update / 3, "P": update / 2}
            return times.get(kind[0], 0.0)
        mode = self._plan.recompute[stage]
        if mode == "except_last" and not self._plan.recomputes(stage, microbatch, self._plan.microbatches):
            mode = "never"
        rank = self._spread_ranks.get((stage, microbatch), self._plan.placement[stage])
        return getattr(self.cost(stage, rank, mode), kind)

    def _variance(self, action: Action) -> float:
        kind, stage, _ = action
        if (kind, stage) not in self._variances:
            lumps = (
                sum(_weight_gradient_deviation(unit, self._plan.microbatches) for unit in self._stage_units[stage])
                if "W" in kind
                else 0
            )
            speed = self.machine.speeds[self._plan.placement[stage]]
            deviation = math.hypot(self.machine.jitter * self.seconds(action), lumps / speed)
            self._variances[kind, stage] = deviation * deviation
        return self._variances[kind, stage]

    def _stage_cost(self, stage: int, rank: int, mode: str) -> Cost:
        """Return the times of a stage's actions with all overheads. Each end of a transfer pays for half of it."""
        machine = self.machine
        forward, backward, weight, both = (seconds / machine.speeds[rank] for seconds in self._unit_costs[stage])
        action_seconds = machine.action_seconds * len(self._plan.parts[stage])
        overhead = action_seconds + self._transfer_bytes[stage] / machine.link / 2
        before_backward = after_forward = 0.0
        if mode == "offload" and machine.host_link:  # The copies overlap the computation, so only their excess counts.
            copies = self.activations[stage].offloaded + self._offload.stage_bytes(stage)  # They share one stream.
            before_backward = after_forward = max(0.0, copies / machine.host_link - forward)
        elif mode in ("always", "except_last"):
            before_backward = forward + action_seconds
        before_backward += overhead
        return Cost(
            F=forward + overhead + after_forward,
            B=backward + before_backward,
            W=weight + action_seconds / 4,
            BW=both + before_backward,
        )

    @functools.cached_property
    def update_seconds(self) -> list[float]:
        """The time that each rank needs to update its weights, once the gradients are reduced over the replicas."""
        update = self._offload.update
        seconds = []
        for rank, speed in enumerate(self.machine.speeds):
            sizes = self._replicas.updated_bytes(rank)
            optimizer = sum(update.tensor_seconds + update.byte_seconds * size for size in sizes)
            if self._offload.moves_optimizer:
                optimizer += self._offload.update_copy_seconds(rank)
            else:
                optimizer /= speed
            seconds.append(optimizer + self._replicas.seconds(self._replicas.update_traffic(rank)))
        # A tied weight's gradients go to its first holder, and the new weight comes back.
        shards = self._plan.grid.replicas if self._plan.grid.shard and not self.machine.whole_owners else 1
        for name, (first, *copies) in self._plan.holders.items():
            if copies and self._replicas.sizes[name].trained:
                size = self._replicas.sizes[name].bytes / shards
                for rank in [first] * len(copies) + copies:
                    seconds[rank] += 2 * self.machine.latency + size / self.machine.link
        return seconds

    def traffic(self, rank: int) -> Traffic:
        """Return the traffic of one of the rank's workers with its replicas, in a step of a synchronous schedule."""
        collectives = itertools.chain(*self._links[rank].collectives) if self._links else ()
        traffic = [self._replicas.traffic(collective, rank) for collective in collectives]
        return added([*traffic, self._replicas.update_traffic(rank)])

    @functools.cached_property
    def _links(self) -> list[Links]:
        if self._plan.stream or (self._plan.grid.replicas == 1 and not self._offload.moves_frozen):
            return []
        return [Links(self._plan, self._replicas, self._offload, *of_rank) for of_rank in enumerate(self._timed_orders)]

    @functools.cached_property
    def _timeline(self) -> Timeline:
        edges, links = list(self._plan.crossings), [link.start for link in self._links]
        latency, variance = self.machine.latency, self._variance if self.machine.jitter else None
        return simulate(self._timed_orders, edges, self.seconds, latency, bool(self._plan.stream), links, variance)

    @functools.cached_property
    def _reductions(self) -> list[tuple[float, float]]:
        """When each rank's last action ends, and when its gradients have been reduced over the replicas."""
        ends = [self._timeline[order[-1]][1] for order in self._timed_orders]
        return [(end, max(end, self._links[rank].free_at) if self._links else end) for rank, end in enumerate(ends)]

    @property
    def step_seconds(self) -> float:
        """The time of a whole training step."""
        return self.machine.step_seconds + max(end for _, end in self._reductions) + max(self._final_updates)

    @property
    def _final_updates(self) -> list[float]:
        """Each rank's time for the update that ends a step. An asynchronous schedule updates among its actions."""
        return [0.0] * self._plan.ranks if self._plan.stream else self.update_seconds

    # Memory

    @functools.cached_property
    def activations(self) -> list[StageActivations]:
        """Each stage's activation memory for one microbatch."""
        activations = []
        for stage, parts in enumerate(self._plan.parts):
            units, first = self._stage_units[stage], parts[0].start
            whole = self._offload.activations(units, self._input_bytes[stage])
            if len(parts) > 1:
                inputs = [whole.inputs, *(self._plan.units[part.start - 1].sent_bytes for part in parts[1:])]
                in_parts = (units[part.start - first : part.stop - first] for part in parts)
                whole = whole.in_parts(list(map(self._offload.activations, in_parts, inputs)))
            activations.append(whole)
        return activations

    @functools.cached_property
    def _late_gradients(self) -> list[int]:
        """For each stage, the bytes of the gradients that do not exist until autograd makes them in its first BW.

        Gradients that are large or shared between stages may keep their memory from step to step.
        """
        late = [0] * len(self._plan.split)
        for name, stages in self._plan.users.items():
            size = self._replicas.sizes[name]
            if size.trained and size.bytes < LARGE and len(stages) == 1 and not self._plan.reshards:
                late[stages[0]] += size.bytes
        return late

    @functools.cached_property
    def lasting(self) -> list[Memory]:
        """The memory that each rank needs under any order of actions. `activations` holds the optimizer's workspace."""
        replicas, offload = self._replicas, self._offload
        memories = []
        for rank, stages in enumerate(self._plan.rank_stages):
            versions = self._plan.stream.copies(rank) * replicas.version_bytes(rank) if self._plan.stream else 0
            optimizer = workspace = 0
            if not offload.moves_optimizer:
                optimizer, workspace = offload.optimizer_bytes(rank), replicas.workspace_bytes(rank, offload.update)
            memories.append(
                Memory(
                    weights=replicas.weight_bytes(rank) + versions - offload.saved_weight_bytes(rank),
                    gradients=replicas.gradient_bytes(rank, self._memory_orders[rank]),
                    optimizer=optimizer,
                    activations=max(workspace, replicas.reduced_bytes(rank)),
                    messages=_MESSAGES_IN_FLIGHT * sum(self._transfer_bytes[stage] for stage in stages),
                )
            )
        return memories

    def memory(self, rank: int, modes: Sequence[str]) -> Memory:
        """Return the rank's peak memory if the plan's stages had these recomputation modes."""
        stages, lasting = self._plan.rank_stages[rank], self.lasting[rank]
        peak = max(self._cached_peak(rank, tuple((stage, modes[stage]) for stage in stages)), lasting.activations)
        is_gpu = bool(self.machine.host_link)
        captured = [stage for stage in stages if modes[stage] == "never"] if self._plan.grid.replays and is_gpu else []
        if not captured:
            return lasting._replace(activations=peak)
        # The graphs keep their memory, with gradients of their own, while a batch of another shape runs eagerly.
        slots = sum(self._slot_bytes(rank, stage) for stage in captured)
        return lasting._replace(activations=peak + slots, gradients=2 * lasting.gradients)

    def host_bytes(self, rank: int, modes: Sequence[str]) -> int:
        """Return the most that one of the rank's workers offloads to host memory, under these recomputation modes."""
        size = self._offload.host_bytes(rank)
        for stage in self._plan.rank_stages[rank]:
            if modes[stage] == "offload" and self.machine.host_link:
                changes = ({"F": 1, "W": 0}.get(a.kind, -1) for a in self._memory_orders[rank] if a.stage == stage)
                in_flight = max(itertools.accumulate(changes), default=0)
                size += round(_PINNED * in_flight * self.activations[stage].offloaded)
        return size

    def host_excess(self, rank: int, modes: Sequence[str]) -> int:
        """Return the bytes by which a rank would exceed its share of host memory."""
        limits = self.machine.host_limits
        return max(0, self.host_bytes(rank, modes) - limits[rank]) if limits else 0

    def rank_excess(self, rank: int, modes: Sequence[str]) -> int:
        """Return the bytes by which a rank would exceed its limits on the device and on the host, added up."""
        return max(0, self.memory(rank, modes).total - self.machine.limits[rank]) + self.host_excess(rank, modes)

    def _slot_bytes(self, rank: int, stage: int) -> int:
        """Return the memory of a stage's CUDA graphs. Each microbatch that is between F and W needs its own."""
        changes = ({"F": 1, "B": 0}.get(a.kind, -1) for a in self._memory_orders[rank] if a.stage == stage)
        activations = self.activations[stage]
        # The inputs, the results and the gradients of both are copied to and from tensors that stay in place.
        static = 2 * (activations.inputs + self._stage_units[stage][-1].sent_bytes)
        peak = max(activations.whole_peak, activations.split_peak)
        return max(itertools.accumulate(changes)) * (peak + static + _SLOT_OVERHEAD)

    def _activation_peak(self, rank: int, modes: tuple[tuple[int, str], ...]) -> int:
        """Walk through the rank's actions, and return its peak activation bytes. `modes` pairs stages with modes."""
        order = self._memory_orders[rank]
        last = self._plan.microbatches - 1
        usual = {stage: self.activations[stage].effects(mode) for stage, mode in modes}
        final = {stage: self.activations[stage].effects(mode, last=True) for stage, mode in modes}
        first_backwards = (next(a for a in order if a.stage == stage and a.kind[0] == "B") for stage in usual)
        # `lasting` counts the late gradients from the start, so they are subtracted here until they exist.
        late = {order.index(a): self._late_gradients[a.stage] for a in first_backwards if a.kind == "BW"}
        held = sum(self.activations[stage].waiting for stage in usual) - sum(late.values())
        peak = 0
        for position, (kind, stage, microbatch) in enumerate(order):  # Much of a large plan's search is spent here.
            if position in late:
                held += late[position]
            during, after = (final if microbatch == last else usual)[stage][kind]
            if held + during > peak:
                peak = held + during
            held += after
        return peak

    @functools.cached_property
    def memories(self) -> list[Memory]:
        """Each rank's peak memory."""
        return [self.memory(rank, self._plan.recompute) for rank in range(self._plan.ranks)]

    @property
    def device_excess(self) -> int:
        """The part of `excess` that is not in host memory."""
        return self.excess - sum(self.host_excess(rank, self._plan.recompute) for rank in range(self._plan.ranks))

    @functools.cached_property
    def excess(self) -> int:
        """The bytes by which the ranks exceed their memory limits, added up."""
        return sum(self.rank_excess(rank, self._plan.recompute) for rank in range(self._plan.ranks))

    @functools.cached_property
    def score(self) -> Score:
        return Score(self.excess, math.inf) if self.excess else Score(0, self.step_seconds)

    def step(self) -> Step:
        """Return the predicted timeline and memory of a training step."""
        offset = self.machine.step_seconds
        update_start = offset + max(end for _, end in self._reductions)
        all_spans = []
        for order, (start, end), update in zip(self._timed_orders, self._reductions, self._final_updates, strict=True):
            # A window numbers its microbatches through all batches, so it is shifted back to small numbers.
            shift = next(a.microbatch for a in order if a.kind == "F") - self._plan.ranks if self._plan.stream else 0
            shown = {a: a._replace(microbatch=a.microbatch - shift) for a in order if a.kind in KINDS}
            spans = [Span(shown.get(action), *(offset + time for time in self._timeline[action])) for action in order]
            if end > start:
                spans.append(Span(None, offset + start, offset + end))
            all_spans.append([*spans, Span(None, update_start, update_start + update)])
        host = [self.host_bytes(rank, self._plan.recompute) for rank in range(self._plan.ranks)]
        return Step(all_spans, self.memories, tuple(host))
