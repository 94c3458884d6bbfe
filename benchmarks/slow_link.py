"""Whether transfers overlap computation, on a slow link between two hosts, beside PyTorch's pipelining. Needs root.

The hosts are network namespaces with one rank each. The link is slowed until one transfer takes as long as a stage's
forward. Without overlap, a step then grows by the time of all its transfers; with it, by far less.

With --replicas, the hosts are two replicas instead, beside DistributedDataParallel. The link is then slowed until the
all-reduce of all gradients takes a quarter as long as a step's computation.

With --experts, they are two replicas that divide a mixture's experts, and the exchanges take a third as long as that.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import peers
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import pipelining
from workloads import Workload, join, loss, optimizer, pipeline, ratio, take_turns

import stagewise as sw
from stagewise.transport.collectives.base import Collectives
from stagewise.transport.collectives.process_group import GlooCollectives

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
import namespaces

ROWS, WIDTH, MICROBATCHES = 256, 512, 8
BITS = 32 * ROWS * WIDTH  # of one transfer

peers.TORCH_SCHEDULES["gpipe"] = pipelining.ScheduleGPipe, (0, 1)


class Waiting(nn.Module):
    """Takes time but leaves the processor free, as a stage on a GPU does."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        time.sleep(0.03)
        if (y := x * self.scale).requires_grad:
            y.register_hook(lambda _: time.sleep(0.06))
        return y


def build():
    torch.manual_seed(0)
    dense = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(16)]
    layers, rows = [Waiting(), Waiting()] if arguments.waiting else dense, ROWS * MICROBATCHES
    return Workload(layers, torch.randn(rows, WIDTH), torch.randint(WIDTH, (rows,)), MICROBATCHES)


@contextlib.contextmanager
def slowed(megabits):
    """Each rank slows what its own host sends. A burst under 64 KiB would have the kernel cut up every segment."""
    bucket = ["tbf", "rate", f"{megabits}mbit", "burst", "72kb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "wire", "root", *bucket], check=True)
    yield
    subprocess.run(["tc", "qdisc", "delete", "dev", "wire", "root"], check=True)


def settle_in(rank):
    """Each host gets cores of its own. BBR, where it is the default, would pace itself by the link's former rate."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::2] or cores)
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")  # of this namespace alone


def pipelines(stack):
    work = build()
    half = len(work.layers) // 2
    steps = {f"PyTorch {name}": peers.pytorch(build(), name, (0, half, 2 * half)) for name in ("gpipe", "1f1b")}
    for name in ("gpipe", "1f1b", "zb_h2"):
        pipe = stack.enter_context(pipeline(work, schedule=name, split=[half, half]))
        steps[f"Stagewise {name}"] = lambda pipe=pipe: pipe.train_step(work.x, target=work.y).loss
    return steps


def replicas(stack):
    work = build()
    steps = {"PyTorch DDP": data_parallel(build())}
    for name in ("1f1b", "auto", "breadth_first"):
        options = {"ranks": 1, "replicas": 2, "microbatches": MICROBATCHES // 2, "schedule": name}
        pipe = stack.enter_context(pipeline(work, example=(work.x, work.y), **options))
        steps[f"Stagewise {name}"] = lambda pipe=pipe: pipe.train_step(work.x, target=work.y).loss
        if name == "auto" and dist.get_rank() == 0:
            print(pipe.plan)
    return steps


def data_parallel(work):
    """Its buckets are small enough that it can overlap their reduction with the last microbatch's backward."""
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*work.layers), bucket_cap_mb=2)
    updater = optimizer(model.parameters())
    xs, ys = (tensor.chunk(2)[dist.get_rank()].split(ROWS) for tensor in (work.x, work.y))

    def step():
        total = torch.zeros(())
        for x, y in zip(xs, ys, strict=True):
            with contextlib.nullcontext() if x is xs[-1] else model.no_sync():
                (part := loss(model(x), y) / len(xs)).backward()
            total += part.detach() / 2
        updater.step()
        updater.zero_grad()
        dist.all_reduce(total)
        return total.item()

    return step


