"""Planning on real models: limits, chosen microbatches, offloading, spread stages and profiles."""

import copy
import dataclasses
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, check, dense, everywhere, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw
from stagewise.errors import RankLost
from stagewise.plan.costs.machine import Machine
from stagewise.plan.planner.choose import best_plan
from stagewise.plan.planner.layouts import Request
from stagewise.plan.units import Cost
from stagewise.runtime.autograd import offload
from stagewise.runtime.autograd.grad_pool import GradBufferPool
from stagewise.runtime.surveying import calibration, costs
from stagewise.runtime.surveying.failures import MayFail


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def deep(count=8, width=32):
    return [nn.Sequential(*(dense(width) for _ in range(4))) for _ in range(count)]


def peak(step):
    return max(memory.total for memory in step.memory)


class Language(nn.Module):
    def __init__(self, tied=False, vocabulary=40, width=6):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(vocabulary, width), nn.ModuleList(mlp(4, width))
        self.head = nn.Linear(width, vocabulary)
        self.head.weight = self.embedding.weight if tied else self.head.weight

    def forward(self, ids, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def text(count=8, vocabulary=40):
    ids, labels = torch.randint(vocabulary, (2, count, 5))
    return {
        "ids": ids,
        "labels": labels.masked_fill(torch.rand(count, 5) < 0.4, -100).index_fill(1, torch.tensor(0), 1),
    }


def spread(model, example, heavy, ranks=2, **options):
    """Return a plan that is made as if the unit `heavy` took 20 times as long as the others."""
    with pipeline(model, "1f1b", ranks, example=example, **options) as pipe:
        units = pipe.plan.units
    units = [
        dataclasses.replace(u, cost=Cost(*(t * (20 if u.name == heavy else 1) for t in (1, 1, 1, 2)))) for u in units
    ]
    return best_plan({8: units}, Request(ranks, 8), Machine((1.0,) * ranks, (2**40,) * ranks))


@pytest.mark.parametrize(
    ("schedule", "recompute"), [("1f1b", "never"), ("gpipe", "never"), ("zb_v", "never"), ("1f1b", "always")]
)
def test_predicted_memory_is_what_a_step_takes(schedule, recompute):
    x, y = rows(2048, 32)
    with pipeline(deep(), schedule, optimizer=adam, recompute=recompute) as pipe:
        profile = pipe.profile(x, target=y)
    for predicted, measured in zip(profile.predicted.memory, profile.measured.memory, strict=True):
        assert predicted[:2] == measured[:2] and predicted.optimizer == pytest.approx(measured.optimizer, rel=0.05)
        assert predicted.total == pytest.approx(measured.total, rel=0.15)


@pytest.mark.parametrize(
    "options", [{"schedule": "gpipe"}, {"schedule": "auto"}, {"schedule": "auto", "microbatches": "auto"}]
)
def test_a_memory_limit_is_kept(options):
    model, (x, y) = plain(deep()), rows(2048, 32)
    limit = peak(check(model, x, y, "1f1b", microbatches=8).predicted) * 0.85
    with pipeline(model, memory_limit=f"{limit / 1024} KiB", **options) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert peak(pipe.plan.predicted) <= limit and peak(pipe.profile(x, target=y).measured) <= limit


@pytest.mark.parametrize("schedule", ["1f1b", "zb_v", "v_half", "v_min"])
def test_memory_stays_flat_as_microbatches_grow(schedule):
    def measured(count):
        x, y = rows(128 * count, 32)
        with pipeline(mlp(4, 32), schedule, microbatches=count) as pipe:
            return peak(pipe.profile(x, target=y).measured)

    # When a receive is posted follows the measured costs, so the peak may or may not meet a message.
    message = 128 * 32 * 8
    assert measured(32) <= measured(8) + 2 * message


def test_a_limit_that_nothing_fits_loses_nothing():
    model, (x, y) = plain(deep()), rows(2048, 32)
    with pipeline(model, "auto", memory_limit=[600_000, "600 kB"], microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match=r"needs \d.* MiB on rank \d.*for activations.*smaller batch"):
            pipe.forward_backward(x, target=y)
        assert_matches(pipe, model, F.mse_loss(model(x[:4]), y[:4]), x[:4], target=y[:4])


@pytest.mark.parametrize("limit", ["much", 0, -1, ["1GB"], ["1GB", None]])
def test_a_limit_that_is_none(limit):
    with pytest.raises(sw.ConfigError, match=r"memory_limit=.* is not an amount"):
        pipeline(mlp(), memory_limit=limit)


@pytest.mark.parametrize("count", [1, 3, 64])
def test_microbatches_are_chosen_once(count):
    seen, (x, y) = [], rows(count)
    layers = [lambda x: seen.append(len(x)) or x, *mlp()]
    model = plain(layers)
    with pipeline(layers, "auto", microbatches="auto") as pipe:
        assert pipe(x).shape == x.shape
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        chosen = pipe.plan.microbatches
        assert sum(seen[-chosen:]) == count
        parts = sw.Microbatches([x, x[:1]]), sw.Microbatches([y, y[:1]])
        loss = F.mse_loss(model(torch.cat([x, x[:1]])), torch.cat([y, y[:1]]))
        assert_matches(pipe, model, loss, parts[0], target=parts[1])
        assert pipe.plan.microbatches == chosen


def test_like_blocks_are_measured_once(monkeypatch):
    timed, original = [], costs.time_actions
    monkeypatch.setattr(costs, "time_actions", lambda *args: timed.append(args[1]) or original(*args))
    plan = check(mlp(20), *rows(), "auto")
    assert len(timed) == 3  # the first, whose input needs no gradient; the others; the loss
    assert all(unit.cost.F > 0 and unit.footprint.saved > 0 for unit in plan.units)


def worker_of(kind):
    return calibration._Worker("host", kind, "host", 2**40, 0, 2**40)


def test_ranks_of_other_kinds_are_timed(monkeypatch):
    kinds, seconds = iter(["slow", "fast"]), iter([3.0, 1.0])
    monkeypatch.setattr(calibration, "_describe", lambda *_: worker_of(next(kinds)))
    monkeypatch.setattr("stagewise.runtime.surveying.calibration._matmul_seconds", lambda device: next(seconds))
    machine = check(mlp(), *rows(), "auto").machine
    assert machine.speeds == (1.0, 3.0) and machine.limits == (2**39, 2**39)


def test_replicas_whose_ranks_differ_in_kind_in_only_one_of_them(monkeypatch):
    """This happens on two hosts with 1 and 3 processes."""
    kinds = iter(["first", "second", "second", "second"])
    monkeypatch.setattr(calibration, "_describe", lambda *_: worker_of(next(kinds)))
    check(mlp(), *rows(), replicas=2)


class TestOffload:
    @pytest.fixture(autouse=True)
    def _everything(self, monkeypatch):
        monkeypatch.setattr(offload, "SMALLEST", 0)

    @everywhere
    def test_is_exact(self, schedule, ranks):
        views = [lambda x: x[:, :3].repeat(1, 2) * x[:, 3:].repeat(1, 2), lambda x: (x + 1).relu_().t().sin().t()]
        check([*mlp(4), *views, *mlp(3)], *rows(), schedule, ranks, recompute="offload")

    def test_frees_the_saved_tensors(self):
        x, store = torch.randn(4, requires_grad=True), offload.Offload(torch.device("cpu"), ())
        with store.saving():
            hidden = x * 2
            storage, loss = weakref.ref(hidden.untyped_storage()), (hidden[:2] * hidden[2:]).sum()
        del hidden
        assert storage() is None
        loss.backward()
        torch.testing.assert_close(x.grad, 4 * x.detach().roll(2))

    def test_still_refuses_a_saved_tensor_that_was_changed(self):
        with pipeline([dense(), lambda x: x.exp().mul_(2), *mlp(2)], recompute="offload") as pipe:
            with pytest.raises(sw.RankError, match="in-place"):
                pipe.forward_backward(rows()[0], target=rows()[1])


class TestSpread:
    @pytest.mark.parametrize(
        ("heavy", "ranks", "options"),
        [
            ("head", 2, {"launch": "local"}),
            ("head", 4, {}),
            ("head", 3, {"copy": False}),
            ("blocks.1", 3, {}),
            ("embedding", 2, {}),
        ],
    )
    @pytest.mark.parametrize("tied", [False, True])
    def test_trains_as_the_unsplit_model(self, heavy, ranks, options, tied, monkeypatch):
        monkeypatch.setattr("stagewise.plan.programs.buckets._BUCKET_BYTES_OF_A_CPU_PAIR", 512)
        model = Language(tied)
        plan, optimizer = spread(model, text(), heavy, ranks, loss_fn=None), adam(model.parameters())
        assert (
            len(
                plan.holders[
                    f"{heavy}.0.bias" if "." in heavy else "head.bias" if heavy == "head" else "embedding.weight"
                ]
            )
            > 1
        )
        options = {"plan": sw.Plan.from_json(plan.to_json()), "optimizer": adam, "clip_norm": 0.1} | options
        with pipeline(copy.deepcopy(model), "auto", ranks, loss_fn=None, **options) as pipe:
            for batch in (text(), text(3), text(11)):
                assert_matches(pipe, model, model(**batch), **batch)
                model(**batch).backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                assert pipe.optimizer_step().grad_norm == pytest.approx(norm.item())
                assert pipe.eval_step(**batch) == pytest.approx(model(**batch).item())
            assert_same(pipe.state_dict(), model.state_dict())

    def test_copies_stay_identical_under_an_optimizer_that_draws(self):
        class Noisy(torch.optim.SGD):
            def step(self):
                for parameter in self.param_groups[0]["params"]:
                    parameter.data += torch.randn_like(parameter)

        plan = spread(model := Language(), text(), "head", loss_fn=None)
        with pipeline(model, "auto", plan=plan, loss_fn=None, optimizer=Noisy) as pipe:
            pipe.train_step(**text())
            first, second = pipe.on_ranks(lambda modules, _: modules["head"].weight.detach())
        assert torch.equal(first, second) and not torch.equal(first, model.head.weight)

    def test_dropout_draws_as_without(self):
        layers, (x, y) = [*mlp(4), nn.Sequential(nn.Dropout(), dense())], rows()
        with (
            pipeline(layers, "auto", plan=spread(layers, (x, y), "4"), seed=1) as one,
            pipeline(layers, seed=1) as other,
        ):
            assert len(one.plan.holders["4.1.0.bias"]) == 2
            one.forward_backward(x, target=y), other.forward_backward(x, target=y)
            assert_same(one.gradients(), other.gradients())

    @pytest.mark.parametrize("state", ["buffer", "attribute"])
    def test_a_unit_with_state_stays_whole(self, state):
        class Counting(nn.Linear):
            def forward(self, x):
                self.calls = getattr(self, "calls", 0) + 1
                return super().forward(x) * self.calls

        layers = [*mlp(4), nn.BatchNorm1d(6) if state == "buffer" else Counting(6, 6)]
        assert len(spread(layers, rows(32), "4").holders["4.bias"]) == 1


class TestProfile:
    @pytest.mark.parametrize("launch", ["inline", "local"])
    def test_changes_nothing(self, launch):
        layers, (x, y) = [*mlp(3), nn.BatchNorm1d(6), nn.Dropout(), *mlp(2)], rows(16)
        layers[-1][0].weight = layers[0][0].weight

        def trained(profiling):
            scheduler = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
            with pipeline(layers, "zb_h1", optimizer=adam, lr_scheduler=scheduler, seed=0, launch=launch) as pipe:
                for call in (pipe.train_step, pipe.forward_backward, pipe.train_step):
                    if profiling:
                        pipe.profile(x, target=y)
                    call(x, target=y)
                return pipe.state_dict()

        assert_same(trained(True), trained(False), exact=True)

    def test_has_every_action_once_and_in_order(self):
        with pipeline(mlp(), "zb_v", optimizer=sgd) as pipe:
            profile = pipe.profile(rows()[0], target=rows()[1])
        for spans, order in zip(profile.measured.spans, profile.plan.orders(8), strict=True):
            assert [span.action for span in spans] == [*order, None]
            assert all(0 <= span.start <= span.end for span in spans)


def test_a_gradients_memory_is_reused_only_once_nothing_refers_to_it():
    grad_pool, weight = GradBufferPool(), torch.empty(512, 512)
    first = grad_pool.like(weight).fill_(1)
    address, view = first.data_ptr(), first[3].detach()
    del first
    assert grad_pool.like(weight).fill_(2).data_ptr() != address and bool((view == 1).all())
    del view
    assert grad_pool.like(weight).data_ptr() == address


def test_large_gradients_over_several_steps():
    model = Language(tied=True, vocabulary=3000, width=64)
    optimizer = sgd(model.parameters())
    with pipeline(model, "zb_h1", loss_fn=None, optimizer=sgd) as pipe:
        for batch in (text(), text(), text(3)):
            pipe.forward_backward(**batch), pipe.train_step(**batch)
            optimizer.zero_grad(), (2 * model(**batch)).backward(), optimizer.step()
        assert_same(pipe.state_dict(), model.state_dict())


class TestLog:
    @pytest.fixture(autouse=True)
    def _info(self, caplog):
        caplog.set_level(logging.INFO, "stagewise")

    def test_has_each_survey_and_plan(self, caplog):
        with pipeline(mlp(), "1f1b", microbatches=2) as pipe:
            for _ in range(2):
                pipe.forward_backward(rows(8)[0], target=rows(8)[1])
            assert caplog.text.count("Surveying the model on 4 rows: goal=gradients, measuring=True.") == 1
            assert f"New plan: 1f1b, 2 microbatches, split={pipe.plan.split}." in caplog.text

    def test_names_a_unit_that_cannot_be_rehearsed(self, caplog, monkeypatch):
        monkeypatch.setattr(costs, "time_actions", lambda *args: 1 / 0)
        check(mlp(), *rows(), "auto")
        assert "Unit 0 cannot be rehearsed, so its cost is guessed: ZeroDivisionError" in caplog.text

    def test_says_that_an_optimizer_is_taken_for_adam(self, caplog):
        update = calibration.update(lambda parameters: 1 / 0, [torch.ones(4)], frugal=True)
        assert update.state == 2 and "Adam's memory: ZeroDivisionError" in caplog.text


def test_a_trial_that_may_fail_does_not_hide_a_lost_rank():
    with pytest.raises(RankLost), MayFail("It goes on"):
        raise RankLost(1, "Rank 1 has died.")
