"""Raise a clear error when a process runs out of file descriptors, which otherwise shows in various obscure ways."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

from stagewise.errors import RankLost

# ETOOMANYREFS concerns descriptors that have been sent and not yet received, which count against the same limit.
_SHORTAGE_CODES = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)
_SERVER_DESCRIPTORS = 24  # for the listeners and event loops of a store or of gloo


def is_shortage(error: BaseException | None) -> bool:
    """Return whether a lack of file descriptors caused the error."""
    while error is not None:
        if isinstance(error, OSError) and (error.errno in _SHORTAGE_CODES or _is_none_free()):
            return True
        # Torch's native code gives no error number, only the system's text.
        if isinstance(error, RuntimeError) and os.strerror(errno.EMFILE).lower() in str(error).lower():
            return True
        error = error.__cause__
    return False


def _is_none_free() -> bool:
    """Return whether no descriptor can be opened now. Some code hides that cause, as `tempfile` does."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in _SHORTAGE_CODES
    return False


def shortage(rank: int | None) -> RankLost:
    """Return the error for a rank that has run out of descriptors. None means the process that starts the workers."""
    who = "The script's process" if rank is None else f"Rank {rank}"
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return RankLost(
        rank or 0,
        f"{who} has run out of file descriptors (Too many open files): the limit is {limit}. A process needs up to "
        "20 for each worker. Raise the limit with `ulimit -n` before the script starts, or use fewer workers.",
    )


def require(rank: int, workers: int) -> None:
    """Raise `shortage` unless enough descriptors are free for a store, or for gloo, among this many workers.

    Both open their descriptors in native threads, which would abort the process or silently drop connections.
    """
    with explained(rank), contextlib.ExitStack() as opened:
        for _ in range(_SERVER_DESCRIPTORS + 2 * workers):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


@contextlib.contextmanager
def explained(rank: int | None) -> Iterator[None]:
    """Replace an error in the block with `shortage`, if a lack of descriptors caused it."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if is_shortage(error):
            raise shortage(rank) from error
        raise
