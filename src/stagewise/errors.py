"""The errors that Stagewise raises."""

import difflib
from collections.abc import Iterable
from typing import Any


class PipelineError(Exception):
    """The base of every error that Stagewise raises."""


class ConfigError(PipelineError, ValueError):
    """An argument is wrong, or asks for something that cannot be done exactly."""


class RankError(PipelineError):
    """Something failed on a rank. `rank` is that process's number in the whole job."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, str(self))


class RankLost(RankError):
    """A rank died, stopped or fell out of step, so the pipeline cannot go on."""


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is none of `known`, and offer the nearest."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.4)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {what} {name!r}.{guess} Choose from: {listing(names, 20)}."


def listing(items: Iterable[object], limit: int = 12) -> str:
    """The items with commas between, cut short where there are many."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more
