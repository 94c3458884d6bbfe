"""Inject seeded faults into a `fit` run, and check that it ends with the uninterrupted run's weights.

    python benchmarks/faults.py [--faults 100] [--seed 0] [--ranks 2] [--cold]

A fault is an exception, a SIGKILL or a SIGSTOP of a rank, or a Ctrl-C. It strikes from within a rank, in forward, in
backward, in the optimizer or at one of the file operations of a save; or from outside, after a random delay, and a
kill also while workers start. `fit` restarts lost workers by itself. After an exception or a Ctrl-C it is called again,
as a user would. The last kind of fault is a second pipeline that saves to the run's folder while the run does.

Afterwards, a plain loop of steps and saves gets as many Ctrl-Cs as the run did.

A new interpreter takes seconds to import torch, so unless `--cold`, workers are forked from one that has done so.
They then run the same code as any worker. Needs Linux's /proc.
"""

import argparse
import contextlib
import faulthandler
import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stagewise as sw

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from forks import PRELOADED, Forked, workers_from

PRELOADED[:] = ["stagewise.pipeline", "torch._dynamo"]

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "ctrl-c": signal.SIGINT}
PLACES = {
    "exception": ["forward", "backward", "optimizer", "saving", "saving"],
    "kill": ["forward", "backward", "optimizer", "saving", "saving", "saving", "any moment", "any moment", "start-up"],
    "stop": ["forward", "backward", "optimizer", "saving", "saving", "any moment", "any moment"],
    "ctrl-c": ["forward", "backward", "optimizer", "saving", "saving", "any moment", "any moment"],
    "second saver": ["saving"],
}
STEPS_PER_FAULT, SAVE_EVERY = 6, 2


def reach(place):
    """In a worker: strike if this is the moment that `arm` chose."""
    fault = json.loads(os.environ.get("FAULT", "null"))
    if fault and fault["place"] == place:
        os.environ["FAULT"] = json.dumps(fault | {"count": fault["count"] - 1} if fault["count"] else None)
        if not fault["count"]:
            Path(fault["proof"]).touch()
            if fault["kind"] == "exception":
                raise OSError("injected")
            os.kill(fault["target"], SIGNALS[fault["kind"]])


def arm(pid, fault, *_):
    def observe(event, arguments):
        writes = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and arguments[2] & os.O_WRONLY)
        if writes and "save-" in str(arguments[0]):
            reach("saving")

    if os.getpid() == pid:
        if "FAULT" not in os.environ:
            sys.addaudithook(observe)
        os.environ["FAULT"] = json.dumps(fault)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Tanh())

    def forward(self, x):
        reach("forward")
        y = self.layers(x)
        if y.requires_grad:
            y.register_hook(lambda _: reach("backward"))
        return x + y


def optimizer(parameters):
    adam = torch.optim.AdamW(parameters, lr=1e-2)
    adam.register_step_post_hook(lambda *_: reach("optimizer"))
    return adam


def training(options, timeout=None):
    """A new pipeline, and its `fit` with the data."""
    torch.manual_seed(options.seed)
    blocks = [Block() for _ in range(2 * options.ranks)]
    blocks[-1].layers[0].weight = blocks[0].layers[0].weight
    pipe = sw.Pipeline(
        blocks,
        ranks=options.ranks,
        microbatches=2,
        split="uniform",
        loss_fn=nn.MSELoss(),
        optimizer=optimizer,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
        clip_norm=1.0,
        device="cpu",
        launch="local",
        timeout=timeout or options.timeout,
    )
    data = DataLoader(TensorDataset(torch.randn(56, 16), torch.randn(56, 16)), batch_size=8, shuffle=True)
    return pipe, functools.partial(pipe.fit, data, progress=False)


