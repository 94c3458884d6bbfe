"""Test the trial that finds optimizers whose update of one parameter depends on the others."""

import functools
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, mlp, pipeline, plain, rows
from torch import nn

import stagewise as sw


def members(optimizer):
    """Return the optimizer's parameters that have a gradient."""
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def clipping(base, limit):
    """Return a factory for a subclass of `base` that clips by the global norm in its step."""

    class Clipped(base):
        def step(self):
            nn.utils.clip_grad_norm_(members(self), limit)
            super().step()

    return functools.partial(Clipped, lr=0.1)


class Adapting(torch.optim.Optimizer):
    """After a warm-up, its step size follows how far all weights have come, as Prodigy's does."""

    def __init__(self, parameters, warmup=0):
        super().__init__(parameters, {"lr": 1.0})
        self.warmup, self.steps, self.size = warmup, 0, 1e-6

    @torch.no_grad()
    def step(self):
        self.steps += 1
        distance = 0.0
        for weight in members(self):
            distance += float((weight - self.state[weight].setdefault("start", weight.clone())).square().sum())
            weight -= self.size * weight.grad.sign()
        if self.steps > self.warmup:
            self.size = min(max(self.size, distance**0.5 / 4), 0.01)


class Averaging(torch.optim.SGD):
    """Its step depends on the number of parameters, but not on their values."""

    def step(self):
        for weight in members(self):
            weight.data -= weight.grad / len(members(self))


def clip_before_each_step(optimizer, get_parameters):
    def clip(*_):
        nn.utils.clip_grad_norm_(get_parameters(), 1.0)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def hooked(parameters):
    return clip_before_each_step(torch.optim.AdamW(parameters), lambda: parameters)


def clipping_the_wide(parameters):
    """Clip only if some parameter is large, which none of the trial's small stand-ins is."""
    wide = [weight for weight in parameters if weight.numel() > 100]
    return clipping(torch.optim.SGD, 1.0)(wide) if wide else torch.optim.SGD(parameters)


def follows_plain(model, factory, **options):
    """Assert that three steps of a pipeline give the weights that plain PyTorch does."""
    with pipeline(model, optimizer=factory, **options) as pipe:
        optimizer = factory([*model.parameters()])
        for _ in range(3):
            x, y = rows()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            pipe.train_step(x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "factory",
    [
        *(clipping(torch.optim.SGD, limit) for limit in (1e-20, 0.01, 1e6, 1e30)),
        clipping(torch.optim.Adam, 0.01),
        Adapting,
        functools.partial(Adapting, warmup=100),
        Averaging,
        hooked,
        clipping_the_wide,
    ],
)
def test_coupling_is_refused(factory):
    with pytest.raises(sw.ConfigError, match=r"(Clipped|Adapting|Averaging|AdamW) couples its parameters.*clip_norm="):
        pipeline(mlp(4, width=12), optimizer=factory)


@pytest.mark.parametrize(
    "options", [{"launch": "local"}, {"survey": False}, {"ranks": 1, "replicas": 2, "shard": "optimizer"}]
)
def test_it_is_refused_wherever_workers_divide_the_parameters(options):
    with pytest.raises(sw.ConfigError, match="Adapting couples"):
        pipeline(mlp(4), optimizer=Adapting, **options)


def test_a_clip_over_the_model_in_a_closure_is_seen():
    model = plain(mlp(4))

    def factory(parameters):
        return clip_before_each_step(torch.optim.SGD(parameters), lambda: model.parameters())

    with pytest.raises(sw.ConfigError, match="SGD couples"):
        pipeline(model, optimizer=factory)


@pytest.mark.parametrize("factory", [Adapting, clipping(torch.optim.SGD, 0.01)])
def test_coupling_is_exact_where_one_worker_updates_all(factory):
    follows_plain(plain(mlp(4)), factory, ranks=1, replicas=2)
    model = plain(mlp(4))
    model[:2].requires_grad_(False)
    follows_plain(model, factory)


def test_it_is_refused_once_another_worker_has_something_to_update():
    def unfreeze(modules, _):
        modules.requires_grad_(True)

    model, (x, y) = plain(mlp(4)), rows()
    model[:2].requires_grad_(False)
    with pipeline(model, optimizer=Adapting) as pipe:
        pipe.train_step(x, target=y)
        pipe.on_ranks(unfreeze)
        with pytest.raises(sw.ConfigError, match="Adapting couples"):
            pipe.train_step(x, target=y)
        assert pipe.gradients() == {}
        with pytest.raises(sw.ConfigError, match="Adapting couples"):
            pipe.optimizer_step()


