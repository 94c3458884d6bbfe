"""Measure what the planner must know besides the model: the ranks' speeds and memory, their link, and the optimizer."""

import math
import os
import socket
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagewise.model.state import gradients
from stagewise.options import OptimizerFactory, Options
from stagewise.parallel.context import ParallelContext
from stagewise.plan.costs.machine import CPU_JITTER, GPU_JITTER, Machine, Update
from stagewise.runtime.optim import average
from stagewise.runtime.optim.masters import stepped_dtype, take_writes
from stagewise.runtime.optim.optimizer import all_groups, listed, set_mode
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.surveying.measure import empty_backward, quickest
from stagewise.runtime.tracking.meter import Meter
from stagewise.transport.collectives.base import Collectives
from stagewise.transport.collectives.process_group import ProcessGroupCollectives
from stagewise.utils import accelerator
from stagewise.values.message import Message

_SAMPLE = 2**21  # elements; enough to overflow the caches that a real model would overflow
_NCCL_SAMPLE = 2**24  # elements; NVLink carries fewer in less time than it takes to start a transfer
_USABLE = 0.92  # the share of a GPU's free memory that a plan may use; workspaces and fragmentation take the rest
_HOST_USABLE = 0.9  # the share of a host's memory that its workers may offload to
_ALIKE = 1.15  # speeds within this factor count as equal
_ACTION, _REPLAY, _STEP = 5, 10, 250
"""The engine's overhead for an action, for replaying outer code, and for a step, as multiples of an empty backward."""


class _Worker(NamedTuple):
    """What each worker tells the others about its hardware."""

    host: str
    kind: str
    """The kind of its processor."""
    memory: str
    """A name for the memory that it uses, which other workers may share."""
    available: int
    """The bytes of that memory that a plan may use, besides those that are `held`."""
    held: int
    host_memory: int


def machine(
    context: ParallelContext, limits: Sequence[int] | None, largest: int, replaying: bool, held: int
) -> Machine:
    """Measure the ranks and their link. All workers must call this together, and only rank 0's result is used.

    `limits` are the user's memory limits. `largest` is the number of elements in the largest parameter, which bounds
    the test message. `replaying` says whether each stage runs the model's outer code. `held` is the bytes that this
    worker's weights, gradients and optimizer have taken already.
    """
    workers = context.all_gather("planning", lambda: _describe(context.device, held))
    hosts = [workers[rank].host for rank in context.pp_group.members]
    kinds = [workers[rank].kind for rank in context.pp_group.members]
    per_rank = context.dp_size * context.tp_size  # the workers of one pipeline rank all follow the same plan

    def least_by_rank(shares: list[int]) -> tuple[int, ...]:
        return tuple(min(shares[start : start + per_rank]) for start in range(0, len(shares), per_rank))

    on_hosts = [w._replace(memory=w.host, available=int(_HOST_USABLE * w.host_memory), held=0) for w in workers]

    speeds = [1.0] * context.pp_size
    # Look at the workers of all replicas, since all of them must make the same collective calls.
    if len({worker.kind for worker in workers}) > 1:
        seconds = context.all_gather_pp("planning", lambda: _matmul_seconds(context.device))
        medians = [statistics.median(s for s, k in zip(seconds, kinds, strict=True) if k == kind) for kind in kinds]
        speeds = [1.0 if 1 / _ALIKE < medians[0] / median < _ALIKE else medians[0] / median for median in medians]

    # Time a link between two hosts if there is one, since it is the slowest.
    sender = next((rank for rank in range(context.pp_size - 1) if hosts[rank] != hosts[rank + 1]), 0)
    elements = _sample_size(context, largest)
    one_way = [_round_trip(context, sender, size) / 2 for size in (1, elements)]
    latency, large_seconds = context.all_gather_pp("planning", lambda: one_way)[sender]

    replica_link = _ring_speed(context, context.dp_collectives, largest) if context.dp_size > 1 else 0.0
    slice_link = _ring_speed(context, context.tp_collectives, largest) if context.tp_size > 1 else 0.0

    empty = empty_backward(context.device)  # this is mostly Python, like the engine, so the two scale together
    return Machine(
        tuple(speeds),
        tuple(limits or least_by_rank(_memory_shares(workers))),
        action_seconds=(_ACTION + _REPLAY if replaying else _ACTION) * empty,
        step_seconds=_STEP * empty,
        latency=latency,
        link=_speed(elements, large_seconds, latency),
        host_link=_host_link(context.device, largest),
        jitter=CPU_JITTER if context.device.type == "cpu" else GPU_JITTER,
        replica_link=replica_link,
        slice_link=slice_link,
        host_limits=least_by_rank(_memory_shares(on_hosts)) if context.device.type != "cpu" else (),
    )


