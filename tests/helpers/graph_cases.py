"""Cases for `cuda_graphs=True`. Each takes `make(model, **options)`, which builds a pipeline of four microbatches."""

import copy
import functools
import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from cases import language_model, token_loss, tokens
from oracle import assert_matches, assert_same, dense, gradients_of, mlp, plain, rows, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise as sw

GRAPH_CASES = {}


def case(function):
    GRAPH_CASES[function.__name__] = function
    return function


def eager_stages(pipe):
    """Return the plan's remarks on the stages that run eagerly."""
    start = "With cuda_graphs=True, "
    return [remark.removeprefix(start) for remark in pipe.plan.remarks if remark.startswith(start)]


def follow(pipe, layers, batches, loss_fn=F.mse_loss):
    """Compare each step with the unsplit model's, and change both models' weights in place between steps."""
    model = plain(layers)
    for x, y in batches:
        assert_matches(pipe, model, loss_fn(model(copy.deepcopy(x)), y), x, target=y)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)
        pipe.load_state_dict(model.state_dict())


def compare_with_eager(make, model, batches, between=lambda pipe, step: None, **options):
    """Compare with a pipeline without graphs, for a model with random draws or state. Return `eager_stages`."""
    options |= {"seed": 5, "optimizer": sgd}
    with make(model, **options) as pipe, make(model, **options | {"cuda_graphs": False}) as eager:
        for step, (x, y) in enumerate(batches):
            got, expected = pipe.forward_backward(x, target=y), eager.forward_backward(x, target=y)
            assert (got.loss, got.metrics) == (pytest.approx(expected.loss), pytest.approx(expected.metrics))
            assert_same(pipe.gradients(), eager.gradients())
            for pipeline in (pipe, eager):
                pipeline.optimizer_step()
                between(pipeline, step)
        assert_same(pipe.state_dict(), eager.state_dict())
        return eager_stages(pipe)


def steps(count=4):
    return [rows() for _ in range(count)]


@case
def two_shapes_with_a_tie_and_padding(make):
    batches = [(tokens(8, length), tokens(8, length)) for length in (3, 5, 3, 5, 3, 5, 3, 7)]
    for step, (_, labels) in enumerate(batches):
        labels[: step % 4, step % 2 :] = -100  # the microbatches' loss weights vary, and some are 0
    with make(layers := language_model(tied=True), loss_fn=token_loss) as pipe:
        follow(pipe, layers, batches, token_loss)
        assert not eager_stages(pipe)


@case
def eager_and_replayed_microbatches_share_a_step(make):
    with make(layers := mlp()) as pipe:
        follow(pipe, layers, [rows(count) for count in (8, 8, 9, 7, 10, 8)])
        assert not eager_stages(pipe)


@case
def gradients_add_up_over_calls(make):
    model, batches = plain(layers := mlp()), steps(5)
    with make(layers) as pipe:
        for x, y in batches[:2]:
            pipe.verify(x, target=y)
        for x, y in batches:
            pipe.forward_backward(x, target=y)
            pipe.eval_step(x, target=y)
        assert_same(pipe.gradients(), gradients_of(model, sum(F.mse_loss(model(x), y) for x, y in batches)))
        assert not eager_stages(pipe)


class UnusedResult(nn.Linear):
    def forward(self, value):
        x = value[0] if isinstance(value, tuple) else value
        return x.relu_().sin(), super().forward(x), "a word"


@case
def unused_and_frozen_weights_get_no_gradient(make):
    layers = [
        dense().requires_grad_(False),
        *mlp(2),
        nn.Linear(6, 6),
        *(UnusedResult(6, 6) for _ in range(4)),
        lambda v: v[0],
    ]
    layers[2][1] = nn.Identity()
    with make(layers) as pipe:
        follow(pipe, layers, steps())
        assert len(pipe.gradients()) == 6 and not eager_stages(pipe)


@case
def layouts_are_kept(make):
    def spread(value):
        x = value[0] + value[1].sum(1) if isinstance(value, tuple) else value
        assert not isinstance(value, tuple) or (value[0].stride(0), value[1].stride(1)) == (1, 0)
        return x.t().contiguous().t(), x.cos()[:, None].expand(-1, 3, -1)

    with make(layers := [dense(), *[spread] * 6, lambda value: value[1].sum(1)]) as pipe:
        follow(pipe, layers, steps())
        assert not eager_stages(pipe)


class Reporting(nn.Module):
    def forward(self, x):
        sw.add_loss(x.square().mean())
        sw.log_metric("size", x.abs().mean())
        return x


@case
def draws_buffers_and_reports(make):
    layers = [nn.Sequential(dense(), nn.BatchNorm1d(6), nn.Dropout(0.3), Reporting()) for _ in range(8)]
    assert not compare_with_eager(make, layers, [rows(16) for _ in range(4)])


@case
def a_graph_with_a_skip(make):
    graph = sw.Graph()
    first = last = graph.add(dense(), graph.input())
    for layer in mlp(6):
        last = graph.add(layer, last)
    graph.add(torch.add, first, last)
    with make(graph) as pipe:
        follow(pipe, graph, steps())
        assert not eager_stages(pipe)


