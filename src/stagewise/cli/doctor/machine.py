"""The checks of the software, the devices and the transport."""

import contextlib
import functools
import os
import platform
import re
import socket
import time
from pathlib import Path

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor, nn

import stagewise as sw
from stagewise.cli.doctor.job import Finding, Job, Skip
from stagewise.cli.doctor.report import versions
from stagewise.utils import accelerator

_MIB = 2**20
_GIB = 2**30
_REPEATS = 4


def start_up(job: Job) -> Finding:
    """Describe the job and torch's GPU libraries, and name this worker's versions if they are not the first's."""
    hosts, software = zip(*job.all_gather("software", (socket.gethostname(), versions())), strict=True)
    nccl = "none"
    if (torch.version.cuda or torch.version.hip) and dist.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'none'}"
    note = f"{job.size} worker(s) on {len(set(hosts))} host(s), {toolkit}, NCCL {nccl}"
    return Finding(note if software[job.rank] == software[0] else f"{note}, but with {software[job.rank]}")


def devices(job: Job) -> Finding:
    """Compute on the device that a pipeline would give this worker, and describe it."""
    device = torch.device("cpu")
    if gpus := accelerator.count():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", job.rank)) % gpus)
        accelerator.use(device)
    ones = torch.ones(64, 64, device=device)
    if (total := (ones @ ones).sum().item()) != 64**3:
        raise sw.PipelineError(f"A matrix product on {device} sums to {total}, and not to {64**3}.")
    return Finding(_describe_gpu(device) if gpus else _describe_cpu())


def transport(job: Job) -> Finding:
    """Time a large tensor on its way through all workers, and take the latency from the plan.

    The plan has a bandwidth too, but of one link only, and timed with no more bytes than the largest weight has.
    """
    if job.size == 1:
        raise Skip("there is only one worker")
    links = job.size - 1
    layers = [nn.PReLU(), _widen, *(nn.Identity() for _ in range(links - 1)), lambda x: x[:, -1:].clone()]
    small = torch.ones(1, 1)
    with sw.Pipeline(
        layers, split=[2] + [1] * links, schedule="gpipe", microbatches=1, loss_fn=nn.MSELoss(), example=(small, small)
    ) as pipe:
        name, machine = pipe.transport, pipe.plan.machine
        # Links between GPUs need more to fill them. A long pipeline gets less, so that slow links stay in time.
        mebibytes = max((256 if name == "nccl" else 64) // links, 4)
        large = torch.ones(1, mebibytes)
        seconds = _quickest(pipe, large) - _quickest(pipe, small)
        arrived = pipe(large).item()
    _payload.cache_clear()
    if arrived != mebibytes:
        raise sw.PipelineError(f"A tensor that is filled with {mebibytes} arrived over {name} with {arrived}.")
    assert machine
    seconds = job.all_gather("transfer time", seconds)[0]  # With one figure, all workers have the same note.
    bandwidth = f"{links * mebibytes * _MIB / seconds / 1e9:.3g}" if seconds > 0 else "?"
    return Finding(f"{name}, {bandwidth} GB/s with {mebibytes} MiB, latency {1e6 * machine.latency:.0f} us")


def _widen(x: Tensor) -> Tensor:
    """Pass a single column on as it is, and otherwise return a mebibyte for each column."""
    return x if x.shape[1] == 1 else _payload(x.shape[1], x.device)


@functools.cache  # Filling the tensor must not count as part of its transfer.
def _payload(mebibytes: int, device: torch.device) -> Tensor:
    return torch.full((1, mebibytes * _MIB // torch.float32.itemsize), float(mebibytes), device=device)


def _quickest(pipe: sw.Pipeline, x: Tensor) -> float:
    """Return the seconds of the quickest of several calls."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        pipe(x).item()
        times.append(time.perf_counter() - start)
    return min(times)


def _describe_gpu(device: torch.device) -> str:
    gpu, free = accelerator.describe(device), accelerator.free_memory(device)
    return f"{device}, {gpu.name}, {free / _GIB:.1f} of {gpu.memory / _GIB:.1f} GiB free"


def _describe_cpu() -> str:
    name = _from_proc("cpuinfo", "model name") or platform.machine()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if kibibytes := _from_proc("meminfo", "MemAvailable").removesuffix(" kB"):
        return f"cpu, {name}, {1024 * int(kibibytes) / _GIB:.1f} of {total / _GIB:.1f} GiB free"
    return f"cpu, {name}, {total / _GIB:.1f} GiB"


def _from_proc(file: str, field: str) -> str:
    """Return a field of a file in Linux's /proc, or "" if there is none."""
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{field}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE):
            return match[1]
    return ""


CHECKS = {"start-up": start_up, "devices": devices, "transport": transport}
