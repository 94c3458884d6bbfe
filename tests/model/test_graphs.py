"""Graphs, stashed values and exported programs: values that skip stages."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases import token_loss, tokens
from oracle import assert_matches, assert_same, check, dense, everywhere, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw
from stagewise.plan.programs.timeline import simulate


def fork(*ranks):
    ranks, graph = ranks or [None] * 5, sw.Graph()
    hidden = graph.add(nn.Linear(6, 6), graph.input(), name="trunk", rank=ranks[0])
    left, right = graph.add(torch.chunk, hidden, 2, dim=1, outputs=2, rank=ranks[1])
    left = graph.add(nn.Linear(3, 3), left, name="left", rank=ranks[2])
    right = graph.add(nn.Linear(3, 3), right, name="right", rank=ranks[3])
    graph.add(torch.cat, [left, right], dim=1, rank=ranks[4])
    return graph


@pytest.mark.parametrize(
    ("ranks", "schedule", "launch"),
    [((0, 0, 1, 2, 3), "auto", "inline"), ((0, None, 0, 1, 0), "gpipe", "inline"), ((0, 0, 1, 2, 0), "1f1b", "local")],
)
def test_branches_placed_by_hand(ranks, schedule, launch):
    plan = check(fork(*ranks), *rows(), schedule, None, launch=launch)
    assert (plan.unit_ranks["left"], plan.unit_ranks["right"]) == ranks[2:4]


def test_branches_run_side_by_side_and_get_only_their_half():
    plan = check(fork(0, 0, 1, 2, 3), *rows(), "1f1b", None)
    assert {edge: [value.name for value in values] for edge, values in plan.crossings.items()} == {
        (0, 1): ["[0]"],
        (0, 2): ["[1]"],
        (1, 3): [""],
        (2, 3): [""],
    }
    timeline = simulate(plan.orders(4), list(plan.crossings), lambda action: 1.0)
    assert timeline["F", 1, 0] == timeline["F", 2, 0]


@everywhere
def test_a_graph_with_several_inputs_and_outputs(schedule, ranks):
    graph, shared = sw.Graph(), dense()
    x, scale = graph.input(), graph.input("scale")
    first = hidden = graph.add(shared, x)
    for _ in range(3):
        hidden = graph.add(torch.add, graph.add(dense(), hidden), first)
    parts = graph.add(lambda h, by: {"scaled": h * by, "unused": h.exp()}, hidden, by=scale)
    graph.output({"main": graph.add(shared, parts["scaled"]), "early": first, "input": x})
    (x, y), scale = rows(), torch.rand(8, 1)

    def loss_fn(out, y):
        return F.mse_loss(out["main"] + out["early"] * out["input"], y)

    with pipeline(graph, schedule, ranks, loss_fn=loss_fn, recompute="except_last") as pipe:
        assert_matches(pipe, graph, loss_fn(graph(x, scale), y), x, scale=scale, target=y)
        torch.testing.assert_close(pipe(x, scale), graph(x, scale))


def test_a_graph_with_lazy_nodes():
    def build(make):
        graph = sw.Graph()
        graph.add(make(), graph.add(make(), graph.input(), name="a"), name="b")
        return graph

    model, (x, y) = build(dense), rows()
    with pipeline(build(lambda: sw.Lazy(dense))) as pipe:
        pipe.copy_to(model)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_mistakes_in_graphs():
    graph, (x, y) = sw.Graph(), rows()
    hidden = graph.add(nn.Linear(6, 6), graph.input(), name="first")
    with pytest.raises(sw.ConfigError, match="cannot be named 'first'"):
        graph.add(dense(), hidden, name="first")
    with pytest.raises(sw.ConfigError, match="another graph"):
        graph.add(dense(), sw.Graph().input())
    with pytest.raises(sw.ConfigError, match="outputs="):
        _, _ = hidden
    graph.add(torch.add, graph.add(nn.ReLU(inplace=True), hidden), hidden)
    with pytest.raises(sw.ConfigError, match="changes in place what node 2 reads"):
        check(graph, x, y, ranks=3)
    with pytest.raises(sw.ConfigError, match=r"placed on ranks \[0, 2\], but ranks=3"):
        pipeline(fork(0, 0, 2, 2, 0), ranks=None)
    with pipeline(fork()) as pipe, pytest.raises(sw.ConfigError, match="got 2 positional arguments"):
        pipe(x, x)


class Keep(nn.Linear):
    def forward(self, x):
        sw.stash("skip", x := super().forward(x))
        return x


class Add(nn.Linear):
    def forward(self, x):
        return super().forward(x) + sw.pop("skip")


@everywhere
def test_a_stashed_value_goes_straight_to_its_reader(schedule, ranks):
    layers = [Keep(6, 6), nn.ReLU(inplace=True), *mlp(2), Add(6, 6), Keep(6, 6), dense(), Add(6, 6)]
    plan = check(layers, *rows(), schedule, ranks, recompute="except_last")
    stages = plan.unit_stages
    expected = {(stages[a], stages[b]) for a, b in ("04", "57") if stages[a] != stages[b]}
    assert {edge for edge, values in plan.crossings.items() if any(value.name for value in values)} == expected


def test_lazy_layers_stash_in_real_processes():
    model, (x, y) = plain([Keep(6, 6), dense(), Add(6, 6)]), rows()
    with pipeline([sw.Lazy(lambda: Keep(6, 6)), dense(), sw.Lazy(lambda: Add(6, 6))], ranks=3, launch="local") as pipe:
        pipe.copy_to(model)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert (0, 2) in pipe.plan.crossings


@pytest.mark.parametrize(
    ("layers", "message"), [([dense, Add], "Unit 1 pops 'skip'.*nothing"), ([Keep, Keep], "stashed twice")]
)
def test_unmatched_stashes(layers, message):
    x, y = rows()
    with pipeline([make() if make is dense else make(6, 6) for make in layers]) as pipe:
        with pytest.raises(sw.ConfigError, match=message):
            pipe.forward_backward(x, target=y)


class Language(nn.Module):
    def __init__(self, marked=False):
        super().__init__()
        self.embedding, self.blocks, self.head = nn.Embedding(11, 6), nn.ModuleList(mlp(4)), nn.Linear(6, 11)
        self.head.weight, self.marked, self.constant = self.embedding.weight, marked, torch.rand(6)
        self.register_buffer("scale", torch.rand(6), persistent=False)

    def forward(self, ids, *, labels):
        x = first = self.embedding(ids) * self.scale + torch.arange(ids.shape[1])[:, None] * self.constant
        for position, block in enumerate(self.blocks):
            if self.marked and position in (1, 2):
                sw.cut()
            with torch.no_grad():
                size = x.abs().sum(-1, keepdim=True)
            x = x + block(x) / size
        logits = self.head((x + first).view(ids.shape[0], -1, 6))
        return {"loss": token_loss(logits[:, :-1], labels[:, 1:]), "logits": logits}


def exported(model, dynamic=True):
    shape = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length", min=3, max=20)}
    shapes = {"ids": shape, "labels": shape} if dynamic else None
    return torch.export.export(model, (tokens(2, 5),), {"labels": tokens(2, 5)}, dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("marked", "options", "starts"),
    [
        (True, {"schedule": "auto", "ranks": 3}, ["blocks.1", "blocks.2"]),
        (False, {"split": ["blocks.1", "blocks.2.1", "head"], "schedule": "zb_v", "launch": "local"}, None),
        (False, {"schedule": "auto", "recompute": "always"}, None),
    ],
)
def test_an_exported_program(marked, options, starts):
    model = Language(marked)
    with pipeline(exported(model), loss_fn=None, microbatches=3, **options) as pipe:
        for shape in ((7, 9), (3, 4)):
            ids = tokens(*shape)
            labels = ids.masked_fill(torch.arange(shape[1]) > torch.arange(shape[0])[:, None] + 1, -100)
            assert_matches(pipe, model, model(ids, labels=labels)["loss"], ids, labels=labels)
        torch.testing.assert_close(pipe(ids, labels=labels), model(ids, labels=labels))
        assert_same(pipe.state_dict(), model.state_dict())
        if isinstance(starts := starts or options.get("split"), list):
            assert [pipe.plan.units[stage.start].name for stage in pipe.plan.stages[1:]] == starts


def test_an_exported_program_with_buffers_trains_and_refuses_evaluation():
    model, (x, y) = nn.Sequential(dense(), nn.BatchNorm1d(6), dense()), rows()
    with pipeline(torch.export.export(copy.deepcopy(model), (x[:4],)), microbatches=2, optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        (sum(F.mse_loss(model(a), b) for a, b in zip(x.chunk(2), y.chunk(2), strict=True)) / 2).backward()
        sgd(model.parameters()).step()
        assert_same(pipe.state_dict(), model.state_dict())
        with pytest.raises(sw.ConfigError, match="exported in train mode"):
            pipe(x)


def test_what_does_not_fit_an_exported_program():
    program, ids = exported(Language(), dynamic=False), tokens(6, 5)
    with pipeline(program, loss_fn=None, microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match=r"ids has the shape \[3, 5\], for \[2, 5\].*dynamic_shapes"):
            pipe.forward_backward(ids, labels=ids)
        with pytest.raises(sw.ConfigError, match="as they were given"):
            pipe.forward_backward(ids, ids)
    with pytest.raises(sw.ConfigError, match="needs the modules"):
        pipeline(program, batch_norm="deferred")
    with pytest.raises(sw.ConfigError, match="Did you mean 'head'"):
        pipeline(program, split=["heat"])
