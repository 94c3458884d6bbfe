"""File locks that keep jobs which use the same folder out of each other's way.

The locks are `flock`s, which the kernel gives up when their holder dies, so none is ever stale. They are taken on
files, because a network file system does not show a lock on a folder to other hosts.
"""

import contextlib
import fcntl
import io
import logging
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from stagewise.errors import ConfigError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2.0
"""How long a run waits for another to end. A run that has just been killed takes a moment to release its lock."""

_streams = weakref.WeakSet[io.FileIO]()


def _close_inherited() -> None:
    """Close the lock files in a forked child, such as a data loader's worker.

    The child would otherwise keep a lock alive after its holder has been killed.
    """
    for stream in list(_streams):
        stream.close()


os.register_at_fork(after_in_child=_close_inherited)


class Lock(contextlib.AbstractContextManager["Lock"]):
    """A lock on a file. The constructor takes the lock without waiting, and `release` or leaving `with` gives it up.

    The constructor raises `BlockingIOError` if another process holds the lock, and `FileNotFoundError` if another
    process has just removed or replaced the file.
    """

    def __init__(self, file: Path, mode: str, temporary: bool = False) -> None:
        """Open `file` in `mode` and lock it. Mode "r" takes a shared lock. A `temporary` file is removed on release."""
        self._file, self._temporary = file, temporary
        self._stream = io.FileIO(file, mode)
        _streams.add(self._stream)
        try:
            self.effective = _flock(self._stream, fcntl.LOCK_SH if mode == "r" else fcntl.LOCK_EX)
            """Whether the lock keeps others out. This is False on a file system without locks."""
            if not os.path.samestat(os.fstat(self._stream.fileno()), file.stat()):
                raise FileNotFoundError(f"{file} has been replaced")
        except BaseException:
            self._stream.close()
            raise

    def release(self) -> None:
        if self._temporary and not self._stream.closed:
            try:
                self._file.unlink()
            except OSError as error:
                logger.debug("Leaving %s for its next holder to remove: %s", self._file, error)
        self._stream.close()

    def __exit__(self, *_: object) -> None:
        self.release()


def for_save(folder: Path, seconds: float, progress: Callable[[], None] = lambda: None) -> Lock:
    """Lock `folder` for one save. Wait up to `seconds` for another job's save, and call `progress` meanwhile."""
    return _acquire(
        folder / ".stagewise-save.lock",
        seconds,
        progress,
        refusal=f"Nothing was saved: another job has been saving to {folder} for over {seconds:g} seconds. "
        "Give each job a folder of its own.",
    )


def for_run(folder: Path) -> Lock:
    """Lock `folder` for a whole training run, so that the run never resumes from what another run saves there."""
    return _acquire(
        folder / ".stagewise-run.lock",
        _GRACE_SECONDS,
        lambda: None,
        refusal=f"Another run is using {folder}. Wait for it to end, or give this one another folder.",
    )


def _acquire(file: Path, seconds: float, progress: Callable[[], None], refusal: str) -> Lock:
    """Lock a temporary file, trying for `seconds`. After that, raise `ConfigError` with the message `refusal`."""
    deadline = time.monotonic() + seconds
    while True:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            return Lock(file, "a", temporary=True)
        except (BlockingIOError, FileNotFoundError):
            if time.monotonic() > deadline:
                raise ConfigError(refusal) from None
        progress()
        time.sleep(_POLL_SECONDS)


def _flock(stream: io.FileIO, kind: int) -> bool:
    """Lock an open file without waiting. Return False if its file system has no locks."""
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError as error:
        logger.info("Going on without a lock on %s, which its file system refuses: %s", stream.name, error)
        return False
    return True