class Rival:
    """Another job, which has been given the run's folder by mistake."""

    def __init__(self, pipe, folder, thread):
        self.pipe, self.folder, self.thread, self.saving = pipe, folder, thread, None

    def begin(self, pauses):
        def save():
            for pause in pauses:
                time.sleep(pause)
                self.pipe.save(self.folder, extra="rival")

        self.saving = self.thread.submit(save)

    def end(self):
        """Check that both jobs have a checkpoint and that all can be loaded, and take the rival's away."""
        self.saving.result()
        saves = sorted(self.folder.glob("save-*"))
        own = [save for save in saves if self.pipe.load(save) == "rival"]
        if len(own) != 1 or len(saves) == 1:
            sys.exit(f"Two jobs have saved to one folder, and left {saves}, of which {own} are the second job's.")
        self.pipe.load(own[0])  # or its next saves would follow the run's, and so replace them
        shutil.rmtree(own[0])


class Injector:
    """Starts the workers, so that it knows them all, and has one fault under way at a time."""

    def __init__(self, options, proof, rival):
        self.rival, self.interrupted = rival, False
        self.random, self.options, self.proof = random.Random(options.seed), options, proof
        self.processes, self.struck, self.fault = [], Counter(), None
        self.kinds = (list(PLACES) * options.faults)[: options.faults]
        self.random.shuffle(self.kinds)
        self.pids, self.started, self.calm_until, self.at_start = [], 0, 0, None

    def popen(self, *args, **kwargs):
        process = (subprocess.Popen if self.options.cold else Forked)(*args, **kwargs)
        rank = len(self.pids) % self.options.ranks
        self.processes = [*self.processes[:rank], process]
        self.pids.append(process.pid)
        if self.at_start == rank:
            self.at_start = None
            self.struck["kill", "start-up"] += 1
            threading.Timer(self.random.uniform(0, 0.02), process.kill).start()
        return process

    def on_step(self, pipe, report):
        """Ends the run some steps after the last fault."""
        restarted = len(self.pids) > self.started
        if self.fault and restarted and not self.proof.exists():  # on a busy machine, a worker may just be too slow
            self.kinds.append(self.fault[0])
            self.fault = None
        if self.fault and self.proof.exists() and self._is_over(pipe, restarted):
            self.proof.unlink()
            self.struck[self.fault] += 1
            self.fault, self.calm_until = None, report.step + self.random.randrange(STEPS_PER_FAULT)
        if self.fault is None and report.step >= self.calm_until:
            if not self.kinds:
                return True
            self._begin(pipe, self.kinds.pop())
        return False

    def _is_over(self, pipe, restarted):
        kind = self.fault[0]
        if kind == "second saver":
            if not self.rival.saving.done():
                return False
            pipe.wait_for_save()
            self.rival.end()
            return True
        return {"exception": True, "ctrl-c": self.interrupted}.get(kind, restarted)

    def _begin(self, pipe, kind):
        place, rank = self.random.choice(PLACES[kind]), self.random.randrange(self.options.ranks)
        if place == "start-up":  # it needs another kill to follow
            place = "any moment"
            if "kill" in self.kinds:
                self.kinds.remove("kill")
                self.at_start = self.random.randrange(self.options.ranks)
        self.fault, self.started, pid = (kind, place), len(self.pids), self.processes[rank].pid
        self.interrupted, target = False, os.getpid() if kind == "ctrl-c" else pid
        if kind == "second saver":
            self.proof.touch()
            self.rival.begin([self.random.uniform(0, 0.05) for _ in range(5)])
        elif place == "any moment":
            self.proof.touch()
            threading.Timer(self.random.uniform(0, 0.1), os.kill, (target, SIGNALS[kind])).start()
        else:
            count = self.random.randrange({"saving": 16, "optimizer": 2}.get(place, 8))
            fault = {"kind": kind, "place": place, "count": count, "target": target, "proof": str(self.proof)}
            pipe.on_ranks(functools.partial(arm, pid, fault))


