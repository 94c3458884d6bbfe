"""Choose the partition and the schedule, within what the user fixed."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.errors import ConfigError, unknown
from stagewise.plan.named import RECIPES
from stagewise.plan.partition import Cuts, best_cuts, even_cuts
from stagewise.plan.plan import Plan
from stagewise.plan.schedule import Schedule
from stagewise.plan.tuning import tuned
from stagewise.plan.units import Unit, parameters

_SEARCH_ACTIONS = 150_000  # how many actions the search may simulate for one schedule


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    ranks: int
    microbatches: int
    schedule: str | Schedule = "auto"
    split: str | tuple[int, ...] | tuple[str, ...] = "auto"
    recompute: str = "never"
    reserve: int = 0
    """Parameters' worth of room that `split="parameters"` leaves free in the first stage."""


def make_plan(units: Sequence[Unit], request: Request) -> Plan:
    """The plan with the shortest simulated step. `split="auto"` needs the units' costs."""
    if any(unit.rank is not None for unit in units):
        return _placed_by_hand(units, request)
    choices = _choices(request)
    if request.split == "auto" and (marks := tuple(unit.name for unit in units[1:] if unit.marked)):
        request = dataclasses.replace(request, split=marks)
    if not isinstance(request.split, str):
        cuts = _given_cuts(units, request.split)
        schedule, placement = _matching(choices, len(cuts) + 1, request)
        return _plan(units, request, schedule, placement, cuts, "The split is as given.")
    allowed = [position for position, unit in enumerate(units) if position and not unit.joined]
    fitting = [choice for choice in choices if len(choice[1]) <= len(allowed) + 1]
    if not fitting:
        raise _too_few(units, len(allowed) + 1, len(choices[0][1]), request)
    if request.split == "auto":
        return _fastest([_searched(units, request, *choice, allowed) for choice in fitting])
    weights = [1 if request.split == "uniform" else parameters([unit]) + 1 for unit in units]
    weights[0] += request.reserve
    schedule, placement = fitting[0]
    reason = f"The split evens out the stages' {'units' if request.split == 'uniform' else 'parameters'}."
    return _plan(units, request, schedule, placement, even_cuts(weights, allowed, len(placement)), reason)


def _choices(request: Request) -> list[tuple[str | Schedule, Sequence[int]]]:
    """The schedules to consider, with their placements, fewest stages first."""
    if isinstance(request.schedule, Schedule):
        return [(request.schedule, request.schedule.placement)]
    # GPipe is never faster than 1F1B, and holds more.
    names = ["1f1b", "zb_v"] if request.schedule == "auto" else [request.schedule]
    return [(name, RECIPES[name].place(request.ranks)) for name in names]


def _plan(
    units: Sequence[Unit], request: Request, schedule: str | Schedule, placement: Sequence[int], cuts: Cuts, why: str
) -> Plan:
    for cut in cuts:
        if units[cut].joined:
            raise ConfigError(f"A stage cannot begin at {units[cut].name}: {units[cut].joined}")
    split = tuple(end - start for start, end in itertools.pairwise((0, *cuts, len(units))))
    return Plan(tuple(units), split, tuple(placement), schedule, request.microbatches, request.recompute, reason=why)


def _searched(
    units: Sequence[Unit], request: Request, schedule: str | Schedule, placement: Sequence[int], allowed: Sequence[int]
) -> Plan:
    tried: dict[Cuts, Plan] = {}

    def seconds(cuts: Cuts) -> float:
        tried[cuts] = _plan(units, request, schedule, placement, cuts, "")
        return tried[cuts].step_seconds()

    start = even_cuts([unit.cost.F + unit.cost.BW if unit.cost else 1.0 for unit in units], allowed, len(placement))
    tries = _SEARCH_ACTIONS // (3 * len(placement) * request.microbatches + len(units))
    best = best_cuts(start, allowed, seconds, max(tries, 1))
    return tuned(tried[best], tried.values()) if request.schedule == "auto" else tried[best]


