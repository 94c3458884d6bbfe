"""Decide which checkpoints a save may remove: only those that it supersedes.

A pipeline's saves form a branch, and a load begins a new branch from the loaded checkpoint. A checkpoint's lineage
says how many saves of each branch led to it. A save supersedes only its own ancestors:

    a1 - a2 - a3        b2 has the lineage {a: 2, b: 2}, so it may remove a1, a2 and b1.
          \\             It leaves a3, which may belong to a job that is still running, and x1.
           b1 - b2
    x1
"""

import functools
import logging
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stagewise.checkpoint import folders
from stagewise.checkpoint.manifest import Checkpoint
from stagewise.errors import ConfigError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mark:
    """A checkpoint's place among the saves. It is stored as the section "rotation", so its fields are the format's."""

    branch: str
    """The name of the branch on which the checkpoint was saved."""
    lineage: dict[str, int]
    """For each branch, how many of its saves led to the checkpoint, counting the checkpoint itself."""
    permanent: bool
    """Whether the checkpoint was saved with `keep=None`."""
    nonfinite: list[str]
    """The names of the model's tensors that have NaN or infinite values."""

    def follows(self, earlier: "Mark") -> bool:
        """Return whether `earlier` marks this checkpoint or one of its ancestors."""
        return self.lineage.get(earlier.branch, 0) >= earlier.lineage[earlier.branch]


class Branch:
    """The saves of one pipeline since it was made, or since it loaded the checkpoint `parent`."""

    def __init__(self, parent: Checkpoint | None = None) -> None:
        self._name = uuid.uuid4().hex[:16]
        self._lineage: dict[str, int] = (parent and parent.read("rotation", "lineage")) or {}

    def next_mark(self, permanent: bool, nonfinite: Iterable[str]) -> Mark:
        """Count one more save on this branch, and return its mark."""
        name = f"{self._name}-{os.getpid()}"  # A forked process inherits `_name`, but is another job.
        self._lineage[name] = self._lineage.get(name, 0) + 1
        return Mark(name, dict(self._lineage), permanent, sorted(nonfinite))


def superseded(path: Path, new: Mark, keep: int | None) -> list[Path]:
    """Return the checkpoints at `path` that may be removed now that `new` has been saved, oldest first.

    These are the ancestors of `new` beyond the latest `keep`, a count that includes `new`. Permanent checkpoints stay.
    So does an ancestor, for as long as each newer one has NaN or infinite values in a tensor where it has none.
    """
    if keep is None:
        return []
    kept: list[Mark] = []
    surplus = []
    for folder in reversed(folders.complete(path)):
        mark = mark_of(folder)
        if mark is None or mark.permanent or not new.follows(mark):
            continue
        if len(kept) >= keep and any(set(newer.nonfinite) <= set(mark.nonfinite) for newer in kept):
            surplus.append(folder)
        else:
            kept.append(mark)
    return surplus[::-1]


def displaced(path: Path, new: Mark) -> Path | None:
    """Return the latest checkpoint at `path`, unless there is none or it is known to be an ancestor of `new`."""
    checkpoints = folders.complete(path)
    if not checkpoints:
        return None
    mark = mark_of(checkpoints[-1])
    if mark is not None and new.follows(mark):
        return None
    return checkpoints[-1]


def mark_of(folder: Path) -> Mark | None:
    """Return a checkpoint's mark, or None if it has none that this version knows, is damaged or has been removed."""
    try:
        status = (folder / folders.MANIFEST).stat()
        return _read_mark(folder, (status.st_ino, status.st_mtime_ns, status.st_size))
    except (OSError, TypeError, ConfigError) as error:
        logger.info("Cannot tell which run saved the checkpoint %s, so it stays: %s", folder, error)
        return None


@functools.lru_cache(4096)  # Otherwise, each save would parse the manifests of all permanent checkpoints again.
def _read_mark(folder: Path, version: tuple[int, ...]) -> Mark | None:
    """Read a checkpoint's mark. `version` identifies the manifest file, and serves only as part of the cache's key."""
    entries = Checkpoint(folder).section("rotation")
    return Mark(**entries) if entries else None
