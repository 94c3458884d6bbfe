"""Schedules and plans as JSON: equal after a round trip, and refused with the place when a file is wrong."""

import codecs
import dataclasses
import functools
import json
import operator
import os
import pickle
from pathlib import Path

import pytest
from oracle import SCHEDULES, check, mlp, rows
from plans import fake_plan, spread_plan

import stagewise as sw
from stagewise.plan import stored
from stagewise.plan.costs.machine import Machine
from stagewise.plan.grid import Grid
from stagewise.plan.stored import values as stored_values
from stagewise.plan.units import Cost, Footprint

DATA = Path(__file__).parents[1] / "data"
PLAN, SCHEDULE = (DATA / "plan_1.json").read_text(), (DATA / "schedule_1.json").read_text()
GRID_PLAN = (DATA / "plan_2.json").read_text()
GONE = object()


def edited(path, value, text=PLAN):
    document = json.loads(text)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    parent = functools.reduce(operator.getitem, parents, document)
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value
    return json.dumps(document)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_comes_back_equal_with_a_rank_on_a_line(name, tmp_path):
    schedule = sw.make_schedule(name, 3, 5)
    schedule.save(tmp_path / "schedule.json")
    loaded = sw.Schedule.load(tmp_path / "schedule.json")
    assert loaded == schedule != sw.make_schedule(name, 3, 4) and hash(loaded) == hash(schedule)
    assert f'    "{" ".join(map(repr, schedule.orders[0]))}",' in schedule.to_json().splitlines()


PLANS = {
    "named": fake_plan("zb_v"),
    "own schedule": fake_plan(sw.make_schedule("zb_h1", 2, 4)),
    "spread": spread_plan(),
    "orders in lists": dataclasses.replace(fake_plan(), tuned=sw.make_schedule("zb_h1", 2, 4).orders),
    "unmeasured": dataclasses.replace(fake_plan(), machine=None),
    "described": fake_plan(assumed="H100", limits=(80e9, 80e9), link=10**11),
    "odd names": fake_plan(names=['"\\\n', "\u5c42 \U0001f600", "\ud800", "0F0"]),
    "grid": dataclasses.replace(fake_plan(slice_link=1e11), grid=Grid(3, "gradients", 2, frozenset({"head.weight"}))),
    "one rank": fake_plan(ranks=1, microbatches=1),
}


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_comes_back_equal(name, tmp_path):
    plan = PLANS[name]
    plan.save(tmp_path / "plan.json")
    loaded = sw.Plan.load(tmp_path / "plan.json")
    assert loaded == plan == sw.Plan.from_json(plan.to_json()) == pickle.loads(pickle.dumps(loaded))
    assert loaded.predicted == plan.predicted and loaded.programs(4) == plan.programs(4)
    assert len(plan.to_json().splitlines()) < 40 + 6 * len(plan.units)


def test_files_of_format_1_still_load_and_run():
    assert repr(sw.Schedule.from_json(SCHEDULE)) == "rank 0  0F0 0F1 0B0 0W0 0B1 0W1\nrank 1  1F0 1B0 1F1 1B1 1W0 1W1"
    plan = sw.Plan.load(DATA / "plan_1.json")
    assert (plan.split, plan.recompute) == ((1, 1, 1), ("always", "never", "never"))
    assert (plan.units[2].cost, plan.units[2].footprint) == (Cost(4e-3, 4e-3, 4e-3, 8e-3), Footprint(96, 96, 144, 48))
    assert (plan.machine.limits, plan.machine.update.state) == ((2**30, 2**30), 2.0)
    assert check(mlp(3), *rows(), "auto", None, plan=plan).stage_ranks == [(0,), (1,), (1, 0)]


def test_only_a_plan_with_a_grid_is_of_format_2():
    for plan in (sw.Plan.from_json(PLAN), fake_plan()):
        written, first = json.loads(plan.to_json()), json.loads(PLAN)
        assert (written["version"], written.keys(), written["machine"].keys()) == (
            1,
            first.keys(),
            first["machine"].keys(),
        )
    assert json.loads(fake_plan(replica_link=1e9).to_json())["version"] == 2
    plan = sw.Plan.from_json(GRID_PLAN)
    assert plan.grid == Grid(2, "optimizer", 2, frozenset({"0.0.weight", "1.0.weight"}), "bf16")
    assert (plan.machine.replica_link, plan.machine.slice_link) == (4e10, 3.6e11) and plan.to_json() == GRID_PLAN


