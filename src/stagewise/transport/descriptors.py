"""Say so when a process runs out of file descriptors, which otherwise shows as one obscure error or another."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

from stagewise.errors import RankLost

# The last is for descriptors that have been sent and not yet received, which count against the same limit.
_CODES = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)
_FOR_SERVERS = 24  # their listeners and event loops


def is_shortage(error: BaseException | None) -> bool:
    """Return whether a lack of descriptors caused the error. Torch's native code gives only the system's words."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _CODES:
            return True
        if isinstance(error, RuntimeError) and os.strerror(errno.EMFILE).lower() in str(error).lower():
            return True
        error = error.__cause__
    return False


def shortage(rank: int | None) -> RankLost:
    """Return the error for a rank, or with None for the process that starts the workers."""
    who = "The script's process" if rank is None else f"Rank {rank}"
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return RankLost(
        rank or 0,
        f"{who} has run out of file descriptors (Too many open files): the limit is {limit}. A process needs up to "
        "20 for each worker. Raise the limit with `ulimit -n` before the script starts, or use fewer workers.",
    )


def require(rank: int, workers: int) -> None:
    """Raise `shortage` unless there are enough descriptors for a store, or for gloo, among so many workers.

    Those open theirs in native threads, which would abort the process or drop connections without a word.
    """
    with explained(rank), contextlib.ExitStack() as opened:
        for _ in range(_FOR_SERVERS + 2 * workers):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


@contextlib.contextmanager
def explained(rank: int | None) -> Iterator[None]:
    """Raise `shortage` in place of an error that has that cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if is_shortage(error):
            raise shortage(rank) from error
        raise
