"""Checkpoints and `fit` in real processes."""

import functools
import os
import re
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, dense, mlp, pipeline, plain, rows, sgd
from processes import TESTS, assert_ended, python, run, write
from torch import nn

import stagewise as sw

BENCHMARKS = TESTS.parent / "benchmarks"
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
local = functools.partial(pipeline, launch="local")


def pids(pipe):
    return pipe.on_ranks(lambda *_: os.getpid())


def test_adam_on_four_ranks_resumes_on_two_and_on_one(tmp_path):
    model, batches = plain(mlp()), [rows() for _ in range(4)]
    with local(model, ranks=4, optimizer=torch.optim.Adam) as pipe:
        for x, y in batches[:3]:
            pipe.train_step(x, target=y)
        pipe.save(tmp_path, background=True)  # Closing waits for this save.
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step()
    for layout in [("auto", 2), ("gpipe", 1)]:
        with local(mlp(), *layout, optimizer=torch.optim.Adam) as pipe:
            pipe.load(tmp_path)
            assert pipe.train_step(x, target=y).loss == pytest.approx(loss.item(), rel=1e-12)
            assert_same(pipe.state_dict(), model.state_dict())


@linux
def test_saving_needs_no_second_copy_and_outlives_a_refused_write(tmp_path):
    def prepare(*_):
        from stagewise.checkpoint import shards

        shards.SHARD_BYTES = 2**20
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.

    def peak(*_):
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    with local([sw.Lazy(lambda: nn.Linear(2**11, 2**12))], ranks=1) as pipe:  # 64 MiB
        pipe.on_ranks(prepare)
        (before,) = pipe.on_ranks(peak)
        pipe.save(tmp_path, extra="old")
        assert pipe.on_ranks(peak)[0] - before < 16 * 2**20
        pipe.on_ranks(lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19)))
        with pytest.raises(sw.ConfigError, match="File too large"):
            pipe.save(tmp_path, extra="new")
        assert pipe.load(tmp_path) == "old" and len(list(tmp_path.iterdir())) == 1


def test_fit_restarts_workers_a_bounded_number_of_times_and_saves_on_sigterm(tmp_path):
    def send(number, step, to):
        def on_step(report):
            seen.append(report.step)
            for pid in to() if report.step == step else ():
                os.kill(pid, number)

        return on_step

    layers, data, seen = [sw.Lazy(dense), nn.Dropout(0.2), dense()], [rows() for _ in range(7)], []
    options = {"optimizer": torch.optim.Adagrad, "seed": 1, "example": data[0]}
    saving = {"checkpoints": tmp_path, "save_every": 2}
    with pipeline(layers, **options) as pipe:
        pipe.fit(data)
        expected = pipe.state_dict()
    with local(layers, **options) as pipe, pytest.warns(UserWarning, match=r"Rank 1 has gone.*\(1 of [13]\)"):
        with pytest.raises(sw.RankError, match="restarts=1 are used up"):
            pipe.fit(data, on_step=send(signal.SIGKILL, 3, lambda: pids(pipe)[1:]), restarts=1, **saving)
        assert seen == [1, 2, 3, 3]
        with pytest.raises(SystemExit, match="143"):  # A job scheduler signals every process.
            pipe.fit(data, on_step=send(signal.SIGTERM, 5, lambda: [*pids(pipe), os.getpid()]), **saving)
        pipe.fit(data, on_step=lambda report: seen.append(report.step), **saving)
        assert seen[4:] == [3, 4, 5, 6, 7]
        assert_same(pipe.state_dict(), expected, exact=True)
        workers = pids(pipe)
    assert_ended(workers, seconds=0)


