"""The schedule search, judged by the simulator of the named schedules' tests."""

import math
import random

import pytest
from test_named_schedules import CASES, assert_in_microbatch_order, figures, label, peak, starts_and_makespan

from stagewise.errors import ConfigError
from stagewise.plan.make import make_schedule
from stagewise.plan.named import RECIPES, line, loop, v
from stagewise.plan.schedule import Schedule
from stagewise.plan.search import QUICK, Problem, solve, thorough_effort
from stagewise.plan.units import Cost


def search(placement, microbatches, costs, latency, sizes, limit, effort=None):
    """Return the orders that `solve` finds. `limit` may be one number for all ranks."""
    limits = limit if isinstance(limit, list) else [limit] * (max(placement) + 1)
    problem = Problem(placement, microbatches, costs, latency, sizes, limits)
    return solve(problem, effort or thorough_effort(len(placement), microbatches))[1]


def makespan(orders, costs, latency=0):
    return starts_and_makespan(orders, costs, latency)[1]


def fits(orders, sizes, limits):
    return all(peak(order, sizes) <= limit * (1 + 1e-9) for order, limit in zip(orders, limits, strict=True))


def random_problem(rng):
    """Make unequal stages, some of whose actions are free, under limits from the tightest possible to none."""
    ranks = rng.randint(1, 4)
    scattered = [*range(ranks), *rng.choices(range(ranks), k=rng.randint(0, 3))]
    placement = rng.choice([line(ranks), loop(ranks), v(ranks), tuple(rng.sample(scattered, len(scattered)))])
    times = [[rng.choice([0, 1, rng.random(), 3 * rng.random()]) for _ in "FBW"] for _ in placement]
    costs = [Cost(f, b, w, (b + w) * rng.choice([0.7, 0.95, 1, 1.2])) for f, b, w in times]
    sizes = [rng.choice([0, 0.1, 1, rng.random()]) for _ in placement]
    least = [sum(size for size, home in zip(sizes, placement, strict=True) if home == rank) for rank in range(ranks)]
    limits = [rng.choice([amount, 2.5 * amount, ranks * amount, math.inf]) for amount in least]
    return placement, rng.randint(1, 9), costs, rng.choice([0, 0.05, 2]), sizes, limits


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("case", CASES, ids=label)
def test_auto_is_never_slower_than_the_best_outside_scheduler(case, times):
    ranks, microbatches, costs, latency = (case[key] for key in ("ranks", "microbatches", "costs", "latency"))
    schedule = make_schedule("auto", ranks, microbatches, costs=costs, latency=latency, max_activations=times * ranks)
    time, most = figures(schedule, costs, latency)
    roomy = ranks in (4, 8) and microbatches == ranks and len(set(costs)) > 1 and not latency
    assert case["bound"][times - 1] <= time <= case["best"][times - 1] * (0.98 if roomy else 1)
    assert most <= times * ranks


@pytest.mark.parametrize("ranks", [3, 5, 6])
@pytest.mark.parametrize("costs", [(2, 2, 2), (29802, 29428, 19530)])
def test_auto_reaches_the_lower_bound_in_other_cases(ranks, costs):
    for microbatches in ranks + 1, 2 * ranks + 1:
        time, most = figures(make_schedule("auto", ranks, microbatches, costs=costs), costs)
        assert time == microbatches * sum(costs) + (ranks - 1) * costs[0] / 2
        assert most <= ranks


@pytest.mark.parametrize(("name", "limit"), [("v_min", 2), ("v_half", 3), ("interleaved", 5.5), ("gpipe", math.inf)])
def test_auto_is_no_slower_than_a_named_schedule_of_the_same_peak(name, limit):
    costs, latency = (10, 9, 5), 1
    time, most = figures(make_schedule("auto", 4, 8, costs=costs, latency=latency, max_activations=limit), costs, 1)
    assert time <= figures(make_schedule(name, 4, 8, max_activations=limit), costs, latency)[0]
    assert most <= limit


