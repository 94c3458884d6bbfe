"""The planner, on made-up costs, so that nothing here depends on a clock."""

import dataclasses
import logging
import random
import statistics

import pytest
from grids import SHARDS

import stagewise as sw
from stagewise.plan.amounts import read_bytes, show_bytes
from stagewise.plan.costs.machine import Machine, Update
from stagewise.plan.costs.scaling import microbatch_counts, scaled
from stagewise.plan.grid import Grid, owners
from stagewise.plan.named import RECIPES
from stagewise.plan.planner import choose
from stagewise.plan.planner.choose import best_plan, best_plan_for_whole_loss
from stagewise.plan.planner.layouts import Request
from stagewise.plan.programs.timeline import makespan, simulate
from stagewise.plan.units import Cost, Footprint, Size, Unit, Value

HOP = 3e-6  # seconds for each step round a ring
MIB = 2**20


def chain(milliseconds, weights=MIB, saved=8 * MIB):
    footprint = Footprint(saved, saved // 2, saved // 4, saved // 16)
    return [
        Unit(str(i), {f"{i}.w": Size(weights // 4, weights, True)}, (Value(i - 1),) if i else (), cost, footprint)
        for i, cost in enumerate(Cost(t / 1e3, t / 1e3, 0.7 * t / 1e3, 1.7 * t / 1e3) for t in milliseconds)
    ]


def machine(ranks=2, limit=2**40, **fields):
    limits = limit if isinstance(limit, tuple) else (limit,) * ranks
    return Machine(**{"speeds": (1.0,) * ranks, "limits": limits, "link": 1e10, "update": Update(state=2.0)} | fields)


def plan_for(units, on, microbatches=8, **request):
    plan = best_plan({microbatches: units}, Request(len(on.speeds), microbatches, **request), on)
    for count in (microbatches, 1, microbatches + 1):  # the checker must accept every one
        plan.programs(count)
        plan.programs(count, backward=False)
    return plan


def peaks(plan):
    return [memory.total for memory in plan.predicted.memory]


def work(plan, rank):
    return sum(count for count, home in zip(plan.split, plan.placement, strict=True) if home == rank)


@pytest.mark.parametrize("seed", range(6))
def test_auto_is_as_fast_as_every_named_schedule(seed):
    rng = random.Random(seed)
    units, count = chain([rng.uniform(1, 10) for _ in range(rng.randint(4, 9))]), rng.randint(1, 6)
    named = min(plan_for(units, machine(), count, schedule=name).predicted.seconds for name in RECIPES)
    assert plan_for(units, machine(), count).predicted.seconds <= named / 0.99


@pytest.mark.parametrize("seed", range(12))
def test_any_limit_is_kept_or_refused_with_one_that_is_enough(seed):
    rng = random.Random(seed)
    ranks, count = rng.randint(1, 4), rng.randint(1, 8)
    units = chain([rng.choice([1, 1, 2, 30]) for _ in range(rng.randint(4, 10))], saved=rng.choice([1, 16]) * MIB)
    limit = int(max(peaks(plan_for(units, machine(ranks), count))) * rng.uniform(0.1, 0.9))
    try:
        plan = plan_for(units, machine(ranks, limit), count)
    except sw.ConfigError as error:
        needed = int(str(error).partition("would help: memory_limit=")[2].split()[0])
        assert needed > limit
        plan = plan_for(units, machine(ranks, limit := needed), count)
    assert max(peaks(plan)) <= limit


def test_the_planner_logs_what_it_chose_and_why(caplog):
    with caplog.at_level(logging.DEBUG, "stagewise.plan"):
        plan = plan_for(chain([1] * 4), machine())
    (choice,) = (record.getMessage() for record in caplog.records if record.levelno >= logging.INFO)
    assert choice.startswith(f"Chose {plan.schedule}") and f"split={plan.split}" in choice
    assert f"{1e3 * plan.predicted.seconds:.1f} ms" in choice and plan.reason and plan.reason in choice
    assert any(message.startswith("Considered v_min") for message in caplog.messages)


def test_a_schedule_that_cannot_serve_a_loss_on_the_whole_batch_is_logged_or_raised(caplog):
    request = Request(2, 8, recompute="never")
    with caplog.at_level(logging.INFO, "stagewise.plan"):
        plan = best_plan_for_whole_loss({8: chain([1] * 4)}, request, machine(2, 64 * MIB))
    assert plan.schedule != "gpipe" and "schedule='gpipe' cannot serve the loss on the whole batch: No" in caplog.text
    with pytest.raises(sw.ConfigError, match="No plan fits") as caught:
        best_plan_for_whole_loss({8: chain([1] * 4)}, request, machine(2, MIB))
    assert 'schedule="auto"' not in str(caught.value)


def test_memory_is_counted():
    plan = plan_for(chain([1] * 4), machine(), schedule="1f1b", split=(2, 2))
    first, last = plan.predicted.memory
    assert first[:3] == last[:3] == (2 * MIB, 2 * MIB, 4 * MIB)
    assert first.activations == (2 * 16 + 2) * MIB  # two microbatches, and the scratch of one unit
    assert last.activations == (16 + 0.5 + 2) * MIB  # one, with its input
    assert first.messages == last.messages == MIB


def test_only_the_stages_that_must_recompute_do():
    fixed = {"schedule": "1f1b", "split": (2, 2, 2, 2)}
    free = plan_for(chain([1] * 8), machine(4), **fixed)
    tight = plan_for(chain([1] * 8), machine(4, peaks(free)[2]), **fixed)
    assert free.recompute == ("never",) * 4 and tight.recompute == ("always", "always", "never", "never")
    assert tight.predicted.seconds > free.predicted.seconds


@pytest.mark.parametrize(("host_link", "way"), [(0.0, "always"), (1e8, "always"), (1e11, "offload")])
def test_offloading_is_chosen_if_it_is_quicker(host_link, way):
    on = machine(2, 64 * MIB, host_link=host_link)
    assert plan_for(chain([1] * 4), on, schedule="gpipe", split=(2, 2)).recompute == (way, way)


def test_a_leaner_schedule_comes_before_recomputation():
    units = chain([1] * 16)
    plan = plan_for(units, machine(4, int(0.85 * max(peaks(plan_for(units, machine(4), 16, schedule="1f1b"))))), 16)
    assert set(plan.recompute) == {"never"}


def test_nothing_fits():
    with pytest.raises(sw.ConfigError) as caught:
        plan_for(chain([1] * 4, weights=100 * MIB), machine(2, 500 * MIB), recompute="never")
    parts = (
        "200.0 MiB for weights",
        "200.0 MiB for gradients",
        "400.0 MiB for optimizer state",
        "500.0 MiB",
        "more ranks",
    )
    assert all(part in str(caught.value) for part in parts) and "smaller batch" not in str(caught.value)


def test_ranks_differ_in_speed_and_memory():
    assert work(plan_for(chain([1] * 12), machine(speeds=(1.0, 3.0)), 16, schedule="zb_h1"), 1) == 9
    small = plan_for(chain([1] * 12, weights=100 * MIB, saved=MIB), machine(2, (1000 * MIB, 5000 * MIB)))
    assert work(small, 0) == 2


@pytest.mark.parametrize(("ranks", "where"), [(2, 4), (4, 8), (2, 0), (3, 3)])
def test_a_heavy_unit_does_not_set_the_pace(ranks, where):
    times = [2] * (2 * ranks + 1)
    times[where] = 24
    plan = plan_for(chain(times), machine(ranks), 16)
    assert len(plan.holders[f"{where}.w"]) > 1
    assert plan.predicted.seconds < 1.25 * 16 * 2.7e-3 * sum(times) / ranks < 16 * 2.7e-3 * 24


def test_jitter_costs_a_tight_schedule_more_than_a_loose_one():
    def delay(schedule):
        calm, jittery = (plan_for(chain([1] * 2), machine(jitter=j), 32, schedule=schedule) for j in (0.0, 0.1))
        return jittery.predicted.seconds / calm.predicted.seconds - 1

    assert 0 < 2 * delay("gpipe") < delay("1f1b") < 0.1


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb_h1", "interleaved"])
def test_the_forecast_of_jitter_is_near_the_mean_of_random_steps(schedule):
    plan, draws = plan_for(chain([1] * 8), machine(4, jitter=0.1), 16, schedule=schedule), random.Random(0)

    def step(deviation):
        def seconds(action):
            return plan.forecast.seconds(action) * draws.gauss(1, deviation)

        return makespan(simulate(plan.orders(16), list(plan.crossings), seconds, plan.machine.latency))

    expected = plan.predicted.seconds - max(plan.forecast.update_seconds)
    mean = statistics.fmean(step(0.1) for _ in range(30))
    assert step(0.0) < expected == pytest.approx(mean, rel=0.01)


def test_weight_gradients_that_come_in_lumps_add_to_the_jitter():
    def seconds(waiting, jitter):
        units = chain([0.04] * 8, saved=2**14)
        units = [dataclasses.replace(u, footprint=u.footprint._replace(waiting=waiting * 2**13)) for u in units]
        return plan_for(units, machine(jitter=jitter), 32, schedule="1f1b").predicted.seconds

    assert seconds(7, 0.1) > 1.05 * seconds(0, 0.1) and seconds(7, 0.0) == seconds(0, 0.0)
    assert seconds(31, 0.1) == seconds(0, 0.1), "the only lump comes at the end"


def test_without_weight_gradients_a_rank_gets_more_than_two_stages():
    units = [dataclasses.replace(unit, cost=Cost(0.02, 0.02, 0.0, 0.02)) for unit in chain([1] * 24)]
    plan = plan_for(units, machine(), 4)
    with_two = [plan_for(units, machine(), 4, schedule=name).predicted.seconds for name in RECIPES]
    assert len(plan.rank_stages[0]) > 2 and plan.predicted.seconds < 0.97 * min(with_two)
    assert sw.Plan.from_json(plan.to_json()) == plan
    assert len(plan_for(units, machine(action_seconds=0.02), 4).split) <= 4, "each further stage has its overhead"


def test_a_given_split_may_make_more_laps():
    plan = plan_for(chain([1] * 6), machine(), schedule="interleaved", split=(1,) * 6)
    assert plan.placement == (0, 1) * 3
    with pytest.raises(sw.ConfigError, match="makes 6 stages"):
        plan_for(chain([1] * 6), machine(), schedule="zb_v", split=(1,) * 6)


def test_an_odd_block_is_shared():
    plan = plan_for(chain([10] * 5), machine(), 8)
    assert sorted(map(len, plan.holders.values())) == [1, 1, 1, 1, 2] and plan.predicted.idle < 0.06


@pytest.mark.parametrize("bar", ["state", "split", "schedule", "lean", "slow link"])
def test_what_bars_spreading(bar):
    units = chain([2, 2, 2, 2, 24], weights=64 * MIB)
    units[4] = dataclasses.replace(units[4], stateful=bar == "state")
    request = {"split": {"split": (4, 1)}, "schedule": {"schedule": "zb_v"}, "lean": {"lean": True}}.get(bar, {})
    if bar == "lean":
        units[4] = dataclasses.replace(units[4], tensors={"4.w": Size(128 * MIB, 512 * MIB, True)})
    plan = plan_for(units, machine(link=1e8 if bar == "slow link" else 1e10), **request)
    assert plan.holders["4.w"] == (plan.placement[-1],)


def test_microbatches_weigh_the_bubble_against_what_each_costs():
    def chosen(fixed, limit=2**40):
        small, large = (chain([fixed + rows / 8] * 4, saved=rows * MIB) for rows in (4, 16))
        variants = {count: scaled((4, small), (16, large), 64 // count) for count in microbatch_counts(2, 64)}
        return best_plan(variants, Request(2, 8, "1f1b", recompute="never"), machine(2, limit)).microbatches

    assert (
        microbatch_counts(2, 64) == [2, 4, 8, 16, 32, 64]
        and microbatch_counts(4, 3) == [3]
        and microbatch_counts(3, 10) == [3, 6, 10]
    )
    assert chosen(fixed=20) == 2 < chosen(fixed=0.2) < chosen(fixed=0)
    assert chosen(fixed=20, limit=50 * MIB) == 8


def test_the_bytes_for_the_experts_grow_with_the_microbatch():
    small, large = ([Unit("experts", routed=100 * rows)] for rows in (4, 16))
    assert scaled((4, small), (16, large), 32)[0].routed == 3200


def test_a_large_plan_is_reordered_for_the_best_count_only(monkeypatch):
    simulated, tuned = [], choose.tuned
    monkeypatch.setattr(choose, "_MAX_BUDGET", 3000)
    monkeypatch.setattr(choose, "tuned", lambda plan, effort: simulated.append(plan) or tuned(plan, effort))
    variants = {count: chain([1600 / count, 3300 / count] * 3) for count in (15, 16)}
    best_plan(variants, Request(2, 8), machine())
    assert len({plan.microbatches for plan in simulated}) == 1


def test_owners_are_even_on_each_rank_whatever_the_order():
    rng = random.Random(0)
    sizes = {f"w{i}": rng.choice([1, 8, 30, 100]) for i in range(90)}
    holders = {name: (0, 2) if i < 6 else (i % 3,) for i, name in enumerate(sizes)}
    owner_of = owners(sizes, holders, 4)
    assert owner_of == owners(dict(reversed(sizes.items())), holders, 4)
    for rank in range(3):
        loads = [sum(sizes[n] for n in sizes if owner_of[n] == replica and rank in holders[n]) for replica in range(4)]
        assert max(loads) - min(loads) <= 30
    assert set(owners(sizes, holders, 1).values()) == {0} and owners({}, {}, 3) == {}


def on_grid(grid, units=None, split=(32, 32), reshard=None, **machine_fields):
    """By default, a rank has 32 weights of 1 MiB."""
    on = machine(latency=0.0, update=Update(byte_seconds=1e-3 / MIB, state=2.0), **machine_fields)
    plan = best_plan({4: units or chain([1] * 64)}, Request(2, 4, "1f1b", split, grid=grid), on)
    return plan if reshard is None else dataclasses.replace(plan, reshard=reshard)


@pytest.mark.parametrize(
    ("grid", "options", "weights", "gradients", "state"),
    [
        (Grid(4), {}, 32, 32, 64),
        (Grid(1, "parameters"), {}, 32, 32, 64),
        (Grid(4, "optimizer"), {}, 32, 32, 16),
        (Grid(64, "optimizer"), {}, 32, 32, 1),  # less than one parameter's state
        (Grid(5, "optimizer"), {"whole_owners": True}, 32, 32, 14),
        (Grid(4, "gradients"), {}, 32, 32, 16),  # there is room, so gradients stay whole for the step
        (Grid(4, "parameters"), {}, 8 + 32, 32, 16),
        (Grid(4, "gradients"), {"reshard": 16}, 32, 8 + 2 * 2, 16),  # its shards, and two parts of two weights each
        (Grid(4, "parameters"), {"reshard": 16}, 8 + 2 * 2, 8 + 2 * 2, 16),
        (Grid(precision="bf16"), {}, 32 + 16, 32, 64),
        (Grid(4, "parameters", precision="bf16"), {"reshard": 128}, 8 + 2, 8 + 2, 16),
    ],
)
def test_what_each_replica_keeps(grid, options, weights, gradients, state):
    for memory in on_grid(grid, **options).predicted.memory:
        assert memory[:3] == (weights * MIB, gradients * MIB, state * MIB)


def test_frozen_weights_are_sharded_only_with_the_parameters():
    units = [dataclasses.replace(u, tensors={u.name: Size(MIB // 4, MIB, False)}) for u in chain([1] * 64)]
    plans = [on_grid(Grid(4, shard), units, reshard=128) for shard in ("gradients", "parameters")]
    assert [plan.predicted.memory[0][:3] for plan in plans] == [(32 * MIB, 0, 0), (10 * MIB, 0, 0)]


def test_a_plan_reshards_only_as_finely_as_memory_requires():
    def chosen(limit):
        units, request = chain([1] * 64, weights=32 * MIB, saved=0), Request(2, 4, "1f1b", (32, 32), grid=grid)
        plan = best_plan({4: units}, request, machine(2, limit * MIB))
        assert max(peaks(plan)) <= limit * MIB
        return plan.reshard

    grid = Grid(32, "parameters")
    assert [chosen(limit) for limit in (4000, 1600, 640, 320)] == [0, 4, 16, 128]


@pytest.mark.parametrize(
    ("shard", "reshard", "rounds"),
    [
        (None, 0, 2),  # an all-reduce is a reduce-scatter and an all-gather
        ("optimizer", 0, 2),
        ("gradients", 0, 2),
        ("parameters", 0, 2),
        ("gradients", 16, 4 + 1),  # each microbatch's gradients, and the new weights
        ("parameters", 16, 4 * 3),  # for each microbatch, two gathers and a reduction
    ],
)
def test_what_the_replicas_send(shard, reshard, rounds):
    traffic = on_grid(Grid(4, shard), reshard=reshard).forecast.traffic(0)
    assert traffic.bytes == rounds * 24 * MIB, "on a ring of 4, each sends 3 quarters of the 32 MiB"


def test_what_the_replicas_traffic_takes():
    def step(shard, replicas=4):
        return on_grid(Grid(replicas, shard), replica_link=1e3 * MIB, host_link=1e10).predicted

    alone, one_way, update = step(None, 1).seconds, 24e-3 + 3 * HOP, 32e-3
    assert step(None).seconds == pytest.approx(alone + 2 * one_way)
    for shard in SHARDS[1:]:
        assert step(shard).seconds == pytest.approx(alone + 2 * one_way - 0.75 * update), shard
    first, last = step(None).spans
    assert last[-2].action is None and last[-2].start < first[-3].end, "it reduces while the first rank works"


def test_a_stage_s_reduction_overlaps_the_rank_s_other_stages():
    def seconds(replicas):
        request = Request(2, 4, "breadth_first", (16,) * 4, grid=Grid(replicas))
        on = machine(latency=0.0, replica_link=1e3 * MIB, host_link=1e10)
        return best_plan({4: chain([1] * 64)}, request, on).predicted.seconds

    assert seconds(4) - seconds(1) == pytest.approx(2 * (12e-3 + 3 * HOP)), "only the last stage's is not hidden"


def test_slices_divide_what_is_sliced_and_sum_each_pairs_result():
    names = [f"{layer}.weight" for layer in ("attention.q", "attention.k", "attention.out", "mlp.up", "mlp.down")]
    tensors = {name: Size(3 * MIB, 12 * MIB, True) for name in names} | {"other": Size(5 * MIB, 20 * MIB, True)}
    units = chain([1, 16, 1], saved=40 * MIB)
    units[1] = dataclasses.replace(units[1], tensors=tensors)
    plan = on_grid(Grid(slices=3, sliced=frozenset(names)), units, (2, 1), slice_link=1e3 * MIB)
    before, block, after = plan.tp_units
    assert (before, after) == (units[0], units[2]) and plan.units == tuple(units)
    sums = 2 * (
        2 * 2 / 3 * 2.5e-3 + 2 * 2 * HOP
    )  # two pairs, with inputs and results of 2.5 MiB; half of the work is left
    assert block.cost == pytest.approx((8e-3 + sums, 8e-3 + sums, 5.6e-3, 13.6e-3 + sums))
    assert (block.footprint.saved, block.footprint.result) == ((20 + 20 / 2) * MIB, 2.5 * MIB)
    assert plan.predicted.memory[0][:3] == (41 * MIB, 41 * MIB, 82 * MIB)


def test_the_partition_follows_the_slices_costs():
    units = chain([40, 40, 10, 10, 10, 10])
    grid = Grid(slices=4, sliced=frozenset({"0.w", "1.w"}))
    assert [on_grid(option, units, "auto").split for option in (Grid(), grid)] == [(2, 4), (3, 3)]


def test_sharding_is_named_as_a_remedy_and_is_one():
    units, on = chain([1] * 4, weights=400 * MIB), machine(2, 2800 * MIB)
    with pytest.raises(sw.ConfigError, match=r"What would help: .*shard='optimizer'"):
        plan_for(units, on, grid=Grid(4))
    assert max(peaks(plan_for(units, on, grid=Grid(4, "optimizer")))) <= 2800 * MIB


@pytest.mark.parametrize(
    ("amount", "expected"),
    [("20GiB", 20 * 2**30), (" 1.5 gb ", 15 * 10**8), ("512M", 512 * 10**6), ("64 KiB", 2**16), ("100", 100)]
    + [("2e9", 2 * 10**9), (8e9, 8 * 10**9), (7, 7)]
    + [(wrong, None) for wrong in ("", "GiB", "-1GB", "20 apples", "1,5GB", 0, 0.5, True, float("inf"), float("nan"))],
)
def test_amounts(amount, expected):
    assert read_bytes(amount) == expected
    assert expected is None or read_bytes(show_bytes(expected)) == pytest.approx(expected, rel=0.05)
