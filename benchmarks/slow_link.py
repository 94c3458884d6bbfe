"""Whether transfers overlap computation, on a slow link between two hosts, beside PyTorch's pipelining. Needs root.

The hosts are network namespaces with one rank each. The link is slowed until one microbatch's activation takes a
given share of a stage's forward. Without overlap, a step then grows by the time of all the transfers that a rank
waits for; with it, only by those that fill and drain the pipeline.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import peers
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from workloads import Workload, join, pipeline, ratio, take_turns

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import namespaces

ROWS, WIDTH, MICROBATCHES, LAYERS = 256, 512, 8, 16
BITS = 32 * ROWS * WIDTH  # of one transfer

peers.TORCH_SCHEDULES["gpipe"] = pipelining.ScheduleGPipe, (0, 1)


def build():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS)]
    rows = ROWS * MICROBATCHES
    return Workload(layers, torch.randn(rows, WIDTH), torch.randint(WIDTH, (rows,)), MICROBATCHES)


@contextlib.contextmanager
def link(megabits):
    """Each rank slows what its own host sends."""
    tc = lambda verb, *rest: subprocess.run(["tc", "qdisc", verb, "dev", "wire", "root", *rest], check=True)  # noqa: E731
    tc("add", *namespaces.slow_qdisc(megabits))
    yield
    tc("delete")


def settle_in(rank):
    """Each host gets cores of its own. BBR, where it is the default, would pace itself by the link's former rate."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank::2])
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")  # of this namespace alone


def measure(rounds, shares):
    settle_in(int(os.environ["RANK"]))
    rank, work, half = join(), build(), LAYERS // 2
    stage = nn.Sequential(*build().layers[:half])
    forward = [min(timeit.repeat(lambda: stage(work.x[:ROWS]), number=1, repeat=20))]
    dist.broadcast_object_list(forward)
    rates = {share: round(BITS / (share * forward[0]) / 1e6) for share in shares}
    with contextlib.ExitStack() as stack:
        steps = {f"PyTorch {name}": peers.pytorch(build(), name, (0, half, LAYERS)) for name in ("gpipe", "1f1b")}
        for name in ("gpipe", "1f1b", "zb_h2"):
            pipe = stack.enter_context(pipeline(work, schedule=name, split=[half, half]))
            steps[f"Stagewise {name}"] = lambda pipe=pipe: pipe.train_step(work.x, target=work.y).loss
        _, losses = take_turns(steps, 0)
        if max(own[-1] for own in losses.values()) > 1.001 * min(own[-1] for own in losses.values()):
            raise RuntimeError(f"The losses differ: {losses}")
        seconds = {share: {name: [] for name in steps} for share in (0, *shares)}
        for _ in range(rounds):
            for share, found in seconds.items():
                with link(rates[share]) if share else contextlib.nullcontext():
                    for name, own in take_turns(steps, 1, warm_up=0)[0].items():
                        found[name] += own
    if rank == 0:
        report(seconds, rates, forward[0])


def report(seconds, rates, forward):
    fast = seconds[0]
    print(f"A stage's forward takes {1e3 * forward:.1f} ms. Steps on the unslowed link, in ms:")
    print("  " + ", ".join(f"{name} {1e3 * statistics.median(own):.0f}" for name, own in fast.items()))
    for share, megabits in rates.items():
        on_the_link = 2 * MICROBATCHES * BITS / (1e6 * megabits)
        print(f"\nA transfer takes {share:g} of that ({megabits} Mbit/s); all of a step's, {1e3 * on_the_link:.0f} ms")
        print(f"  {'':16} {'slowed / unslowed':>18} {'transfers hidden':>18} {'speed / PyTorch best':>22}")
        best = min((own for name, own in seconds[share].items() if "PyTorch" in name), key=statistics.median)
        for name, own in seconds[share].items():
            hidden = 1 - statistics.median(a - b for a, b in zip(own, fast[name], strict=True)) / on_the_link
            print(f"  {name:16} {ratio(own, fast[name]):18.2f} {hidden:18.0%} {ratio(best, own):22.2f}")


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
parser.add_argument("--shares", type=float, nargs="+", default=[1.0], help="a transfer's time over a forward's")
parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
measure(arguments.rounds, arguments.shares) if arguments.inside else start()
