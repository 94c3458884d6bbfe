"""Weights that lazy layers tie by a key."""

import copy
import os
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import as_graph, assert_matches, assert_same, dense, pipeline, plain, rows, sgd
from processes import job, write
from torch import nn

import stagewise as sw


def tied(factory=dense, key="w"):
    return sw.Lazy(factory, ties=lambda layer: {key: layer[0].weight})


def layers():
    return [sw.Lazy(dense), tied(), tied(key=1), tied(), tied(key=1), tied()]


def unsplit():
    model = plain([dense() for _ in range(6)])
    model[3][0].weight = model[5][0].weight = model[1][0].weight
    model[4][0].weight = model[2][0].weight
    return model


@pytest.mark.parametrize(
    ("schedule", "ranks", "options"),
    [
        ("1f1b", 1, {}),
        ("1f1b", 3, {}),
        ("zb_v", 2, {}),
        ("auto", 2, {}),
        ("1f1b", 2, {"replicas": 2, "shard": "parameters"}),
        ("1f1b", 2, {"launch": "local"}),
    ],
)
def test_tied_copies_train_as_one_parameter(schedule, ranks, options):
    model, (x, y) = unsplit(), rows()
    optimizer = sgd(model.parameters())
    with pipeline([sw.Lazy(dense) for _ in range(6)], seed=0) as untied:
        start = untied.state_dict()
    with pipeline(layers(), schedule, ranks, optimizer=sgd, seed=0, **options) as pipe:
        pipe.copy_to(model)
        assert torch.equal(model[5][0].weight, start["1.0.weight"])
        for _ in range(2):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            pipe.optimizer_step()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        assert_same(pipe.state_dict(), model.state_dict())


def test_a_plan_made_ahead_knows_the_ties():
    x, y = rows()
    plan = sw.make_plan(layers(), (x, y), ranks=2, hardware="H100", loss_fn=F.mse_loss)
    assert "1.0.weight" in plan.units[5].tensors and "5.0.weight" not in plan.units[5].tensors


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: [tied(), tied(lambda: dense(5))], r"0\.0\.weight is \[6, 6\].*1\.0\.weight is \[5, 5\]"),
        (lambda: [tied(), tied(lambda: dense().requires_grad_(False))], "requires_grad=False"),
        (lambda: [tied(), sw.Lazy(dense, ties=lambda _: {"w": nn.Parameter()})], "'w' of layer 1 is not a parameter"),
        (lambda: [first := dense(), tied(lambda: nn.Sequential(first[0]))], "let the factory refer to it"),
        (lambda: [tied(), sw.Lazy(dense, ties=lambda layer: dict.fromkeys("vw", layer[0].weight))], "Give it one key"),
        (lambda: [tied(), sw.Lazy(dense, ties={"w": "0.weight"})], "ties is a dict"),
    ],
)
def test_wrong_ties(make, text):
    with pytest.raises(sw.ConfigError, match=text):
        pipeline(make())


@pytest.mark.parametrize("model", [layers, lambda: as_graph([sw.Lazy(dense), sw.Lazy(dense)])])
def test_inline_workers_do_not_train_them_in_place(model):
    with pytest.raises(sw.ConfigError, match="Leave copy=False out"):
        pipeline(model(), copy=False)


@pytest.mark.parametrize("ranks", [2, 3])
def test_inline_workers_build_into_one_model_around_a_captured_module(ranks):
    shared, built, (x, y) = dense(), {}, rows()

    def factory(position):
        return lambda: built.setdefault(position, nn.Sequential(shared, dense()))

    with pipeline([sw.Lazy(factory(position)) for position in range(4)], ranks=ranks, copy=False) as pipe:
        layers = [built[position] for position in range(4)]
        model = copy.deepcopy(plain(layers))
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def train_in_place():
    """Each process keeps its own copy of the tied weight, which gets the whole gradient."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model, (x, y), rank = plain([dense(), dense()]), rows(), int(os.environ["RANK"])
    local = copy.deepcopy(model[rank])
    model[1][0].weight = model[0][0].weight
    graph = as_graph([tied(weakref.ref(local)) for _ in range(2)])
    with pipeline(graph, copy=False, launch="torchrun") as pipe:
        pipe.forward_backward(x, target=y)
    assert_same(local.state_dict(), model[rank].state_dict())
    F.mse_loss(model(x), y).backward()
    assert_same(*({name: p.grad for name, p in layer.named_parameters()} for layer in (local, model[rank])))
    assert not list(graph.parameters())


def test_a_job_trains_a_lazy_graph_in_place(tmp_path):
    job(write(tmp_path, "import test_lazy_ties; test_lazy_ties.train_in_place()"), 2, timeout=60)
