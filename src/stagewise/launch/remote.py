"""Workers in other processes, which the caller's process starts, calls and watches. serving.py is their side."""

import contextlib
import os
import sys
import time
import warnings
from abc import abstractmethod
from typing import Any

import torch

from stagewise.batch.arguments import Batch
from stagewise.errors import PipelineError, RankLost
from stagewise.launch.base import Arguments, Launch, copying
from stagewise.launch.serving import Settings
from stagewise.model.front import Front
from stagewise.model.state import blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.transport.connect import forced_transport
from stagewise.transport.health.heartbeat import TICK, Activity, Monitor
from stagewise.transport.health.status_store import StatusStore
from stagewise.transport.shm.transport import cores
from stagewise.values.message import Message, pack, unpack

# Or glibc returns a step's activations to the system, and each page costs a fault in the next step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}

_NAP = 0.05
"""Seconds of one wait for replies. Ray hears no signal while it waits, so two Ctrl-Cs within that time count as one."""


class Remote(Launch):
    def __init__(self, front: Front, options: Options) -> None:
        super().__init__(options.workers)
        forced_transport()
        with copying():
            self._model = blueprint.for_workers((front, options), Tensors(front.root)).message
        self._timeout = options.timeout
        self.restart()

    def restart(self) -> None:
        self._ended, self._owner, self._held = None, os.getpid(), contextlib.ExitStack()
        self._warned: dict[Any, Any] = {}
        try:
            status_store, settings = self._open()
            self._monitor = Monitor(status_store, self._timeout)
            self._held.callback(delattr, self, "_monitor")  # a store listens for as long as it is referred to
            self._deadline: float | None = time.monotonic() + Activity(self._timeout).allowance
            self._guarded("start-up", lambda: self._run("", [(own, self._model) for own in settings], bulk=True))
        except BaseException:
            self.close()
            raise
        self._deadline = None

    @abstractmethod
    def _open(self) -> tuple[StatusStore, list[Settings]]:
        """Start the processes, and leave it to `_held` to end them."""

    @abstractmethod
    def _send(self, requests: list[Message], bulk: bool, batch: bool) -> None:
        """`batch`: all requests are the same, and the workers only read its tensors."""

    @abstractmethod
    def _receive(self, seconds: float) -> None:
        """Pass what arrives in that time to `_take`. Raise `RankLost` if a worker has gone."""

    def _run(self, method: str, arguments: list[Arguments], bulk: bool = False) -> list[Any]:
        with copying():
            packed = {key: pack([method, args, bulk], True) for key, args in {id(a): a for a in arguments}.items()}
        self._replies: dict[int, Message] = {}
        self._warnings: list[tuple[Any, ...]] = []
        self._checked = time.monotonic()
        batch = len(packed) == 1 and any(isinstance(first, Batch) for first in arguments[0][:1])
        self._send([packed[id(args)] for args in arguments], bulk, batch)
        while len(self._replies) < self.workers:
            self._listen(_NAP)
        replies, self._replies = self._replies, {}  # they may hold the whole model
        for message, category, file, line in self._warnings:  # only now, as a filter may turn one into an error
            warnings.warn_explicit(message, category, file, line, registry=self._warned)
        for _, reply in sorted(replies.items()):
            if reply.note == "error":
                raise unpack(reply)[0]
        return [unpack(replies[rank])[0] for rank in range(self.workers)]

    def _listen(self, seconds: float) -> None:
        self._receive(seconds)
        if time.monotonic() - self._checked > TICK:
            self._checked = time.monotonic()
            self._monitor.check()
            if self._deadline and self._checked > self._deadline and len(self._replies) < self.workers:
                raise late(min(set(range(self.workers)) - self._replies.keys()))

    def _take(self, rank: int, message: Message) -> None:
        match message.note:
            case "stdout" | "stderr":
                echo(str(message.note), *unpack(message))
            case "warning":
                self._warnings.append(tuple(unpack(message)[0]))
            case "lost":
                error: PipelineError = unpack(message)[0]
                raise error
            case _:
                self._replies[rank] = message

    def _release(self) -> None:
        self._replies = {}
        if os.getpid() == self._owner:  # and not a forked copy, such as a data loader's worker
            self._held.close()


def echo(stream: str, text: str) -> None:
    print(text, end="", file=sys.stdout if stream == "stdout" else sys.stderr, flush=True)


def late(rank: int) -> RankLost:
    return RankLost(rank, f"Rank {rank} did not finish starting.")


def threads_each(workers: int) -> int:
    """For workers that share this host."""
    return max(1, min(cores() // workers, torch.get_num_threads()))


def on_loopback() -> dict[str, str]:
    """The environment of workers that share this host."""
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
