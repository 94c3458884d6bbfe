"""`fit` saves on SIGTERM when every process gets it, as under Slurm."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from unittest import mock

import pytest
import torch
from oracle import mlp, pipeline, sgd
from processes import job, write
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self, slow_from=40):
        self.slow_from = slow_from

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(60 * (index >= self.slow_from))
        return torch.arange(6.0).add(index).sin(), torch.ones(6)


class Subclass(DataLoader):
    pass


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def check_every_process_is_signalled(folder, launch):
    def terminate():
        """Signal this process last, and from a shell: a loader's worker ends quietly if its parent signals it."""
        loaders = [child.pid for child in set(multiprocessing.active_children()) - others]
        subprocess.run(["sh", "-c", 'kill "$@"; sleep 0.2; kill $PPID', "-", *map(str, workers + loaders)], check=True)

    def on_step(report):
        if report.step == 3 and moment == "step":
            terminate()
        if report.step == 3 and moment == "fetch":
            threading.Timer(0.1, terminate).start()
        if report.step == 3 and moment == "callback":
            for _ in DataLoader(Rows(slow_from=4), 4, num_workers=1):
                terminate()

    others = set(multiprocessing.active_children())
    cases = [
        ("step", DataLoader(Rows(), 4, num_workers=2)),
        ("fetch", Wrapper(DataLoader(Rows(slow_from=12), 4, num_workers=2))),
        ("callback", DataLoader(Rows(), 4)),
        ("step", Subclass(Rows(), 4, num_workers=2, persistent_workers=True)),
    ]
    quick = mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5)  # how soon a loader sees a death
    with quick, pipeline(mlp(2), optimizer=sgd, launch=launch) as pipe:
        workers = pipe.on_ranks(lambda *_: os.getpid()) if launch == "local" else []
        for number, (moment, data) in enumerate(cases, start=1):  # noqa: B007
            with pytest.raises(SystemExit, match="143"):
                pipe.fit(data, checkpoints=f"{folder}/{number}", on_step=on_step)
            pipe.load(f"{folder}/{number}")
            assert pipe.steps == 3 * number


@pytest.mark.filterwarnings("ignore:A callback was cut short")
def test_with_local_workers(tmp_path):
    check_every_process_is_signalled(tmp_path, "local")


def test_under_torchrun(tmp_path):
    script = """
        import sys, test_fit_signals
        test_fit_signals.check_every_process_is_signalled(sys.argv[1], "torchrun")
    """
    job(write(tmp_path, script), 2, tmp_path)


def test_a_loader_worker_that_dies_alone_is_an_error(tmp_path):
    def on_step(report):
        if report.step == 2:
            (worker,) = set(multiprocessing.active_children()) - others
            os.kill(worker.pid, signal.SIGKILL)
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    data, others = DataLoader(Rows(), 4, num_workers=1), set(multiprocessing.active_children())
    with pipeline(mlp(2), optimizer=sgd) as pipe, pytest.raises(RuntimeError, match="killed by signal"):
        pipe.fit(data, checkpoints=tmp_path, on_step=on_step)
