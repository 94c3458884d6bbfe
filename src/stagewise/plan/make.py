"""Schedules without a model."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence

from stagewise.errors import ConfigError, unknown
from stagewise.plan.actions import Action, Orders
from stagewise.plan.named import NAMED, RECIPES, Recipe, line, loop, v
from stagewise.plan.programs.streams import ASYNCHRONOUS
from stagewise.plan.schedule import Schedule
from stagewise.plan.search import ROUNDING, Problem, peaks, solve, thorough
from stagewise.plan.units import Cost

MOST_RANKS, MOST_WORK = 2**10, 2**18
"""The limits on ranks, and on ranks times microbatches. Time grows with the square of the one, and with the other."""


def make_schedule(
    name: str,
    ranks: int,
    microbatches: int,
    *,
    costs: Sequence[float] = (1, 1, 1),
    latency: float = 0,
    max_activations: float | None = None,
    max_stages_per_rank: int = 2,
    laps: int | None = None,
) -> Schedule:
    """The schedule of that name, or for `"auto"` the fastest that a search finds.

    `costs` are the times of one microbatch's F, B and W on one rank, and `latency` is that of a
    transfer between ranks. `max_activations` is the most microbatches whose activations a rank may
    hold; for `"auto"` it defaults to `ranks`, as under 1F1B. Where a rank has two stages, each
    takes half the time and holds half as much. `laps` gives `interleaved`, `interleaved_zb` and
    `breadth_first` that many stages on each rank, in place of two.

    There may be up to 1,024 ranks, and `ranks * microbatches` may be up to 262,144. With `laps`, each
    rank counts that many times. Past that, or for any other wrong argument, it raises `ConfigError`.
    """
    counts = {"ranks": ranks, "microbatches": microbatches, "max_stages_per_rank": max_stages_per_rank}
    counts |= {} if laps is None else {"laps": laps}
    if faults := list(_faults(name, counts, costs, latency, max_activations)):
        raise ConfigError(" ".join(faults))
    _check_size(int(ranks), int(microbatches), laps)
    if laps is not None:
        if name == "auto" or NAMED[name].place is not loop:
            looped = ", ".join(other for other, recipe in NAMED.items() if recipe.place is loop)
            raise ConfigError(f"{name} does not go round the ranks in laps. Leave laps out, or choose from: {looped}.")
        recipe = NAMED[name]._replace(place=lambda ranks: loop(ranks, laps))
        return Schedule(_named(name, recipe, ranks, microbatches, max_activations, laps))
    if name == "auto":
        limit = ranks if max_activations is None else max_activations
        return Schedule(_searched(ranks, microbatches, costs, latency, limit, max_stages_per_rank))
    return Schedule(
        _named(name, NAMED[name], ranks, microbatches, max_activations, max_stages_per_rank),
        name * (name in ASYNCHRONOUS),
    )


def _check_size(ranks: int, microbatches: int, laps: int | None) -> None:
    size, what = ranks, f"ranks={ranks}"
    if laps is not None:
        size, what = ranks * int(laps), f"ranks={ranks} x laps={laps}"
    if size > MOST_RANKS:
        raise ConfigError(f"{what} is past the limit of {MOST_RANKS:,} for a schedule. Use fewer.")
    if size * microbatches > MOST_WORK:
        raise ConfigError(
            f"{what} x microbatches={microbatches} is past the limit of {MOST_WORK:,} for a schedule. "
            f"Use at most {MOST_WORK // size:,} microbatches, and accumulate gradients over several calls."
        )


def _searched(ranks: int, microbatches: int, costs: Sequence[float], latency: float, limit: float, most: int) -> Orders:
    fastest, best = math.inf, list[list[Action]]()
    effort = thorough(2 * ranks, microbatches)
    # V nearly always wins, unless transfers are slow, so the others get less of the effort.
    shares = [(v, 1), (line, 2), (loop, 8)] if most > 1 and ranks > 1 else [(line, 1)]
    for place, share in shares:
        placement = place(ranks)
        stages, part = len(placement), ranks / len(placement)
        forward, backward, weight = (part * cost for cost in costs)
        cost = Cost(forward, backward, weight, backward + weight)
        problem = Problem(placement, microbatches, [cost] * stages, latency, [part] * stages, [limit] * ranks)
        if effort >= share and problem.bound() * ROUNDING < fastest:
            makespan, orders = solve(problem, effort // share)
            if makespan < fastest:
                fastest, best = makespan, orders
    return best


def _named(name: str, recipe: Recipe, ranks: int, microbatches: int, limit: float | None, most: int) -> Orders:
    placement = recipe.place(ranks)
    if (each := len(placement) // ranks) > most:
        others = ", ".join(other for other, recipe in RECIPES.items() if recipe.place is line)
        raise ConfigError(
            f"{name} has {each} stages on each rank, but max_stages_per_rank={most}. "
            f"Allow {each}, or choose from: auto, {others}."
        )
    orders = recipe.order(placement, microbatches)
    if limit is not None and (peak := max(peaks(orders, [1 / each] * len(placement)))) > limit:
        raise ConfigError(
            f"{name} with ranks={ranks} and microbatches={microbatches} holds {peak:g} activations on a rank, "
            f'but max_activations={limit}. Allow {peak:g}, or use "auto", which keeps within the limit.'
        )
    return orders


def _faults(name: object, counts: Mapping[str, object], costs: object, latency: object, limit: object) -> Iterator[str]:
    if name not in (names := ("auto", *NAMED)):
        yield unknown("schedule", name, names)
    for what, count in counts.items():
        if not (_at_least(count, 1) and isinstance(count, numbers.Integral)):
            yield f"{what}={count!r} is not a count. Give a whole number from 1 up."
    if not (isinstance(costs, Sequence) and len(costs) == 3 and all(map(_is_time, costs))):
        yield f"costs={costs!r} are not the times of F, B and W. Give three finite numbers, none negative."
    if not _is_time(latency):
        yield f"latency={latency!r} is not a time. Give a finite number from 0 up."
    if limit is not None and not _at_least(limit, 1):
        yield f"max_activations={limit!r} leaves no room for one microbatch. Give a number from 1 up, or None."


def _at_least(value: object, least: int) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value >= least  # type: ignore[operator]


def _is_time(value: object) -> bool:
    return _at_least(value, 0) and value != math.inf
