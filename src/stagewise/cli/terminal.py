"""What the commands print. Names, data and a model's words are always text, never markup or control codes."""

import contextlib
import os
import re
import sys
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def in_job() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_first() -> bool:
    """Whether this process speaks, and writes the files. In a job, the others keep quiet."""
    return not in_job() or os.environ["RANK"] == "0"


def plain(text: object, stream: TextIO) -> str:
    """With escapes for control codes, and for what the stream cannot encode."""
    shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text).replace("\r\n", "\n"))
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(text: object, end: str = "\n") -> None:
    if is_first():
        _print(text, sys.stdout, end)


def warn(text: object, *_: object) -> None:
    """It can stand in for `warnings.showwarning`."""
    if is_first():
        complain(f"Warning: {text}")


def complain(text: object) -> None:
    _print(text, sys.stderr, "\n")


def _print(text: object, stream: TextIO, end: str) -> None:
    """The work outlives its reader: Ctrl-C also ends a `tee`, before the run has saved."""
    try:
        print(plain(text, stream), end=end, file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def is_watched() -> bool:
    """Whether to draw what moves."""
    return is_first() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def working(task: str) -> contextlib.AbstractContextManager[Any]:
    """A spinner, on a terminal."""
    from rich.console import Console

    return Console().status(task) if is_watched() else contextlib.nullcontext()
