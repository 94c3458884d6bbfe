"""Find, create and remove the checkpoint folders at a path. A rename makes each appear or disappear atomically.

    path/save-000007/stagewise.json          complete, since it has a manifest
    path/save-000008/stagewise.unfinished    being written or removed, or left by a kill

No file of a complete checkpoint is ever written to. To protect the user's files, a file is removed only if it has a
name that saving gives, and its folder has one of the two files above. A reader holds a shared lock on the manifest, and
a checkpoint is not removed while it has readers.
"""

import contextlib
import errno
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from stagewise.errors import ConfigError
from stagewise.utils.locks import Lock

logger = logging.getLogger(__name__)

MANIFEST, UNFINISHED = "stagewise.json", "stagewise.unfinished"
SHARD = re.compile(r"stagewise-\d+-\d+\.safetensors")
_RECEIPT = re.compile(r"stagewise-\d+\.(receipt|draft)")
_NUMBERED = re.compile(r"save-(\d{6,})")
_ABANDONED_SECONDS = 3600.0
"""On a file system without locks, an unfinished checkpoint counts as abandoned once it is unchanged for this long."""


def receipt_name(rank: int) -> str:
    """Return the name of the file in which a rank reports that it has written its shards."""
    return f"stagewise-{rank}.receipt"


def absolute(path: str | os.PathLike[str]) -> Path:
    """Check a user's path and make it absolute, since the workers' current folder may differ from the caller's."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"{path!r} is not a path. Give the name of a folder.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def complete(path: Path) -> list[Path]:
    """Return the complete checkpoints at `path`, oldest first. `path` may itself be a checkpoint."""
    try:
        while True:
            numbered = _numbered(path)
            checkpoints = [folder for folder in (path, *numbered.values()) if (folder / MANIFEST).is_file()]
            # If the listing has changed and none was complete, another job has just replaced them all. Look again.
            if checkpoints or _numbered(path) == numbered:
                return checkpoints
    except OSError as error:
        raise ConfigError(f"Cannot look into {path}: {error}. Give a folder that can be read.") from None


def latest(path: Path) -> Path:
    """Return the latest complete checkpoint at `path`, which may also name a checkpoint or its manifest."""
    checkpoints = complete(path.parent if path.name == MANIFEST else path)
    if not checkpoints:
        raise ConfigError(f"There is no checkpoint at {path}. Give the path that save was given.")
    return checkpoints[-1]


@contextlib.contextmanager
def reading_latest(path: Path) -> Iterator[Path]:
    """Yield the latest checkpoint at `path`, and keep other jobs from removing it meanwhile."""
    while True:
        folder = latest(path)
        try:
            lock = Lock(folder / MANIFEST, "r")
            break
        except (BlockingIOError, FileNotFoundError):  # The checkpoint is being removed, so there is a newer one.
            time.sleep(0.01)
        except OSError as error:
            raise damaged(folder, f"{MANIFEST} cannot be read: {error}") from None
    with lock:
        yield folder


def damaged(folder: Path, fault: str) -> ConfigError:
    """Return the error for a checkpoint that cannot be read. It names an older checkpoint if there is one."""
    if not os.path.lexists(folder / MANIFEST):  # This can happen on a file system without locks.
        return ConfigError(f"The checkpoint {folder} was removed while it was being read. Load {folder.parent} again.")
    older = [saved for saved in complete(folder.parent) if _NUMBERED.fullmatch(saved.name) and saved < folder]
    remedy = f"Copy it again, or remove it to go on from {older[-1]}." if older else "Copy it again, or load another."
    return ConfigError(f"The checkpoint {folder} is damaged: {fault}. {remedy}")


def begin(path: Path, alone: bool) -> Path:
    """Create and return an unfinished checkpoint. `alone` says that a lock keeps other jobs from saving to `path`."""
    # A killed job's other ranks may still be writing, so the number of its unfinished checkpoint is not used again.
    number = max(_numbered(path), default=0)
    clear_unfinished(path, alone)
    while True:
        number += 1
        folder = path / f"save-{number:06}"
        with contextlib.suppress(FileExistsError):  # Another job has taken this number.
            folder.mkdir()
            break
    (folder / UNFINISHED).touch()
    return folder


def write(file: Path, data: bytes) -> None:
    """Write a file and flush it to disk."""
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def publish(draft: Path, name: str, data: bytes) -> None:
    """Write `data` to `draft`, and rename that to `name` once the folder's other entries have reached the disk."""
    write(draft, data)
    _sync(draft.parent)
    draft.replace(draft.with_name(name))


def commit(folder: Path, manifest: bytes) -> None:
    """Complete an unfinished checkpoint by turning its marker file into the manifest."""
    _unlink(folder, _RECEIPT)
    publish(folder / UNFINISHED, MANIFEST, manifest)
    _sync(folder)
    _sync(folder.parent)


def remove(path: Path, folder: Path) -> None:
    """Remove the complete checkpoint `folder` from `path`, unless it is a link, is being read, or is read-only."""
    if folder != path and folder.is_symlink():
        return
    try:
        with Lock(folder / MANIFEST, "r+"):
            (folder / MANIFEST).replace(folder / UNFINISHED)
        discard(folder, remove_folder=folder != path)
    except (BlockingIOError, FileNotFoundError, PermissionError) as error:
        logger.info("Not removing the checkpoint %s, which is in use, gone or read-only: %s", folder, error)


def clear_unfinished(path: Path, alone: bool) -> None:
    """Remove the unfinished checkpoints that killed jobs have left at `path`.

    Unless this job is `alone`, recent ones stay, since another job may still be writing them.
    """
    for folder in (path, *_numbered(path).values()):
        if folder != path and folder.is_symlink():
            continue
        with contextlib.suppress(FileNotFoundError):  # Another job has removed the folder first.
            if alone or time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                discard(folder, remove_folder=folder != path)


def discard(folder: Path, remove_folder: bool = True) -> None:
    """Remove a checkpoint's files if it is unfinished. With `remove_folder`, also remove the folder if it is empty."""
    if (folder / UNFINISHED).is_file():
        _unlink(folder, SHARD)
        _unlink(folder, _RECEIPT)
        (folder / UNFINISHED).unlink()
    if remove_folder:
        with contextlib.suppress(OSError):  # The checkpoint is complete, or the folder has the user's files.
            folder.rmdir()


def _numbered(path: Path) -> dict[int, Path]:
    """Return the `save-NNNNNN` entries of `path` by their numbers, in ascending order."""
    if not path.is_dir():
        return {}
    matches = filter(None, map(_NUMBERED.fullmatch, os.listdir(path)))
    return dict(sorted((int(match[1]), path / match[0]) for match in matches))


def _unlink(folder: Path, pattern: re.Pattern[str]) -> None:
    for name in filter(pattern.fullmatch, os.listdir(folder)):
        (folder / name).unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Flush a folder's entries to disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        logger.debug("The file system cannot sync the folder %s, as is usual on a network: %s", folder, error)
    finally:
        os.close(descriptor)
