import functools
import math

import pytest
import torch
import torch.nn.functional as F
from grids import assert_near, llama, padded
from oracle import assert_same, gradients_of, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(autouse=True)
def _single_precision(_seeded_and_precise):
    torch.set_default_dtype(torch.float32)


def convolutional():
    return [nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten(), nn.LayerNorm(6), *mlp(4)]


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "1f1b"},
        {"schedule": "zb_v", "recompute": "always"},
        {"schedule": "zb_h1", "replicas": 2, "shard": "parameters", "microbatches": 1},
    ],
)
def test_it_is_the_plain_model_under_autocast(precision, options):
    """With as many rows as keep weight gradients from being joined, which would round them less."""
    model, (x, y), scale = plain(layers := convolutional()), rows(128), 1024.0 if precision == "fp16" else 1.0
    with torch.autocast("cpu", DTYPES[precision], cache_enabled=False):
        loss, output = sum(F.mse_loss(model(a), b) for a, b in zip(x.chunk(2), y.chunk(2), strict=True)) / 2, model(x)
    expected = {name: gradient / scale for name, gradient in gradients_of(model, scale * loss).items()}
    options = {"microbatches": 2, "loss_scale": sw.LossScale(scale) if precision == "fp16" else None} | options
    with pipeline(layers, precision=precision, **options) as pipe:
        assert pipe.forward_backward(x, target=y).loss == pytest.approx(loss.item(), rel=1e-6)
        assert_near(pipe.gradients(), expected, 1e-6)
        assert {value.dtype for value in pipe.state_dict().values()} == {torch.float32}
        torch.testing.assert_close(pipe(x), output)
        pipe.verify(x, target=y)


class Force(nn.Module):
    """It adds a gradient to its input, as a force field does. Only that inner backward leads to its weight."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        energy = (self.layer(x.view(-1, 2, 3)).flatten(1) * x.detach()).sum()
        return x + torch.autograd.grad(energy, x, create_graph=True)[0]


@pytest.mark.parametrize("schedule", ["1f1b", "zb_h1"])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(3, 3), lambda: nn.Conv1d(2, 2, 1)])
def test_second_order_gradients_reach_a_weight_through_its_cast(schedule, layer):
    model, (x, y) = plain([*mlp(2), Force(layer()), *mlp(1)]), rows()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        loss = F.mse_loss(model(x), y)
    with pipeline(model, schedule, precision="bf16", microbatches=1, split=[1, 3]) as pipe:
        pipe.forward_backward(x, target=y)
        assert_near(pipe.gradients(), gradients_of(model, loss), 1e-6)


class OwnAutocast(nn.Module):
    """It uses the bias within its layer and outside, and both uses must reach the gradient."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.layer(x.view(-1, 2, 3)).flatten(1)
            return F.linear(x, torch.eye(6)[: len(self.layer.bias)], self.layer.bias).sum(1, True).float() + x


@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 3), lambda: nn.Conv1d(2, 2, 3, padding=1)])
def test_a_bias_is_cast_as_a_models_own_autocast_would(make):
    model, (x, y) = plain(layers := [OwnAutocast(make()), *mlp(2)]), rows(128)
    expected = gradients_of(model, F.mse_loss(model(x), y))
    with pipeline(layers, schedule="zb_h1", microbatches=1) as pipe:
        pipe.forward_backward(x, target=y)
        assert_near(pipe.gradients(), expected, 2**-7)  # the plain model adds the two uses in 8 bits


class Overflowing(nn.Module):
    """Its gradient is infinite for a row that begins with 7."""

    def forward(self, x):
        x = x * self.weight
        if x.requires_grad:
            factor = torch.where(x[:, :1].detach() == 7, math.inf, 1.0)
            x.register_hook(lambda gradient: gradient * factor)
        return x


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard": "gradients", "clip_norm": 1.0}])
def test_an_overflow_anywhere_skips_the_step_everywhere(options, tmp_path):
    (x, y), layers = rows(), [Overflowing(), *mlp(3)]
    layers[0].weight = nn.Parameter(torch.ones(6))
    bad = x.index_fill(0, torch.tensor(7), 7)
    make = functools.partial(
        pipeline,
        layers,
        precision="fp16",
        loss_scale=sw.LossScale(64, window=3),
        optimizer=sgd,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    with make(**options) as pipe:
        before, result = pipe.state_dict(), pipe.train_step(bad, target=y)
        assert result.skipped and math.isfinite(result.loss) and not math.isfinite(result.grad_norm)
        assert (pipe.loss_scale, pipe.lr, pipe.gradients()) == (32, 0.1, {})
        assert_same(pipe.state_dict(), before, exact=True)
        assert not any(pipe.train_step(x, target=y).skipped for _ in range(2))
        assert (pipe.loss_scale, pipe.lr) == (32, 0.025)
        pipe.save(tmp_path)
    with make(ranks=3) as pipe:
        pipe.load(tmp_path)
        pipe.train_step(x, target=y)
        assert pipe.loss_scale == 64
        pipe.loss_scale = 8
        assert pipe.loss_scale == 8


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({}, [4, 4, 2, 2, 4, 2, 1, 1]),
        ({"hysteresis": 2}, [8, 8, 4, 4, 8, 8, 4, 2]),
        ({"hysteresis": 2, "consecutive": True}, [8, 8, 8, 8, 16, 16, 8, 4]),
        ({"dynamic": False}, [8] * 8),
    ],
)
def test_how_the_scale_moves(settings, scales):
    (x, y), found = rows(), []
    with pipeline(mlp(2), loss_scale=sw.LossScale(8, window=2, **settings), optimizer=sgd) as pipe:
        for overflow in (1, 0, 1, 0, 0, 1, 1, 1):
            assert pipe.train_step(x, target=y + (math.inf if overflow else 0)).skipped == overflow
            found.append(pipe.loss_scale)
    assert found == scales


def test_small_gradients_survive_fp16():
    model, (x, y) = plain(layers := mlp(4)), rows()

    def tiny(output, target):
        return 1e-7 * F.mse_loss(output, target)

    with pipeline(layers, precision="fp16", loss_fn=tiny, loss_scale=sw.LossScale(2.0**24)) as pipe:
        pipe.forward_backward(x, target=y)
        assert_near(pipe.gradients(), gradients_of(model, tiny(model(x), y)), 1e-2)


@pytest.mark.parametrize("held", [True, False])
def test_a_sliced_and_sharded_llama_in_bf16(held):
    model, (x, y) = llama(initializer_range=0.05), padded(4)
    options = {"replicas": 2, "shard": "optimizer", "tensor_parallel": 2, "precision": None if held else "bf16"}
    with pipeline(model.bfloat16() if held else model, "zb_h1", loss_fn=None, optimizer=sgd, **options) as pipe:
        pipe.verify(input_ids=x, labels=y)
        losses = [pipe.train_step(input_ids=x, labels=y).loss for _ in range(3)]
        assert losses == sorted(losses, reverse=True)
        assert {value.dtype for value in pipe.state_dict().values()} == {torch.bfloat16 if held else torch.float32}


def test_a_loss_in_half_precision_overflows_and_does_not_fail():
    x, y = rows()
    options = {"loss_fn": lambda output, target: output.mean(), "microbatches": 1}
    with pipeline(mlp(2), optimizer=sgd, precision="fp16", **options) as pipe:
        assert not all(pipe.train_step(x, target=y).skipped for _ in range(4))
