"""Improve a schedule by simulating it forwards and backwards in time, in turn. Each simulation is a *sweep*.

A greedy scheduler cannot tell which action may wait, and a search that tries one change at a time must simulate the
whole step for each change. But a schedule's waits are the same when it is read from its end, so a sweep backwards in
time tells how much must still follow each action. The next sweep forwards then knows, at every choice, what an action
would delay by going out of turn, and makes all its changes in that one pass. It informs the next sweep backwards in
the same way.

    forwards   rank 0  0F0 0F1 .   0B0 .   0B1 0W0 0W1     0W0 fits the wait before 0B1,
               rank 1  .   1F0 1B0 1F1 1B1 1W0 1W1 .       so it goes out of turn

An action goes out of turn only when its inputs have arrived and the memory limit holds up to its old place, so that
the rest of the old order always remains a valid way to finish. For speed, actions are referred to by number here.
"""

import heapq
import itertools
import math
import random
from collections import deque
from typing import NamedTuple

from stagewise.plan.actions import Action, Orders
from stagewise.plan.named.steps import HOLDS, prerequisite
from stagewise.plan.search.problem import ROUNDING, Problem


class Graph:
    """The dependencies between a schedule's actions in one direction of time.

    `ranks`, `seconds` and `allocations` give each action's rank, its duration, and the memory that it takes or frees.
    """

    def __init__(self, problem: Problem, ranks: list[int], seconds: list[float], allocations: list[float]) -> None:
        self.limits = [limit * ROUNDING for limit in problem.limits]
        self.ranks, self.seconds, self.allocations = ranks, seconds, allocations
        self.followers: list[tuple[tuple[int, float], ...]] = [()] * len(ranks)
        self.in_degrees = [0] * len(ranks)

    def link(self, first: int, second: int, delay: float) -> None:
        """Make `second` wait until `delay` after the end of `first`."""
        self.followers[first] += ((second, delay),)
        self.in_degrees[second] += 1


class Run(NamedTuple):
    """A timed schedule. Seen from the other direction, its times tell how much must follow each action."""

    makespan: float
    backwards: bool
    orders: list[list[int]]
    arrivals: list[float]
    """When each action's inputs have arrived."""
    ends: list[float]


