"""The local launch: its workers give the same results, behave well towards the script, and end with it."""

import functools
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import CASES
from oracle import assert_matches, dense, mlp, pipeline, plain, rows, sgd
from processes import assert_ended, environment, forked, python, torchrun, write

import stagewise as sw

local = functools.partial(pipeline, launch="local")


def pids(pipe):
    return pipe.on_ranks(lambda modules, optimizer: os.getpid())


@pytest.mark.parametrize(
    ("name", "schedule", "ranks"),
    [
        ("lengths_change_within_and_between_steps", "auto", 2),
        ("nested_values_cross_intact", "1f1b", 2),
        ("tied_weights_are_summed_and_stay_identical", "zb_v", 4),
        ("a_function_uses_another_layers_weight", "gpipe", 2),
        ("evaluation_leaves_training_alone", "auto", 2),
        ("a_failed_step_is_abandoned_whole", "zb_v", 2),
    ],
)
def test_hard_case(name, schedule, ranks):
    CASES[name](functools.partial(local, schedule=schedule, ranks=ranks))


def test_one_script_gives_the_same_results_under_every_launch(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    script = write(
        tmp_path,
        f"""
        import dataclasses, sys, torch, stagewise as sw
        from torch import nn
        sys.path.append({str(tmp_path / "elsewhere")!r})
        from helper import double

        @dataclasses.dataclass
        class Hidden:
            x: torch.Tensor

        class Layer(nn.Linear):
            def forward(self, value):
                assert type(value) is Hidden
                return Hidden(nn.functional.dropout(super().forward(value.x), 0.2))

        torch.manual_seed(1)
        layers = [lambda x: Hidden(x), Layer(4, 4), sw.Lazy(lambda: Layer(4, 4)), Layer(4, 4), lambda h: double(h.x)]
        optimizer = lambda parameters: torch.optim.SGD(parameters, lr=0.1)
        launch = sys.argv[1] if sys.argv[1:] else "auto"
        options = {{"device": "cpu", "split": [3, 2]}}  # a class of the script crosses the cut
        with sw.Pipeline(layers, loss_fn=nn.MSELoss(), optimizer=optimizer, launch=launch, **options) as pipe:
            losses = [pipe.train_step(torch.randn(8, 4), target=torch.randn(8, 4)).loss for _ in range(3)]
            assert sum(pipe.on_ranks(lambda modules, _: sum(type(m) is Layer for m in modules.values()))) == 3
        sys.stdout.write(f"losses {{[round(loss, 4) for loss in losses]}}\\n")
        """,
    )
    outputs = python(script), forked(script, "inline"), torchrun(script, 2)
    lines = [line for output in outputs for line in output.splitlines() if line.startswith("losses")]
    assert len(lines) == 4 and len(set(lines)) == 1


@pytest.mark.cold
def test_workers_are_good_citizens(capsys, tmp_path):
    def chatty(x):
        if len(x) == 7:
            print("seven rows")
            print("to stderr", file=sys.stderr)
            warnings.warn("few rows", FutureWarning, stacklevel=1)
        return x

    def build(name):
        (tmp_path / f"{name}-{os.getpid()}").touch(exist_ok=False)
        return dense()

    layers = [sw.Lazy(lambda: build("first")), sw.Lazy(lambda: build("second")), chatty]
    (x, y), model = rows(), plain(mlp())
    with local(layers, split=[1, 2], microbatches=1) as a, local(model, "zb_v", optimizer=sgd) as b:
        a.forward_backward(x, target=y)
        assert_matches(b, model, F.mse_loss(model(x), y), x, target=y)
        with pytest.warns(FutureWarning, match="few rows"):
            a.forward_backward(x[:7], target=y[:7])
        assert capsys.readouterr() == ("seven rows\n", "to stderr\n")
        assert {path.name for path in tmp_path.iterdir()} == set(map("{}-{}".format, ("first", "second"), pids(a)))
        assert a.on_ranks(lambda *_: torch.get_num_threads()) == [1, 1]
        with pytest.raises(sw.ConfigError, match="cannot be pickled"):
            a.on_ranks(lambda *_: (i for i in range(3)))
        with pytest.raises(sw.RankError, match="ZeroDivisionError"):
            a.on_ranks(lambda *_: 1 / 0)
        workers = pids(a) + pids(b)
    assert_ended(workers, seconds=0)


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_only_gloo_listens_and_only_on_loopback(monkeypatch):
    def listening(pid):
        links = {os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()}
        table = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
        return {row[1].split(":")[0] for row in table if row[3] == "0A" and f"socket:[{row[9]}]" in links}

    before = listening(os.getpid())
    with local(mlp()) as pipe:
        assert [listening(pid) for pid in (os.getpid(), *pids(pipe))] == [before, set(), set()]
    monkeypatch.setenv("STAGEWISE_TRANSPORT", "gloo")
    with local(mlp()) as pipe:
        assert pipe.transport == "gloo"
        assert [listening(pid) for pid in pids(pipe)] == [{"0100007F"}] * 2


@pytest.mark.parametrize(
    ("sent", "message"),
    [pytest.param(signal.SIGKILL, "killed by signal 9", marks=pytest.mark.cold), (signal.SIGSTOP, "silent")],
)
def test_a_lost_worker_is_named(sent, message):
    x, y = rows()
    with local(mlp(), ranks=3, timeout=4) as pipe:
        pipe.forward_backward(x, target=y)
        workers = pids(pipe)
        os.kill(workers[1], sent)
        with pytest.raises(sw.RankError, match=message) as caught:
            pipe.forward_backward(x, target=y)
        assert caught.value.rank == 1
        assert_ended(workers, seconds=0)
        with pytest.raises(sw.RankError, match="earlier call"):
            pipe.state_dict()


def test_a_stuck_worker_shows_its_stack():
    def dawdle(x):
        time.sleep(100 if len(x) == 7 else 0)
        return x

    x, y = rows()
    with local([dense(), dawdle], microbatches=1, timeout=3, example=(x, y)) as pipe:
        with pytest.raises(sw.RankError, match=r"(?s)more than 3 s.*in dawdle") as caught:
            pipe.forward_backward(x[:7], target=y[:7])
        assert caught.value.rank == 1


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_busy_workers_die_with_their_parent(tmp_path, sent):
    script = write(
        tmp_path,
        """
        import os, time, torch, stagewise as sw
        pipe = sw.Pipeline([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], device="cpu")
        pipe.on_ranks(lambda *_: (print(os.getpid()), time.sleep(100)))
        """,
    )
    (temporary := tmp_path / "t").mkdir()
    variables = environment(TMPDIR=str(temporary))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=variables, **pipes) as parent:
        try:
            workers = [int(parent.stdout.readline()) for _ in range(2)]
            parent.send_signal(sent)
            assert sent == signal.SIGKILL or any(b"second Ctrl-C" in line for line in parent.stderr)
        finally:
            parent.send_signal(sent)
        assert_ended([parent.pid, *workers])
    assert not list(temporary.iterdir())
