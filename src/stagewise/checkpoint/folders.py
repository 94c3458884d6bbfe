"""The checkpoints at a path, and the renames that make one appear and disappear whole.

    path/save-000007/stagewise.json          complete, since it has a manifest
    path/save-000008/stagewise.unfinished    being written or removed, or left by a kill

No file of a complete checkpoint is ever written to. Files are removed only from a folder that has one of those
two, and only if they bear the names that saving gives. A reader has a shared lock on the manifest, and a checkpoint
is not removed while it has readers.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from stagewise.errors import ConfigError
from stagewise.utils.locks import Lock

MANIFEST, UNFINISHED = "stagewise.json", "stagewise.unfinished"
SHARD = re.compile(r"stagewise-\d+-\d+\.safetensors")
_RECEIPT = re.compile(r"stagewise-\d+\.(receipt|draft)")
_NUMBERED = re.compile(r"save-(\d{6,})")
_ABANDONED = 3600.0
"""Without locks, the seconds for which an unfinished checkpoint must lie unchanged to count as left by a kill."""


def shard(rank: int, number: int) -> str:
    return f"stagewise-{rank}-{number}.safetensors"


def receipt(rank: int) -> str:
    return f"stagewise-{rank}.receipt"


def absolute(path: str | os.PathLike[str]) -> Path:
    """For workers, whose working folder may not be the caller's any more."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"{path!r} is not a path. Give the name of a folder.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def complete(path: Path) -> list[Path]:
    """The checkpoints at `path`, oldest first. It may be one itself."""
    try:
        while True:
            numbered = _numbered(path)
            found = [folder for folder in (path, *numbered.values()) if (folder / MANIFEST).is_file()]
            if found or _numbered(path) == numbered:  # or another job has just replaced them all
                return found
    except OSError as error:
        raise ConfigError(f"Cannot look into {path}: {error}. Give a folder that can be read.") from None


def latest(path: Path) -> Path:
    if not (found := complete(path.parent if path.name == MANIFEST else path)):
        raise ConfigError(f"There is no checkpoint at {path}. Give the path that save was given.")
    return found[-1]


@contextlib.contextmanager
def reading_latest(path: Path) -> Iterator[Path]:
    """Find the latest checkpoint at `path`, and keep other jobs from removing it."""
    while True:
        folder = latest(path)
        try:
            lock = Lock(folder / MANIFEST, "r")
            break
        except (BlockingIOError, FileNotFoundError):  # it is being removed, so there is a newer one
            time.sleep(0.01)
        except OSError as error:
            raise damaged(folder, f"{MANIFEST} cannot be read: {error}") from None
    with lock:
        yield folder


def damaged(folder: Path, fault: str) -> ConfigError:
    if not os.path.lexists(folder / MANIFEST):  # as happens on a file system without locks
        return ConfigError(f"The checkpoint {folder} was removed while it was being read. Load {folder.parent} again.")
    older = [other for other in complete(folder.parent) if _NUMBERED.fullmatch(other.name) and other < folder]
    remedy = f"Copy it again, or remove it to go on from {older[-1]}." if older else "Copy it again, or load another."
    return ConfigError(f"The checkpoint {folder} is damaged: {fault}. {remedy}")


def begin(path: Path, alone: bool) -> Path:
    """Make a new, unfinished checkpoint. `alone` says that a lock keeps other jobs from saving to `path`."""
    # A killed job's other ranks may still be writing, so the number of its unfinished checkpoint is not used again.
    number = max(_numbered(path), default=0)
    clear_unfinished(path, alone)
    while True:
        number += 1
        folder = path / f"save-{number:06}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    (folder / UNFINISHED).touch()
    return folder


def write(file: Path, data: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def publish(draft: Path, name: str, data: bytes) -> None:
    """Make a file appear whole, and not before the others in its folder have reached the disk."""
    write(draft, data)
    _sync(draft.parent)
    draft.replace(draft.with_name(name))


def commit(folder: Path, manifest: bytes) -> None:
    _unlink(folder, _RECEIPT)
    publish(folder / UNFINISHED, MANIFEST, manifest)
    for changed in (folder, folder.parent):
        _sync(changed)


def remove(path: Path, folder: Path) -> None:
    """Remove a complete checkpoint at `path`, unless it is a link, is being read, or may not be changed."""
    if folder != path and folder.is_symlink():
        return
    with contextlib.suppress(BlockingIOError, FileNotFoundError, PermissionError):
        with Lock(folder / MANIFEST, "r+"):
            (folder / MANIFEST).replace(folder / UNFINISHED)
        discard(folder, itself=folder != path)


def clear_unfinished(path: Path, alone: bool) -> None:
    """Remove what killed jobs have left. Unless this job is `alone`, a recent one may be another's save."""
    for folder in (path, *_numbered(path).values()):
        if folder != path and folder.is_symlink():
            continue
        with contextlib.suppress(FileNotFoundError):
            if alone or time.time() - folder.stat().st_mtime > _ABANDONED:
                discard(folder, itself=folder != path)


def discard(folder: Path, itself: bool = True) -> None:
    """Remove a checkpoint if it is unfinished."""
    if (folder / UNFINISHED).is_file():
        _unlink(folder, SHARD)
        _unlink(folder, _RECEIPT)
        (folder / UNFINISHED).unlink()
    if itself:
        with contextlib.suppress(OSError):  # it is complete, or has files of the user's
            folder.rmdir()


def _numbered(path: Path) -> dict[int, Path]:
    matches = filter(None, map(_NUMBERED.fullmatch, os.listdir(path) if path.is_dir() else ()))
    return dict(sorted((int(match[1]), path / match[0]) for match in matches))


def _unlink(folder: Path, names: re.Pattern[str]) -> None:
    for name in filter(names.fullmatch, os.listdir(folder)):
        (folder / name).unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
