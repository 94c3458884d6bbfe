"""Workers as Ray actors. Ray places them and carries the calls; among themselves they use our own transports."""

import atexit
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

from stagewise.errors import RankLost
from stagewise.launch import devices
from stagewise.launch.devices import Device
from stagewise.launch.ray import placement
from stagewise.launch.ray.actor import Crate, StagewiseWorker, script_paths
from stagewise.launch.ray.cluster import cluster, library, users_cluster
from stagewise.launch.ray.meeting import AtPort, InFolder
from stagewise.launch.ray.placement import Place
from stagewise.launch.remote import KEEP_MEMORY, ON_LOOPBACK, Remote, not_started, threads_per_worker
from stagewise.launch.serving import Settings
from stagewise.model.front import Front
from stagewise.options import Options
from stagewise.transport.connect import forced_transport
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.health.status_store import StatusStore
from stagewise.values.message import Message

_INLINE = 100_000  # bytes, beyond which Ray would put a batch into its object store once for each actor


def device_count(device: Device | Sequence[Device]) -> int:
    """How many devices there are to fill, or 0 for the CPU."""
    if str(device) not in ("auto", "cuda") or not users_cluster():
        return devices.device_count(device)
    with cluster():
        return int(library().cluster_resources().get("GPU", 0))


class Ray(Remote):
    def __init__(self, front: Front, options: Options, device: Device | Sequence[Device]) -> None:
        self._ray, self._kinds = library(), placement.kinds(device, options.workers)
        super().__init__(front, options)

    def _start_processes(self) -> tuple[StatusStore, list[Settings]]:
        self._cluster = self._cleanup.enter_context(cluster())
        atexit.register(self.finish)  # before Ray's own handler ends the connection
        self._cleanup.callback(atexit.unregister, self.finish)
        if "auto" in self._kinds:  # settled once, so that a lost node does not move the run to CPUs
            found = "cuda" if self._ray.cluster_resources().get("GPU") else "cpu"
            self._kinds = [found if kind == "auto" else kind for kind in self._kinds]
        self._meeting = (
            InFolder(self._cluster.folder, self.world_size, self._cleanup)
            if self._cluster.folder
            else AtPort(self._ray.util.get_node_ip_address(), self.world_size)
        )
        self._cleanup.callback(delattr, self, "_meeting")
        places = self._start_actors()
        threads = threads_per_worker(self.world_size) if self._cluster.folder else 1
        common = {"STAGEWISE_SECRET": secrets.token_hex(), "STAGEWISE_TRANSPORT": forced_transport()}
        common |= ON_LOOPBACK if self._cluster.folder else {}
        paths, calls, settings = script_paths(), [], []
        for rank, (actor, place) in enumerate(zip(self._actors, places, strict=True)):
            device, visible = placement.device_at(place, places)
            calls.append(actor.prepare.remote(common | visible, paths, self._meeting.address))
            settings.append(Settings.like_this_process(rank, self.world_size, device, "", threads, self._timeout))
        self._results(calls)
        return self._meeting.status_store, settings

    def _start_actors(self) -> list[Place]:
        needs = placement.bundles(self._kinds, self._cluster)
        group = self._cleanup.enter_context(placement.reserved(needs, self._cluster, self._timeout))
        self._actors: list[Any] = []
        self._cleanup.callback(self._end_actors)
        memory = {name: os.environ.get(name, value) for name, value in KEEP_MEMORY.items()}
        actor = self._ray.remote(max_restarts=0, runtime_env={"env_vars": memory})(StagewiseWorker)
        for index, need in enumerate(needs):
            strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
            placed = actor.options(num_cpus=need["CPU"], num_gpus=need.get("GPU", 0), scheduling_strategy=strategy)
            self._actors.append(placed.remote())
        places = self._results([actor.place.remote() for actor in self._actors])
        order = placement.in_order(places, self._kinds)
        self._actors = [self._actors[index] for index in order]
        return [places[index] for index in order]

    def _results(self, calls: list[Any]) -> list[Any]:
        """Of a call of each actor, while they start."""
        self._pending, results = {call: rank for rank, call in enumerate(calls)}, dict[int, Any]()
        deadline = time.monotonic() + Activity(self._timeout).allowance
        while self._pending:
            results |= self._arrivals(TICK)
            if self._pending and time.monotonic() > deadline:
                raise not_started(min(self._pending.values()))
        return [results[rank] for rank in range(self.world_size)]

    def _send(self, requests: list[Message], bulk: bool, same_batch: bool) -> None:
        self._check_connection()
        if same_batch:
            crate = Crate.of(requests[0])
            crates: Any = [self._ray.put(crate) if crate.size() > _INLINE else crate] * self.world_size
        else:
            crates = map(Crate.of, requests)
        calls = (actor.answer.remote(crate) for actor, crate in zip(self._actors, crates, strict=True))
        self._pending = {call: rank for rank, call in enumerate(calls)}

    def _receive(self, seconds: float) -> None:
        try:
            arrived = self._arrivals(seconds)
        finally:
            self._meeting.relay()
        for rank, messages in arrived.items():
            for crate in messages:
                self._handle(rank, crate.message())

    def _arrivals(self, seconds: float) -> dict[int, Any]:
        self._check_connection()
        ready, _ = self._ray.wait(list(self._pending), timeout=seconds)
        return {self._pending[call]: self._result(call) for call in ready}

    def _result(self, call: Any) -> Any:
        rank = self._pending.pop(call)
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            raise RankLost(rank, f"Rank {rank} has gone: its Ray actor was lost.\n{error}") from None

    def _root_cause(self, error: RankLost) -> RankLost:
        """A worker notices its neighbour's death before Ray does, which knows why."""
        calls = [call for call, rank in self._pending.items() if rank == error.rank]
        try:
            for call in self._ray.wait(calls, timeout=1.0)[0] if calls and self._cluster.connected() else ():
                self._result(call)
        except RankLost as death:
            return death
        return error

    def _check_connection(self) -> None:
        if not self._cluster.connected():
            raise RankLost(0, "The actors have gone, as ray.shutdown() was called. Close the pipeline before that.")

    def _end_actors(self) -> None:
        actors, self._actors, self._pending = self._actors, [], {}
        for actor in actors if self._cluster.connected() else ():
            self._ray.kill(actor)
