"""With the cycle collector off, no step, plan or probe leaves a tensor behind, and `close` frees all."""

import gc
import weakref

import bitsandbytes  # noqa: F401  # its import may log an error, and pytest would keep the importing frames
import peft  # noqa: F401  # its import makes some tensors for good
import pytest
import torch
import torch._dynamo  # its import leaves the importing frames in a cycle, once
from leak_cases import LEAK_CASES, Hooked, Residual, assert_no_leak, collector_off, fails, tensor_bytes, training
from oracle import pipeline, rows, sgd
from processes import job, write

import stagewise as sw
from stagewise import private


@pytest.fixture(autouse=True)
def _mixed_precision_and_a_quick_compiler(monkeypatch):
    torch.set_default_dtype(torch.float32)  # autocast passes over float64
    monkeypatch.setattr(private, "inductor", torch._dynamo.lookup_backend("aot_eager"))


@pytest.mark.parametrize("name", LEAK_CASES)
def test_inline(name):
    assert_no_leak(LEAK_CASES[name])


@pytest.mark.parametrize(("model", "collections"), [(Residual, 0), (Hooked, 1)])
def test_only_a_model_in_a_cycle_needs_the_collector_and_only_to_close(monkeypatch, model, collections):
    calls, collect = [], gc.collect
    with collector_off():
        monkeypatch.setattr(gc, "collect", lambda: calls.append(collect()))
        pipe, step = training(model(), *rows(), precision="bf16")
        step()
        weights = pipe.on_ranks(lambda modules, _: weakref.ref(next(modules.parameters())))
        assert not calls
        pipe.close()
        assert len(calls) == collections and not any(weight() is not None for weight in weights)


def test_an_error_that_is_kept_keeps_no_tensors():
    """A notebook keeps the latest error. Leaving `with` by an error does not drain an asynchronous schedule."""
    model, (x, y), (narrow, _) = Residual(), rows(), rows(width=5)
    with collector_off():
        with pytest.raises(sw.RankError) as caught, pipeline(model, "pipedream", optimizer=sgd) as pipe:
            pipe.train_step(x, target=y)
            pipe.train_step(narrow, target=y)
        assert caught.value and tensor_bytes() <= 16


def test_local_workers():
    def switch_off(*_):
        gc.collect()
        gc.disable()

    pipe, calls = LEAK_CASES["failing, layers"](launch="local")
    with pipe, collector_off():
        pipe.on_ranks(switch_off)
        calls()
        before = tensor_bytes(), pipe.on_ranks(tensor_bytes)
        calls()
        fails(pipe.load_state_dict, {})
        assert pipe.on_ranks(tensor_bytes) == before[1] and all(before[1])
        pipe.state_dict()
        assert tensor_bytes() == before[0]


def test_under_torchrun(tmp_path):
    source = """
        import functools, torch
        from leak_cases import LEAK_CASES, assert_no_leak

        for name in ("module, bf16", "layers, stashing", "failing, module", "loss, joined"):
            torch.manual_seed(0)
            assert_no_leak(functools.partial(LEAK_CASES[name], launch="torchrun"))
    """
    job(write(tmp_path, source), 2, timeout=90)