class LocalSearch:
    """A schedule that changes with every sweep, and the best version of it so far."""

    def __init__(self, problem: Problem, orders: Orders) -> None:
        self._actions = [action for order in orders for action in order]
        self._graphs = _graphs(problem, orders)
        self._random = random.Random(0)
        self._sweeps = 0
        self._reach = 16 + 2 * len(problem.placement)
        self._mean_seconds = sum(self._graphs[0].seconds) / len(self._actions)
        numbers = itertools.count()
        zeros = [0.0] * len(self._actions)
        untimed = Run(0.0, True, [[next(numbers) for _ in order][::-1] for order in orders], zeros, zeros)
        self.best = self._current = _sweep(self._graphs[0], untimed, zeros, 0.0, reach=0)

    def step(self) -> None:
        """Sweep once. After the first few sweeps, noise in the urgencies keeps the search from getting stuck."""
        run = self._current
        noise = self._mean_seconds * min(2, self._sweeps // 4 / 2) * self._random.random()
        urgency = [arrival + noise * self._random.random() for arrival in run.arrivals] if noise else run.arrivals
        # A high target lets much change, and a low one keeps the slack that a gain needs. Deeper pipelines gain more.
        gain = self._random.uniform(-0.5, 1 + len(run.orders) / 8) if self._sweeps else 0.0
        run = _sweep(
            self._graphs[not run.backwards], run, urgency, run.makespan - gain * self._mean_seconds, self._reach
        )
        self._sweeps += 1
        if run.makespan < self.best.makespan:
            self.best = run
        if run.makespan <= self.best.makespan + self._mean_seconds / 2:
            self._current = run

    def orders(self) -> list[list[Action]]:
        """Return the best orders so far, forwards in time."""
        direction = -1 if self.best.backwards else 1
        return [[self._actions[number] for number in order[::direction]] for order in self.best.orders]


def _graphs(problem: Problem, orders: Orders) -> tuple[Graph, Graph]:
    """Build the graph forwards in time, and the graph backwards in time, in which W takes memory and F frees it."""
    actions = [action for order in orders for action in order]
    ranks = [rank for rank, order in enumerate(orders) for _ in order]
    seconds = [getattr(problem.costs[action.stage], action.kind) for action in actions]
    allocations = [HOLDS[action.kind] * problem.sizes[action.stage] for action in actions]
    forwards = Graph(problem, ranks, seconds, allocations)
    backwards = Graph(problem, ranks, seconds, [-amount for amount in allocations])
    numbers = {(part, stage, i): number for number, (kind, stage, i) in enumerate(actions) for part in kind}
    for number, (kind, stage, microbatch) in enumerate(actions):
        if (source := numbers.get(prerequisite(actions[number], len(problem.placement)))) is not None:
            delay = problem.latency if ranks[source] != ranks[number] else 0.0
            forwards.link(source, number, delay)
            backwards.link(number, source, delay)
        previous = next((i for i in reversed(range(microbatch)) if problem.rank_of(stage, i) == ranks[number]), None)
        if previous is not None:
            # These links keep a rank's microbatches in order. They pass no value, so they set no time of arrival.
            for part in kind:
                forwards.link(numbers[part, stage, previous], number, -math.inf)
                backwards.link(number, numbers[part, stage, previous], -math.inf)
    return forwards, backwards


def _sweep(graph: Graph, old: Run, urgency: list[float], target: float, reach: int) -> Run:
    """Run the old schedule in the other direction, letting urgent actions overtake and any action fill a wait.

    `urgency` ranks the actions that could start, `target` is the makespan to aim for, and `reach` is how many actions
    of the same rank one action may overtake.
    """
    ranks, seconds, allocations = graph.ranks, graph.seconds, graph.allocations
    blockers, free_memory = graph.in_degrees[:], graph.limits[:]
    arrivals, ends = [0.0] * len(ranks), [0.0] * len(ranks)
    queues = [deque(reversed(order)) for order in old.orders]
    unblocked = [[action for action in queue if not blockers[action]] for queue in queues]
    orders: list[list[int]] = [[] for _ in queues]
    clocks = [0.0] * len(queues)
    # In this direction, these are the time that follows an action's result, and the time that follows its start.
    after_result, after_start = old.arrivals, old.ends

    def choose(rank: int, now: float) -> int | None:
        """Return the most urgent action that can start, if it meets the target or is no worse than keeping its turn."""
        head = queues[rank][0]
        chosen, to_beat = (None, -math.inf) if blockers[head] or arrivals[head] > now else (head, urgency[head])
        free = least_free = free_memory[rank]
        rivals = [a for a in unblocked[rank] if urgency[a] > to_beat and arrivals[a] <= now and allocations[a] <= free]
        if not rivals:
            return chosen
        wait = max(0.0, arrivals[head] - now)
        # The loop tracks the overtaken actions' total time, the longest path through them, and the memory they leave.
        overtaken = longest = 0.0
        for action in itertools.islice(queues[rank], reach):
            if action in rivals:
                allowed = max(target - now, wait + longest, wait + overtaken + after_start[action])
                if urgency[action] > to_beat and seconds[action] + longest <= allowed:
                    chosen, to_beat = action, urgency[action]
                rivals.remove(action)
            overtaken += seconds[action]
            free -= allocations[action]
            if overtaken + after_result[action] > longest:
                longest = overtaken + after_result[action]
            if free < least_free:
                least_free = free
                rivals = [a for a in rivals if allocations[a] <= free]
            if not rivals:
                break
        return chosen

    events = [(0.0, rank) for rank in range(len(queues))]
    while events:
        now, rank = heapq.heappop(events)
        action = choose(rank, now) if now >= clocks[rank] and queues[rank] else None
        if action is None:
            continue
        queues[rank].remove(action)
        unblocked[rank].remove(action)
        orders[rank].append(action)
        free_memory[rank] -= allocations[action]
        clocks[rank] = ends[action] = end = now + seconds[action]
        heapq.heappush(events, (end, rank))
        for follower, delay in graph.followers[action]:
            if end + delay > arrivals[follower]:
                arrivals[follower] = end + delay
            blockers[follower] -= 1
            if not blockers[follower]:
                unblocked[ranks[follower]].append(follower)
                if arrivals[follower] >= clocks[ranks[follower]]:
                    heapq.heappush(events, (arrivals[follower], ranks[follower]))
    return Run(max(clocks), not old.backwards, orders, arrivals, ends)
