"""List the layouts: the plans that meet what the user fixed, before any search or forecast."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagewise.errors import ConfigError, unknown
from stagewise.plan.grid import Grid
from stagewise.plan.named import NAMED, loop
from stagewise.plan.plan import Plan
from stagewise.plan.planner.partition import Cuts, cuts_of, even_cuts, split_of
from stagewise.plan.programs.streams import ASYNCHRONOUS
from stagewise.plan.schedule import Schedule
from stagewise.plan.units import Unit, parameters, unit_seconds

# The simplest come first. GPipe is left out, since zb_h2 absorbs jitter as well and holds less.
_AUTO = ("1f1b", "zb_h1", "zb_v", "dualpipe_v", "interleaved_zb", "interleaved", "zb_h2", "v_half", "v_min")
# Under breadth_first, later stages finish early, which hides their reduction, and weights come once for many actions.
_AUTO_IF_WEIGHTS_MOVE = (*_AUTO, "breadth_first")
_MORE_LAPS = (3, 4, 6, 8)
MOST_PARTS = 128
"""The most parts that a stage is cut into, for resharding or offloading."""

_Choice = tuple[str | Schedule, Sequence[int]]
"""A schedule with its placement."""


@dataclass(frozen=True)
class Request:
    """The user's options that bear on the plan. The planner chooses those that are "auto"."""

    ranks: int
    microbatches: int
    schedule: str | Schedule = "auto"
    split: str | tuple[int, ...] | tuple[str, ...] = "auto"
    recompute: str = "auto"
    reserve: int = 0
    """The number of parameter elements for which `split="parameters"` leaves room in the first stage."""
    lean: bool = False
    """Whether spreading a stage must not add to the weights of the fullest rank."""
    grid: Grid = Grid()  # noqa: RUF009
    update_every: int | None = None
    spreads: bool = True
    """Whether several ranks may share a stage's microbatches."""
    offloads: tuple[str, ...] = ("never",)
    """The values of `offload` that the plan may have. Layouts get the first."""
    is_offload_given: bool = False


def layouts(units: Sequence[Unit], request: Request) -> list[Plan]:
    """Return a plan for each possible schedule, the simplest first, or raise `ConfigError` if there is none.

    With `split="auto"`, the cuts even out the units' costs.
    """
    if isinstance(request.schedule, Schedule):
        choices: list[_Choice] = [(request.schedule, request.schedule.placement)]
    else:
        moves_weights = request.grid.replicas > 1 or request.offloads[0] in ("frozen", "all")
        candidates = _AUTO_IF_WEIGHTS_MOVE if moves_weights else _AUTO
        names = candidates if request.schedule == "auto" else [request.schedule]
        choices = [(name, NAMED[name].place(request.ranks)) for name in names]
    if any(unit.rank is not None for unit in units):
        return _placed_by_hand(units, request, choices)
    marks = tuple(unit.name for unit in units[1:] if unit.marked)
    split = marks if marks and request.split == "auto" else request.split
    if not isinstance(split, str):
        return _split_by_hand(units, request, choices, split)
    if split == "auto" and request.schedule in ASYNCHRONOUS:
        # The split changes what an asynchronous schedule computes, so it must not depend on timings.
        return layouts(units, dataclasses.replace(request, split="parameters"))
    pieces = len(allowed_cuts(units)) + 1
    possible = [choice for choice in choices if len(choice[1]) <= pieces]
    if not possible:
        joined = next((f" No stage can begin at {unit.name}: {unit.joined}" for unit in units[1:] if unit.joined), "")
        cause = f"can be cut into only {pieces}." if joined else f"has only {len(units)} units."
        hint = ' or schedule="1f1b", which has one stage per rank' if request.ranks <= pieces else ", or smaller units"
        raise ConfigError(
            f"{_describe(request)} needs {len(choices[0][1])} stages, but the model {cause} "
            f"Use fewer ranks{hint}.{joined}"
        )
    measure, weights = {
        "auto": ("time", unit_seconds(units, unmeasured=1.0)),
        "uniform": ("units", [1.0] * len(units)),
        "parameters": ("parameters", [parameters([unit]) + 1.0 for unit in units]),
    }[split]
    weights[0] += request.reserve
    stage_counts = {len(placement) for _, placement in (possible if split == "auto" else possible[:1])}
    cuts = {count: even_cuts(weights, allowed_cuts(units), count) for count in stage_counts}
    reason = "" if split == "auto" else f"The split evens out the stages' {measure}."
    return [
        _plan(units, request, choice, cuts[len(choice[1])], reason) for choice in possible if len(choice[1]) in cuts
    ]


def with_more_laps(layout: Plan) -> Iterator[Plan]:
    """Yield layouts with ever more stages on each rank, if this one is a loop. Shorter stages make a smaller bubble."""
    if not isinstance(layout.schedule, str) or NAMED[layout.schedule].place is not loop or layout.ranks == 1:
        return
    allowed = allowed_cuts(layout.units)
    for placement in (tuple(loop(layout.ranks, laps)) for laps in _MORE_LAPS):
        if len(placement) <= len(allowed) + 1:
            split = split_of(even_cuts(unit_seconds(layout.units), allowed, len(placement)), len(layout.units))
            recompute = layout.recompute[:1] * len(placement)
            yield dataclasses.replace(layout, split=split, placement=placement, recompute=recompute)


