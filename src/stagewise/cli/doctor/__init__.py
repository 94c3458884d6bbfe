"""`stagewise doctor`, which tells whether this machine or job works.

    supervisor (supervisor.py) --starts--> worker (worker.py) --runs--> the checks (machine.py, training.py)

A driver or NCCL can block for ever or crash, and no Python code in that process can recover. So the command's own
process never loads torch. It only prints what its workers report, and ends them. The workers form one job, which runs
all checks. Within a user's job, each process supervises one worker, which takes its place in that job.
"""

from typing import Annotated

import typer

from stagewise.cli.doctor.supervisor import supervise


def command(
    timeout: Annotated[int, typer.Option(min=1, metavar="SECONDS", help="The time for all checks together.")] = 120,
) -> None:
    """Check this machine's or job's devices, transport and gradients, and print a table for a bug report."""
    raise typer.Exit(supervise(timeout))
