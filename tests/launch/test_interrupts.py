"""A first Ctrl-C leaves the pipeline alive with whole weights, and a second ends it. test_ray.py tests that on Ray."""

import signal
import threading
import time

import pytest
import torch
from grids import llama, padded
from interruptions import Keyboard, survive_each_call
from oracle import dense, mlp, pipeline, rows, sgd
from processes import forked, job, write

import stagewise as sw


@pytest.fixture
def keyboard(tmp_path):
    return Keyboard(tmp_path)


@pytest.fixture
def pipe(keyboard):
    with pipeline([dense(), keyboard], optimizer=sgd, microbatches=2) as pipe:
        yield pipe
    signal.signal(signal.SIGINT, signal.default_int_handler)


def step(pipe):
    x, y = rows()
    return pipe.train_step(x, target=y)


def test_inline(tmp_path, capsys):
    survive_each_call(tmp_path, "inline")
    said = capsys.readouterr().err
    assert said.count("A second Ctrl-C ends the pipeline") == 9 and "waiting for load_state_dict to finish" in said


def test_local_workers_and_a_signal_to_the_whole_group(tmp_path):
    source = """
        import signal, sys, torch, interruptions
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_default_dtype(torch.float64)
        interruptions.survive_each_call(sys.argv[1], "local", whole_group=True)
    """
    assert "waiting for train_step to finish" in forked(write(tmp_path, source), tmp_path, timeout=90)


def test_a_local_worker_leaves_ctrl_c_to_its_parent():
    with pipeline(mlp(2), launch="local") as pipe:
        assert pipe.on_ranks(lambda *_: signal.raise_signal(signal.SIGINT)) == [None, None]


def test_under_torchrun(tmp_path):
    source = """
        import signal, torch, interruptions
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_default_dtype(torch.float64)
        interruptions.survive_in_a_job()
    """
    job(write(tmp_path, source), 2, timeout=60)


def test_generation(keyboard):
    model, (x, _) = llama(num_hidden_layers=2), padded(2)
    options = {"attention_mask": torch.ones_like(x), "max_new_tokens": 3}
    expected = model.generate(x, **options)
    model.model.norm.register_forward_hook(lambda *_: keyboard.press())
    with pipeline(model, loss_fn=None) as pipe:
        keyboard.arm()
        with pytest.raises(KeyboardInterrupt):
            pipe.generate(x, **options)
        assert torch.equal(pipe.generate(x, **options), expected)


def test_the_programs_own_handler_runs_after_the_call_and_may_use_the_pipeline(pipe, keyboard):
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append((pipe.steps, len(pipe.state_dict()))))
    for _ in range(2):
        keyboard.arm()
        assert step(pipe).loss > 0
    assert seen == [(1, 5), (2, 5)]


def test_an_ignored_signal_stays_ignored(pipe, keyboard, capsys):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keyboard.arm(presses=2)
    step(pipe)
    assert pipe.steps == 1 and not capsys.readouterr().err


def test_the_main_thread_waits_for_another_threads_step(pipe, keyboard):
    keyboard.arm()
    thread = threading.Thread(target=step, args=(pipe,))
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        time.sleep(30)
    assert pipe.steps == 1
    thread.join()


@pytest.mark.parametrize("saving", [False, True])
def test_in_fit(pipe, keyboard, tmp_path, capsys, saving):
    def on_step(report):
        if report.step == 1:
            keyboard.arm()

    with pytest.raises(KeyboardInterrupt):
        pipe.fit([rows()] * 4, on_step=on_step, checkpoints=tmp_path / "run" if saving else None)
    assert pipe.steps == 2 and capsys.readouterr().err.count("A second Ctrl-C") == 1


def test_in_fit_a_second_does_not_wait_for_the_save(pipe, keyboard, tmp_path):
    def on_step(_):
        signal.raise_signal(signal.SIGINT)
        keyboard.arm()

    with pytest.raises(KeyboardInterrupt):
        pipe.fit([rows()] * 4, on_step=on_step, checkpoints=tmp_path / "run")
    with pytest.raises(sw.ConfigError, match="ended a call of save"):
        pipe.state_dict()
