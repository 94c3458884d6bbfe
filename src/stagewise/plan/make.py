"""`make_schedule`, which builds a named schedule or searches for one, without a model."""

import logging
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence

from stagewise.errors import ConfigError, unknown
from stagewise.plan.actions import Orders
from stagewise.plan.named import NAMED, RECIPES, Placement, line, loop, v
from stagewise.plan.programs.streams import ASYNCHRONOUS
from stagewise.plan.schedule import Schedule
from stagewise.plan.search import ROUNDING, Problem, peaks, solve, thorough_effort
from stagewise.plan.units import Cost

logger = logging.getLogger(__name__)

MAX_RANKS = 2**10
"""The limit on ranks. The time to build a schedule grows with their square."""
MAX_WORK = 2**18
"""The limit on ranks times microbatches. The time to build a schedule grows with that product."""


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
    """Build a named pipeline schedule, or search for the fastest one.

    Where a rank has two stages, each stage is taken to need half the time and half the activation memory.

    Args:
        name: "auto" to search, or the name of a schedule. With one stage on each rank there are "gpipe", "1f1b",
            "zb_h1" and "zb_h2". With two there are "interleaved", "interleaved_zb", "breadth_first", "zb_v",
            "dualpipe_v", "v_half" and "v_min". The asynchronous ones are "pipedream", "pipedream_2bw", "ampnet",
            "spectrain" and "xpipe".
        ranks: The number of pipeline ranks, up to 1,024.
        microbatches: The number of microbatches. `ranks * microbatches` may be up to 262,144.
        costs: The times of one microbatch's forward (F), input gradient (B) and weight gradient (W) on one rank, in
            any unit. Only "auto" uses them.
        latency: The time of a transfer between ranks, in the same unit. Only "auto" uses it.
        max_activations: The most microbatches whose activations a rank may hold. For "auto" it defaults to `ranks`,
            as under 1F1B. A named schedule has no limit by default, and is refused if it exceeds a given one.
        max_stages_per_rank: With 1, "auto" keeps to one stage on each rank, and schedules with two are refused.
        laps: The number of stages on each rank under "interleaved", "interleaved_zb" and "breadth_first", in place of
            two, whatever `max_stages_per_rank` is. Each rank then counts that many times towards the limits above.

    Returns:
        A checked `Schedule`, which `sw.Pipeline(schedule=...)` takes. The same arguments always give the same one.

    Raises:
        ConfigError: An argument is wrong or past its limit, the named schedule exceeds `max_activations` or
            `max_stages_per_rank`, or `laps` is given for a schedule that has none.

    Example:
        >>> sw.make_schedule("1f1b", ranks=2, microbatches=3)
        rank 0  0F0 0F1 0BW0 0F2 0BW1 0BW2
        rank 1  1F0 1BW0 1F1 1BW1 1F2 1BW2
    """
    counts = {"ranks": ranks, "microbatches": microbatches, "max_stages_per_rank": max_stages_per_rank}
    if laps is not None:
        counts["laps"] = laps
    if faults := list(_argument_faults(name, counts, costs, latency, max_activations)):
        raise ConfigError(" ".join(faults))
    size = int(ranks) * int(laps or 1)
    arguments = f"ranks={ranks}" if laps is None else f"ranks={ranks} x laps={laps}"
    if size > MAX_RANKS:
        raise ConfigError(f"{arguments} is past the limit of {MAX_RANKS:,} for a schedule. Use fewer.")
    if size * int(microbatches) > MAX_WORK:
        raise ConfigError(
            f"{arguments} x microbatches={microbatches} is past the limit of {MAX_WORK:,} for a schedule. "
            f"Use at most {MAX_WORK // size:,} microbatches, and accumulate gradients over several calls."
        )
    if laps is not None:
        if name == "auto" or NAMED[name].place is not loop:
            looped = ", ".join(known for known, recipe in NAMED.items() if recipe.place is loop)
            raise ConfigError(f"{name} does not go round the ranks in laps. Leave laps out, or choose from: {looped}.")
        return Schedule(_named_orders(name, loop(ranks, laps), ranks, microbatches, max_activations, laps))
    if name == "auto":
        limit = ranks if max_activations is None else max_activations
        return Schedule(_fastest_orders(ranks, microbatches, costs, latency, limit, max_stages_per_rank))
    orders = _named_orders(name, NAMED[name].place(ranks), ranks, microbatches, max_activations, max_stages_per_rank)
    return Schedule(orders, name if name in ASYNCHRONOUS else "")


def _fastest_orders(
    ranks: int, microbatches: int, costs: Sequence[float], latency: float, limit: float, max_stages: int
) -> Orders:
    """Search under each placement that is allowed, and return the orders with the shortest makespan."""
    by_makespan: dict[float, Orders] = {math.inf: []}
    effort = thorough_effort(2 * ranks, microbatches)
    # V nearly always wins, unless transfers are slow, so the other placements get a fraction of the effort.
    divisors = {v: 1, line: 2, loop: 8} if max_stages > 1 and ranks > 1 else {line: 1}
    for place, divisor in divisors.items():
        stages = len(place(ranks))
        share = ranks / stages
        forward, backward, weight = (share * cost for cost in costs)
        cost = Cost(forward, backward, weight, backward + weight)
        problem = Problem(place(ranks), microbatches, [cost] * stages, latency, [share] * stages, [limit] * ranks)
        if effort >= divisor and problem.lower_bound() * ROUNDING < min(by_makespan):
            makespan, orders = solve(problem, effort // divisor)
            logger.debug("The search reached a makespan of %g under the %s placement.", makespan, place.__name__)
            by_makespan.setdefault(makespan, orders)
    return by_makespan[min(by_makespan)]


def _named_orders(
    name: str, placement: Placement, ranks: int, microbatches: int, limit: float | None, max_stages: int
) -> Orders:
    """Return a named schedule's orders, or raise `ConfigError` if it has too many stages or activations on a rank."""
    if (per_rank := len(placement) // ranks) > max_stages:
        alternatives = ", ".join(known for known, recipe in RECIPES.items() if recipe.place is line)
        raise ConfigError(
            f"{name} has {per_rank} stages on each rank, but max_stages_per_rank={max_stages}. "
            f"Allow {per_rank}, or choose from: auto, {alternatives}."
        )
    orders = NAMED[name].order(placement, microbatches)
    if limit is not None and (peak := max(peaks(orders, [1 / per_rank] * len(placement)))) > limit:
        raise ConfigError(
            f"{name} with ranks={ranks} and microbatches={microbatches} holds {peak:g} activations on a rank, "
            f'but max_activations={limit}. Allow {peak:g}, or use "auto", which keeps within the limit.'
        )
    return orders


def _argument_faults(
    name: object, counts: Mapping[str, object], costs: object, latency: object, limit: object
) -> Iterator[str]:
    if name not in ("auto", *NAMED):
        yield unknown("schedule", name, ("auto", *NAMED))
    for argument, count in counts.items():
        if not (_at_least(count, 1) and isinstance(count, numbers.Integral)):
            yield f"{argument}={count!r} is not a count. Give a whole number from 1 up."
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
