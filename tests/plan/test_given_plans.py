"""`plan=`: a plan that was made earlier is followed as it is, or refused with the difference."""

import dataclasses
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, check, dense, mlp, pipeline, plain, rows
from torch import nn

import stagewise as sw
from stagewise.plan.given import followed
from stagewise.plan.planner.spreading import with_heaviest_spread
from stagewise.plan.units import Cost
from stagewise.runtime.autoplan import planning


class Net(nn.Module):
    def __init__(self, blocks=3, width=6):
        super().__init__()
        self.first, self.blocks, self.last = nn.Linear(6, width), nn.ModuleList(mlp(blocks, width)), nn.Linear(width, 6)

    def forward(self, x):
        x = self.first(x)
        for block in (*self.blocks, self.blocks[0]):
            x = x + block(x)
        return self.last(x)


class Gated(nn.Module):
    """A module with a parameter beside a child, so that naming the child changes an exported program's units."""

    def __init__(self):
        super().__init__()
        self.gate, self.inner = nn.Parameter(torch.rand(6)), nn.Linear(6, 6)

    def forward(self, x):
        return self.inner(x * self.gate)


def graph(rank=None):
    graph = sw.Graph()
    trunk = graph.add(dense(), graph.input(), name="trunk")
    left, right = graph.add(dense(), trunk, name="left"), graph.add(dense(), trunk, name="right", rank=rank)
    graph.add(dense(), graph.add(torch.add, left, right), name="head")
    return graph


def exported(model):
    return torch.export.export(model, rows(2)[:1], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])


def following(model, plan, **options):
    return pipeline(model, "auto", **{"ranks": None, "plan": plan} | options)


def planned(model, **options):
    x, y = rows()
    with pipeline(model, "auto", microbatches=4, **options) as pipe:
        pipe.forward_backward(x, target=y)
        return pipe.plan


@pytest.fixture
def forbid_measuring(monkeypatch):
    def forbid():
        def fail(*_):
            raise AssertionError("It measures.")

        monkeypatch.setattr(planning, "best_plan", fail)
        monkeypatch.setattr(planning.calibration, "machine", fail)
        monkeypatch.setattr("stagewise.runtime.surveying.costs.time_actions", fail)

    return forbid


