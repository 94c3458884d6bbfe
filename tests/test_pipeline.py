"""The calls and options of `Pipeline`."""

import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, check, dense, gradients_of, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw


def test_training_follows_a_plain_loop():
    def adamw(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.3)

    def decay(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.5**step, lambda step: 0.9**step])

    def groups(name, parameter):
        return {"weight_decay": 0.0, "lr": 0.03} if name.endswith("bias") else {}

    model = plain([*mlp(4), nn.Tanh(), nn.Tanh(), *mlp(2)])
    original, parameters = copy.deepcopy(model), list(model.parameters())
    optimizer = adamw([{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0.0, "lr": 0.03}])
    scheduler = decay(optimizer)
    options = {"optimizer": adamw, "lr_scheduler": decay, "param_groups": groups, "clip_norm": 0.05}
    with pipeline(original, "zb_v", 4, **options) as pipe:
        before = copy.deepcopy(original.state_dict())
        for _ in range(4):
            (x, y), (u, v) = rows(), rows(5)
            (F.mse_loss(model(x), y) + (loss := F.mse_loss(model(u), v))).backward()
            norm = nn.utils.clip_grad_norm_(parameters, 0.05).item()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            assert pipe.forward_backward(x, target=y).grad_norm is None
            result = pipe.train_step(u, target=v)
            assert (result.loss, result.grad_norm, result.skipped) == (
                pytest.approx(loss.item()),
                pytest.approx(norm),
                False,
            )
            assert pipe.lr == pytest.approx(scheduler.get_last_lr()[0])
        assert pipe.gradients() == {}
        assert_same(pipe.state_dict(), model.state_dict())
        assert_same(original.state_dict(), before, exact=True)


def test_setting_the_rate_keeps_groups_in_proportion():
    with pipeline(mlp(), optimizer=sgd, param_groups=lambda name, _: {"lr": 0.3} if "weight" in name else None) as pipe:
        assert pipe.lr == 0.1
        pipe.lr = 0.0
        pipe.lr = 0.2
        rates = pipe.on_ranks(lambda _, optimizer: [group["lr"] for group in optimizer.param_groups])
        assert rates == [pytest.approx([0.6, 0.2])] * 2


class Slow(nn.Module):
    """A layer that has no parameters but takes a long time."""

    def forward(self, x):
        for _ in range(500):
            x = x.sin() + x
        return x / 3


def test_planning_moves_weights_and_optimizer_state():
    model, (x, y) = plain([*mlp(6), Slow()]), rows()

    def adagrad(parameters):
        return torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.5)

    def fake_gradients(modules, _):
        for parameter in modules.parameters():
            parameter.grad = torch.ones_like(parameter)

    optimizer = adagrad(model.parameters())
    with pipeline(model, "1f1b", split="auto", optimizer=adagrad) as pipe:
        assert pipe.plan.split == (3, 4)
        for step in (pipe.optimizer_step, lambda: pipe.train_step(x, target=y)):
            pipe.on_ranks(fake_gradients)
            step()
        assert pipe.plan.split == (6, 1)
        assert pipe.on_ranks(lambda _, optimizer: len(optimizer.state)) == [12, 0]
        fake_gradients(model, None), optimizer.step(), fake_gradients(model, None)
        F.mse_loss(model(x), y).backward(), optimizer.step()
        assert_same(pipe.state_dict(), model.state_dict())


def test_the_loss_counts_in_the_split():
    x, y = rows()
    plan = check(mlp(6), x, y, "1f1b", split="auto", loss_fn=lambda out, y: F.mse_loss(out + 0 * Slow()(out), y))
    assert plan.split == (5, 1)


@pytest.mark.parametrize(
    "form", [lambda x, y: (x, y), lambda x, y: {"input": x, "target": y}, lambda x, y: ((x,), {"target": y})]
)
@pytest.mark.parametrize("with_target", [True, False])
def test_an_example_plans_once(form, with_target):
    model, (x, y) = plain([*mlp(6), Slow()]), rows()
    with pipeline(model, "1f1b", split="auto", example=form(x, y) if with_target else x) as pipe:
        costs = [unit.cost for unit in pipe.plan.units]
        assert pipe.plan.split == (6, 1) and pipe.plan.predicted.seconds > 0
        assert_matches(pipe, model, F.mse_loss(model(x[:5]), y[:5]), x[:5], target=y[:5])
        assert [unit.cost for unit in pipe.plan.units] == costs


