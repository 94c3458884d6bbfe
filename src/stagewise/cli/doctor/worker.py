"""A worker's program, which runs all checks together with the job's other workers.

It writes these messages for its supervisor as lines of JSON, to the file descriptor that is its argument:

    {"start": [variables, ...]}        Start a further worker with each of these sets of environment variables.
    {"private": [name, ...]}           These names of the job's users and hosts must not be printed.
    {"check": name, "failure": text}   This worker has failed, and now waits for the others to finish the check.
    {"row": row}                       All workers have finished a check.
"""

import faulthandler
import json
import os
import signal
import sys
from collections.abc import Callable

from stagewise.cli.doctor.report import CHECKS, Row
from stagewise.cli.terminal import in_job


def main(descriptor: int) -> None:
    """Run the checks, and report on each."""

    def tell(**message: object) -> None:
        os.write(descriptor, f"{json.dumps(message)}\n".encode())

    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    # These load torch, which can crash or hang too.
    from stagewise.cli.doctor import job, machine, training

    if not in_job():
        tell(start=job.begin_local_job())
    this_job = job.Job()
    tell(private=this_job.private_names)
    functions: dict[str, Callable[[job.Job], job.Finding]] = machine.CHECKS | training.CHECKS
    can_go_on = True
    for check in CHECKS:
        row = Row(check, "not run")
        if can_go_on:
            row = this_job.attempt(check, functions[check])
            if not row.is_fine:
                tell(check=check, failure=row.note)
            row = this_job.agree(row)
            # A worker without its device cannot join a pipeline, so the others would wait for it in every check.
            can_go_on = row.is_fine or check != "devices"
        if check == CHECKS[-1]:  # After the last row, the supervisor kills this process.
            this_job.leave()
        tell(row=row)
    signal.pause()  # An exit could be mistaken for a crash while another worker has yet to write its last row.


if __name__ == "__main__":
    main(int(sys.argv[1]))
