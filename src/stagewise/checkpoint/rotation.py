"""Decide which checkpoints a save may remove: only those that it supersedes.

A pipeline's saves form a branch, and a load begins a new branch from the loaded checkpoint. A checkpoint's lineage
says how many saves of each branch led to it. A save supersedes only its own ancestors:

    a1 - a2 - a3        b2 has the lineage {a: 2, b: 2}, so it may remove a1, a2 and b1.
          \\             It leaves a3, which may belong to a job that is still running, and x1.
           b1 - b2
    x1
"""

import functools
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stagewise.checkpoint import folders
from stagewise.checkpoint.manifest import Checkpoint
from stagewise.errors import ConfigError


@dataclass(frozen=True)
class Mark:
    """The section "rotation" of a checkpoint, so its fields are part of the format."""

    branch: str
    lineage: dict[str, int]
    permanent: bool
    """Whether it was saved with `keep=None`."""
    nonfinite: list[str]
    """Which of the model's tensors have NaN or infinite values."""

    def follows(self, other: "Mark") -> bool:
        return self.lineage.get(other.branch, 0) >= other.lineage[other.branch]


class Branch:
    """The saves of one pipeline since it was made, or since it loaded the checkpoint `parent`."""

    def __init__(self, parent: Checkpoint | None = None) -> None:
        self._name = uuid.uuid4().hex[:16]
        self._lineage: dict[str, int] = (parent and parent.read("rotation", "lineage")) or {}

    def next_mark(self, permanent: bool, nonfinite: Iterable[str]) -> Mark:
        name = f"{self._name}-{os.getpid()}"  # a forked process has the same name, but is another job
        self._lineage[name] = self._lineage.get(name, 0) + 1
        return Mark(name, dict(self._lineage), permanent, sorted(nonfinite))


def superseded(path: Path, new: Mark, keep: int | None) -> list[Path]:
    """Return the ancestors of `new` at `path` that are not among its last `keep`.

    One of them stays for as long as each newer one has NaN or infinite values in a tensor where it has none.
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
    """Return the latest checkpoint at `path`, if `new` is not known to come from it."""
    found = folders.complete(path)
    if not found:
        return None
    mark = mark_of(found[-1])
    if mark is not None and new.follows(mark):
        return None
    return found[-1]


def mark_of(folder: Path) -> Mark | None:
    """Return None if the checkpoint has no mark that this version knows, is damaged or has gone."""
    try:
        status = (folder / folders.MANIFEST).stat()
        return _read_mark(folder, (status.st_ino, status.st_mtime_ns, status.st_size))
    except (OSError, TypeError, ConfigError):
        return None


@functools.lru_cache(4096)  # or each save would parse the manifests of all permanent checkpoints again
def _read_mark(folder: Path, version: tuple[int, ...]) -> Mark | None:
    entries = Checkpoint(folder).section("rotation")
    return Mark(**entries) if entries else None