@pytest.mark.parametrize(
    ("split", "expected"),
    [("uniform", (3, 2)), ("parameters", (1, 4)), ([4, 1], (4, 1)), (["c"], (2, 3)), ([2, 1, 1, 1], (2, 1, 1, 1))],
)
def test_splits(split, expected):
    layers = [nn.Sequential(nn.Linear(6, 50), nn.Linear(50, 6)), *mlp(4)]
    model = nn.Sequential(OrderedDict(zip("abcde", layers, strict=True)))
    assert check(model, *rows(), "auto", split=split).split == expected


def test_a_schedule_of_ones_own():
    first = [("F", 0, 1), ("F", 0, 0), ("B", 0, 0), ("BW", 0, 1), ("W", 0, 0)]
    second = [("F", 1, 0), ("BW", 1, 0), ("F", 1, 1), ("B", 1, 1), ("W", 1, 1)]
    for count in (7, 1):
        assert check(mlp(), *rows(count), sw.Schedule([first, second]), None).schedule.microbatches == 2


def test_state_goes_out_and_in_under_the_unsplit_keys():
    class Tagged(nn.Linear):
        tag = "new"

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = state["tag"]

    def layers():
        modules = [nn.Linear(6, 6), torch.tanh, nn.BatchNorm1d(6), Tagged(6, 6)]
        modules[2].register_buffer("scratch", torch.ones(2), persistent=False)
        return [*modules, modules[0]]

    other, blank, (x, _) = plain(layers()).eval(), layers(), rows()
    other[3].tag = "loaded"
    with pipeline(layers()) as pipe:
        pipe.load_state_dict(other.state_dict())
        assert_same(pipe.state_dict(), other.state_dict(), exact=True)
        torch.testing.assert_close(pipe(x), other(x))
        pipe.state_dict()["0.weight"].zero_()
        wrong = other.state_dict() | {"0.bias": torch.zeros(2), "0.weight": torch.zeros(6, 6), "extra": 1}
        del wrong["3.bias"]
        with pytest.raises(sw.ConfigError, match=r"(?s)missing: 3.bias.*model: extra.*0.bias \(\[2\] for \[6\]\)"):
            pipe.load_state_dict(wrong)
        with pytest.raises(sw.ConfigError, match=r"0\.weight"):
            pipe.copy_to(mlp(2))
        pipe.copy_to(blank)
    assert_same(plain(blank).state_dict(), other.state_dict(), exact=True)


@pytest.mark.parametrize("schedule", ["interleaved", "interleaved_zb", "breadth_first"])
@pytest.mark.parametrize(("laps", "microbatches"), [(3, 1), (3, 5), (4, 4)])
def test_a_loop_of_more_laps(schedule, laps, microbatches):
    layers, (x, y) = mlp(2 * laps), rows()
    with pipeline(layers, schedule, split=[1] * 2 * laps, microbatches=microbatches) as pipe:
        assert_matches(pipe, plain(layers), F.mse_loss(plain(layers)(x), y), x, target=y)
        assert pipe.plan.placement == (0, 1) * laps


def test_a_rank_has_only_its_own_weights():
    with pipeline(mlp(4), "zb_v", optimizer=sgd) as pipe:
        names = pipe.on_ranks(lambda modules, _: [name for name, _ in modules.named_parameters() if "weight" in name])
        assert names == [["0.0.weight", "3.0.weight"], ["1.0.weight", "2.0.weight"]]
        assert pipe.on_ranks(lambda _, optimizer: len(optimizer.param_groups[0]["params"])) == [4, 4]


