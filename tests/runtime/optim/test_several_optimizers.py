"""An optimizer factory may return several optimizers."""

import pytest
import torch
from grids import SHARDS
from loops import SLICED, Loop, batch, on_grids, tied_model
from oracle import assert_same, sgd
from torch.optim import SGD, Adagrad, AdamW
from torch.optim.lr_scheduler import ExponentialLR

import stagewise as sw
from stagewise.runtime.surveying import calibration


def by_ndim(for_matrices, for_rest=lambda parameters: AdamW(parameters, lr=0.01, eps=1e-3)):
    def factory(parameters):
        return for_matrices([p for p in parameters if p.ndim == 2]), for_rest([p for p in parameters if p.ndim != 2])

    return factory


def decay(optimizer):
    return ExponentialLR(optimizer, 0.5 if isinstance(optimizer, AdamW) else 0.9)


class Normalized(SGD):
    """It looks at a whole parameter, like Muon, but does not round to 16 bits."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()
        super().step()


class GlobalNorm(SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


@on_grids
@pytest.mark.parametrize("first", [sgd, lambda p: Normalized(p, lr=0.1, momentum=0.9)], ids=["elementwise", "whole"])
def test_training_and_resuming_under_another_layout(grid, first, tmp_path):
    loop = Loop(optimizer=by_ndim(first), lr_scheduler=decay)
    with loop.pipeline(**grid) as pipe:
        loop.train_with(pipe)
        assert pipe.on_ranks(lambda _, optimizers: type(optimizers[1]))[0] is AdamW
        loop.train_with(pipe, 1)
        loop.assert_same_weights(pipe)
        pipe.save(tmp_path)
    with loop.pipeline(replicas=2, shard="parameters", split=[1, 4]) as pipe:
        pipe.load(tmp_path)
        pipe.profile(batch()[0], target=batch()[1])
        loop.train_with(pipe)
        loop.assert_same_weights(pipe)


def test_tensor_parallelism_and_state_that_a_constructor_makes():
    loop = Loop(optimizer=by_ndim(sgd, lambda p: Adagrad(p, initial_accumulator_value=0.3)))
    with loop.pipeline(**SLICED) as pipe:
        loop.train_with(pipe)
        loop.assert_same_weights(pipe)


def test_muon_and_adamw_in_processes():
    loop = Loop(optimizer=by_ndim(lambda p: torch.optim.Muon(p, lr=0.02)), lr_scheduler=decay)
    with loop.pipeline(launch="local", replicas=2, shard=SHARDS[1]) as pipe:
        loop.train_with(pipe, 3)
        loop.assert_same_weights(pipe)


def test_groups_rates_and_settings():
    def factory(groups):
        return [SGD([g for g in groups if g["matrix"]], lr=0.1), SGD([g for g in groups if not g["matrix"]], lr=0.4)]

    loop = Loop(optimizer=factory, param_groups=lambda name, p: {"matrix": p.ndim == 2})

    def set_rates(*rates):
        for optimizer, rate in zip(loop.optimizers, rates, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = rate

    with loop.pipeline() as pipe:
        assert pipe.lr == 0.1
        pipe.lr = 0.2
        set_rates(0.2, 0.8)
        loop.train_with(pipe)
        x, y = batch()
        pipe.forward_backward(x, target=y)
        with pytest.raises(sw.ConfigError, match="2 groups"):
            pipe.optimizer_step(settings=[{"lr": 0.3}])
        pipe.optimizer_step(settings=[{"lr": 0.3}, {"lr": 0.05}])
        set_rates(0.3, 0.05)
        loop.step(x, y)
        loop.assert_same_weights(pipe)


def test_a_failure_of_the_second_optimizer_undoes_the_first():
    def fail_once(optimizer, *_):
        if optimizer.param_groups[0].pop("fails", False):
            raise RuntimeError("once")

    def arm(_, optimizers):
        optimizers[1].param_groups[0]["fails"] = True
        optimizers[1].register_step_pre_hook(fail_once)

    loop = Loop(optimizer=by_ndim(sgd))
    with loop.pipeline() as pipe:
        pipe.on_ranks(arm)
        with pytest.raises(sw.RankError, match="once"):
            pipe.train_step(batch()[0], target=batch()[1])
        pipe.on_ranks(lambda _, optimizers: optimizers[1].param_groups[0].pop("fails"))
        loop.train_with(pipe)
        loop.assert_same_weights(pipe)


def test_an_asynchronous_schedule_steps_all():
    model, data, states = torch.nn.Sequential(*tied_model()[:-1], torch.nn.Linear(6, 11)), batch(), []
    for factory in (sgd, by_ndim(sgd, sgd)):
        with Loop(model, optimizer=factory, lr_scheduler=decay).pipeline(schedule="pipedream") as pipe:
            for _ in range(3):
                pipe.train_step(data[0], target=data[1])
            states.append(pipe.state_dict())
    assert_same(*states, exact=True)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (lambda p: [sgd(p), AdamW(p[1:2])], {}, r"AdamW and an earlier optimizer hold 1\.up\.weight"),
        (lambda p: [], {}, "no optimizers"),
        (lambda p: [sgd(p), None], {}, "a NoneType"),
        (by_ndim(sgd, lambda p: GlobalNorm(p, lr=0.1)), {}, r"SGD \+ GlobalNorm couples"),
        (by_ndim(lambda p: Normalized(p, lr=0.1)), SLICED, "whole parameter"),
        (by_ndim(sgd, sgd), {"schedule": "spectrain"}, "one optimizer's state"),
    ],
)
def test_refusals(factory, options, message):
    with pytest.raises(sw.ConfigError, match=message):
        Loop(optimizer=sgd).pipeline(optimizer=factory, **options)


def test_a_checkpoint_of_other_optimizers_is_refused(tmp_path):
    with Loop(optimizer=sgd).pipeline() as one, Loop(optimizer=by_ndim(sgd)).pipeline() as two:
        one.save(tmp_path)
        with pytest.raises(sw.ConfigError, match=r"is SGD, but the pipeline's is SGD \+ AdamW"):
            two.load(tmp_path)


def test_planning_measures_a_factory_that_sorts_by_ndim():
    """If the factory failed on the stand-ins, planning would assume Adam's state of twice the weights."""
    model = tied_model()
    assert calibration.update(by_ndim(sgd), list(model.parameters()), frugal=False).state == 1
    options = {"ranks": 2, "hardware": "H100", "replicas": 2, "shard": "optimizer"}
    machine = sw.make_plan(model, batch()[0], optimizer=by_ndim(sgd), **options).machine
    assert machine.update.state == 1 and not machine.whole_owners
