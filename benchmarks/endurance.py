"""A long `fit` run with evaluation and checkpoints, in which no process may grow. Needs Linux's /proc.

python benchmarks/endurance.py [--steps 2000]
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stagewise as sw
from stagewise.transport.shm.link import SEGMENTS

SAMPLES = 20
SLACK = {"MiB": 4, "threads": 0, "other descriptors": 0}
"""How far the last quarter's median may be above the second quarter's."""
POOL = 2 * 2 * SEGMENTS
"""A link takes another segment of shared memory when its receiver lags, up to a limit. A process has two links."""


def usage(pid):
    resident = int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    segments, threads = sum("memfd:stagewise" in file for file in files), len(os.listdir(f"/proc/{pid}/task"))
    return {"MiB": resident, "threads": threads, "segments": segments, "other descriptors": len(files) - segments}


def sample(steps):
    """The usage of the parent and of each worker, at even intervals."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout(0.1), nn.GELU()) for _ in range(4)]
    data = DataLoader(TensorDataset(torch.randn(500, 64), torch.randn(500, 64)), batch_size=32, shuffle=True)
    options = {"loss_fn": nn.MSELoss(), "optimizer": torch.optim.AdamW, "ranks": 2, "microbatches": 4, "device": "cpu"}
    samples = []
    with sw.Pipeline(layers, **options) as pipe, tempfile.TemporaryDirectory() as folder:
        pids = [os.getpid(), *pipe.on_ranks(lambda *_: os.getpid())]

        def on_step(report):
            if report.step % max(steps // SAMPLES, 1) == 0:
                pipe.wait_for_save()
                samples.append([usage(pid) for pid in pids])

        evaluation = {"eval_data": [next(iter(data))], "eval_every": 10}
        pipe.fit(data, steps=steps, on_step=on_step, checkpoints=folder, save_every=10, background=True, **evaluation)
    return samples


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=2000)
samples, grown = sample(parser.parse_args().steps), []
quarter = len(samples) // 4
print("Medians of the run's second and last quarters:")
for index, process in enumerate(["parent", "rank 0", "rank 1"]):
    figures = []
    for name, slack in SLACK.items():
        values = [found[index][name] for found in samples]
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        figures.append(f"{early:.4g} to {late:.4g} {name}")
        grown += [f"{process}'s {name}"] * (late > early + slack)
    most = max(found[index]["segments"] for found in samples)
    grown += [f"{process}'s segments"] * (most > POOL)
    print(f"{process}: {', '.join(figures)}; up to {most} of {POOL} segments")
sys.exit(f"These grew: {', '.join(grown)}" if grown else 0)