@pytest.mark.parametrize("schedule", ["auto", "zb_v"])
def test_training_in_place(schedule):
    layers = mlp()
    layers[5] = layers[0]
    model, (x, y) = plain(layers), rows()
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    with pipeline(model, schedule, copy=False, optimizer=sgd) as pipe:
        for _ in range(2):
            pipe.forward_backward(x, target=y), pipe.forward_backward(x, target=y)
            (2 * F.mse_loss(reference(x), y)).backward()
            assert_same(*({name: p.grad for name, p in m.named_parameters()} for m in (model, reference)))
            pipe.optimizer_step(), optimizer.step(), optimizer.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())
    assert all("forward" not in vars(module) for module in model.modules())


def test_keep_eval():
    model, (x, y) = plain([nn.Sequential(dense(), nn.BatchNorm1d(6)), dense(), nn.Dropout()]).eval(), rows()
    with pipeline(model, keep_eval=["0.1", "2"]) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        modes = pipe.on_ranks(lambda modules, _: {name: m.training for name, m in modules.named_modules()})
    assert (modes[0]["0.0"], modes[0]["0.1"], modes[1]["2"]) == (True, False, False)


def test_arguments_that_are_not_cut():
    def first(x, table, *, scale, target):
        return x @ table * scale + target

    model, (x, y), table = plain([first, dense(), lambda x: {"loss": x.square().mean()}]), rows(), torch.randn(6, 6)
    with pipeline(model, loss_fn=None, microbatches=3) as pipe:
        loss = model[1:](first(x, table, scale=2, target=y))["loss"]
        assert_matches(pipe, model, loss, x, sw.Whole(table), scale=2, target=y)


def test_outputs_are_joined_along_their_batch_dimension():
    class Recurrent(nn.GRU):
        def forward(self, x):
            output, state = super().forward(x)
            return {"output": output, "state": state, "table": self.weight_hh_l0[:2], "none": None}

    model = plain([dense(), Recurrent(6, 6, num_layers=2, batch_first=True)])
    summed = plain([dense(), lambda x: (x, x.sum(0), x.max())])
    with pipeline(model, microbatches=4) as pipe, pipeline(summed, microbatches=4) as other:
        for count in (8, 1, 2, 4, 5):
            x = torch.randn(count, 3, 6)
            torch.testing.assert_close(pipe(x), model(x))
            torch.testing.assert_close(other(x), summed(x))
        parts = [torch.randn(2, 3, 6), torch.randn(2, 5, 6)]
        torch.testing.assert_close(pipe(sw.Microbatches(parts)).parts, [model(part) for part in parts])


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.rand(()) * random.random() * np.random.rand()


def test_all_generators_are_seeded_and_the_callers_left_alone():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    layers, (x, y), runs = [Noisy(6, 6) for _ in range(4)], rows(), []
    before = states()
    for schedule, ranks, recompute, seed in [
        ("auto", 1, "never", 1),
        ("zb_v", 2, "always", 1),
        ("auto", 1, "never", 2),
    ]:
        with pipeline(layers, schedule, ranks, microbatches=4, recompute=recompute, seed=seed) as pipe:
            runs.append((pipe.forward_backward(x, target=y).loss, pipe.gradients()))
    assert states() == before
    assert runs[0][0] == runs[1][0] != runs[2][0]
    assert_same(runs[0][1], runs[1][1])


@pytest.mark.parametrize("schedule", ["gpipe", "zb_h1"])
def test_recomputation_sees_the_state_that_the_forward_saw(schedule):
    class Counting(nn.Linear):
        calls = None

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    layers, (x, y) = [nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), Counting(6, 6), dense()], rows()
    layers[1].calls = 0
    with pipeline(model := plain(layers), schedule, microbatches=4, recompute="always", split="auto") as pipe:
        loss = sum(F.mse_loss(model(a), b) for a, b in zip(x.chunk(4), y.chunk(4), strict=True)) / 4
        assert_matches(pipe, model, loss, x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())