def test_auto_keeps_one_stage_on_a_rank_when_told_to_or_when_transfers_are_slow():
    assert make_schedule("auto", 3, 6).stages == 6
    assert make_schedule("auto", 3, 6, max_stages_per_rank=1).stages == 3
    assert make_schedule("auto", 3, 6, latency=10).stages == 3


@pytest.mark.parametrize("costs", [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 1), (1e-9, 1, 1e9)])
def test_auto_takes_any_costs_and_the_tightest_limit(costs):
    for ranks, microbatches in (1, 1), (1, 3), (3, 1), (3, 4):
        schedule = make_schedule("auto", ranks, microbatches, costs=costs, max_activations=1)
        assert (schedule.ranks, schedule.microbatches, figures(schedule, costs)[1]) == (ranks, microbatches, 1)


@pytest.mark.parametrize("seed", range(4))
def test_any_problem_gets_a_valid_schedule_within_its_limits(seed):
    rng = random.Random(seed)
    for _ in range(100):
        placement, microbatches, _, _, sizes, limits = problem = random_problem(rng)
        orders = search(*problem, effort=rng.choice([1, QUICK, 30]))
        schedule = Schedule(orders)
        assert (schedule.placement, schedule.microbatches) == (placement, microbatches)
        assert fits(orders, sizes, limits)
        assert_in_microbatch_order(orders)


def test_no_named_schedule_that_fits_is_faster_on_unequal_stages():
    rng = random.Random(4)
    for _ in range(100):
        placement, microbatches, costs, latency, sizes, limits = problem = random_problem(rng)
        time = makespan(search(*problem, effort=40), costs, latency)
        for name, recipe in RECIPES.items():
            if recipe.anywhere or recipe.place(len(limits)) == placement:
                orders = recipe.order(placement, microbatches)
                assert not fits(orders, sizes, limits) or time <= makespan(orders, costs, latency) * (1 + 1e-9), name


def test_the_same_arguments_give_the_same_schedule_and_the_global_generator_is_left_alone():
    problem = v(3), 5, [Cost(1 + stage / 7, 1, 0.6, 1.5) for stage in range(6)], 0.1, [1] * 6, 6
    state = random.getstate()
    assert search(*problem, effort=60) == search(*problem, effort=60)
    assert random.getstate() == state


@pytest.mark.parametrize("place", [line, loop, v])
def test_the_busiest_rank_never_waits_behind_a_first_stage_that_costs_almost_nothing(place):
    placement = place(2)
    costs = [Cost(0.01, 0, 0.01, 0.01), *[Cost(1, 1, 1, 2)] * (len(placement) - 1)]
    orders = search(placement, 8, costs, 0, [1] * len(placement), 8, QUICK)
    assert makespan(orders, costs) == pytest.approx(0.01 + 8 * 3 * placement.count(1))


def test_bw_is_used_where_it_is_cheaper_and_only_there():
    costs = [Cost(1, 1, 1, 2.5), Cost(2, 2, 2, 3)]
    first, second = search(line(2), 16, costs, 0, [1, 1], 4, QUICK)
    assert not any(action.kind == "BW" for action in first)
    assert sum(action.kind == "BW" for action in second) >= 14


def test_a_cheaper_bw_is_still_split_where_that_shortens_the_cool_down():
    costs = [Cost(1, 1, 1, 1.9)] * 4
    orders = search(line(4), 16, costs, 0, [1] * 4, 8)
    assert {action.kind for action in orders[-1]} == {"F", "B", "W", "BW"}
    assert all(
        makespan(orders, costs) < makespan(make_schedule(name, 4, 16).orders, costs) for name in ("1f1b", "zb_h2")
    )


def test_a_limit_that_admits_no_schedule_is_explained():
    with pytest.raises(ConfigError, match=r"take 5 on rank 1, where the limit is 4\. Raise the limit"):
        search(v(2), 4, [Cost(1, 1, 1, 2)] * 4, 0, [1, 2, 3, 1], [9, 4])
