"""Start the workers, print their rows as they come, and end them whatever happens."""

import math
import os
import signal
import time

from stagewise.cli.doctor.process import WorkerProcess
from stagewise.cli.doctor.report import CHECKS, HEADING, Result, Row, summary, versions
from stagewise.cli.signals import on_stop_signals
from stagewise.cli.terminal import complain, in_job, is_first, say

_POLL_SECONDS = 0.05
_STACK_SECONDS = 0.3
_KILL_SECONDS = 5
_FAILURE_SECONDS = 15
"""How long the other workers have to finish a check in which one has failed. They may be waiting for that one."""
_HEAD_START_SECONDS = 3
"""A launcher ends a job as soon as one process fails, so the others give process 0 this long to print its report."""
_MOST_OUTPUTS = 8


def supervise(timeout: float) -> int:
    """Run all checks within `timeout` seconds, print the report, and return the command's exit status."""
    supervisor = _Supervisor(timeout)
    with on_stop_signals(supervisor.on_signal):
        try:
            say(f"{versions()}\n\n{HEADING}")
            supervisor.run()
        finally:
            supervisor.end_workers()
    say(f"\n{summary(supervisor.rows)}")
    if all(row.is_fine for row in supervisor.rows):
        return 0
    if supervisor.signal:
        return 128 + supervisor.signal
    if not is_first():
        time.sleep(_HEAD_START_SECONDS)
    return 1


class _Supervisor:
    """Follows this process's workers through the checks. `worker.py` describes their messages."""

    def __init__(self, timeout: float) -> None:
        self.rows: list[Row] = []
        self.signal = 0
        self._timeout = timeout
        self._workers: list[WorkerProcess] = []
        self._private_names: list[str] = []
        self._check_start = time.monotonic()
        self._deadline = self._check_start + timeout + (0 if is_first() else _HEAD_START_SECONDS)
        self._failures: dict[str, tuple[float, str]] = {}
        """For each check in which a worker has failed, the time and the cause of the first failure."""

    def on_signal(self, number: int, _: object) -> None:
        self.signal = number

    def run(self) -> None:
        """Return when every check has its row."""
        self._workers.append(WorkerProcess(int(os.environ["RANK"]) if in_job() else 0, {}))
        while len(self.rows) < len(CHECKS):
            time.sleep(_POLL_SECONDS)
            # The ends are noted first, so that a worker's last messages are never missed.
            ended = [worker for worker in self._workers if worker.ending()]
            self._read_messages()
            if len(self.rows) < len(CHECKS):
                self._stop_if_due(ended)

    def end_workers(self) -> None:
        """Kill the workers. The wait has a limit, since a process that is stuck in a driver may not die."""
        for worker in self._workers:
            worker.kill()
        deadline = time.monotonic() + _KILL_SECONDS
        for worker in self._workers:
            while not worker.ending() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if not worker.ending():
                complain(f"Worker {worker.rank} was killed, but has not ended. It is probably stuck in a driver.")
            worker.close()

    def _read_messages(self) -> None:
        for worker in list(self._workers):
            for message in worker.new_messages():
                for rank, variables in enumerate(message.get("start", []), start=1):
                    self._workers.append(WorkerProcess(rank, variables))
                self._private_names += message.get("private", [])
                if "failure" in message:
                    cause = f"worker {worker.rank}: {message['failure']}"
                    self._failures.setdefault(message["check"], (time.monotonic(), cause))
                if "row" in message and worker is self._workers[0]:
                    self._add(Row(*message["row"]))

    def _add(self, row: Row) -> None:
        now = time.monotonic()
        if row.result not in ("skipped", "not run"):
            row = row._replace(seconds=now - self._check_start)
        self._check_start = now
        self.rows.append(row)
        say(row)

    def _stop_if_due(self, ended: list[WorkerProcess]) -> None:
        """Give up the checks if a worker has died or is stuck, or if a signal has come."""
        now = time.monotonic()
        failed_at, failure = self._failures.get(CHECKS[len(self.rows)], (math.inf, ""))
        if ended:
            self._stop("FAILED", "\n".join(worker.ending() for worker in ended), ended)
        elif failure and (self.signal or now > min(failed_at + _FAILURE_SECONDS, self._deadline)):
            self._stop("FAILED", f"{failure}\nNot all workers finished this check.", [])
        elif self.signal:
            note = f"The command got {signal.Signals(self.signal).name}."
            if in_job() and self.signal == signal.SIGTERM:
                note += " A launcher sends that when another process has failed."
            self._stop("STOPPED", note, [])
        elif now > self._deadline:
            for worker in self._workers:
                worker.ask_for_stack()
            time.sleep(_STACK_SECONDS)
            self._stop(
                "TIMED OUT", f"The {self._timeout} s for all checks are over. --timeout gives more.", self._workers
            )

    def _stop(self, result: Result, note: str, suspects: list[WorkerProcess]) -> None:
        """Give the running check its row, mark the rest as not run, and show what the `suspects` last printed."""
        running, *rest = CHECKS[len(self.rows) :]
        self._add(Row(running, result, note))
        for check in rest:
            self._add(Row(check, "not run"))
        outputs = ""
        for worker in suspects[:_MOST_OUTPUTS]:
            if output := worker.last_output(self._private_names):
                outputs += f"\nThe last output of worker {worker.rank}:\n{output}\n"
        say(outputs, end="")
        if result == "FAILED" and not is_first() and not self.signal:  # Process 0 cannot learn this cause.
            complain(f"The check {running!r} failed. {note}{outputs}")
