"""The torchrun launch: each process of a job runs the user's script and holds one worker.

Any launcher will do that sets `RANK`, `WORLD_SIZE` and the address of the job's store, as torchrun does.
"""

import contextlib
import datetime
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stagewise import private
from stagewise.errors import ConfigError, RankError, RankLost
from stagewise.launch.base import Arguments, Launch, R, Share, close_workers, model_copies
from stagewise.launch.interrupts import Arrival, DeferredInterrupt, must_give_up
from stagewise.model import randomness
from stagewise.model.front import FrontEnd
from stagewise.options import Options
from stagewise.runtime.worker import Worker
from stagewise.transport import descriptors
from stagewise.transport.connect import connect, own_address
from stagewise.transport.health.heartbeat import ALLOWANCE, Heartbeat
from stagewise.transport.health.status_store import KeyValueStatusStore
from stagewise.utils import accelerator, heap
from stagewise.utils.routes import interface_of


def job() -> tuple[int, int] | None:
    """Return this process's number and the number of processes in its job, or None if it is not part of a job."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


class Torchrun(Launch):
    """Calls this process's worker directly, while the job's other processes do the same with theirs."""

    several_callers = True

    def __init__(self, front: FrontEnd, options: Options, devices: list[torch.device]) -> None:
        super().__init__(options.workers)
        if (this_job := job()) is None:
            raise ConfigError('launch="torchrun", but this process is not part of a job. Start it with torchrun.')
        self._process, self._job_size = this_job
        self.processes = _checked_processes(options, *this_job)
        self.caller = rank = self.processes.index(self._process)
        self._device = devices[rank]
        accelerator.use(self._device)
        if self._device.type == "cpu":
            heap.keep_memory()
        (model,) = model_copies(front, options, [self._device])
        descriptors.require(rank, self.world_size)
        with descriptors.explained(rank):
            self._store = _pipeline_store(self.processes, rank)
            self._status_store = KeyValueStatusStore(private.clone_store(self._store), self.world_size)
            self._transport = connect(
                self._store, self._status_store, rank, self.world_size, self._device, options.timeout
            )
            self._worker = Worker(self._transport, *model)
            self._context = self._worker.context
            self._heartbeat = Heartbeat(self._status_store, rank, self._transport.activity, self._transport.address)
        self.coordinates = [self._context.coordinates_of(global_rank) for global_rank in range(self.world_size)]

    def broadcast(self, value: R) -> R:
        with self._guarded("broadcast"):
            return self._context.broadcast("the batch", lambda: value)

    def mesh(self, device_type: str, grid: torch.Tensor, names: tuple[str, ...]) -> DeviceMesh:
        if self._job_size != self.world_size:
            return super().mesh(device_type, grid, names)
        if not dist.is_initialized():  # a mesh builds its process groups from the default one
            store = dist.PrefixStore(f"{_store_prefix()}/default", _job_store())
            address = own_address(store, self._process, self._job_size, datetime.timedelta(seconds=ALLOWANCE))
            if interface := interface_of(address):
                os.environ["GLOO_SOCKET_IFNAME"] = interface  # PyTorch's process groups can be told in no other way
            dist.init_process_group(store=store, rank=self._process, world_size=self._job_size)
        return DeviceMesh(device_type, grid, mesh_dim_names=names)

    def _run(self, method: Callable[..., R], arguments: list[Arguments], bulk: bool = False) -> list[R]:
        with randomness.preserved([self._device]):
            return [self._worker.call(method, *arguments[self.caller])]

    @contextlib.contextmanager
    def _guarded(self, call: str) -> Iterator[None]:
        """Also give an error the failed process's number in the job, which `processes=` makes differ from its rank."""
        try:
            with super()._guarded(call):
                yield
                self._transport.finish()
        except RankError as error:
            if (number := self.processes[error.rank]) == error.rank:
                raise
            note = f"Here ranks count through processes={list(self.processes)}: this is process {number} of the job."
            raise type(error)(number, f"{error}\n{note}") from error.__cause__

    def _meet_other_callers(self, call: str, interrupt: DeferredInterrupt) -> None:
        """Wait for the other processes, and give the call up if a Ctrl-C has made them skip it."""
        while len({(arrival.call, arrival.interrupted) for arrival in self._arrivals(call, interrupt)}) > 1:
            giving_up = must_give_up(self._arrivals(call, interrupt))  # the signal may have come during the first wait
            if giving_up[self.caller]:
                self._interrupted = True
                raise KeyboardInterrupt
            if not any(giving_up):  # if the processes make different calls, the workers will report that
                break
        self._interrupted = False

    def _arrivals(self, call: str, interrupt: DeferredInterrupt) -> list[Arrival]:
        with self._guarded(call):
            arrival = Arrival(call, self._interrupted, interrupt.pending)
            self._context.activity.call = call
            try:
                return self._context.all_gather("the start of a call", lambda: arrival)
            finally:
                self._context.activity.call = ""

    def _gather_results(self, results: list[R]) -> list[R]:
        return self._context.all_gather("gathering results", lambda: results[0], bulk=True)

    def _scatter_arguments(self, make_arguments: Callable[[], list[Share]]) -> list[Share]:
        """Return a list in which at least this process's entry is valid. Most replicas' are empty, and are not sent."""
        shares: list[Share] = [{}] * self.world_size

        def divide() -> set[int]:
            shares[:] = make_arguments()
            return {peer for peer, share in enumerate(shares) if peer and share}

        recipients = self._context.broadcast("dividing weights", divide)
        if self.caller == 0:
            for peer in sorted(recipients):
                self._context.world_group.send_object(peer, shares[peer])
        elif self.caller in recipients:
            shares[self.caller] = self._context.world_group.recv_object(0)
        return shares

    def _root_cause(self, error: RankLost) -> RankLost:
        return self._status_store.first_loss(error)

    def _release(self) -> None:
        self._heartbeat.stop()
        self._transport.close()
        close_workers([self._worker])