def experts(stack):
    """Return the steps, the bits that a worker sends to the experts and back in one, and the seconds to allow those."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_attention_heads=8, use_cache=False))
    ids = torch.randint(256, (32, 128))
    options = {"ranks": 1, "replicas": 2, "expert_parallel": 2, "microbatches": 4, "schedule": "zb_v", "device": "cpu"}
    pipe = stack.enter_context(sw.Pipeline(model, **options))

    def step():
        pipe.zero_grad()
        return pipe.forward_backward(input_ids=ids, labels=ids).loss

    step()
    seconds = [min(timeit.repeat(step, number=1, repeat=3))]
    dist.broadcast_object_list(seconds)
    bits = 8 * 4 * options["microbatches"] * sum(unit.routed for unit in pipe.plan.units) / 2
    without_overlap = mock.patch.object(GlooCollectives, "overlap", Collectives.overlap)(step)
    return {"without overlap": without_overlap, "with overlap": step}, bits, seconds[0] / 3


def check_losses(steps):
    losses = {name: own[-1] for name, own in take_turns(steps, 0)[1].items()}
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise RuntimeError(f"The losses differ: {losses}")


def measure():
    settle_in(int(os.environ["RANK"]))
    rank, work = join(), build()
    stage = nn.Sequential(*work.layers[: len(work.layers) // 2])
    forward = [min(timeit.repeat(lambda: stage(work.x[:ROWS]), number=1, repeat=20))]
    dist.broadcast_object_list(forward)
    bits, transfers = 2 * MICROBATCHES * BITS, 2 * MICROBATCHES * forward[0]
    if arguments.replicas:  # a replica's step is 4 forwards and backwards of two such stages, or 24 forwards of one
        bits, transfers = 32 * sum(p.numel() for layer in work.layers for p in layer.parameters()), 6 * forward[0]
    with contextlib.ExitStack() as stack:
        if arguments.experts:
            steps, bits, transfers = experts(stack)
        megabits = round(bits / transfers / 1e6)
        if not arguments.experts:
            with slowed(megabits):  # the planner times the link
                steps = replicas(stack) if arguments.replicas else pipelines(stack)
        check_losses(steps)
        fast, slow = ({name: [] for name in steps} for _ in range(2))
        for found in [fast, slow] * arguments.rounds:
            with slowed(megabits) if found is slow else contextlib.nullcontext():
                for name, seconds in take_turns(steps, 1, warm_up=0)[0].items():
                    found[name] += seconds
    if rank == 0:
        print(f"At {megabits} Mbit/s, a step's transfers take {1e3 * transfers:.0f} ms.")
        report(fast, slow, transfers)


def report(fast, slow, transfers):
    best = min((own for name, own in slow.items() if "PyTorch" in name or "without" in name), key=statistics.median)
    print(f"{'':24}  unslowed ms  slowed/unslowed  transfers hidden  speed/best of the others")
    for name, own in slow.items():
        hidden = 1 - statistics.median(a - b for a, b in zip(own, fast[name], strict=True)) / transfers
        unslowed = 1e3 * statistics.median(fast[name])
        print(f"{name:24} {unslowed:12.0f} {ratio(own, fast[name]):16.2f} {hidden:17.0%} {ratio(best, own):21.2f}")


def start():
    if obstacle := namespaces.obstacle():
        sys.exit(f"This benchmark cannot run here: {obstacle}.")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "first", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "wire"}
    job = os.environ | job | {"PATH": namespaces.PATH}
    with tempfile.TemporaryDirectory() as folder, namespaces.network(folder) as network:
        ranks = [
            subprocess.Popen(host.inside(sys.executable, *sys.argv, "--inside"), env=job | {"RANK": str(rank)})
            for rank, host in enumerate(network.hosts)
        ]
        sys.exit(any(process.wait() for process in ranks))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=9)
kinds = parser.add_mutually_exclusive_group()
kinds.add_argument("--waiting", action="store_true", help="stages that sleep in place of computing")
kinds.add_argument("--replicas", action="store_true", help="two replicas in place of two pipeline ranks")
kinds.add_argument("--experts", action="store_true", help="two replicas with expert parallelism")
parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
measure() if arguments.inside else start()