def with_faults(options, folder, rival):
    injector = Injector(options, folder / "struck", rival)
    with workers_from(injector.popen), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Starting again")
        warnings.filterwarnings("ignore", ".*is not known to belong to this run")
        pipe, fit = training(options)
        with pipe:
            while True:
                try:
                    result = fit(
                        steps=10**9,
                        on_step=functools.partial(watched, injector, pipe),
                        checkpoints=folder / "run",
                        save_every=SAVE_EVERY,
                        background=injector.random.random() < 0.5,
                        restarts=2 * options.faults,
                    )
                    return pipe.state_dict(), result.steps, injector
                except sw.PipelineError as error:
                    if "injected" not in str(error):
                        raise
                except KeyboardInterrupt:
                    if not injector.fault or injector.fault[0] != "ctrl-c":
                        raise
                    injector.interrupted = True


def interrupted_loop(pipe, folder, count, seed):
    """Return the weights after `count` Ctrl-Cs in a loop without `fit`, and those of the same steps undisturbed."""
    generator, batch = random.Random(seed), torch.randn(8, 16)
    pipe.save(folder / "start")
    for _ in range(count):
        with contextlib.suppress(KeyboardInterrupt):
            threading.Timer(generator.uniform(0.01, 0.1), os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                pipe.train_step(batch, target=batch)
                pipe.save(folder / "loop", background=generator.random() < 0.5)
    steps, got = pipe.steps, pipe.state_dict()
    pipe.load(folder / "start")
    while pipe.steps < steps:
        pipe.train_step(batch, target=batch)
    return got, pipe.state_dict()


def differing(got, expected):
    return [name for name in expected if not torch.equal(got[name], expected[name])]


def watched(injector, pipe, report):
    faulthandler.dump_traceback_later(120, exit=True)  # a hang
    return injector.on_step(pipe, report)


def leftovers(folder, pids):
    saves = sorted((folder / "run").iterdir())
    yield from (f"process {pid}" for pid in pids if Path(f"/proc/{pid}").exists())
    yield from (save for save in saves if len(saves) > 2 or not (save / "stagewise.json").exists())
    yield from (file for save in saves for file in save.iterdir() if file.suffix not in (".json", ".safetensors"))
    yield from (folder / "tmp").glob("stagewise*")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--timeout", type=float, default=1.0, help="the pipeline's; a stop takes this long to show")
    parser.add_argument("--cold", action="store_true", help="start each worker as a new interpreter")
    options, began = parser.parse_args(arguments), time.monotonic()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a job in the background with it ignored
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        with workers_from(subprocess.Popen if options.cold else Forked):
            pipe, fit = training(options, timeout=60)
            second = stack.enter_context(training(options, timeout=60)[0])
        rival = Rival(second, folder / "run", stack.enter_context(ThreadPoolExecutor(1)))
        (folder / "tmp").mkdir()
        with pipe, mock.patch.dict(os.environ, TMPDIR=str(folder / "tmp")):
            got, steps, injector = with_faults(options, folder, rival)
            fit(steps=steps)
            wrong = differing(got, pipe.state_dict())
            presses = sum(count for (kind, _), count in injector.struck.items() if kind == "ctrl-c")
            wrong += differing(*interrupted_loop(pipe, folder, presses, options.seed))
        left = list(leftovers(folder, injector.pids))
    for (kind, place), count in sorted(injector.struck.items()):
        print(f"{count:4} {kind:12} {place}")
    restarts = len(injector.pids) // options.ranks - 1
    print(f"{injector.struck.total()} faults, {restarts} restarts, {steps} steps, {time.monotonic() - began:.0f} s")
    if wrong:
        sys.exit(f"These differ from the uninterrupted run's: {wrong}")
    if left:
        sys.exit(f"Left behind: {left}")
    print("The weights equal the uninterrupted run's bit for bit, and nothing was left behind.")


if __name__ == "__main__":
    main()
