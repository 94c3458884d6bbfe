"""An adapter's checkpoint names the base that `weights=` has read, and does not repeat it."""

import json
import os
import shutil
import signal

import peft
import processes
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, pipeline, rows, sgd
from processes import TESTS
from safetensors.torch import load_file, save_file
from torch import nn

import stagewise as sw

FORMAT_2 = TESTS / "data" / "checkpoint-2"
FIRST, SECOND, LAST = (f"base_model.model.{name}" for name in ("0.base_layer.weight", "2.weight", "4.weight"))
SLICED = {"tensor_parallel": 2, "tensor_plan": {"base_model.model.2": "colwise", "base_model.model.4": "rowwise"}}


def plain():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) * 7 + number).remainder(11).view(parameter.shape) / 8 - 0.5
    return model


def adapted(device="meta"):
    model = peft.get_peft_model(plain(), peft.LoraConfig(r=2, target_modules=["0"]))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.arange(12.0).view(parameter.shape) / 16
        else:
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, nn.Parameter(parameter.to(device), requires_grad=False))
    return model


def piped(weights, **options):
    return pipeline(adapted("meta" if weights else "cpu"), "auto", weights=weights, optimizer=sgd, **options)


def manifest(folder):
    return json.loads(max(folder.glob("save-*/stagewise.json")).read_text())


def change(pipe, name):
    """Write to a frozen weight in a way that leaves no trace."""

    def write(modules, _):
        if name in (held := dict(modules.named_parameters())):
            held[name].data.add_(1)

    pipe.on_ranks(write)


@pytest.fixture
def base(tmp_path):
    save_file(plain().state_dict(), file := tmp_path / "base.safetensors")
    return file


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard": "parameters"}, SLICED], ids=str)
def test_only_what_differs_from_the_files_is_saved(base, run, layout):
    x, y = rows()
    with piped(base, **layout) as pipe:
        pipe.train_step(x, target=y)
        change(pipe, SECOND)
        pipe.save(run, background=True)
        state = pipe.state_dict()
        pipe.wait_for_save()
        saved = manifest(run)
        assert saved["format"] == 2 and saved["state"]["base"]["path"] == str(base)
        assert {name for name in saved["state"]["model"] if "lora_" not in name} == {SECOND}
        change(pipe, LAST)
        pipe.load(run)  # it must read the files again
        assert_same(pipe.state_dict(), state, exact=True)
    with piped(base, ranks=3) as pipe:
        pipe.load(run)
        assert_same(pipe.state_dict(), state, exact=True)


def test_a_base_weight_that_was_trained_or_loaded_is_saved(base, run):
    model, (x, y) = adapted(), rows()
    with pipeline(model, "auto", weights=base, optimizer=sgd) as pipe:
        pipe.load_state_dict(pipe.state_dict() | {FIRST: torch.randn(6, 6)})
        model.get_parameter(LAST).requires_grad_()
        pipe.train_step(x, target=y)
        model.get_parameter(LAST).requires_grad_(False)
        pipe.train_step(x, target=y)
        pipe.save(run)
    assert {name for name in manifest(run)["state"]["model"] if "lora_" not in name} == {FIRST, LAST}


def test_other_checkpoints_are_whole_and_keep_format_1(base, run):
    for make in (lambda: piped(None), lambda: pipeline(plain().requires_grad_(False).to("meta"), weights=base)):
        with make() as pipe:
            pipe.save(run, keep=None)
            saved = manifest(run)
            assert saved["format"] == 1 and saved["state"]["model"].keys() == pipe.state_dict().keys()
        shutil.rmtree(run)


def test_a_base_that_has_moved_or_changed(base, run, tmp_path):
    x, y = rows()
    with piped(base) as pipe:
        pipe.train_step(x, target=y)
        pipe.save(run)
        state = pipe.state_dict()
    moved = base.rename(tmp_path / "moved.safetensors")
    for weights in (moved, None):
        with piped(weights) as pipe:
            pipe.load(run)
            assert_same(pipe.state_dict(), state, exact=True)
            if weights:
                change(pipe, FIRST)
                pipe.load(run)
                assert_same(pipe.state_dict(), state, exact=True)

    tensors = load_file(moved)
    tensors["4.weight"][5, 5] += 1e-9
    save_file(tensors, other := tmp_path / "other.safetensors")
    with piped(other) as pipe:
        before = pipe.state_dict()
        with pytest.raises(sw.ConfigError, match=r"base\.safetensors, which has moved.*weights=.*does not exist"):
            pipe.load(run)
        shutil.copy(other, base)
        with pytest.raises(sw.ConfigError, match=rf"moved or changed, so nothing was loaded.*{LAST} has other values"):
            pipe.load(run)
        assert_same(pipe.state_dict(), before, exact=True)
        assert pipe.steps == 0
        shutil.copy(moved, base)
        pipe.load(run)
        assert_same(pipe.state_dict(), state, exact=True)
        pipe.save(run)
        assert manifest(run)["state"]["base"]["path"] == str(base)


@pytest.mark.parametrize("spoil", [os.unlink, lambda file: save_file({}, file)])
def test_once_the_files_are_gone_a_checkpoint_has_everything(base, run, spoil):
    with piped(base) as pipe:
        spoil(base)
        with pytest.warns(UserWarning, match="will now contain the whole base"):
            pipe.save(run)
        assert manifest(run)["state"]["model"].keys() == pipe.state_dict().keys()


def batches():
    return [(x, x.flip(1) ** 2) for x in torch.arange(96.0).sin().reshape(4, 4, 6)]


def trained_alone():
    model = adapted("cpu")
    optimizer = sgd(model.parameters())
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_fit_restarts_lost_workers_with_the_base(base, run):
    with piped(base, launch="local") as pipe:
        victims = pipe.on_ranks(lambda *_: os.getpid())[1:]

        def kill(report):
            if report.step == 3 and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        with pytest.warns(UserWarning):
            assert pipe.fit(batches(), checkpoints=run, save_every=2, on_step=kill).restarts == 1
        assert_same(pipe.state_dict(), trained_alone())
    assert FIRST not in manifest(run)["state"]["model"]


@pytest.mark.thorough
def test_a_job_resumes(base, run, tmp_path):
    source = f"""
        from test_checkpoints_base import *
        torch.set_default_dtype(torch.float64)
        for steps in (2, 4):
            with piped({str(base)!r}, launch="torchrun") as pipe:
                pipe.fit(batches(), steps=steps, checkpoints={str(run)!r})
                state = pipe.state_dict()
        assert_same(state, trained_alone())
    """
    processes.job(processes.write(tmp_path, source), 2)
    assert FIRST not in manifest(run)["state"]["model"]


def test_format_2_still_loads(base):
    """The stored checkpoint is that after 2 steps, with a base that is now elsewhere. Never regenerate it."""
    with piped(base, ranks=3) as pipe:
        pipe.load(path := shutil.copytree(FORMAT_2, base.parent / "copy"))
        for x, y in batches()[2:]:
            pipe.train_step(x, target=y)
        assert_same(pipe.state_dict(), trained_alone())
    with piped(None) as pipe:
        change(pipe, FIRST)
        with pytest.raises(sw.ConfigError, match=r"was in /models/base\.safetensors"):
            pipe.load(path)
