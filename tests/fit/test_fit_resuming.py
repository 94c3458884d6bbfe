"""What `fit` goes on from when its folder holds a run, and what it does when training diverges."""

import math
import os
import random
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, dense, mlp, pipeline, plain, rows
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

import stagewise as sw


def layers():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return mlp(2)


def new(lr=0.1, model=None, **options):
    return pipeline(model or layers(), optimizer=lambda p: torch.optim.SGD(p, lr), microbatches=2, **options)


def batches(count):
    return [rows() for _ in range(count)]


def train(pipe, data):
    for x, y in data:
        pipe.train_step(x, target=y)


def assert_trained_on(pipe, data, rates=None):
    """Compare with the unsplit model after a plain loop."""
    model = plain(layers())
    for (x, y), rate in zip(data, rates or [0.1] * len(data), strict=True):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        torch.optim.SGD(model.parameters(), rate).step()
    assert_same(pipe.state_dict(), model.state_dict())


def failing_at(step):
    return lambda report: 1 / (report.step - step) > math.inf


def assert_refused(pipe, path, message, data, **options):
    state, names = pipe.state_dict(), sorted(os.listdir(path))
    with pytest.raises(sw.ConfigError, match=message):
        pipe.fit(data, checkpoints=path, **options)
    assert_same(pipe.state_dict(), state, exact=True)
    assert sorted(os.listdir(path)) == names


def test_later_steps_and_a_new_rate_stay(tmp_path):
    data, between = batches(3), batches(2)
    with new() as pipe, new() as again:
        pipe.fit(data, checkpoints=tmp_path)
        train(pipe, between)
        pipe.fit(data, checkpoints=tmp_path)  # it has nothing to do
        pipe.lr = 0.05
        with pytest.raises(ZeroDivisionError):
            pipe.fit(data, epochs=2, checkpoints=tmp_path, on_step=failing_at(5))
        for own in (pipe, again):
            assert own.fit(data, epochs=2, checkpoints=tmp_path).steps == 6 and own.steps == 8
            assert_trained_on(own, data + between + data, [0.1] * 5 + [0.05] * 3)


def test_after_a_failure_a_new_rate_stays_and_other_changes_are_not_undone(tmp_path):
    data = batches(4)
    with new() as pipe:
        for change, message in [
            (lambda: train(pipe, data[:1]), "trained further since fit failed"),
            (lambda: pipe.load_state_dict(plain(layers()).state_dict()), "other weights since fit failed"),
            (lambda: setattr(pipe, "lr", 0.05), None),
        ]:
            with pytest.raises(ZeroDivisionError):
                pipe.fit(data, checkpoints=tmp_path, save_every=2, on_step=failing_at(3))
            change()
            if message:
                assert_refused(pipe, tmp_path, message, data)
                pipe.load(tmp_path)
        pipe.fit(data, checkpoints=tmp_path)
        assert_trained_on(pipe, data, [0.1, 0.1, 0.05, 0.05])


@pytest.mark.parametrize("source", ["run/save-000002", "copy"])
def test_a_rollback_stands_even_if_the_job_ends_at_once(tmp_path, source):
    data, run, extra = batches(6), tmp_path / "run", {"step": 0}
    with new() as pipe, new() as again:
        options = {"checkpoints": run, "extra": extra, "save_every": 2}
        pipe.fit(data, keep=4, on_step=lambda report: extra.update(step=report.step), **options)
        shutil.copytree(run / "save-000002", tmp_path / "copy")
        pipe.load(tmp_path / source)
        pipe.lr = 0.05
        with pytest.raises(ZeroDivisionError):
            pipe.fit(data, on_step=failing_at(3), **options)
        assert extra == {"step": 2}
        again.fit(data, **options)
        assert_trained_on(again, data, [0.1] * 2 + [0.05] * 4)
        pipe.load(run / "save-000004")  # what was left behind is not removed
        assert_trained_on(pipe, data)


@pytest.mark.parametrize("way", ["load", "model_only", "load_state_dict", "train_step", "lr"])
def test_a_script_that_prepares_its_pipeline_resumes_and_another_does_not(tmp_path, way):
    data, run = batches(4), tmp_path / "run"
    prepare = {
        "load": lambda pipe: pipe.load(tmp_path / "base"),
        "model_only": lambda pipe: pipe.load(tmp_path / "base", model_only=True),
        "load_state_dict": lambda pipe: pipe.load_state_dict(plain(mlp(2)).state_dict()),
        "train_step": lambda pipe: train(pipe, data[:1]),
        "lr": lambda pipe: setattr(pipe, "lr", 0.05),
    }[way]
    with new() as pipe:
        train(pipe, data[:1])
        pipe.save(tmp_path / "base")
    for steps, expected in [(2, [1, 2]), (4, [3, 4])]:
        with new() as pipe:
            prepare(pipe)
            reports = []
            pipe.fit(data, steps=steps, checkpoints=run, on_step=reports.append)
            assert [report.step for report in reports] == expected
    with new() as pipe, new() as other:
        pipe.fit(data, steps=2, checkpoints=tmp_path / "plain")
        prepare(other)
        assert_refused(other, tmp_path / "plain", "did not begin from|1 steps of its own|pipe.lr has been set", data)