class Residual(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks, self.dropout = nn.ModuleList(mlp()), nn.Dropout(dropout)

    def forward(self, x):
        for block in self.blocks:
            x = x + self.dropout(block(x))
        return x


@case
def an_ordinary_module(make):
    with make(model := Residual()) as pipe:
        follow(pipe, model, steps())
        assert not eager_stages(pipe)
    assert not compare_with_eager(make, Residual(0.3), steps())


class Noisy(Residual):
    """Every stage draws the noise for itself, between draws that only an earlier stage makes."""

    def forward(self, x):
        noises = []
        for block in self.blocks:
            x = checkpoint(lambda x, block=block: self.dropout(block(x)), x, use_reentrant=False)
            noises.append(torch.rand(x.shape, device=x.device))
        return x + sum(noises)


@case
def draws_in_checkpoints_and_in_the_outer_code(make):
    assert not compare_with_eager(make, Noisy(0.3), steps())
    for reentrant in (False, True):
        again = functools.partial(checkpoint, lambda x: F.dropout(x).sin(), use_reentrant=reentrant)
        assert not compare_with_eager(make, [*mlp(3), again, *mlp(3), again], steps())


class Branching(Residual):
    """The outer code takes one of three paths, by the values in the batch."""

    def forward(self, value):
        x, flags = value
        for block in self.blocks:
            x = block(x)
        if flags.sum() == flags.numel():
            return x.sin()
        return x.cos() if flags[0].item() else x


@case
def each_path_that_the_batch_chooses_has_its_graphs(make):
    batches = [((x, torch.randint(2, (8,))), y) for x, y in steps(12)]
    assert not compare_with_eager(make, Branching(), batches, loss_weight=len)


@case
def changes_between_steps_are_seen(make):
    def change(modules, step):
        for module in modules.modules():
            if isinstance(module, nn.Dropout) and step == 2:
                module.p = 0.6
            if isinstance(module, nn.Linear) and step == 5:
                module.weight.data = module.weight.data * 2
            if isinstance(module, nn.Linear) and step == 8:
                module.bias.requires_grad_(False)

    def between(pipe, step):
        pipe.on_ranks(lambda modules, _: change(modules, step))

    assert not compare_with_eager(make, [nn.Sequential(dense(), nn.Dropout(0.1)) for _ in range(4)], steps(12), between)


class Gate(nn.Module):
    """Branches on a tensor's value, which a CUDA graph cannot do."""

    def forward(self, value):
        x, side, flag = value
        if flag.sum() > 100:
            raise ArithmeticError("a poisoned row")
        return x + side if flag.any() else x


class Sided(nn.Linear):
    def forward(self, value):
        return value[0].tanh(), super().forward(value[0]), value[-1]


def gated():
    return [*(Sided(6, 6) for _ in range(7)), Gate()]


@case
def a_gradient_that_stops_coming(make):
    layers = [*gated()[:4], *[lambda value: value] * 3, Gate()]
    batches = [((x, torch.full((8,), flag)), y) for flag, (x, y) in zip((1, 1, 1, 0, 1, 0), steps(6), strict=True)]
    with make(layers) as pipe:
        follow(pipe, layers, batches)
        assert any("which of its results get a gradient" in remark for remark in eager_stages(pipe))


@case
def a_failed_step_is_abandoned_whole(make):
    model, (x, y), clean = plain(layers := gated()), rows(), torch.ones(8)
    with make(layers) as pipe:
        for _ in range(3):
            pipe.forward_backward((x, clean), target=y)
        assert len(eager_stages(pipe)) == 1 and "makes the host wait" in eager_stages(pipe)[0]
        pending = pipe.gradients()
        with pytest.raises(sw.RankError, match="a poisoned row"):
            pipe.forward_backward((x, 1 + 200 * (torch.arange(8.0) == 7)), target=y)
        assert_same(pipe.gradients(), pending, exact=True)
        pipe.forward_backward((x, clean), target=y)
        assert_same(pipe.gradients(), gradients_of(model, 4 * F.mse_loss(model((x, clean)), y)))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3)


def hooked():
    layer = dense()
    layer[0].register_forward_hook(lambda module, args, output: output * 2)
    return layer


UNCAPTURABLE = {
    "an attribute of 7 has changed": Counting,
    "would skip hooks": hooked,
    "Python's or NumPy's generator": lambda: lambda x: x * random.random(),
    "makes the host wait": lambda: lambda x: x * x.sum(1, keepdim=True)[x[:, 0] < 1e9],
    "seeds the GPU's generator": lambda: lambda x: torch.cuda.manual_seed(3) or F.dropout(x),
}


@case
def what_a_replay_would_get_wrong_runs_eagerly(make):
    for reason, build in UNCAPTURABLE.items():
        (remark,) = compare_with_eager(make, [*mlp(7), build()], steps(3))
        assert re.search(reason, remark), remark
    assert "recomputed" in compare_with_eager(make, mlp(), steps(3), recompute="always")[0]


@case
def state_that_cannot_be_looked_into(make):
    ticks = itertools.count()
    with make(layers := [*mlp(7), lambda x: x + 1e-300 * next(ticks)]) as pipe:
        follow(pipe, layers, steps(3))
        assert "other operations each time" in eager_stages(pipe)[0]
