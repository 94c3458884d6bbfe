"""Start a keeper on each host, label the hosts' output, and end all of them when one fails."""

import itertools
import json
import logging
import os
import queue
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO, NamedTuple

from stagewise.cli.launch.orders import GRACE, Orders
from stagewise.cli.signals import on_stop_signals

logger = logging.getLogger(__name__)

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # A progress bar ends its lines with \r.
_CHUNK = 2**16
"""The most bytes that are read at once. An unfinished line is no longer held back once it exceeds this."""
_SSH_FAILED = 255
_HEARTBEAT_SECONDS = 0.5


class Host(NamedTuple):
    """The command that starts one host's keeper, and what the launcher sends to that keeper."""

    label: str
    """The prefix of the host's output lines. Without a hostfile it is empty, and the output is not relayed."""
    command: list[str]
    variables: dict[str, str]
    orders: Orders


class Job:
    """Runs the keepers of one job. For each, threads send its input, wait for its end and relay its output."""

    def __init__(self) -> None:
        self._outcomes: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        """An exit status and a description, for each host that ends and each signal that the launcher gets."""
        self._ending = threading.Event()
        self._printing = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._relays: list[threading.Thread] = []

    def run(self, hosts: list[Host]) -> int:
        """Run the job. Return 0, the status of the first host to fail, or 128 plus the signal that ended the job."""
        status = 0
        try:
            with on_stop_signals(self._interrupt):
                for host in hosts:
                    self._start(host)
                for _ in hosts:
                    status, reason = self._outcomes.get()
                    if status:
                        break
        finally:
            # From here on, a second Ctrl-C ends the launcher at once, and the hosts then end by themselves.
            self._end()
        if status:
            print(f"The job was ended: {reason}.", file=sys.stderr)
        return status

    def _interrupt(self, number: int, _: object) -> None:
        self._outcomes.put((128 + number, f"the launcher got {signal.Signals(number).name}"))

    def _start(self, host: Host) -> None:
        output = subprocess.PIPE if host.label else None
        # In a session of its own, ssh outlives the terminal's Ctrl-C, and so can report when its host has stopped.
        process = subprocess.Popen(
            host.command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
        self._processes.append(process)
        threading.Thread(target=self._feed, args=(host, process.stdin), daemon=True).start()
        threading.Thread(target=self._await, args=(host, process), daemon=True).start()
        for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if source:
                arguments = f"[{host.label}] ".encode(), _chunks(process, source), target.buffer
                relay = threading.Thread(target=self._relay, args=arguments, daemon=True)
                self._relays.append(relay)
                relay.start()

    def _feed(self, host: Host, pipe: IO[bytes]) -> None:
        """Send the keeper its variables and orders, and then heartbeats. Closing the pipe tells it to stop."""
        try:
            with pipe:
                pipe.write(f"{json.dumps(host.variables)}\n{json.dumps(host.orders)}\n".encode())
                pipe.flush()
                while not self._ending.wait(_HEARTBEAT_SECONDS):
                    os.write(pipe.fileno(), b".")
        except OSError as error:
            logger.debug("The keeper on %s no longer reads its input: %s", host.label or "this machine", error)

    def _await(self, host: Host, process: subprocess.Popen[bytes]) -> None:
        """Wait for a host's keeper to end, and report its status. The description is used only for a failure."""
        code = process.wait()
        status = code if code >= 0 else 128 - code
        reason = f"{host.label or 'this machine'} failed with status {status}"
        if status == _SSH_FAILED and host.command[0] == "ssh":
            reason += ", could not be reached by ssh, or was cut off"
        self._outcomes.put((status, reason))

    def _relay(self, label: bytes, chunks: Iterator[bytes], target: IO[bytes]) -> None:
        """Copy a host's output to `target` in whole lines, each after `label`."""
        rest = b""  # This is the start of a line whose end has not come yet.
        for chunk in itertools.chain(chunks, [b""]):  # The empty chunk marks the end of the output.
            text = rest + chunk
            if (rest and not chunk) or len(rest) > _CHUNK:
                text += b"\n"
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            lines = _LINE.findall(text, 0, end)
            rest = text[end:]
            try:
                with self._printing:
                    target.write(b"".join(label + line for line in lines))
                    target.flush()
            except OSError as error:  # Reading goes on, since a closed pipe here must not hold up the host.
                logger.debug("Dropping %s lines of a host's output: %s", len(lines), error)

    def _end(self) -> None:
        """Tell all keepers to stop, and wait. A host that is late is cut off, and then ends its processes by itself."""
        self._ending.set()
        deadline = time.monotonic() + GRACE + 5.0
        for process in self._processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0.0))
            except subprocess.TimeoutExpired:
                logger.info("Killing process %s, since its host has not stopped in time.", process.pid)
                process.kill()
        for relay in self._relays:
            relay.join()


def _chunks(process: subprocess.Popen[bytes], source: IO[bytes]) -> Iterator[bytes]:
    """Yield what the process writes to the pipe `source`, until it has ended and the pipe is empty.

    Waiting for the pipe to close would not do, since a shared ssh connection may hold it open for longer.
    """
    poll = select.poll()
    poll.register(source, select.POLLIN)
    with source:
        while process.returncode is None or poll.poll(0):
            if poll.poll(100):
                chunk = os.read(source.fileno(), _CHUNK)
                if not chunk:
                    return
                yield chunk
