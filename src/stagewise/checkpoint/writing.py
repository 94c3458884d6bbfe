"""One rank's writing of one checkpoint, on a thread of its own.

The thread cannot use the transport, which training may be using. So each rank leaves a receipt beside its files,
and rank 0 makes the manifest from the receipts as soon as it sees them all, whatever the caller is doing by then.
Rank 0 has the folder's lock until the checkpoint is complete, or no rank writes to it any more.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from stagewise.checkpoint import folders, manifest, rotation, shards
from stagewise.checkpoint.manifest import Sections
from stagewise.errors import ConfigError, listing
from stagewise.utils.locks import Lock

_POLL = 0.1
_WATCH = 3600.0
"""Seconds for which rank 0 looks out for the others' receipts unasked. A rank that died leaves none."""


@contextlib.contextmanager
def saving_to(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot save to {path}: {error}. Give a folder that all ranks can write to, with room for the new "
            "files beside the old ones."
        ) from None


class Turn(NamedTuple):
    """Rank 0's turn at the folder, and what it needs to remove older checkpoints."""

    lock: Lock
    mark: rotation.Mark
    keep: int | None


class Writing:
    def __init__(self, folder: Path, rank: int, ranks: int, turn: Turn | None) -> None:
        self._folder, self._rank, self._ranks, self._turn = folder, rank, ranks, turn
        self._written, self._asked = threading.Event(), threading.Event()
        self._error: Exception | None = None
        self._committed = False
        self._files = 0

    def start(self, state: Sections, tensors: dict[str, Tensor]) -> None:
        """`tensors` is emptied once they are written."""
        self._thread = threading.Thread(target=self._run, args=(state, tensors), name="saving", daemon=True)
        self._thread.start()

    def wait(self, progress: Callable[[], None]) -> None:
        """Until this rank's files are written. `progress` is called for as long as more of them appear."""
        seen = self._files
        while not self._written.wait(_POLL):
            if seen != (seen := self._files):
                progress()
        self._asked.set()
        self._thread.join()
        if self._error:
            with saving_to(self._folder.parent):
                raise self._error

    def finish(self) -> None:
        """Once all ranks have written."""
        if self._rank or self._committed:
            return
        with saving_to(self._folder.parent):
            if unseen := self._unseen():
                raise ConfigError(
                    f"Rank 0 does not see what rank {listing(unseen)} wrote to {self._folder}. "
                    "Save to a folder that all hosts share, and that no other job saves to."
                )
            self._commit()

    def abandon(self) -> None:
        """Once no rank writes any more."""
        if self._rank == 0:
            with contextlib.suppress(OSError):  # the next save tries again
                folders.discard(self._folder)

    def release(self) -> None:
        """Let other jobs save to the folder."""
        if self._turn:
            self._turn.lock.release()

    def _run(self, state: Sections, tensors: dict[str, Tensor]) -> None:
        try:
            part = {"state": state, "tensors": shards.write(self._folder, self._rank, tensors, self._count)}
            tensors.clear()
            receipt = self._folder / folders.receipt(self._rank)
            folders.publish(receipt.with_suffix(".draft"), receipt.name, json.dumps(part).encode())
            self._written.set()
            if self._rank == 0 and self._all_arrive():
                self._commit()
        except Exception as error:
            self._error = error
        finally:
            self._written.set()

    def _count(self) -> None:
        self._files += 1

    def _all_arrive(self) -> bool:
        deadline = time.monotonic() + _WATCH
        while self._unseen():
            if self._asked.wait(_POLL) or time.monotonic() > deadline:
                return False
        return True

    def _unseen(self) -> list[int]:
        names = set(os.listdir(self._folder))
        return [rank for rank in range(self._ranks) if folders.receipt(rank) not in names]

    def _commit(self) -> None:
        receipts = (self._folder / folders.receipt(rank) for rank in range(self._ranks))
        folders.commit(self._folder, manifest.joined(json.loads(file.read_bytes()) for file in receipts))
        self._committed = True
        assert self._turn is not None
        path = self._folder.parent
        with self._turn.lock:
            for folder in rotation.superseded(path, self._turn.mark, self._turn.keep):
                folders.remove(path, folder)
