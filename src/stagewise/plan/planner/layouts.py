"""The plans that meet what the user fixed, before any cost is known."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagewise.errors import ConfigError, unknown
from stagewise.plan.grid import Grid
from stagewise.plan.named import NAMED
from stagewise.plan.plan import Plan
from stagewise.plan.planner.partition import Cuts, counts_of, cuts_of, even_cuts
from stagewise.plan.programs.streams import ASYNCHRONOUS
from stagewise.plan.schedule import Schedule
from stagewise.plan.units import Unit, parameters

# The simplest first. GPipe and breadth-first are never forecast to beat 1F1B and interleaved, and hold more.
_AUTO = ("1f1b", "zb_h1", "zb_v", "dualpipe_v", "interleaved_zb", "interleaved", "zb_h2", "v_half", "v_min")

_Choice = tuple[str | Schedule, Sequence[int]]
"""A schedule with its placement."""


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    ranks: int
    microbatches: int
    schedule: str | Schedule = "auto"
    split: str | tuple[int, ...] | tuple[str, ...] = "auto"
    recompute: str = "auto"
    reserve: int = 0
    """Parameters' worth of room that `split="parameters"` leaves free in the first stage."""
    lean: bool = False
    """Whether spreading must not add to the weights of the fullest rank."""
    grid: Grid = Grid()  # noqa: RUF009
    update_every: int | None = None


def layouts(units: Sequence[Unit], request: Request) -> list[Plan]:
    """A plan for each schedule that is possible, the simplest first. `split="auto"` evens out the units' costs."""
    choices = _choices(request)
    if any(unit.rank is not None for unit in units):
        return _placed_by_hand(units, request, choices)
    marks = tuple(unit.name for unit in units[1:] if unit.marked)
    if not isinstance(split := marks if marks and request.split == "auto" else request.split, str):
        cuts = _given_cuts(units, split)
        if not (matching := [choice for choice in choices if len(choice[1]) == len(cuts) + 1]):
            raise _other_count(split, len(cuts) + 1, choices, request)
        return [_plan(units, request, choice, cuts, "The split is as given.") for choice in matching]
    if split == "auto" and request.schedule in ASYNCHRONOUS:  # the result depends on it, so no time may decide
        return layouts(units, dataclasses.replace(request, split="parameters"))
    allowed = allowed_cuts(units)
    if not (fitting := [choice for choice in choices if len(choice[1]) <= len(allowed) + 1]):
        raise _too_few(units, len(allowed) + 1, len(choices[0][1]), request)
    what, weights = {
        "auto": ("time", [unit.cost.F + unit.cost.BW if unit.cost else 1.0 for unit in units]),
        "uniform": ("units", [1.0] * len(units)),
        "parameters": ("parameters", [parameters([unit]) + 1.0 for unit in units]),
    }[split]
    weights[0] += request.reserve
    counts = {len(placement) for _, placement in (fitting if request.split == "auto" else fitting[:1])}
    evened = {count: even_cuts(weights, allowed, count) for count in counts}
    reason = "" if request.split == "auto" else f"The split evens out the stages' {what}."
    return [_plan(units, request, c, evened[len(c[1])], reason) for c in fitting if len(c[1]) in counts]


def cuts_are_free(units: Sequence[Unit], request: Request) -> bool:
    by_hand = any(unit.rank is not None or (i and unit.marked) for i, unit in enumerate(units))
    return request.split == "auto" and not by_hand and request.schedule not in ASYNCHRONOUS


def allowed_cuts(units: Sequence[Unit]) -> list[int]:
    return [position for position, unit in enumerate(units) if position and not unit.joined]


def _choices(request: Request) -> list[_Choice]:
    if isinstance(request.schedule, Schedule):
        return [(request.schedule, request.schedule.placement)]
    names = [request.schedule] if request.schedule != "auto" else _AUTO
    return [(name, NAMED[name].place(request.ranks)) for name in names]


def _plan(units: Sequence[Unit], request: Request, choice: _Choice, cuts: Cuts, why: str) -> Plan:
    for cut in cuts:
        if units[cut].joined:
            raise ConfigError(f"A stage cannot begin at {units[cut].name}: {units[cut].joined}")
    schedule, placement = choice
    recompute = ("never" if request.recompute == "auto" else request.recompute,) * len(placement)
    split = counts_of(cuts, len(units))
    rest: dict[str, Any] = {"reason": why, "grid": request.grid, "update_every": request.update_every}
    return Plan(tuple(units), split, tuple(placement), schedule, request.microbatches, recompute, **rest)


def _given_cuts(units: Sequence[Unit], split: Sequence[int] | Sequence[str]) -> Cuts:
    if counts := [count for count in split if isinstance(count, int)]:
        if sum(counts) != len(units):
            raise ConfigError(
                f"split={counts} places {sum(counts)} units, but the model has {len(units)}. "
                f'Give counts that add up to {len(units)}, or split="auto".'
            )
        return cuts_of(counts)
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


def _other_count(split: Sequence[object], stages: int, choices: list[_Choice], request: Request) -> ConfigError:
    counts = " or ".join(map(str, sorted({len(placement) for _, placement in choices})))
    return ConfigError(
        f"split={list(split)} makes {stages} stages, but {_described(request)} has {counts}. "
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


def _placed_by_hand(units: Sequence[Unit], request: Request, choices: list[_Choice]) -> list[Plan]:
    """A stage is a run of units on one rank. A unit with no rank of its own stays with the one before."""
    ranks = list(itertools.accumulate((unit.rank for unit in units), lambda a, b: a if b is None else b, initial=0))[1:]
    cuts = tuple(position for position in range(1, len(units)) if ranks[position] != ranks[position - 1])
    placement = tuple(ranks[position] or 0 for position in (0, *cuts))
    if set(placement) != set(range(request.ranks)):
        raise ConfigError(
            f"The graph's nodes are placed on ranks {sorted(set(placement))}, but ranks={request.ranks}. "
            f"Place at least one node on each of ranks 0 to {request.ranks - 1}, and none elsewhere."
        )
    suited = [s for s, wanted in choices if placement == wanted or (isinstance(s, str) and NAMED[s].anywhere)]
    if not suited:
        raise ConfigError(
            f"The graph's stages are placed on ranks {list(placement)}, but {_described(request)} "
            f'needs {list(choices[0][1])}. Use schedule="1f1b" or "gpipe", which suit any placement.'
        )
    return [_plan(units, request, (schedule, placement), cuts, "The nodes are placed by hand.") for schedule in suited]
