"""The named schedules and `make_schedule`, judged by a simulator that shares no code with them."""

import json
import math
from pathlib import Path

import pytest

from stagewise.errors import ConfigError
from stagewise.plan.make import make_schedule
from stagewise.plan.named import RECIPES
from stagewise.plan.schedule import Schedule

CASES = json.loads((Path(__file__).parents[1] / "data" / "schedule_reference.json").read_text())["cases"]


def label(case):
    return f"{case['ranks']}x{case['microbatches']}-F{case['costs'][0]}-latency{case['latency']}"


def starts_and_makespan(orders, seconds, latency=0):
    """Return each action's start, and the makespan. `seconds[stage]` holds the times of F, B, W and BW."""
    home = {stage: rank for rank, order in enumerate(orders) for _, stage, _ in order}
    queues, clocks, starts, ends = [order[::-1] for order in orders], [0] * len(orders), {}, {}
    while any(queues):
        done = len(starts)
        for rank, queue in enumerate(queues):
            while queue:
                kind, stage, i = queue[-1]
                if kind == "F":
                    inputs = [("F", stage - 1, i)] * (stage > 0)
                elif kind == "W":
                    inputs = [("B", stage, i)]
                else:
                    inputs = [("F", stage, i)] + [("B", stage + 1, i)] * (stage + 1 in home)
                if not all(key in ends for key in inputs):
                    break
                start = max([clocks[rank], *(ends[key] + latency * (home[key[1]] != rank) for key in inputs)])
                starts[queue.pop()] = start
                clocks[rank] = ends[kind[0], stage, i] = start + seconds[stage][["F", "B", "W", "BW"].index(kind)]
        assert len(starts) > done, "deadlock"
    return starts, max(clocks)


def peak(order, sizes):
    held, most = set(), 0
    for kind, stage, i in order:
        if kind == "F":
            held.add((stage, i))
            most = max(most, sum(sizes[stage] for stage, _ in held))
        elif kind != "B":
            held.remove((stage, i))
    return most


def figures(schedule, costs, latency=0):
    """Return the makespan and the peak, when a rank's stages share its costs and activations equally."""
    share = schedule.ranks / schedule.stages
    seconds = [[share * cost for cost in (*costs, costs[1] + costs[2])]] * schedule.stages
    most = max(peak(order, [share] * schedule.stages) for order in schedule.orders)
    return starts_and_makespan(schedule.orders, seconds, latency)[1], most


def assert_in_microbatch_order(orders):
    counts = {}
    for kind, stage, microbatch in (action for order in orders for action in order):
        for part in kind:
            assert microbatch == counts.get((part, stage), 0)
            counts[part, stage] = microbatch + 1


@pytest.mark.parametrize("name", RECIPES)
def test_valid_for_any_ranks_and_microbatches(name):
    for ranks in range(1, 8):
        for microbatches in range(1, 3 * ranks + 3):
            schedule = make_schedule(name, ranks, microbatches)
            assert (schedule.placement, schedule.microbatches) == (RECIPES[name].place(ranks), microbatches)
            assert_in_microbatch_order(schedule.orders)


@pytest.mark.parametrize("case", CASES, ids=label)
def test_as_fast_and_as_small_as_the_outside_namesakes(case):
    for name, (outside, outside_peak) in case["named"].items():
        schedule = make_schedule(name, case["ranks"], case["microbatches"])
        makespan, most = figures(schedule, case["costs"], case["latency"])
        assert makespan <= 1.01 * outside, name
        assert most <= outside_peak, name
        if name not in ("v_half", "v_min"):  # these two differ in how they shorten warm-up and cool-down
            assert (makespan, most) == (outside, outside_peak), name


