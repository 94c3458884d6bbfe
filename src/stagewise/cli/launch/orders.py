"""The launcher's instructions to one host.

They travel as JSON on standard input, where no shell alters them and no other user sees them.
"""

from typing import NamedTuple

GRACE = 30.0
"""The seconds between SIGTERM and SIGKILL, in which a script may save its work."""


class Orders(NamedTuple):
    """Says what a host is to run, and how its torchrun finds the other hosts."""

    program: list[str]
    """The command up to and including the script's name."""
    arguments: list[str]
    local_rank: bool
    """Whether `--local_rank=N` goes between the program and its arguments."""
    hosts: list[str]
    node: int
    """This host's index in `hosts`."""
    processes: int
    """How many processes this host runs."""
    master: str | None
    """The address of the first host. None keeps the job on loopback."""
    port: int | None
    logs: str | None
    """The folder to which the processes' output is redirected, if any."""
    patience: float | None
    """The seconds for which the launcher may send no heartbeat. It is None if the host is not reached by ssh."""