def test_only_a_plan_with_cuda_graphs_is_of_format_3():
    stored = json.loads(GRID_PLAN)
    stored |= {"version": 3, "grid": stored["grid"] | {"cuda_graphs": True}}
    plan = sw.Plan.from_json(json.dumps(stored))
    assert plan.grid.cuda_graphs and json.loads(plan.to_json()) == stored


def test_only_a_plan_that_says_how_to_reshard_is_of_format_4():
    text = (DATA / "plan_4.json").read_text()
    plan = sw.Plan.from_json(text)
    assert (plan.grid.shard, plan.reshards, plan.machine.whole_owners) == ("parameters", False, True)
    assert plan.to_json() == text
    older = sw.Plan.from_json(edited("grid.shard", "parameters", GRID_PLAN))
    assert older.reshards and json.loads(older.to_json())["version"] == 2, "it was made to fit with resharding"


def test_only_a_plan_that_expects_jitter_is_of_format_5():
    text = (DATA / "plan_5.json").read_text()
    plan = sw.Plan.from_json(text)
    assert (plan.machine.jitter, plan.schedule, plan.placement) == (0.1, "interleaved", (0, 1) * 3)
    assert plan.to_json() == text


@pytest.mark.parametrize(("field", "version"), [("carried", 6), ("routed", 7)])
def test_a_unit_s_new_field_raises_the_version(field, version):
    plan = fake_plan()
    units = (dataclasses.replace(plan.units[0], **{field: 64}), *plan.units[1:])
    assert json.loads(dataclasses.replace(plan, units=units).to_json())["version"] == version


def test_a_plan_that_offloads_is_of_format_6():
    text = (DATA / "plan_6.json").read_text()
    plan = sw.Plan.from_json(text)
    assert (plan.offload, plan.machine.host_limits, plan.machine.host_update.state) == ("all", (2**35, 2**35), 2.0)
    assert plan.units[1].carried > 0 and plan.to_json() == text


def test_a_plan_with_expert_parallelism_is_of_format_7():
    text = (DATA / "plan_7.json").read_text()
    plan = sw.Plan.from_json(text)
    assert (plan.grid.expert_parallel, len(plan.grid.experts), plan.machine.expert_link) == (2, 4, 360e9)
    assert plan.units[1].routed > 0 and plan.to_json() == text