def update(
    factory: OptimizerFactory | None, weights: Sequence[Tensor], frugal: bool, precision: str | None = None
) -> Update:
    """Measure the user's optimizer on stand-ins for the trained `weights`. If it refuses them, assume Adam's memory.

    A large stand-in overflows the caches as the real weights do, but it takes several times its size in memory. So
    `frugal` asks for a small one. With a `precision`, the stand-ins for 16-bit weights are masters.
    """
    if factory is None or not weights:
        return Update()
    device = max(weights, key=Tensor.numel).device
    with MayFail("The optimizer refuses stand-in weights, so planning assumes that it takes Adam's memory"):
        return _measured_update(factory, weights, frugal, precision, device)
    return Update(state=2.0, scratch=2.0, together=device.type == "cuda")


def host_update(options: Options, weights: Sequence[Tensor]) -> Update | None:
    """Measure the optimizer on the CPU. Return None if the options rule out offloading it, or if it fails there."""
    if options.optimizer is not None and weights and {"optimizer", "all"}.intersection(options.offloads()):
        with MayFail("The optimizer refuses stand-in weights on the CPU, so planning does not choose to offload it"):
            update = _measured_update(options.optimizer, weights, False, options.precision, torch.device("cpu"))
            return with_average(update, options, weights)
    return None


