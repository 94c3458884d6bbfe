"""Peak memory as microbatches of one size grow in number, beside PyTorch's pipelining under the same plan.

Run it under torchrun, on 2 processes. The figures are tensors' bytes without the weights, on the fuller rank.
"""

import itertools

import peers
import torch
import torch.distributed as dist
from workloads import join, pipeline, transformer

from stagewise.runtime.tracking.meter import Meter

BOUNDS = {"1f1b": (0, 5, 9), "zb_v": (0, 3, 5, 7, 9), "dualpipe_v": (0, 3, 5, 7, 9)}


def sgd(parameters):
    return torch.optim.SGD(parameters, 1e-3)


def ours(work, schedule):
    split = [end - start for start, end in itertools.pairwise(BOUNDS[schedule])]
    with pipeline(work, schedule=schedule, split=split, optimizer=sgd) as pipe:
        return max(own.total - own.weights for own in pipe.profile(work.x, target=work.y).measured.memory)


def theirs(work, schedule):
    with Meter() as meter:
        step = peers.pytorch(work, schedule, BOUNDS[schedule], sgd)
        step(), step()
    dist.all_reduce(peak := torch.tensor(meter.peak), dist.ReduceOp.MAX)
    return peak.item()


rank = join()
for schedule, count in itertools.product(BOUNDS, (4, 16)):
    torch.manual_seed(0)
    work = transformer(7, 2048, count)
    line = f"Stagewise {ours(work, schedule) / 2**20:.1f} MiB, PyTorch {theirs(work, schedule) / 2**20:.1f} MiB"
    if rank == 0:
        print(f"{schedule}, {count} microbatches: {line}", flush=True)
