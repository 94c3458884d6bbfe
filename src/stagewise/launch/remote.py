"""The caller's side of workers in other processes, which the local and Ray launches share.

The caller's process starts the workers, sends them requests and watches their heartbeats. serving.py is their side.
"""

import contextlib
import os
import sys
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from stagewise.batch.arguments import Batch
from stagewise.errors import RankLost
from stagewise.launch.base import Arguments, Launch, R, copying
from stagewise.launch.serving import Settings
from stagewise.model.front import FrontEnd
from stagewise.model.state import blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.transport.connect import forced_transport
from stagewise.transport.health.heartbeat import TICK, Activity, Monitor
from stagewise.transport.health.status_store import StatusStore
from stagewise.transport.shm.transport import cores
from stagewise.utils import switches
from stagewise.values.message import Message, pack, unpack

ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
"""These variables keep workers that all share this host off the network."""

_POLL_SECONDS = 0.05
"""The length of one wait for replies. Ray hears no signal while it waits, so two Ctrl-Cs within it count as one."""


class Remote(Launch):
    """A launch whose workers are other processes. A subclass starts the processes and carries the messages."""

    def __init__(self, front: FrontEnd, options: Options) -> None:
        super().__init__(options.workers)
        forced_transport()  # this refuses a wrong STAGEWISE_TRANSPORT before any process starts
        with copying():
            self._model = blueprint.for_workers((front, options), Tensors(front.root)).message
        self._timeout = options.timeout
        self.restart()

    def restart(self) -> None:
        self._end_reason = None
        self._owner_pid = os.getpid()
        self._cleanup = contextlib.ExitStack()
        self._warning_registry: dict[Any, Any] = {}
        try:
            status_store, settings = self._start_processes()
            self._monitor = Monitor(status_store, self._timeout)
            self._cleanup.callback(delattr, self, "_monitor")  # a store listens for as long as anything refers to it
            self._start_deadline: float | None = time.monotonic() + Activity(self._timeout).allowance
            with self.uninterrupted("start-up"), self._guarded("start-up"):
                self._run(None, [(worker_settings, self._model) for worker_settings in settings], bulk=True)
        except BaseException:
            self.close()
            raise
        self._start_deadline = None

    @abstractmethod
    def _start_processes(self) -> tuple[StatusStore, list[Settings]]:
        """Start the processes, and register their end with `_cleanup`. Return their status store and their settings."""

    @abstractmethod
    def _send(self, requests: list[Message], bulk: bool, same_batch: bool) -> None:
        """Send each worker its request. With `same_batch`, all get one batch, whose tensors they only read."""

    @abstractmethod
    def _receive(self, seconds: float) -> None:
        """Wait up to `seconds` for messages, and pass each to `_handle`. Raise `RankLost` if a worker has gone."""

    def _run(self, method: Callable[..., R] | None, arguments: list[Arguments], bulk: bool = False) -> list[R]:
        """`method` is None in the first request, from which each process builds its worker."""
        distinct = {id(args): args for args in arguments}
        with copying():
            requests = {key: pack([method, args, bulk, switches.read()], True) for key, args in distinct.items()}
        self._replies: dict[int, Message] = {}
        self._warnings: list[tuple[Any, ...]] = []
        self._last_check = time.monotonic()
        same_batch = len(requests) == 1 and any(isinstance(first, Batch) for first in arguments[0][:1])
        self._send([requests[id(args)] for args in arguments], bulk, same_batch)
        while len(self._replies) < self.world_size:
            self._listen(_POLL_SECONDS)
        replies, self._replies = self._replies, {}  # the replies may hold the whole model, so they are not kept
        # Warnings are issued only now, because a filter may turn one into an exception.
        for text, category, file, line in self._warnings:
            warnings.warn_explicit(text, category, file, line, registry=self._warning_registry)
        for _, reply in sorted(replies.items()):
            if reply.note == "error":
                raise unpack(reply)[0]
        return [unpack(replies[rank])[0] for rank in range(self.world_size)]

    def _listen(self, seconds: float) -> None:
        """Receive messages, and now and then check the workers' heartbeats and the deadline of start-up."""
        self._receive(seconds)
        if time.monotonic() - self._last_check > TICK:
            self._last_check = time.monotonic()
            self._monitor.check()
            silent = set(range(self.world_size)) - self._replies.keys()
            if silent and self._start_deadline and self._last_check > self._start_deadline:
                raise not_started(min(silent))

    def _handle(self, rank: int, message: Message) -> None:
        match message.note:
            case "stdout" | "stderr":
                echo(str(message.note), *unpack(message))
            case "warning":
                self._warnings.append(tuple(unpack(message)[0]))
            case "lost":
                raise unpack(message)[0]
            case _:
                self._replies[rank] = message

    def _release(self) -> None:
        self._replies = {}
        if os.getpid() == self._owner_pid:  # a fork, such as a data loader's worker, must not end the workers
            self._cleanup.close()


def echo(stream: str, text: str) -> None:
    """Print what a worker has written to its "stdout" or "stderr" on the same stream of this process."""
    print(text, end="", file=sys.stdout if stream == "stdout" else sys.stderr, flush=True)


def not_started(rank: int) -> RankLost:
    """Return the error for a worker that has missed the deadline of start-up."""
    return RankLost(rank, f"Rank {rank} did not finish starting.")


def threads_per_worker(world_size: int) -> int:
    """Divide this host's cores among the workers, but give none more threads than the script has."""
    return max(1, min(cores() // world_size, torch.get_num_threads()))