def test_a_first_step_that_is_undone_leaves_no_loss_behind():
    class FailingOnce(torch.optim.SGD):
        def step(self):
            if self.param_groups[0]["lr"] == 1.0:
                raise MemoryError
            super().step()

    x, y = rows()
    with pipeline(mlp(4), optimizer=lambda parameters: FailingOnce(parameters, lr=0.1)) as pipe:
        kept = pipe.forward_backward(x, target=y).loss
        pipe.lr = 1.0
        with pytest.raises(sw.RankError, match="MemoryError"):
            pipe.train_step(x, target=y + 5)
        pipe.lr = 0.1
        assert pipe.optimizer_step().loss == kept


def derived(base):
    """Return a subclass of one of torch's optimizers, since those themselves skip the trial."""
    return type("Derived", (base,), {"__module__": __name__})


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Adagrad", "ASGD", "NAdam", "RAdam", "Rprop"])
def test_torchs_optimizers_pass(name):
    follows_plain(plain(mlp(2)), derived(getattr(torch.optim, name)))


@pytest.mark.parametrize("kernel", ["fused", "foreach"])
def test_kernels_for_several_tensors_pass(kernel):
    follows_plain(plain(mlp(2)), functools.partial(derived(torch.optim.AdamW), **{kernel: True}))


@pytest.mark.parametrize(
    "factory",
    [
        lambda weights: derived(torch.optim.Muon)([weight for weight in weights if weight.ndim == 2]),
        lambda weights: derived(torch.optim.Adagrad)([weight for weight in weights if weight.shape == (12, 12)]),
        lambda weights: derived(torch.optim.Adam)([{"params": weights[:5]}, {"params": weights[7], "lr": 0.0}]),
    ],
)
def test_factories_that_pick_parameters_pass(factory):
    pipeline(mlp(4, width=12), optimizer=factory).close()


def test_the_result_and_a_fallback_are_logged(caplog):
    def factory(weights):
        return derived(torch.optim.Adagrad)([weight for weight in weights if weight.shape == (12, 12)])

    with caplog.at_level(logging.DEBUG, "stagewise.runtime.steps.optimizer_trial"):
        pipeline(mlp(4, width=12), optimizer=factory).close()
    assert "it is built on the real shapes" in caplog.text
    assert "Derived treats each parameter by itself" in caplog.text


def test_sparse_gradients_and_param_groups_pass():
    layers = [nn.Embedding(20, 6, sparse=True), nn.Embedding(20, 6, sparse=True)]
    groups = lambda name, _: {"lr": 0.1} if name == "0.weight" else None  # noqa: E731
    pipeline(layers, optimizer=derived(torch.optim.SparseAdam), param_groups=groups).close()


@pytest.mark.parametrize("source", ["global", "own", "numpy", "clock"])
def test_stochastic_rounding_passes_and_the_trial_leaves_no_trace(source):
    generator, numpy, steps = torch.Generator().manual_seed(1), np.random.default_rng(1), []
    draws = {
        "global": torch.rand,
        "own": lambda shape: torch.rand(shape, generator=generator),
        "numpy": lambda shape: torch.from_numpy(numpy.random(tuple(shape))),
        "clock": lambda shape: torch.rand(shape, generator=torch.Generator().manual_seed(torch.Generator().seed())),
    }

    class Rounding(torch.optim.SGD):
        def step(self):
            steps.append(random.random())
            for weight in members(self):
                weight.data = ((weight.data - 0.01 * weight.grad) * 8 + draws[source](weight.shape)).floor() / 8

    def states():
        tensors = generator.get_state().tolist(), torch.get_rng_state().tolist()
        return tensors, numpy.bit_generator.state, random.getstate(), len(steps)

    layers = mlp(4)
    before = states()
    pipeline(layers, optimizer=Rounding, seed=0).close()
    assert states() == before


def test_an_optimizer_that_the_user_has_built_is_tried_on_a_copy():
    model = plain(mlp(4))
    model[:2].requires_grad_(False)
    optimizer = Adapting(model.parameters())
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    pipeline(model, optimizer=lambda _: optimizer, copy=False).close()
    assert optimizer.steps == 0 and not optimizer.state
    assert_same(model.state_dict(), before, exact=True)


def test_an_optimizer_that_cannot_be_tried_is_refused():
    class Sharp(torch.optim.SGD):
        def step(self, closure):
            closure()

    with pytest.raises(sw.ConfigError, match=r"(?s)Sharp failed in the trial.*closure"):
        pipeline(mlp(2), optimizer=Sharp)
