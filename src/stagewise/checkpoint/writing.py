"""Write one rank's share of a checkpoint on a background thread.

The thread cannot use the transport, which training may be using. So each rank leaves a receipt, a file that lists what
it has written. Rank 0 makes the manifest from the receipts as soon as it sees them all, whatever the caller is doing.

    rank 0    lock | shards | receipt | wait for receipts | manifest | remove old checkpoints | unlock
    rank 1         | shards ......... | receipt |

Ranks are global ranks here. If the save fails, rank 0 holds the folder's lock until no rank writes any more.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from stagewise.checkpoint import folders, manifest, rotation, shards
from stagewise.checkpoint.manifest import Sections
from stagewise.errors import ConfigError, listing
from stagewise.utils.locks import Lock
from stagewise.values.regions import Region

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_RECEIPT_SECONDS = 3600.0
"""How long rank 0's thread waits for the other ranks' receipts. The wait is limited, since a dead rank leaves none."""


@contextlib.contextmanager
def saving_to(path: Path) -> Iterator[None]:
    """Turn a failure to write into a `ConfigError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot save to {path}: {error}. Give a folder that all ranks can write to, with room for the new "
            "files beside the old ones."
        ) from None


class CheckpointWriter:
    """One rank's write of one checkpoint.

    Only rank 0 has the `lock` on the folder of checkpoints. `mark` and `keep` decide which older ones it removes.
    Every rank calls `start`, `wait` and `finish`, or `abandon` after a failure, and finally `release`.
    """

    def __init__(
        self, folder: Path, rank: int, ranks: int, lock: Lock | None, mark: rotation.Mark, keep: int | None
    ) -> None:
        self._folder, self._rank, self._ranks = folder, rank, ranks
        self._lock, self._mark, self._keep = lock, mark, keep
        self._awaited = threading.Event()  # The caller is in `wait`, so the thread stops waiting for receipts.
        self._error: Exception | None = None
        self._committed = False
        self._progressed = threading.Event()  # The thread has written a shard since `wait` last looked.

    def start(self, state: Sections, tensors: dict[str, Tensor], regions: dict[str, Region]) -> None:
        """Start the thread. It empties `tensors` once they are written, to free their memory."""
        self._thread = threading.Thread(target=self._run, args=(state, tensors, regions), name="saving", daemon=True)
        self._thread.start()

    def wait(self, progress: Callable[[], None]) -> None:
        """Wait until this rank's files are written, or raise the failure. Call `progress` whenever a shard appears."""
        self._awaited.set()
        while self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)
            if self._progressed.is_set():
                self._progressed.clear()
                progress()
        if self._error:
            with saving_to(self._folder.parent):
                raise self._error

    def finish(self) -> None:
        """Complete the checkpoint on rank 0, if the thread has not. Call this once `wait` has returned on all ranks."""
        if self._rank != 0 or self._committed:
            return
        with saving_to(self._folder.parent):
            if unseen := self._ranks_without_receipt():
                raise ConfigError(
                    f"Rank 0 does not see what rank {listing(unseen)} wrote to {self._folder}. "
                    "Save to a folder that all hosts share, and that no other job saves to."
                )
            self._commit()

    def abandon(self) -> None:
        """Remove the unfinished checkpoint on rank 0. Call this once no rank writes any more."""
        if self._rank == 0:
            try:
                folders.discard(self._folder)
            except OSError as error:
                logger.info("Leaving the failed checkpoint %s for the next save to remove: %s", self._folder, error)

    def release(self) -> None:
        """Let other jobs save to the folder."""
        if self._lock:
            self._lock.release()

    def _run(self, state: Sections, tensors: dict[str, Tensor], regions: dict[str, Region]) -> None:
        try:
            table = shards.write(self._folder, self._rank, tensors, regions, self._progressed.set)
            content = {"state": state, "tensors": table}
            tensors.clear()
            receipt = self._folder / folders.receipt_name(self._rank)
            folders.publish(receipt.with_suffix(".draft"), receipt.name, json.dumps(content).encode())
            if self._rank == 0 and self._await_receipts():
                self._commit()
        except Exception as error:
            self._error = error

    def _await_receipts(self) -> bool:
        """Return whether all receipts arrive before `wait` is called or time runs out. If not, `finish` commits."""
        deadline = time.monotonic() + _RECEIPT_SECONDS
        while self._ranks_without_receipt():
            if self._awaited.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                return False
        return True

    def _ranks_without_receipt(self) -> list[int]:
        names = set(os.listdir(self._folder))
        return [rank for rank in range(self._ranks) if folders.receipt_name(rank) not in names]

    def _commit(self) -> None:
        """Write the manifest, remove the checkpoints that this one supersedes, and release the lock."""
        receipts = (self._folder / folders.receipt_name(rank) for rank in range(self._ranks))
        folders.commit(self._folder, manifest.from_receipts(json.loads(file.read_bytes()) for file in receipts))
        self._committed = True
        assert self._lock is not None
        with self._lock:
            for folder in rotation.superseded(self._folder.parent, self._mark, self._keep):
                logger.info("Removing the checkpoint %s, which %s supersedes.", folder, self._folder.name)
                folders.remove(self._folder.parent, folder)
