"""Each process of a job that torchrun or the like has started is one rank, and runs the user's script."""

import datetime
import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from stagewise import private
from stagewise.errors import ConfigError, RankError, RankLost
from stagewise.launch.base import Arguments, Launch, close_workers, copies
from stagewise.model import randomness
from stagewise.model.front import Front
from stagewise.options import Options
from stagewise.runtime.worker import Worker
from stagewise.transport import descriptors
from stagewise.transport.connect import connect, own_address
from stagewise.transport.health.heartbeat import ALLOWANCE, Activity, Heartbeat, Monitor
from stagewise.transport.health.status_store import InStore
from stagewise.utils.routes import interface_of


def job() -> tuple[int, int] | None:
    """This process's number and the number of processes, if it is part of a job."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


class Torchrun(Launch):
    several_callers = True

    def __init__(self, front: Front, options: Options, devices: list[torch.device]) -> None:
        super().__init__(options.workers)
        if (found := job()) is None:
            raise ConfigError('launch="torchrun", but this process is not part of a job. Start it with torchrun.')
        self.processes, size = _processes(options, *found), options.workers
        self.caller = self._rank = self.processes.index(found[0])
        self._device = devices[self._rank]
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        (model,) = copies(front, options, [self._device])
        activity = Activity(options.timeout)
        descriptors.require(self._rank, size)
        with descriptors.explained(self._rank):
            self._store = _pipeline_store(self.processes, self._rank)
            self._status_store = InStore(private.own_connection(self._store), size)
            monitor = Monitor(self._status_store, options.timeout)
            self._transport = connect(self._store, monitor, self._rank, size, self._device, activity)
            self._worker = Worker(self._transport, *model)
            self._context = self._worker.context
            self._heart = Heartbeat(self._status_store, self._rank, activity, self._transport.address)

    def broadcast(self, value: Any) -> Any:
        return self._guarded("broadcast", lambda: self._context.broadcast("the batch", lambda: value))

    def _guarded(self, method: str, action: Callable[[], Any]) -> Any:
        try:
            return super()._guarded(method, action)
        except RankError as error:
            if (number := self.processes[error.rank]) == error.rank:
                raise
            note = f"Here ranks count through processes={list(self.processes)}: this is process {number} of the job."
            raise type(error)(number, f"{error}\n{note}") from error.__cause__

    def _run(self, method: str, arguments: list[Arguments], bulk: bool = False) -> list[Any]:
        with randomness.preserved([self._device]):
            return [self._worker.call(method, *arguments[self._rank])]

    def _exchanged(self, call: str, value: Any) -> list[Any]:
        self._context.activity.call = call
        try:
            return self._context.all_gather("the start of a call", lambda: value)
        finally:
            self._context.activity.call = ""

    def _gathered(self, results: list[Any]) -> list[Any]:
        return self._context.all_gather("gathering results", lambda: results[0], bulk=True)

    def _scattered(self, make: Callable[[], list[Any]]) -> list[Any]:
        parts = self._context.run_on_all("dividing weights", lambda: [None] * self.workers if self._rank else make())
        if self._rank:
            parts[self._rank] = self._context.world_group.take(0)
        for peer in range(1, self.workers) if self._rank == 0 else ():
            self._context.world_group.give(peer, parts[peer])
        return parts

    def _cause(self, error: RankLost) -> RankLost:
        return self._status_store.first_loss(error)

    def _release(self) -> None:
        self._heart.stop()
        self._transport.close()
        close_workers([self._worker])


def make_default_group() -> None:
    """For what PyTorch builds on it, such as a mesh. Every process of the job must call this."""
    if not dist.is_initialized() and (found := job()):
        store = dist.PrefixStore(f"stagewise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/default", _job_store())
        if interface := interface_of(own_address(store, *found, datetime.timedelta(seconds=ALLOWANCE))):
            os.environ["GLOO_SOCKET_IFNAME"] = interface  # PyTorch's groups can be told in no other way
        dist.init_process_group(store=store, rank=found[0], world_size=found[1])


def _processes(options: Options, own: int, size: int) -> tuple[int, ...]:
    processes = tuple(range(size)) if options.processes is None else options.processes
    if own not in processes or len(set(processes) & set(range(size))) != len(processes):
        raise ConfigError(
            f"processes={list(processes)} must name some of the job's {size} processes, each once, and only those "
            f"make the pipeline. This is process {own}."
        )
    if len(processes) != options.workers:
        sides = f" x replicas={options.replicas} x tensor_parallel={options.tensor_parallel}"
        raise ConfigError(
            f"ranks={options.ranks}{sides * (options.workers > options.ranks)}, but the "
            f"{'job' if options.processes is None else 'pipeline'} has {len(processes)} processes. Leave ranks out"
            + (", and start a multiple of the others." if options.workers > options.ranks else ".")
        )
    return processes


def _pipeline_store(processes: tuple[int, ...], rank: int) -> dist.Store:
    """A corner of the job's store. The processes' nth pipelines meet in the same one."""
    store = private.default_store() if dist.is_initialized() else _job_store()
    store = dist.PrefixStore(f"stagewise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store = dist.PrefixStore(hashlib.blake2b(repr(processes).encode(), digest_size=8).hexdigest(), store)
    return dist.PrefixStore(str(store.add(f"pipelines/{rank}", 1)), store)


@functools.cache  # process 0 may be its server, and must not stop while the others still use it
def _job_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=ALLOWANCE)))
    return store
