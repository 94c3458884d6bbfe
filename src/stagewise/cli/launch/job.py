"""Starts a keeper for each host, labels their output, and ends them all when one fails."""

import contextlib
import itertools
import json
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

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # a progress bar ends its lines with \r
_CHUNK = 2**16  # bytes, and the most of an unfinished line that is held back
_SSH_FAILED = 255


class Host(NamedTuple):
    label: str
    """Empty for this machine when there is no hostfile: its processes then write straight to our streams."""
    command: list[str]
    variables: dict[str, str]
    orders: Orders


class Job:
    def __init__(self) -> None:
        self._outcomes: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        self._ending, self._printing = threading.Event(), threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._relays: list[threading.Thread] = []

    def run(self, hosts: list[Host]) -> int:
        """The exit status: 0, that of the first host to fail, or 128 plus the signal that ended the job."""
        endings = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (
            signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        )
        before = {ending: signal.signal(ending, self._interrupt) for ending in endings}  # nohup keeps its meaning
        try:
            for host in hosts:
                self._start(host)
            outcomes = (self._outcomes.get() for _ in hosts)
            status, reason = next((outcome for outcome in outcomes if outcome[0]), (0, ""))
        finally:
            for ending, handler in before.items():  # a second Ctrl-C does not wait, and the hosts end by themselves
                signal.signal(ending, handler)
            self._end()
        if status:
            print(f"The job was ended: {reason}.", file=sys.stderr)
        return status

    def _interrupt(self, number: int, _: object) -> None:
        self._outcomes.put((128 + number, f"the launcher got {signal.Signals(number).name}"))

    def _start(self, host: Host) -> None:
        output = subprocess.PIPE if host.label else None
        # In a session of its own, ssh outlives the terminal's Ctrl-C, and so can tell us when its host has stopped.
        process = subprocess.Popen(
            host.command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
        self._processes.append(process)
        threading.Thread(target=self._feed, args=(host, process.stdin), daemon=True).start()
        threading.Thread(target=self._await, args=(host, process), daemon=True).start()
        for source, target in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if source:
                ends = f"[{host.label}] ".encode(), _chunks(process, source), target.buffer
                self._relays.append(threading.Thread(target=self._relay, args=ends, daemon=True))
                self._relays[-1].start()

    def _feed(self, host: Host, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            pipe.write(f"{json.dumps(host.variables)}\n{json.dumps(host.orders)}\n".encode())
            pipe.flush()
            while not self._ending.wait(0.5):
                os.write(pipe.fileno(), b".")

    def _await(self, host: Host, process: subprocess.Popen[bytes]) -> None:
        status = code if (code := process.wait()) >= 0 else 128 - code
        lost = status == _SSH_FAILED and host.command[0] == "ssh"
        how = f"failed with status {status}" + ", could not be reached by ssh, or was cut off" * lost
        self._outcomes.put((status, f"{host.label or 'this machine'} {how}"))

    def _relay(self, label: bytes, chunks: Iterator[bytes], target: IO[bytes]) -> None:
        rest = b""
        for chunk in itertools.chain(chunks, [b""]):
            text = rest + chunk + (b"\n" if (rest and not chunk) or len(rest) > _CHUNK else b"")
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            lines, rest = _LINE.findall(text, 0, end), text[end:]
            with self._printing, contextlib.suppress(OSError):  # a closed pipe must not hold up the host
                target.write(b"".join(label + line for line in lines))
                target.flush()

    def _end(self) -> None:
        """A host that does not answer in time is cut off, and ends its processes by itself."""
        self._ending.set()
        deadline = time.monotonic() + GRACE + 5.0
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0.0))
            process.kill()
        for relay in self._relays:
            relay.join()


def _chunks(process: subprocess.Popen[bytes], source: IO[bytes]) -> Iterator[bytes]:
    """Until the process has ended: a shared connection of ssh's may hold the pipe open for longer."""
    poll = select.poll()
    poll.register(source, select.POLLIN)
    with source:
        while process.returncode is None or poll.poll(0):
            if poll.poll(100):
                if not (chunk := os.read(source.fileno(), _CHUNK)):
                    return
                yield chunk
