"""Keep jobs that use one folder out of each other's way.

The locks are `flock`s, which the kernel gives up when their holder dies, so none is ever stale. They are taken on
files, since network file systems keep a lock on a folder within one host. A lock's file is removed with the lock.
"""

import contextlib
import fcntl
import io
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from stagewise.errors import ConfigError

_POLL = 0.02
_GRACE = 2.0
"""Seconds for which a run waits for another to end, as one that has just been killed takes a moment."""

_streams = weakref.WeakSet[io.FileIO]()


def _close_inherited() -> None:
    """A fork, such as a data loader's worker, would keep a lock alive after its holder has been killed."""
    for stream in list(_streams):
        stream.close()


os.register_at_fork(after_in_child=_close_inherited)


class Lock:
    """A lock on a file, which is taken at once or raises `BlockingIOError`.

    If another process removes or replaces the file meanwhile, it raises `FileNotFoundError`.
    """

    def __init__(self, file: Path, mode: str, temporary: bool = False) -> None:
        """With the mode "r", the lock is shared with other readers. A `temporary` file is removed on release."""
        self._file, self._temporary = file, temporary
        self._stream = io.FileIO(file, mode)
        _streams.add(self._stream)
        try:
            self.effective = _flock(self._stream, fcntl.LOCK_SH if mode == "r" else fcntl.LOCK_EX)
            """False on a file system without locks."""
            if not os.path.samestat(os.fstat(self._stream.fileno()), file.stat()):
                raise FileNotFoundError(f"{file} has been replaced")
        except BaseException:
            self._stream.close()
            raise

    def release(self) -> None:
        if self._temporary and not self._stream.closed:
            with contextlib.suppress(OSError):  # the next holder removes it
                self._file.unlink()
        self._stream.close()

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def for_save(folder: Path, seconds: float, progress: Callable[[], None] = lambda: None) -> Lock:
    """Wait until no other job saves to `folder`. `progress` is called meanwhile."""
    if lock := _acquire(folder / ".stagewise-save.lock", seconds, progress):
        return lock
    raise ConfigError(
        f"Nothing was saved: another job has been saving to {folder} for over {seconds:g} seconds. "
        "Give each job a folder of its own."
    )


def for_run(folder: Path) -> Lock:
    """Claim `folder` for a whole run of training, which would resume from whatever another run saved there."""
    if lock := _acquire(folder / ".stagewise-run.lock", _GRACE, lambda: None):
        return lock
    raise ConfigError(f"Another run is using {folder}. Wait for it to end, or give this one another folder.")


def _acquire(file: Path, seconds: float, progress: Callable[[], None]) -> Lock | None:
    deadline = time.monotonic() + seconds
    while True:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            return Lock(file, "a", temporary=True)
        except (BlockingIOError, FileNotFoundError):
            if time.monotonic() > deadline:
                return None
        progress()
        time.sleep(_POLL)


def _flock(stream: io.FileIO, kind: int) -> bool:
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