def _checked_processes(options: Options, this_process: int, job_size: int) -> tuple[int, ...]:
    """Return the job's processes that make the pipeline, in the order of their global ranks."""
    processes = tuple(range(job_size)) if options.processes is None else options.processes
    if this_process not in processes or len(set(processes) & set(range(job_size))) != len(processes):
        raise ConfigError(
            f"processes={list(processes)} must name some of the job's {job_size} processes, each once, and only those "
            f"make the pipeline. This is process {this_process}."
        )
    if len(processes) == options.workers:
        return processes
    problem = f"the {'job' if options.processes is None else 'pipeline'} has {len(processes)} processes"
    if options.workers == options.ranks:
        raise ConfigError(f"ranks={options.ranks}, but {problem}. Leave ranks out.")
    raise ConfigError(
        f"ranks={options.ranks} x replicas={options.replicas} x tensor_parallel={options.tensor_parallel}, but "
        f"{problem}. Leave ranks out, and start a multiple of the others."
    )


def _pipeline_store(processes: Sequence[int], rank: int) -> dist.Store:
    """Return a part of the job's store for one pipeline. The nth pipeline of each of `processes` gets the same part."""
    store = dist.PrefixStore(_store_prefix(), private.default_store() if dist.is_initialized() else _job_store())
    store = dist.PrefixStore(hashlib.blake2b(repr(processes).encode(), digest_size=8).hexdigest(), store)
    return dist.PrefixStore(str(store.add(f"pipelines/{rank}", 1)), store)


def _store_prefix() -> str:
    """Return a prefix that is new each time torchrun restarts the job, because the store keeps the old keys."""
    return f"stagewise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


@functools.cache  # process 0 may be the store's server, which must not stop while the others still use it
def _job_store() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=ALLOWANCE)))[0]