def cuts_are_free(units: Sequence[Unit], request: Request) -> bool:
    """Tell whether the planner may move the cuts according to measured costs."""
    by_hand = any(unit.rank is not None for unit in units) or any(unit.marked for unit in units[1:])
    return request.split == "auto" and not by_hand and request.schedule not in ASYNCHRONOUS


def allowed_cuts(units: Sequence[Unit]) -> list[int]:
    """Return the positions of the units at which a stage other than the first may begin."""
    return [position for position, unit in enumerate(units) if position and not unit.joined]


def _plan(units: Sequence[Unit], request: Request, choice: _Choice, cuts: Cuts, reason: str) -> Plan:
    for cut in cuts:
        if units[cut].joined:
            raise ConfigError(f"A stage cannot begin at {units[cut].name}: {units[cut].joined}")
    schedule, placement = choice
    plan = Plan(
        units=tuple(units),
        split=split_of(cuts, len(units)),
        placement=tuple(placement),
        schedule=schedule,
        microbatches=request.microbatches,
        recompute=("never" if request.recompute == "auto" else request.recompute,) * len(placement),
        reason=reason,
        grid=request.grid,
        update_every=request.update_every,
        offload=request.offloads[0],
    )
    return dataclasses.replace(plan, reshard=MOST_PARTS) if plan.offloads_frozen else plan


def _split_by_hand(
    units: Sequence[Unit], request: Request, choices: list[_Choice], split: Sequence[int] | Sequence[str]
) -> list[Plan]:
    """Return the layouts for a `split` that gives each stage's number of units, or names where later stages begin."""
    if counts := [count for count in split if isinstance(count, int)]:
        if sum(counts) != len(units):
            raise ConfigError(
                f"split={counts} places {sum(counts)} units, but the model has {len(units)}. "
                f'Give counts that add up to {len(units)}, or split="auto".'
            )
        cuts = cuts_of(counts)
    else:
        cuts = tuple(_position(units, str(name)) for name in split)
        if any(a >= b for a, b in itertools.pairwise((0, *cuts))):
            raise ConfigError(
                f"split={list(split)} would begin stages at units {list(cuts)}, which leaves a stage empty. Name "
                f"the module that begins each stage after the first ({units[0].name}), in the order that they run."
            )
    if (len(cuts) + 1) % request.ranks == 0 and len(cuts) >= 2 * request.ranks:  # A loop may have more laps.
        placement = loop(request.ranks, (len(cuts) + 1) // request.ranks)
        choices = [
            *choices,
            *((name, placement) for name, _ in choices if isinstance(name, str) and NAMED[name].place is loop),
        ]
    matching = [choice for choice in choices if len(choice[1]) == len(cuts) + 1]
    if not matching:
        expected = " or ".join(map(str, sorted({len(placement) for _, placement in choices})))
        raise ConfigError(
            f"split={list(split)} makes {len(cuts) + 1} stages, but {_describe(request)} has {expected}. "
            f'Give a split into {expected} stages, or split="auto".'
        )
    return [_plan(units, request, choice, cuts, "The split is as given.") for choice in matching]


def _position(units: Sequence[Unit], name: str) -> int:
    """Return the position of the first unit that is the named module or lies inside it."""
    for position, unit in enumerate(units):
        if unit.name == name or unit.name.startswith(f"{name}."):
            return position
    raise ConfigError(unknown("unit in split:", name, (unit.name for unit in units)))


def _describe(request: Request) -> str:
    name = "the given schedule" if isinstance(request.schedule, Schedule) else f"schedule={request.schedule!r}"
    return f"{name} with ranks={request.ranks}"


def _placed_by_hand(units: Sequence[Unit], request: Request, choices: list[_Choice]) -> list[Plan]:
    """Make a stage of each run of units on one rank. A unit without a rank stays with the unit before it."""
    ranks = list(itertools.accumulate((unit.rank for unit in units), lambda a, b: a if b is None else b, initial=0))[1:]
    cuts = tuple(position for position in range(1, len(units)) if ranks[position] != ranks[position - 1])
    placement = tuple(ranks[position] or 0 for position in (0, *cuts))
    if set(placement) != set(range(request.ranks)):
        raise ConfigError(
            f"The graph's nodes are placed on ranks {sorted(set(placement))}, but ranks={request.ranks}. "
            f"Place at least one node on each of ranks 0 to {request.ranks - 1}, and none elsewhere."
        )
    suited = [
        schedule
        for schedule, expected in choices
        if placement == expected or (isinstance(schedule, str) and NAMED[schedule].suits(placement))
    ]
    if not suited:
        raise ConfigError(
            f"The graph's stages are placed on ranks {list(placement)}, but {_describe(request)} "
            f'needs {list(choices[0][1])}. Use schedule="1f1b" or "gpipe", which suit any placement.'
        )
    return [_plan(units, request, (schedule, placement), cuts, "The nodes are placed by hand.") for schedule in suited]
