"""Where each rank keeps one short report up to date, for all to read. Reading never waits for a rank."""

import functools
import json
import os
import struct
import time
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import torch.distributed as dist

from stagewise.errors import RankLost
from stagewise.transport.comm_thread import CommThread

_PATIENCE = 1.0  # seconds for which one call waits for the store
_SLOT = 2**20  # bytes, of which only those written take room
_HEAD = struct.Struct("II")  # length, checksum


class StatusStore(Protocol):
    def post(self, rank: int, report: Any) -> None: ...

    def read(self) -> list[Any]:
        """Each rank's latest report, or None where there is none to be had just now."""


class Unanswered(Exception):
    """The bulletin cannot be reached just now."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class InStore:
    """For a job, whose key-value store all its hosts can reach.

    A call to a store whose host is cut off may never return, so a courier makes them. Give it a connection on
    which nobody makes long waits.
    """

    def __init__(self, store: dist.Store, ranks: int) -> None:
        self._store, self._keys = store, [f"pulse/{rank}" for rank in range(ranks)]
        self._calls: dict[str, tuple[Future[Any], float]] = {}
        self._comm_thread = CommThread()
        weakref.finalize(self, self._comm_thread.dismiss)

    def post(self, rank: int, report: Any) -> None:
        self._ask("post", functools.partial(self._store.set, self._keys[rank], json.dumps(report)))

    def read(self) -> list[Any]:
        store, keys = self._store, self._keys
        texts = self._ask("read", lambda: store.multi_get(keys) if store.check(keys) else ["null"] * len(keys))
        return list(map(_decoded, texts))

    def first_loss(self, error: RankLost) -> RankLost:
        """The first that any rank has told of, of which this one may be a consequence."""
        offer = functools.partial(self._store.compare_set, "lost", "", json.dumps([error.rank, str(error)]))
        try:
            return RankLost(*json.loads(self._ask("loss", offer)))
        except (RankLost, ValueError, TypeError):  # the store has gone with a process, or holds something else
            return error
        except Unanswered as silence:
            return error if error.rank == 0 else RankLost(0, f"{cut_off(silence.seconds)} {error}")

    def _ask(self, kind: str, call: Callable[[], Any]) -> Any:
        """While a call of this kind is unanswered, it stands for the new one."""
        if kind not in self._calls or self._calls[kind][0].done():
            self._calls[kind] = self._comm_thread.submit(call), time.monotonic()
        future, since = self._calls[kind]
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            raise Unanswered(time.monotonic() - since) from None
        except RuntimeError as error:
            raise RankLost(0, f"The job's store, which rank 0 or its launcher keeps, is gone: {error}") from None


def _decoded(text: bytes | str) -> Any:
    """Anyone who reaches the store can write to it, so it holds JSON and never a pickle. Return None for the rest."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def cut_off(seconds: float) -> RankLost:
    return RankLost(
        0,
        f"The job's store, which rank 0 or its launcher keeps, has not answered for {seconds:.0f} s: "
        "either that host or this one is stopped, or cut off.",
    )


class InFile:
    """For local workers, who inherit a nameless file. A store would listen on a port that any user could reach."""

    def __init__(self, descriptor: int, ranks: int) -> None:
        self._descriptor, self._ranks = descriptor, ranks

    def post(self, rank: int, report: Any) -> None:
        text = json.dumps(report).encode()
        os.pwrite(self._descriptor, _HEAD.pack(len(text), zlib.crc32(text)) + text, rank * _SLOT)

    def read(self) -> list[Any]:
        return [self._read(rank * _SLOT) for rank in range(self._ranks)]

    def _read(self, offset: int) -> Any:
        """A lock would stay locked if its holder were stopped, so a report that is half written is passed over."""
        length, checksum = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, offset).ljust(_HEAD.size, b"\0"))
        text = os.pread(self._descriptor, min(length, _SLOT), offset + _HEAD.size)
        return json.loads(text) if text and zlib.crc32(text) == checksum else None