@pytest.mark.parametrize(("saving", "message"), [(False, "no checkpoint"), (True, "is an iterator")])
def test_fit_says_why_it_cannot_restart(tmp_path, saving, message):
    with local(mlp(1), ranks=1, optimizer=sgd) as pipe, pytest.raises(sw.RankError, match=message):
        kill = lambda _: os.kill(pids(pipe)[0], signal.SIGKILL)  # noqa: E731
        pipe.fit(iter([rows(), rows()]), on_step=kill, checkpoints=tmp_path if saving else None)


def test_under_torchrun(tmp_path):
    script = write(
        tmp_path,
        """
        import os, pathlib, signal, sys, pytest, torch, stagewise as sw
        from oracle import *
        from torch.utils.data import DataLoader, TensorDataset
        rank, again = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        folder = pathlib.Path(sys.argv[1])
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        layers, dataset = [dense(), nn.Dropout(0.2), dense()], TensorDataset(*rows(10))
        data = DataLoader(dataset, 4, shuffle=True, num_workers=1)
        torch.manual_seed(1 + rank + again)

        def make(launch="torchrun", **options):
            return pipeline(layers, launch=launch, optimizer=torch.optim.Adam, microbatches=2, **options)

        with make("inline", seed=1, ranks=1) as pipe:
            result, expected = pipe.fit(data, epochs=2, eval_data=data), pipe.state_dict()

        # Only process 0 has data. Process 1 is killed, and the launcher starts both again.
        def on_step(report):
            steps.append(report.step)
            if report.step == 5 and rank == 1 and not again:
                os.kill(os.getpid(), signal.SIGKILL)

        own, steps, ends = None if rank else data, [], []
        with make(data="first", seed=1 + again) as pipe:
            options = {"eval_data": own, "on_eval": None if rank else ends.append, "on_step": on_step}
            assert pipe.fit(own, epochs=2, checkpoints=folder / "a", save_every=2, **options) == result
            assert steps == [5, 6] and [end.step for end in ends] == [6] * (rank == 0)
            assert_same(pipe.state_dict(), expected, exact=True)

            # Both end each epoch together, and both hear of a loader that fails.
            reports = []
            pipe.fit(own, epochs=2, on_step=reports.append)
            assert [(r.epoch, r.rows) for r in reports] == [(e, n) for e in (0, 1) for n in (4, 4, 2)]
            with pytest.raises(sw.RankError if rank else ZeroDivisionError, match="by zero"):
                pipe.fit(1 / 0 for _ in "1")

        # Every process shuffles alike. The signal goes to one's process group, its loader's worker included.
        with make(seed=1) as pipe:
            with pytest.raises(SystemExit, match="143"):
                on_step = lambda report: rank == 1 == report.step and os.killpg(os.getpid(), signal.SIGTERM)
                pipe.fit(data, epochs=2, checkpoints=folder / "b", on_step=on_step)
            assert pipe.steps == 1
            pipe.fit(data, epochs=2, checkpoints=folder / "b", background=True, save_every=1)
            assert_same(pipe.state_dict(), expected, exact=True)

            with pytest.raises(sw.ConfigError, match="steps: 1 on rank 0, 2 on rank 1"):
                pipe.fit(data, steps=1 + rank)
            with pytest.raises(sw.ConfigError, match="path: .*0 on rank 0, .*1 on rank 1"):
                pipe.save(folder / str(rank))

        pipe = make()
        pipe.load(folder / "b")
        pipe.save(folder / "c", extra=rank, background=True)  # Exiting waits for this save.
        print("finished")
        """,
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--max-restarts", "1"]
    assert run([sys.executable, *launcher, "--nproc-per-node", 2, script, tmp_path]).count("finished") == 2
    with pipeline([dense(), nn.Dropout(0.2), dense()], ranks=1) as pipe:
        assert pipe.load(tmp_path / "c") == 0 and pipe.steps == 6


@linux
def test_injected_faults():
    output = python(BENCHMARKS / "faults.py", "--faults", 5, "--timeout", 3)
    assert all(text in output for text in ("5 faults", "ctrl-c", "second saver", "bit for bit"))
