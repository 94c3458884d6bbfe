"""Small models, each of which is hard on a pipeline in another way, and the timing that the benchmarks share."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stagewise as sw
from stagewise.cli.gpt import Block


class Workload(NamedTuple):
    layers: list
    x: torch.Tensor
    y: torch.Tensor
    microbatches: int

    def parts(self):
        return zip(self.x.chunk(self.microbatches), self.y.chunk(self.microbatches), strict=True)


def loss(scores, labels):
    return F.cross_entropy(scores.reshape(-1, scores.shape[-1]), labels.reshape(-1))


def optimizer(parameters):
    return torch.optim.AdamW(parameters, 1e-4, fused=True)


def transformer(blocks, words, microbatches=4):
    output = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, words, bias=False))
    layers = [nn.Embedding(words, 256), *[Block(256, 4) for _ in range(blocks)], output]
    return Workload(layers, *torch.randint(words, (2, microbatches, 128)), microbatches)


def perceptron():
    hidden = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(7)]
    return Workload([*hidden, nn.Linear(256, 10)], torch.randn(256, 256), torch.randint(10, (256,)), 32)


def alexnet():
    """With the channels of Krizhevsky's "One weird trick" (2014), on smaller images and with a smaller classifier."""
    layers, channels = [], 3
    for index, (width, side) in enumerate([(64, 11), (192, 5), (384, 3), (256, 3), (256, 3)]):
        convolution = nn.Conv2d(channels, width, side, stride=1 if index else 4, padding=min(side // 2, 2))
        layers.append(nn.Sequential(convolution, nn.ReLU(), nn.Identity() if index in (2, 3) else nn.MaxPool2d(3, 2)))
        channels = width
    layers += [nn.Sequential(nn.Flatten(), nn.Linear(width, 2048), nn.ReLU()) for width in (9 * channels, 2048)]
    return Workload([*layers, nn.Linear(2048, 10)], torch.randn(16, 3, 128, 128), torch.randint(10, (16,)), 4)


class Gated(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm, self.both, self.back = nn.RMSNorm(width), nn.Linear(width, 2 * inner), nn.Linear(inner, width)

    def forward(self, x):
        gate, value = self.both(self.norm(x)).chunk(2, -1)
        return x + self.back(F.silu(gate) * value)


def gated():
    blocks = [Gated(256, inner) for inner in (512, 1536, 768, 2048, 512, 1024)]
    return Workload([*blocks, nn.Linear(256, 100)], torch.randn(512, 256), torch.randint(100, (512,)), 4)


def convnet():
    """Convolutions with group norm, which widen as the images shrink."""
    layers = []
    for before, after, stride in [
        (3, 32, 1),
        (32, 32, 1),
        (32, 64, 2),
        (64, 64, 1),
        (64, 128, 2),
        *[(128, 128, 1)] * 2,
    ]:
        layers.append(nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.GroupNorm(8, after), nn.ReLU()))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return Workload([*layers, head], torch.randn(128, 3, 32, 32), torch.randint(10, (128,)), 4)


WORKLOADS = {
    "gpt": lambda: transformer(7, 2048),
    "vocab": lambda: transformer(4, 32768),
    "mlp": perceptron,
    "alexnet": alexnet,
    "gated": gated,
    "convnet": convnet,
}


def build(name):
    """The same in every process, and every time."""
    torch.manual_seed(0)
    return WORKLOADS[name]()


def pipeline(work, **options):
    options = {"microbatches": work.microbatches, "loss_fn": loss, "optimizer": optimizer, "device": "cpu"} | options
    return sw.Pipeline(work.layers, **options)


def join():
    """Each of these benchmarks runs under torchrun, on 2 processes of one thread."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    return dist.get_rank()


def take_turns(steps, rounds, warm_up=2):
    """Each step's seconds in each round, on the slower rank, and what it returned on either."""
    found = {name: [] for name in steps}
    for _ in range(warm_up + rounds):
        for name, step in steps.items():
            dist.barrier()
            start, both = time.perf_counter(), [None, None]
            result = step()
            dist.all_gather_object(both, (time.perf_counter() - start, result))
            found[name].append((max(s for s, _ in both), next((r for _, r in both if r is not None), None)))
    seconds = {name: [s for s, _ in own[warm_up:]] for name, own in found.items()}
    return seconds, {name: [result for _, result in own] for name, own in found.items()}


def peak_mebibytes(steps):
    """The memory of each contender's fuller process in one more step, as Linux counts it. This empties `steps`.

    The contenders share their processes. So a contender's share is the peak, less what is left once it has gone.
    """

    def resident(field):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    peaks = {}
    for name in list(steps):
        resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        steps[name]()
        peak, both = resident("VmHWM"), [None, None]
        dist.barrier()
        del steps[name]
        dist.all_gather_object(both, peak - resident("VmRSS"))
        peaks[name] = max(both)
    return peaks


def ratio(these, those):
    """The median of each round's, which a machine that changes its pace disturbs the least."""
    return statistics.median(a / b for a, b in zip(these, those, strict=True))