def test_a_run_that_began_from_other_weights(tmp_path):
    data = batches(2)
    for name in ("one", "other"):
        with new(model=mlp(2)) as pipe:
            pipe.save(tmp_path / name)
    with new() as pipe:
        pipe.load(tmp_path / "one")
        pipe.fit(data, checkpoints=tmp_path / "run")
        pipe.load(tmp_path / "other")
        assert_refused(pipe, tmp_path / "run", "has loaded .*other/save-000001, which the run did not begin", data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.01}, "lr was 0.1 and is 0.01"),
        ({"clip_norm": 1}, "clip_norm was None and is 1.0"),
        ({"lr_scheduler": lambda optimizer: CosineAnnealingLR(optimizer, 20)}, "scheduler's T_max was 9 and is 20"),
    ],
)
def test_other_options_are_named_unless_the_user_has_loaded_the_run(tmp_path, options, message):
    data, usual = batches(2), {"lr_scheduler": lambda optimizer: CosineAnnealingLR(optimizer, 9)}
    with new(**usual) as pipe:
        pipe.fit(data, checkpoints=tmp_path)
    with new(**usual | options) as pipe, new(**usual | options) as again:
        assert_refused(pipe, tmp_path, message, data)
        pipe.load(tmp_path)
        assert pipe.fit(data, epochs=2, checkpoints=tmp_path).steps == 4
        assert again.fit(data, epochs=3, checkpoints=tmp_path).steps == 6


def loader():
    return DataLoader(TensorDataset(*rows(12)), 4, shuffle=True)


@pytest.mark.parametrize(("first", "then"), [({"steps": 2}, {}), ({}, {"epochs": 2}), ({}, {}), ({"steps": 2},) * 2])
def test_other_data_is_named(tmp_path, first, then):
    """The run is within an epoch, between two, or finished."""
    data = loader()
    with new() as pipe, new() as other:
        pipe.fit(data, checkpoints=tmp_path, **first)
        for own in (pipe, other):
            assert_refused(own, tmp_path, "other data: its first batch is not what it was", loader(), **then)
            assert_refused(own, tmp_path, "other data: that had 3 batches, and this has 5", batches(5), **then)
        other.load(tmp_path)
        if first == then:
            assert_refused(other, tmp_path, "other data", loader(), **then)
        else:
            with pytest.warns(UserWarning, match="Batch [12] of epoch 0 is not what it was"):
                assert other.fit(loader(), checkpoints=tmp_path, **then).steps == 3 * then.get("epochs", 1)


class Unrepeatable(list):
    draws = random.Random(0)

    def __iter__(self):
        return iter(self.draws.sample(self[:], len(self)))


def test_data_that_cannot_be_repeated_resumes_with_a_warning(tmp_path):
    data = Unrepeatable(batches(9))
    with new() as pipe:
        pipe.fit(data, steps=4, checkpoints=tmp_path)
    with new() as pipe:
        with pytest.raises(sw.ConfigError, match="after batch 4 of epoch 0, but data has only 1"):
            pipe.fit(iter(data[:1]), checkpoints=tmp_path)
        with pytest.warns(UserWarning, match="Batch 4 of epoch 0 is not what it was"):
            assert pipe.fit(data, checkpoints=tmp_path).steps == 9


@pytest.mark.parametrize(
    "options", [{"clip_norm": 1e9}, {"launch": "local"}, {"ranks": 1, "replicas": 2, "shard": "parameters"}]
)
def test_nan_stops_the_run_and_its_checkpoints_stay(tmp_path, options):
    data = batches(8)
    x = data[3][0].clone()
    data[3][0][0, 0] = math.nan
    with new(**options) as pipe:
        message = "diverged at step 4: .*NaN in 0.0.weight.*last good checkpoint is .*save-000004, from step 3"
        with pytest.raises(sw.ConfigError, match=message):
            pipe.fit(data, checkpoints=tmp_path, save_every=1, keep=1, background=True)
        assert os.listdir(tmp_path) == ["save-000004"]
        with pytest.raises(sw.ConfigError, match=r"has NaN in .*fit cannot train it"):
            pipe.fit(data)
        data[3] = x, data[3][1]
        pipe.fit(data, checkpoints=tmp_path)
        assert_trained_on(pipe, data)


def test_weights_that_overflow_after_a_finite_loss_are_not_saved(tmp_path):
    x, y = rows()
    with new(lr=1e300) as pipe, pytest.raises(sw.ConfigError, match=r"step 1: .*inf in .*from step 0"):
        pipe.fit([(x, 1e100 * y)], checkpoints=tmp_path)
    assert os.listdir(tmp_path) == ["save-000001"]


def test_an_asynchronous_run_that_diverges(tmp_path):
    data = batches(6)
    data[2][0][0, 0] = math.nan
    with new(schedule="pipedream") as pipe:
        with pytest.raises(sw.ConfigError, match=r"diverged at step [34]: .*from step 2"):
            pipe.fit(data, checkpoints=tmp_path, save_every=2, keep=1)
        pipe.load(tmp_path)
        assert all(tensor.isfinite().all() for tensor in pipe.state_dict().values())


class Gated(nn.Module):
    """A layer that has infinite values by design."""

    def __init__(self):
        super().__init__()
        self.gates = nn.Parameter(torch.tensor([0, 0, 0, 0, 0, -math.inf]))
        self.register_buffer("limit", torch.tensor(math.inf))

    def forward(self, x):
        return x.clamp(max=self.limit) * self.gates.softmax(0)


def test_infinite_values_by_design_are_no_divergence(tmp_path):
    with new(model=[dense(), Gated()]) as pipe, warnings.catch_warnings(action="error"):
        assert pipe.fit(batches(4), checkpoints=tmp_path, save_every=1).steps == 4
    assert len(os.listdir(tmp_path)) == 2
