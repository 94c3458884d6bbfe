"""The errors that Stagewise raises."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class PipelineError(Exception):
    """The base class of every error that Stagewise raises."""


class ConfigError(PipelineError, ValueError):
    """An argument is wrong, or asks for something that cannot be done exactly. It is also a `ValueError`.

    Nothing has changed, and the message gives a remedy.
    """


class RankError(PipelineError):
    """Something failed on a rank. Every process gets the error.

    After an exception in a forward or backward, the step has been undone, and the pipeline can go on. If the rank has
    died, is stuck or has fallen out of step, the pipeline has ended, and later calls say so at once.

    Args:
        rank: The number, in the whole job, of the process that failed. The error has it as `.rank`.
        message: What the rank was doing, with the original traceback if there is one.
    """

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, str(self))


class RankLost(RankError):
    """A rank has died, stopped or fallen out of step, so the pipeline has ended. The arguments are `RankError`'s."""


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Return a message that says `name` is not a known `what`, suggests the nearest of `known`, and lists them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.4)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Unknown {what} {name!r}.{guess} Choose from: {listing(names, 20)}."


def refuse_faults(heading: str, faults: Mapping[str, Sequence[str]], limit: int = 12) -> None:
    """Raise a `ConfigError` if any kind of fault has culprits. Below the heading, each such kind gets a line."""
    if lines := [f"{fault}: {listing(culprits, limit)}" for fault, culprits in faults.items() if culprits]:
        raise ConfigError("\n  ".join([heading, *lines]))


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join the items with commas for a message. Those beyond `limit` are only counted."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more
