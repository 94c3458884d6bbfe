"""The caller's side of Ray actors. Ray places them and carries the calls, and they use our transports to each other."""

import atexit
import logging
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

import torch

from stagewise.errors import RankLost
from stagewise.launch import devices
from stagewise.launch.ray import placement
from stagewise.launch.ray.actor import ArrayMessage, StagewiseWorker, script_paths
from stagewise.launch.ray.cluster import cluster, library, user_has_cluster
from stagewise.launch.ray.stores import FolderStores, TcpStores
from stagewise.launch.remote import ON_LOOPBACK, Remote, not_started, threads_per_worker
from stagewise.launch.serving import Settings
from stagewise.model.front import FrontEnd
from stagewise.options import Options
from stagewise.transport.connect import forced_transport
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.health.status_store import StatusStore
from stagewise.utils import heap
from stagewise.values.message import Message

logger = logging.getLogger(__name__)

_INLINE_BYTES = 100_000
"""Ray would put a larger batch into its object store once for each actor, so it is put there once for all."""


def device_count(device: devices.Device | Sequence[devices.Device]) -> int:
    """Return how many devices there are to fill with workers, counting the GPUs of the user's cluster. 0 means CPUs."""
    if str(device) not in ("auto", "cuda") or not user_has_cluster():
        return devices.device_count(device)
    with cluster():
        return int(library().cluster_resources().get("GPU", 0))


class Ray(Remote):
    """Runs each worker as an actor, in one placement group."""

    def __init__(self, front: FrontEnd, options: Options, device: devices.Device | Sequence[devices.Device]) -> None:
        self._ray = library()
        self._device_types = placement.device_types(device, options.workers)
        super().__init__(front, options)

    def _start_processes(self) -> tuple[StatusStore, list[Settings]]:
        self._cluster = self._cleanup.enter_context(cluster())
        atexit.register(self.finish)  # this runs before Ray's own handler ends the connection
        self._cleanup.callback(atexit.unregister, self.finish)
        if "auto" in self._device_types:  # this is settled only once, so that a lost node does not move the run to CPUs
            chosen = "cuda" if self._ray.cluster_resources().get("GPU") else "cpu"
            logger.info('On this Ray cluster, device="auto" means %s.', chosen)
            self._device_types = [chosen if kind == "auto" else kind for kind in self._device_types]
        self._stores = (
            FolderStores(self._cluster.folder, self.world_size, self._cleanup)
            if self._cluster.folder
            else TcpStores(self._ray.util.get_node_ip_address(), self.world_size)
        )
        self._cleanup.callback(delattr, self, "_stores")
        places = self._start_actors()
        threads = threads_per_worker(self.world_size) if self._cluster.folder else 1
        common = {"STAGEWISE_SECRET": secrets.token_hex(), "STAGEWISE_TRANSPORT": forced_transport()}
        common |= ON_LOOPBACK if self._cluster.folder else {}
        calls, settings = [], []
        for rank, (actor, place) in enumerate(zip(self._actors, places, strict=True)):
            device, visible = placement.device_at(place, places)
            calls.append(actor.prepare.remote(common | visible, script_paths(), self._stores.address))
            settings.append(Settings(rank, device, threads, torch.get_default_dtype()))
        self._wait_for_all(calls)
        return self._stores.status_store, settings

    def _start_actors(self) -> list[placement.Place]:
        """Start the actors, put them in the order of the global ranks, and return their places."""
        needs = placement.bundles(self._device_types, self._cluster)
        group = self._cleanup.enter_context(placement.reserved(needs, self._cluster, self._timeout))
        self._actors: list[Any] = []
        self._cleanup.callback(self._end_actors)
        memory = {name: os.environ[name] for name in heap.SETTINGS if name in os.environ}
        actor = self._ray.remote(max_restarts=0, runtime_env={"env_vars": memory})(StagewiseWorker)
        for index, need in enumerate(needs):
            strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
            placed = actor.options(num_cpus=need["CPU"], num_gpus=need.get("GPU", 0), scheduling_strategy=strategy)
            self._actors.append(placed.remote())
        places = self._wait_for_all([actor.place.remote() for actor in self._actors])
        order = placement.in_order(places, self._device_types)
        self._actors = [self._actors[index] for index in order]
        return [places[index] for index in order]

    def _wait_for_all(self, calls: list[Any]) -> list[Any]:
        """Wait for one call of each actor, for as long as start-up may take, and return the results."""
        self._pending = {call: rank for rank, call in enumerate(calls)}
        results: dict[int, Any] = {}
        deadline = time.monotonic() + Activity(self._timeout).allowance
        while self._pending:
            results |= self._arrivals(TICK)
            if self._pending and time.monotonic() > deadline:
                raise not_started(min(self._pending.values()))
        return [results[rank] for rank in range(self.world_size)]

    def _send(self, requests: list[Message], bulk: bool, same_batch: bool) -> None:
        self._check_connection()
        if same_batch:
            message = ArrayMessage.from_message(requests[0])
            arguments: Any = [self._ray.put(message) if message.size() > _INLINE_BYTES else message] * self.world_size
        else:
            arguments = map(ArrayMessage.from_message, requests)
        calls = (actor.answer.remote(message) for actor, message in zip(self._actors, arguments, strict=True))
        self._pending = {call: rank for rank, call in enumerate(calls)}

    def _receive(self, seconds: float) -> None:
        try:
            arrived = self._arrivals(seconds)
        finally:
            self._stores.relay_output()
        for rank, messages in arrived.items():
            for message in messages:
                self._handle(rank, message.to_message())

    def _arrivals(self, seconds: float) -> dict[int, Any]:
        """Wait up to `seconds` for a pending call to end, and return the results that have come, by rank."""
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
        """Wait a moment for Ray's account of a death. A neighbouring worker notices first, but only Ray knows why."""
        calls = [call for call, rank in self._pending.items() if rank == error.rank]  # an actor has at most one
        try:
            if calls and self._cluster.connected() and self._ray.wait(calls, timeout=1.0)[0]:
                self._result(calls[0])
        except RankLost as death:
            return death
        return error

    def _check_connection(self) -> None:
        if not self._cluster.connected():
            raise RankLost(0, "The actors have gone, as ray.shutdown() was called. Close the pipeline before that.")

    def _end_actors(self) -> None:
        if self._cluster.connected():
            for actor in self._actors:
                self._ray.kill(actor)
        self._actors, self._pending = [], {}
