"""Measure what the planner must know besides the model: the ranks' speeds and memory, their link, the optimizer."""

import contextlib
import math
import os
import socket
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.parallel import gradients
from stagewise.parallel.context import ParallelContext
from stagewise.plan.costs.machine import Machine, Update
from stagewise.runtime.engine.timing import clock
from stagewise.runtime.surveying.measure import empty_backward
from stagewise.runtime.tracking.meter import Meter
from stagewise.values.message import Message

_SAMPLE = 2**21  # elements; enough to leave the caches that a real model would leave
_USABLE = 0.92  # of a GPU's memory; CUDA, NCCL and the allocator's gaps take the rest
_ALIKE = 1.15  # speeds within this factor are taken as the same
_ACTION, _REPLAY, _STEP = 6, 10, 70  # the engine's work within a real step, in empty backwards
_LIKE_ADAM = Update(state=2.0, scratch=2.0)


def machine(context: ParallelContext, limits: Sequence[int] | None, largest: int, replaying: bool) -> Machine:
    """All ranks call this together, and rank 0's result counts. `largest` bounds the samples, in elements.

    `replaying`: each stage runs the model's outer code.
    """
    device, size = context.device, min(_SAMPLE, max(largest, 2**12))
    found = context.all_gather("planning", lambda: (socket.gethostname(), *_identity(device)))
    hosts, places, kinds, memories = zip(*(found[worker] for worker in context.pp_group.members), strict=True)
    sharers = Counter(place for _, place, _, _ in found)
    speeds = [1.0] * context.pp_size
    if len({kind for _, _, kind, _ in found}) > 1:  # not only this replica's, as all must make the same calls
        seconds = context.all_gather_pp("planning", lambda: _multiplying(device))
        usual = [statistics.median(s for s, other in zip(seconds, kinds, strict=True) if other == k) for k in kinds]
        speeds = [1.0 if 1 / _ALIKE < usual[0] / own < _ALIKE else usual[0] / own for own in usual]
    first = next((rank for rank in range(context.pp_size - 1) if hosts[rank] != hosts[rank + 1]), 0)
    trips = [_round_trip(context, first, elements) / 2 for elements in (1, size // 8)]
    latency, slow = context.all_gather_pp("planning", lambda: trips)[first]
    empty = empty_backward(device)  # the engine is Python too, and so keeps pace with this
    return Machine(
        tuple(speeds),
        tuple(limits or (memory // sharers[place] for place, memory in zip(places, memories, strict=True))),
        action_seconds=(_ACTION + _REPLAY * replaying) * empty,
        step_seconds=_STEP * empty,
        latency=latency,
        link=min(1e12, size // 8 * 4 / max(slow - latency, latency / 4, 1e-9)),
        host_link=_host_link(device),
    )


def update(
    factory: Callable[[Any], torch.optim.Optimizer] | None, weights: Sequence[Tensor], frugal: bool = True
) -> Update:
    """Try the user's optimizer on stand-ins for the trained `weights`. Ones that it will not take count as Adam's.

    A larger stand-in fits the caches less, as the real weights do, but takes several times its size in memory.
    """
    if factory is None or not weights:
        return Update()
    like = max(weights, key=Tensor.numel)
    side = math.isqrt(min(sum(map(Tensor.numel, weights)) // (64 if frugal else 2), 2 * _SAMPLE) + 64) + 1
    try:
        small, _, _ = _updating(factory, like, 2, 8)
        seconds, state, scratch = _updating(factory, like, side, 1)
    except Exception:
        return _LIKE_ADAM._replace(together=like.is_cuda)
    size = side * side * like.dtype.itemsize
    byte_seconds = max(0.0, seconds - small) / size
    return Update(small / 8, byte_seconds, round(state / size, 2), round(scratch / size, 2), together=like.is_cuda)


def _updating(factory: Callable[[Any], Any], like: Tensor, side: int, count: int) -> tuple[float, int, int]:
    """The seconds of a step, the bytes of the state, and those that pass."""
    parameters = [nn.Parameter(torch.ones(side, side, dtype=like.dtype, device=like.device)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with Meter() as meter:
        optimizer = factory(parameters)
        if {id(p) for group in optimizer.param_groups for p in group["params"]} - set(map(id, parameters)):
            raise ValueError("It would train other parameters.")
        optimizer.step()
    seconds = _quickest(like.device, lambda: (gradients.squared_norm(parameters), optimizer.step()))
    return seconds, meter.live, meter.peak - meter.live


def _identity(device: torch.device) -> tuple[str, str, int]:
    """Which memory the rank uses, what kind of processor, and how much of that memory there is."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return str(gpu.uuid), gpu.name, int(_USABLE * gpu.total_memory)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container may have less
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return socket.gethostname(), f"{socket.gethostname()}, {torch.get_num_threads()} threads", memory


def _multiplying(device: torch.device) -> float:
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(side, side, dtype=torch.float32, device=device)
    return _quickest(device, lambda: matrix @ matrix) / side**3


def _round_trip(context: ParallelContext, first: int, elements: int) -> float:
    """Between that rank and the next. It is the transport's own time, so no rank may be asleep."""
    transport, message = (
        context.pp_group,
        Message(b"", [torch.ones(elements, dtype=torch.float32, device=context.device)]),
    )

    def trip() -> None:
        if context.pp_rank == first:
            transport.send(first + 1, message)
        transport.receive(2 * first + 1 - context.pp_rank)()
        if context.pp_rank != first:
            transport.send(first, message)
        transport.flush()

    return _quickest(context.device, trip, 5) if first <= context.pp_rank <= first + 1 < context.pp_size else 0.0


def _host_link(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    source, target = torch.empty(2**24, dtype=torch.uint8, device=device), torch.empty(2**24, dtype=torch.uint8)
    target = target.pin_memory()
    return len(source) / _quickest(device, lambda: target.copy_(source, non_blocking=True))


def _quickest(device: torch.device, step_inputs: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        start = clock(device)
        step_inputs()
        return clock(device) - start

    return min(once() for _ in range(repeats))