def test_absent_fields_take_their_defaults():
    text = edited("machine", {"speeds": [1, 1], "limits": [5, 5.0]}, edited("units.0.footprint", GONE))
    plan = sw.Plan.from_json(text)
    assert plan.machine == Machine((1.0, 1.0), (5, 5)) and plan.units[0].footprint == Footprint()


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_a_file_as_an_editor_saves_it(mark, encoding, tmp_path):
    text = "\n" + PLAN.replace("A remark.", "Gr\u00f6\u00dfe").replace("0F0 0F1", "0F0   0F1")
    (path := tmp_path / "my plan.JSON").write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    expected = dataclasses.replace(sw.Plan.from_json(PLAN), remarks=("Gr\u00f6\u00dfe",))
    assert sw.Plan.load(path) == expected == sw.Plan.from_json("\ufeff" + text)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", GONE, 'other JSON, without "format": "stagewise plan"'),
        ("format", [], "other JSON"),
        ("version", 8, "version 8, and this Stagewise reads 7. Upgrade"),
        ("offload", "weights", "offload"),
        ("machine.host_limits", [1], "needs a number for each of 2 ranks"),
        ("reshard", -1, "reshard"),
        ("version", "1", 'version is "1", but must be a whole number'),
        ("version", float("nan"), "version is NaN"),
        ("split", GONE, "split is missing"),
        ("splits", [3], "Unknown field 'splits'. Did you mean 'split'"),
        ("units.1.cost.f", 1, r"Unknown field in units\[1\].cost: 'f'"),
        ("units.1.name", GONE, r"units\[1\].name is missing"),
        ("units.1.name", "0", 'units has "0" more than once'),
        ("units.1.cost.F", float("nan"), r"units\[1\].cost.F is NaN, but must be a number"),
        ("units.1.cost.F", float("inf"), "F is Infinity"),
        ("units.1.cost.F", -1, "F is -1"),
        ("units.1.cost", [1, 2], "cost is a list, but must be an object or null"),
        ("units.1.stateful", 0, "stateful is 0, but must be true or false"),
        ("units.1.tensors", {"w": {"parameters": "6"}}, r'units\[1\].tensors\["w"\].bytes is missing'),
        ("units.1.reads.0.source", 1, r"units\[1\].reads has the source 1"),
        ("units", [], "split adds up to 3, but there are 0 units"),
        ("split", [1, 1, 2], "split adds up to 4, but there are 3 units"),
        ("split", [2, 0, 1], "every stage a unit"),
        ("split", [1, 1.5, 1], r"split\[1\] is 1.5, but must be a whole number"),
        ("split", [1, 2], "placement has 3 entries, but needs one for each of the 2 stages"),
        ("placement", [0, 10**12, 1], "every rank from 0 to 1000000000000 needs a stage"),
        ("placement", [1, 0, 1], "tuned runs stage 0 on rank 0, but placement puts it on rank 1"),
        ("recompute", ["never"], "recompute has 1 entries"),
        ("recompute.1", "auto", r"Unknown way in recompute\[1\]: 'auto'"),
        ("microbatches", True, "microbatches is true"),
        ("microbatches", 0, "microbatches is 0, but for 3 stages must be from 1 to 111,111"),
        ("microbatches", 10**15, "must be from 1 to 111,111"),
        ("microbatches", 10**400, "must be a whole number from 0 to 2\\^63"),
        ("microbatches", 100_000, "tuned has only 13 actions for 3 stages and 100000 microbatches"),
        ("microbatches", 3, "tuned misses 0F2, 0BW2"),
        ("microbatches", 1, "tuned has 0F1, 0BW1, .* but there are 3 stages and 1 microbatches"),
        ("schedule", "1F1B", "Unknown schedule '1F1B'. Did you mean '1f1b'"),
        ("schedule", "zb_v", r"placement is \[0, 1, 1\], but the schedule needs \[0, 1, 1, 0\]"),
        ("schedule", {"orders": ["0F0 0BW0"]}, "microbatches is 2, but the schedule has 1"),
        ("schedule", {"orders": ["0F0"]}, "schedule misses 0BW0"),
        ("schedule", 3, "schedule is 3, but must be text or an object"),
        ("tuned", [], "tuned has actions for 0 of 0 ranks, but placement has 2"),
        ("tuned.0", "0F0 0F1 2F0 2BW0 0BW0", "tuned misses 0BW1"),
        ("tuned.0", "0F0 0F1 2F0 2BW0 0BW0 0BW1 0F1", "tuned repeats the work of 0F1"),
        ("tuned.0", "0F0 0F1 0BW0 2F0 2BW0 0BW1", "would deadlock: rank 0 waits at 0BW0 for 1B0"),
        ("tuned.0", "0F0 0X1", r'tuned\[0\] has "0X1", but an action is'),
        ("tuned", ["0F0 0F1 2F0 2BW0 0BW0 0BW1 2W1", "1F0 1F1 2F1 2B1 1BW0 1BW1"], "2W1 on another rank"),
        ("machine.speeds", [1], r"machine.speeds is \[1.0\], but needs a number above 0 for each of 2 ranks"),
        ("machine.speeds", [1, 0], "needs a number above 0"),
        ("machine.speeds", [1, 1e-320], "would never end"),
        ("units.0.cost.F", 1e18, r"leave .* no time, in a step of 4e\+18 seconds"),
        ("machine.limits", [0, 1], "machine.limits is"),
        ("grid", {"replicas": 0}, "grid.replicas is 0, but must be from 1 to 65,536"),
        ("grid", {"slices": 2**40}, "grid.slices is 1099511627776"),
        ("grid", {"shard": "gradient"}, "Unknown grid.shard 'gradient'. Did you mean 'gradients'"),
        ("grid", {"precision": "fp8"}, "Unknown grid.precision 'fp8'"),
        ("grid", {"sliced": [[]]}, r"grid.sliced\[0\] is a list, but must be text"),
        ("machine.link", 0, "machine.link is 0"),
    ],
    ids=lambda value: str(value)[:20] if value is not GONE else "gone",
)
def test_a_plan_that_was_edited_wrongly(path, value, message):
    with pytest.raises(sw.ConfigError, match=f"from the text. .*{message}.* Correct that, or save the plan anew"):
        sw.Plan.from_json(edited(path, value))


