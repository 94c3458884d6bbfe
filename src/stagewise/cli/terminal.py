"""Print to the terminal. File names, data and generated text are shown literally, never as markup or control codes."""

import contextlib
import logging
import os
import re
import sys
from typing import Any, TextIO

logger = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def in_job() -> bool:
    """Return whether a launcher such as torchrun started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first() -> bool:
    """Return whether this is the process that prints and writes the files: process 0 of a job, or the only one."""
    return not in_job() or os.environ["RANK"] == "0"


def plain(text: object, stream: TextIO) -> str:
    """Return `text` with escapes in place of control codes, and of characters that `stream` cannot encode."""
    escaped = _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text).replace("\r\n", "\n"))
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: object, end: str = "\n") -> None:
    """Print to standard output, in the first process only."""
    if is_first():
        _print(text, sys.stdout, end)


def warn(text: object, *_: object) -> None:
    """Print a warning in the first process only. Further arguments are ignored, so it can be `warnings.showwarning`."""
    if is_first():
        complain(f"Warning: {text}")


def complain(text: object) -> None:
    """Print to standard error, in any process."""
    _print(text, sys.stderr, "\n")


def _print(text: object, stream: TextIO, end: str) -> None:
    """Print, and carry on if the reader has gone: Ctrl-C also ends a `tee`, before the run has saved."""
    try:
        print(plain(text, stream), end=end, file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        logger.info("The reader of file descriptor %s has gone, so further output is dropped.", stream.fileno())


def is_watched() -> bool:
    """Return whether this process prints to a terminal that can show progress bars and spinners."""
    return is_first() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def working(task: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context that shows a spinner beside `task`, if the output is a terminal."""
    from rich.console import Console

    return Console().status(task) if is_watched() else contextlib.nullcontext()