def test_lazy_layers_are_built_once_and_may_share():
    built, shared, eager = [], nn.Parameter(torch.randn(6, 6)), dense()

    def build(weight):
        built.append(weight is None)
        layer = nn.Linear(6, 6)
        layer.weight = layer.weight if weight is None else weight
        return layer

    twice = sw.Lazy(lambda: build(None))
    layers = [twice, sw.Lazy(lambda: build(shared)), eager, sw.Lazy(lambda: build(eager[0].weight))]
    layers += [sw.Lazy(lambda: build(shared)), twice]
    model, (x, y), before = (
        plain([nn.Linear(6, 6), nn.Linear(6, 6), dense(), *(nn.Linear(6, 6) for _ in "12")]),
        rows(),
        shared.clone(),
    )
    model.append(model[0])
    model[3].weight, model[4].weight = model[2][0].weight, model[1].weight
    with pipeline(layers, "auto", 3, optimizer=sgd) as pipe:
        pipe.copy_to(model)
        assert torch.equal(model[1].weight, shared) and torch.equal(model[3].weight, eager[0].weight)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        pipe.optimizer_step()
    assert len(built) == 4 and torch.equal(shared, before)


def test_a_weight_on_an_unseen_branch_is_tied_when_it_turns_up():
    first = nn.Linear(6, 6)
    model = plain([first, dense(), lambda x: x @ first.weight if len(x) == 3 else x])
    optimizer, (x, y) = sgd(model.parameters()), rows()
    with pipeline(model, microbatches=1, optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        with pytest.warns(UserWarning, match=r"Stage 1 uses 0\.weight"):
            pipe.train_step(x[:3], target=y[:3])
        pipe.train_step(x[:3], target=y[:3])
        for count in (8, 3, 3):
            F.mse_loss(model(x[:count]), y[:count]).backward(), optimizer.step(), optimizer.zero_grad()
        assert_same(pipe.state_dict(), model.state_dict())


class TestVerify:
    def test_passes_with_dropout_and_changes_nothing(self):
        model, (x, y) = plain([dense(), nn.Dropout(), nn.BatchNorm1d(6), dense()]), rows()
        with pipeline(model, "zb_v", microbatches=2) as pipe:
            loss = pipe.verify(x, target=y).loss
            assert_same(pipe.state_dict(), model.state_dict(), exact=True)
            assert pipe.gradients() == {}
            assert pipe.forward_backward(x, target=y).loss == loss
            pending = pipe.gradients()
            assert pipe.verify(x, target=y).gradients == 6
            assert_same(pipe.gradients(), pending, exact=True)

    def test_names_the_gradients_that_differ(self, monkeypatch):
        monkeypatch.setattr("stagewise.parallel.gradients.GradientReducer._shared", lambda _: [])
        monkeypatch.setattr("stagewise.parallel.gradients.GradientReducer.reduce_tied", lambda *_: None)
        layers, (x, y) = mlp(4), rows()
        layers[3][0].weight = layers[0][0].weight
        with pipeline(layers) as pipe, pytest.raises(sw.PipelineError, match=r"in: 0\.0\.weight \([^,]*$"):
            pipe.verify(x, target=y)

    def test_finds_a_loss_weight_for_a_loss_that_is_no_mean(self):
        x, y = rows()
        with pipeline(mlp(), loss_fn=lambda out, y: (out - y).square().sum(), loss_weight=len) as pipe:
            with pytest.raises(sw.PipelineError, match="loss_weight"):
                pipe.verify(x, target=y)


def test_a_model_with_nothing_to_train():
    model, (x, y) = plain(mlp()).requires_grad_(False), rows()
    with pipeline(model, "zb_v") as pipe:
        assert_matches(pipe, model, loss := F.mse_loss(model(x), y), x, target=y)
    assert gradients_of(model, loss) == {}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(context):
    model, (x, y) = plain(mlp()), rows()
    with pipeline(model, "auto") as pipe:
        with context():
            torch.testing.assert_close(pipe(x), model(x))
            pipe.forward_backward(x.clone(), target=y.clone())
        assert_same(pipe.gradients(), gradients_of(model, F.mse_loss(model(x), y)))


def test_its_repr_says_what_it_is():
    with pipeline(mlp(), ranks=2, replicas=2) as pipe:
        assert repr(pipe) == "<Pipeline: ranks=2, replicas=2, launch='inline'>"
    assert repr(pipe).endswith(", closed>")