def places(data, path=""):
    """Yield the path of every value in a JSON document."""
    if not isinstance(data, dict | list):
        return
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        if "." not in str(key):
            yield f"{path}{key}"
            yield from places(item, f"{path}{key}.")


def test_any_one_edit_is_refused_or_leaves_a_plan_that_works():
    refused = 0
    for path in places(json.loads(GRID_PLAN)):
        for value in (GONE, None, 0, 2**63, "", [], {}):
            try:
                plan = sw.Plan.from_json(edited(path, value, GRID_PLAN))
            except sw.ConfigError:
                refused += 1
            else:
                assert plan.programs(2) and str(plan) and plan.to_html()
    assert refused > 300


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ([], "at least one rank"),
        ([["F", 0, 0]], r"orders\[0\] is a list, but must be text"),
        (["0F0 0BW0 0F999999999"], "has only 3 actions"),
        (["0F0 0BW0", "0F1 0BW1"], "puts stage 0 on several ranks"),
        (["0BW0 0F0"], "would deadlock"),
        (["0F0 " * 600_000] * 2, "orders has more than 1,000,000 actions"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_schedule_that_was_edited_wrongly(orders, message):
    with pytest.raises(sw.ConfigError, match=f"Cannot read a schedule from the text. .*{message}"):
        sw.Schedule.from_json(edited("orders", orders, SCHEDULE))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "It is empty"),
        (PLAN[:900].encode(), r"It is cut short: .* at line \d+, column \d+"),
        (PLAN.replace('"1f1b",', '"1f1b"').encode(), "It is not JSON: Expecting ',' delimiter at line 7, column 3"),
        (PLAN.replace('"version": 1', '"version": 1, "split": [3]').encode(), 'An object has "split" twice'),
        (PLAN.replace("remark.", "r\u00e9mark").encode("cp1252"), "not text in UTF-8 or UTF-16, at byte"),
        (SCHEDULE.encode(), "It holds a schedule, which is for sw.Schedule.load and schedule="),
        (fake_plan().to_html().encode(), "It is a picture or a page"),
        (b"[1]", "other JSON"),
        (b"[" * 200_000, "nested too deeply"),
        (b"1" * 5000, "thousands of digits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_no_plan(content, message, tmp_path):
    (path := tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(sw.ConfigError, match=f"Cannot read a plan from .*plan.json. .*{message}"):
        sw.Plan.load(path)


def test_a_file_past_the_limit_is_not_read_to_its_end(tmp_path):
    (path := tmp_path / "weights.bin").touch()
    os.truncate(path, 2**36)
    with pytest.raises(sw.ConfigError, match="larger than 32 MiB"):
        sw.Plan.load(path)


def test_text_and_paths_are_not_mistaken_for_each_other(tmp_path):
    with pytest.raises(sw.ConfigError, match=r"Got JSON in place of a file's path. Use sw.Plan.from_json"):
        sw.Plan.load(PLAN)
    for path in ("plan.json", DATA / "plan_1.json"):
        with pytest.raises(sw.ConfigError, match=r"For a file, use sw.Plan.load"):
            sw.Plan.from_json(path)
    with pytest.raises(sw.ConfigError, match="Is a directory"):
        sw.Plan.load(tmp_path)


def test_what_could_not_be_read_again_is_not_written(tmp_path, monkeypatch):
    (path := tmp_path / "plan.json").write_text("earlier")
    with pytest.raises(sw.ConfigError, match=r"cannot be stored. machine.latency is NaN"):
        fake_plan(latency=float("nan")).save(path)
    monkeypatch.setattr(stored_values, "MAX_ACTIONS", 5)
    with pytest.raises(sw.ConfigError, match=r"cannot be stored. orders has more than 5 actions"):
        sw.make_schedule("1f1b", 2, 2).save(path)
    monkeypatch.setattr(stored, "MAX_BYTES", 100)
    with pytest.raises(sw.ConfigError, match=r"cannot be stored. It is larger"):
        fake_plan().save(path)
    assert path.read_text() == "earlier"


def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "plan.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(sw.ConfigError, match=r"Cannot save to .*plan.json: No space left"):
        fake_plan().save(path)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_saving_makes_folders_follows_links_and_keeps_permissions(tmp_path):
    fake_plan("gpipe").save(path := tmp_path / "new" / "plan.json")
    path.chmod(0o600)
    (link := tmp_path / "link.json").symlink_to(path)
    fake_plan().save(link)
    assert sw.Plan.load(path) == fake_plan() and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
