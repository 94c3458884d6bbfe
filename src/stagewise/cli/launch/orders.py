"""What the launcher tells a host. It travels on standard input, where no shell alters it and no other user sees it."""

from typing import NamedTuple

GRACE = 30.0
"""Seconds between SIGTERM and SIGKILL, in which a script may save its work."""


class Orders(NamedTuple):
    program: list[str]
    """The command up to the script's name."""
    arguments: list[str]
    local_rank: bool
    """Whether `--local_rank=N` goes between the two."""
    hosts: list[str]
    node: int
    """This host's place among them."""
    processes: int
    master: str | None
    """None keeps the job on loopback."""
    port: int | None
    logs: str | None
    patience: float | None
    """Seconds for which the launcher may be silent."""