@pytest.mark.parametrize("p", range(3, 10))
def test_bubble_and_peak_follow_the_formulas(p):
    m = 3 * p
    f, b, w = unequal = (10, 8, 4)
    equal = (2, 2, 2)
    formulas = {
        "gpipe": (unequal, (p - 1) * (f + b + w), m),
        "1f1b": (unequal, (p - 1) * (f + b + w), p),
        "interleaved": (unequal, (p - 1) * (f + b + w) / 2, p + (p - 1) / 2),
        "breadth_first": (unequal, (p - 1) * (f + b + w) / 2, m),
        "zb_h1": (unequal, (p - 1) * (f + b - w), p),
        "zb_h2": (unequal, (p - 1) * max(f, f + b - 2 * w), 2 * p - 1),
        "interleaved_zb": (unequal, (p - 1) * (f + b - w) / 2, p),
        "zb_v": (equal, p - 1, p),
        "dualpipe_v": (equal, p - 1, p + 0.5),
        "v_half": (equal, 3 * p - (4 if p % 2 else 7), (p + 2) // 2),
        "v_min": (equal, 4 * p - (7, 5, 6)[p % 3], (p + 4) // 3),
    }
    assert formulas.keys() == RECIPES.keys()
    for name, (costs, bubble, most) in formulas.items():
        assert figures(make_schedule(name, p, m), costs) == (m * sum(costs) + bubble, most), name


@pytest.mark.parametrize("name", RECIPES)
def test_the_timetable_in_the_docstring_is_true(name):
    lines = [line.split() for line in RECIPES[name].order.__doc__.splitlines()]
    drawn = [words[2:] for words in lines if words[:1] == ["rank"]]
    schedule = make_schedule(name, len(drawn), 1 + max(int(word[-1]) for word in drawn[0] if word != "."))
    starts, makespan = starts_and_makespan(schedule.orders, [(1, 1, 1, 1)] * schedule.stages)
    rows = [{starts[action]: repr(action) for action in order} for order in schedule.orders]
    assert drawn == [[row.get(slot, ".") for slot in range(makespan)] for row in rows]


@pytest.mark.parametrize("placement", [(0, 0, 1), (1, 0), (0, 1, 0, 2, 1), (2, 0, 1, 1, 0, 2)])
def test_gpipe_and_1f1b_suit_any_placement(placement):
    assert {name for name, recipe in RECIPES.items() if recipe.anywhere} == {"gpipe", "1f1b"}
    for name in "gpipe", "1f1b":
        assert Schedule(RECIPES[name].order(placement, 5)).placement == placement


def test_a_named_schedule_may_reach_its_limits():
    assert make_schedule("1f1b", 4, 8, max_activations=4, max_stages_per_rank=1) == make_schedule("1f1b", 4, 8)
    assert make_schedule("dualpipe_v", 4, 8, max_activations=4.5).stages == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "zbv"}, "Unknown schedule 'zbv'. Did you mean 'zb_v'"),
        ({"name": None}, "Unknown schedule None"),
        ({"ranks": 0}, "ranks=0 is not a count"),
        ({"ranks": True}, "ranks=True is not a count"),
        ({"microbatches": 2.5}, "microbatches=2.5 is not a count"),
        ({"max_stages_per_rank": 0}, "max_stages_per_rank=0 is not a count"),
        ({"costs": (1, 1)}, r"costs=\(1, 1\) are not the times"),
        ({"costs": (1, -1, 1)}, "none negative"),
        ({"costs": (1, math.nan, 1)}, "three finite numbers"),
        ({"costs": 3}, "costs=3"),
        ({"latency": math.inf}, "latency=inf is not a time"),
        ({"max_activations": 0.5}, "max_activations=0.5 leaves no room"),
        ({"ranks": "4", "latency": -1}, "ranks='4' .* latency=-1"),
        ({"name": "gpipe", "max_activations": 4}, "holds 8 activations on a rank, but max_activations=4. Allow 8"),
        ({"name": "zb_v", "max_stages_per_rank": 1}, "2 stages on each rank, but max_stages_per_rank=1.*zb_h1"),
    ],
)
def test_wrong_arguments_are_explained(arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_schedule(**{"name": "auto", "ranks": 4, "microbatches": 8, **arguments})


@pytest.mark.parametrize("name", ["interleaved", "interleaved_zb", "breadth_first"])
def test_loops_of_any_number_of_laps(name):
    for ranks, microbatches, laps in [(1, 3, 3), (2, 1, 1), (2, 5, 3), (3, 7, 4), (4, 3, 3)]:
        assert list(make_schedule(name, ranks, microbatches, laps=laps).placement) == [*range(ranks)] * laps
    with pytest.raises(ConfigError, match="zb_v does not go round the ranks"):
        make_schedule("zb_v", 2, 4, laps=3)


@pytest.mark.parametrize(
    ("name", "ranks", "microbatches", "laps", "limit"),
    [
        ("1f1b", 1025, 1, None, "1,024"),
        ("zb_v", 10**400, 1, None, "1,024"),
        ("interleaved", 2, 2, 10**9, "1,024"),
        ("auto", 4, 10**9, None, "262,144"),
        ("pipedream", 2, 2**17 + 1, None, "262,144"),
        ("interleaved", 2, 2**16, 3, "262,144"),
    ],
    ids=range(6),
)
def test_a_schedule_past_the_limit_is_refused(name, ranks, microbatches, laps, limit):
    with pytest.raises(ConfigError, match=f"past the limit of {limit}"):
        make_schedule(name, ranks, microbatches, laps=laps)