MODELS = {
    "list": (lambda: [*mlp(3), torch.sin], {}),
    "nested list": (lambda: nn.Sequential(*mlp(2)), {"split": ["0.1"]}),
    "module": (Net, {"recompute": "always"}),
    "opened module": (Net, {"split": ["blocks.1.1"]}),
    "graph": (graph, {}),
    "exported": (Net, {}),
    "exported and opened": (Net, {"split": ["blocks.1.1"]}),
    "exported and gated": (lambda: nn.Sequential(OrderedDict(gated=Gated())), {"split": [1, 1]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_plan_is_followed_without_measuring(name, tmp_path, forbid_measuring):
    build, options = MODELS[name]
    model, (x, y) = build(), rows()
    source = exported(model) if name.startswith("exported") else model
    plan, whole = planned(source, **options), plain(model)
    plan.save(tmp_path / "plan.json")
    forbid_measuring()
    for form in (plan, str(tmp_path / "plan.json")):
        with following(source, form) as pipe:
            assert pipe.plan == plan
            torch.testing.assert_close(pipe(x), whole(x))
            assert_matches(pipe, whole, F.mse_loss(whole(x), y), x, target=y)
            assert pipe.plan == plan and pipe.plan.predicted


def test_a_followed_plan_keeps_all_that_was_measured():
    plan = sw.Plan.load(Path(__file__).parents[1] / "data" / "plan_7.json")
    unmeasured = [dataclasses.replace(unit, cost=None, carried=0, routed=0) for unit in plan.units]
    assert followed(plan, unmeasured) == plan


def test_lazy_layers_are_built_where_the_plan_wants_them(tmp_path, forbid_measuring):
    layers, model, (x, y) = [sw.Lazy(dense) for _ in range(4)], plain(mlp(4)), rows()
    plan = planned(layers, split=[3, 1])
    plan.save(tmp_path / "plan.json")
    forbid_measuring()
    for form in (plan, tmp_path / "plan.json"):
        with following(layers, form) as pipe:
            assert pipe.on_ranks(lambda modules, _: list(modules)) == [["0", "1", "2"], ["3"]]
            model.load_state_dict(pipe.state_dict())
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            assert pipe.plan == plan


def test_a_plan_from_before_the_first_batch_is_followed_too(forbid_measuring):
    with pipeline(mlp(4), "zb_v") as pipe:
        plan = sw.Plan.from_json(pipe.plan.to_json())
    forbid_measuring()
    followed = check(mlp(4), *rows(), "auto", None, plan=plan)
    assert (followed.schedule, followed.split, followed.predicted) == ("zb_v", (1, 1, 1, 1), None)


def test_a_spread_stage_is_followed_also_with_fewer_rows(tmp_path):
    layers = mlp(4)
    plan, model = planned(layers), plain(layers)
    costs = [Cost(seconds, seconds, seconds, 2 * seconds) for seconds in (1, 1, 1, 8)]
    units = tuple(dataclasses.replace(unit, cost=cost) for unit, cost in zip(plan.units, costs, strict=True))
    next(with_heaviest_spread(dataclasses.replace(plan, units=units))).save(tmp_path / "plan.json")
    with following(layers, tmp_path / "plan.json") as pipe:
        for x, y in (rows(), rows(3)):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert sorted(pipe.plan.stage_ranks[-1]) == [0, 1]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda: mlp(4), lambda: mlp(3), r"units that the model lacks \(it has 3, the plan 4\): 3"),
        (lambda: mlp(4), lambda: mlp(5), r"units that the plan lacks \(it has 4, the model 5\): 4"),
        (lambda: mlp(2), lambda: mlp(2, 7), r"another size: 0.0.weight \(49 elements for 36\)"),
        (lambda: mlp(2), lambda: [dense(), nn.Tanh()], "tensors that the model lacks: 1.0.weight, 1.0.bias"),
        (lambda: [dense(), nn.Tanh()], lambda: mlp(2), "parameters that the plan lacks: 1.0.weight, 1.0.bias"),
        (lambda: mlp(2), lambda: [sw.Lazy(lambda: dense(7))] * 2, r"another size: 0.0.weight \(49 elements"),
        (lambda: mlp(2), Net, "units that the model lacks .*: 0, 1"),
        (Net, lambda: Net(blocks=2), "units that the model lacks .*: blocks.2"),
        (Net, lambda: Net(blocks=4), "units that the plan lacks .*: blocks.3"),
        (Net, lambda: Net(width=4), r"another size: first.weight \(24 elements for 36\)"),
        (graph, lambda: mlp(5), "units that the model lacks .*: trunk, left"),
        (lambda: exported(Net()), lambda: exported(Net(blocks=2)), "units that the model lacks .*: blocks.2"),
    ],
)
def test_a_plan_for_another_model_is_refused_with_the_difference(before, after, message):
    plan, (x, y) = planned(before()), rows()
    with pytest.raises(sw.ConfigError, match=f"(?s)does not fit the model. Leave plan= out.*{message}"):
        with following(after(), plan) as pipe:
            pipe.forward_backward(x, target=y)


def test_a_plan_that_puts_a_node_elsewhere_than_its_user_did_is_refused():
    plan, (x, y) = planned(graph(), split=[3, 2]), rows()
    with pytest.raises(sw.ConfigError, match=r"placed by hand on another rank: right \(1 for 0\)"):
        with following(graph(rank=1), plan) as pipe:
            pipe.forward_backward(x, target=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 3}, "plan is for 2 ranks and 4 microbatches, but there are 3 ranks and 4"),
        ({"microbatches": 2}, "plan is for 2 ranks and 4 microbatches, but there are 2 ranks and 2"),
        ({"split": [1, 3]}, "settled the split already"),
        ({"recompute": "always"}, "settled the recompute already"),
        ({"memory_limit": 100}, "plan needs .* on rank 0, but memory_limit is 100 B"),
        ({"plan": sw.make_schedule("1f1b", 2, 4)}, "Got a schedule in place of a plan's path. Pass it as schedule="),
        ({"plan": {"split": [1, 3]}}, "Got a dict in place of a file's path"),
        ({"plan": "no such plan.json"}, "Cannot read no such plan.json: No such file"),
    ],
)
def test_options_that_contradict_the_plan_are_refused(options, message):
    with pytest.raises(sw.ConfigError, match=message):
        following(mlp(4), **{"plan": planned(mlp(4))} | options)