def _measured_update(
    factory: OptimizerFactory, weights: Sequence[Tensor], frugal: bool, precision: str | None, device: torch.device
) -> Update:
    """Time a step of many tiny matrices and of one large one, which gives the cost for each tensor and each byte."""
    side = math.isqrt(min(sum(map(Tensor.numel, weights)) // (64 if frugal else 2), 2 * _SAMPLE) + 64) + 1
    size = side * side * stepped_dtype(max(weights, key=Tensor.numel), precision).itemsize
    overhead, _, _ = _try_optimizer(factory, weights, precision, device, side=2, count=8)
    seconds, state, scratch = _try_optimizer(factory, weights, precision, device, side, count=1)
    byte_seconds = max(0.0, seconds - overhead) / size
    return Update(overhead / 8, byte_seconds, round(state / size, 2), round(scratch / size, 2), device.type == "cuda")


def with_average(update: Update, options: Options, weights: Sequence[Tensor]) -> Update:
    """Add the memory of the trained `weights`' moving average, if there is one, to that of the optimizer's state."""
    if options.ema is None:
        return update
    return update._replace(state=update.state + average.relative_size(weights, options.precision))


def with_other_ndims(matrices: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the matrices that stand in for `weights`, and a tiny parameter for each other `ndim` among the weights.

    A factory may sort its parameters by `ndim`, and an optimizer refuses an empty list. The tiny parameters have no
    gradients, and so cost nothing.
    """
    ndims = sorted({weight.ndim for weight in weights} - {2})
    return [*matrices, *(nn.Parameter(matrices[0].new_ones((2,) * ndim)) for ndim in ndims)]


def optimizers_for(factory: OptimizerFactory, parameters: Sequence[Tensor]) -> list[torch.optim.Optimizer]:
    """Build the user's optimizers on stand-in parameters, and make them ready to step."""
    with warnings.catch_warnings(action="ignore"):  # they would be about the stand-ins
        optimizers = listed(factory(list(parameters)))
    if {id(p) for group in all_groups(optimizers) for p in group["params"]} - set(map(id, parameters)):
        raise ValueError("The optimizer would train other parameters than it was given.")
    set_mode(optimizers, training=True)
    return optimizers


def _try_optimizer(
    factory: OptimizerFactory,
    weights: Sequence[Tensor],
    precision: str | None,
    device: torch.device,
    side: int,
    count: int,
) -> tuple[float, int, int]:
    """Train `count` square matrices. Return a step's seconds, the bytes of the state, and the temporary bytes."""
    like = max(weights, key=Tensor.numel)
    dtype = stepped_dtype(like, precision)
    parameters = [nn.Parameter(torch.ones(side, side, dtype=dtype, device=device)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    given = with_other_ndims(parameters, weights)
    with Meter() as meter:
        optimizers = optimizers_for(factory, given)
        for optimizer in optimizers:
            optimizer.step()
    rounded = {parameter: parameter.data.to(like.dtype) for parameter in parameters if dtype != like.dtype}

    def whole_update() -> None:
        gradients.squared_norm(parameters)
        for optimizer in optimizers:
            optimizer.step()
        for master, weight in rounded.items():
            take_writes(master.data, weight.copy_(master.data))

    seconds = quickest(device, whole_update)
    return seconds, meter.live, meter.peak - meter.live


def _describe(device: torch.device, held: int) -> _Worker:
    """Describe this worker. Of a GPU only the free memory counts, since other models and programs may be using it."""
    host = socket.gethostname()
    if device.type == "cuda":
        gpu = accelerator.describe(device)
        return _Worker(host, gpu.name, gpu.uuid, int(_USABLE * accelerator.free_memory(device)), held, host_memory())
    return _Worker(host, f"{host}, {torch.get_num_threads()} threads", host, host_memory(), 0, host_memory())


def memory_share(context: ParallelContext, held: int) -> int:
    """Return the bytes that this worker may use, of which it has taken `held`. All workers must call this together."""
    return _memory_shares(context.all_gather("planning", lambda: _describe(context.device, held)))[context.global_rank]


def host_memory() -> int:
    """Return the bytes of the host's memory, or of the container's limit if that is lower."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with MayFail("No container's memory limit can be read, so planning assumes the host's memory"):
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def _memory_shares(workers: list[_Worker]) -> list[int]:
    """Return the bytes that each worker may use. Those that share a memory get equal parts of it."""
    sharers = defaultdict(list)
    for worker in workers:
        sharers[worker.memory].append(worker)
    shares = {
        memory: (min(worker.available for worker in group) + sum(worker.held for worker in group)) // len(group)
        for memory, group in sharers.items()
    }
    return [shares[worker.memory] for worker in workers]


def _matmul_seconds(device: torch.device) -> float:
    """Return the seconds for each multiply-add of a matrix product."""
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(side, side, dtype=torch.float32, device=device)
    return quickest(device, lambda: matrix @ matrix) / side**3


def _round_trip(context: ParallelContext, sender: int, elements: int) -> float:
    """Return the seconds that a tensor takes from pipeline rank `sender` to the next rank and back, or 0 elsewhere.

    The quickest of several trips counts, so that the time to wake a sleeping rank is left out.
    """
    if not sender <= context.pp_rank <= sender + 1 < context.pp_size:
        return 0.0
    group, peer = context.pp_group, 2 * sender + 1 - context.pp_rank
    message = Message(b"", [torch.ones(elements, dtype=torch.float32, device=context.device)])

    def trip() -> None:
        if context.pp_rank == sender:
            group.send(peer, message)
        group.receive(peer)()
        if context.pp_rank != sender:
            group.send(peer, message)
        group.flush()

    return quickest(context.device, trip, repeats=5)


def _ring_speed(context: ParallelContext, group: Collectives, largest: int) -> float:
    """Return the bytes a second that a member sends in the slowest all-reduce along this axis of the grid.

    That is 0 if all of them go through shared memory, where a collective is as quick as a message.
    """

    def seconds(elements: int) -> float:
        tensor = torch.zeros(elements, dtype=torch.float32, device=context.device)
        return quickest(context.device, lambda: group.all_reduce(tensor)(), repeats=5)

    speed, elements = math.inf, _sample_size(context, largest)
    if isinstance(group, ProcessGroupCollectives):
        speed = 2 * (1 - 1 / group.size) * _speed(elements, seconds(elements), seconds(1))
    slowest = context.all_reduce("planning", lambda: speed, min)
    return slowest if math.isfinite(slowest) else 0.0


def _sample_size(context: ParallelContext, largest: int) -> int:
    """Return the number of elements with which to time a link."""
    if context.pp_group.name == "nccl":
        return min(_NCCL_SAMPLE, max(largest, 2**12))
    return min(_SAMPLE, max(largest, 2**12)) // 8


def _speed(elements: int, seconds: float, latency: float) -> float:
    return min(1e12, elements * torch.float32.itemsize / max(seconds - latency, latency / 4, 1e-9))


def _host_link(device: torch.device, largest: int) -> float:
    """Return the bytes a second from a GPU to pinned host memory, or 0 for a CPU."""
    if device.type != "cuda":
        return 0.0
    source = torch.empty(min(2**24, 4 * max(largest, 2**14)), dtype=torch.uint8, device=device)
    target = accelerator.host_buffer(len(source), device)
    return len(source) / quickest(device, lambda: target.copy_(source, non_blocking=True))