def _fastest(plans: list[Plan]) -> Plan:
    timed = sorted(((plan.step_seconds(), plan) for plan in plans), key=lambda pair: pair[0])
    others = "".join(f", against {1e3 * seconds:.1f} ms under {plan.schedule}" for seconds, plan in timed[1:])
    seconds, best = timed[0]
    reason = f"From measured costs, forward and backward should take {1e3 * seconds:.1f} ms a step{others}."
    return dataclasses.replace(best, reason=reason)


def _given_cuts(units: Sequence[Unit], split: Sequence[int] | Sequence[str]) -> Cuts:
    if counts := [count for count in split if isinstance(count, int)]:
        if sum(counts) != len(units):
            raise ConfigError(
                f"split={counts} places {sum(counts)} units, but the model has {len(units)}. "
                f'Give counts that add up to {len(units)}, or split="auto".'
            )
        return tuple(itertools.accumulate(counts[:-1]))
    cuts = tuple(_position(units, str(name)) for name in split)
    if any(a >= b for a, b in itertools.pairwise((0, *cuts))):
        raise ConfigError(
            f"split={list(split)} would begin stages at units {list(cuts)}, which leaves a stage empty. "
            f"Name the module that begins each stage after the first ({units[0].name}), in the order that they run."
        )
    return cuts


def _position(units: Sequence[Unit], name: str) -> int:
    for position, unit in enumerate(units):
        if unit.name == name or unit.name.startswith(f"{name}."):
            return position
    raise ConfigError(unknown("unit in split:", name, (unit.name for unit in units)))


def _matching(
    choices: list[tuple[str | Schedule, Sequence[int]]], stages: int, request: Request
) -> tuple[str | Schedule, Sequence[int]]:
    for schedule, placement in choices:
        if len(placement) == stages:
            return schedule, placement
    counts = " or ".join(str(len(placement)) for _, placement in choices)
    raise ConfigError(
        f"split={list(request.split)} makes {stages} stages, but {_described(request)} has {counts}. "
        f'Give a split into {counts} stages, or split="auto".'
    )


def _too_few(units: Sequence[Unit], pieces: int, stages: int, request: Request) -> ConfigError:
    joined = next((f" No stage can begin at {unit.name}: {unit.joined}" for unit in units[1:] if unit.joined), "")
    has = f"can be cut into only {pieces}." if joined else f"has only {len(units)} units."
    other = ' or schedule="1f1b", which has one stage per rank' if request.ranks <= pieces else ", or smaller units"
    return ConfigError(
        f"{_described(request)} needs {stages} stages, but the model {has} Use fewer ranks{other}.{joined}"
    )


def _described(request: Request) -> str:
    name = "the given schedule" if isinstance(request.schedule, Schedule) else f"schedule={request.schedule!r}"
    return f"{name} with ranks={request.ranks}"


def _placed_by_hand(units: Sequence[Unit], request: Request) -> Plan:
    """A stage is a run of units on one rank. A unit with no rank of its own stays with the one before."""
    ranks = list(itertools.accumulate((unit.rank for unit in units), lambda a, b: a if b is None else b, initial=0))[1:]
    cuts = tuple(position for position in range(1, len(units)) if ranks[position] != ranks[position - 1])
    placement = tuple(ranks[position] or 0 for position in (0, *cuts))
    if set(placement) != set(range(request.ranks)):
        raise ConfigError(
            f"The graph's nodes are placed on ranks {sorted(set(placement))}, but ranks={request.ranks}. "
            f"Place at least one node on each of ranks 0 to {request.ranks - 1}, and none elsewhere."
        )
    for schedule, wanted in _choices(request):
        if placement == wanted or (isinstance(schedule, str) and RECIPES[schedule].anywhere):
            return _plan(units, request, schedule, placement, cuts, "The nodes are placed by hand.")
    raise ConfigError(
        f"The graph's stages are placed on ranks {list(placement)}, but {_described(request)} "
        f'needs {list(wanted)}. Use schedule="1f1b" or "gpipe", which suit any placement.'
    )
