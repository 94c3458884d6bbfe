"""A worker's process, as its supervisor sees it."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

from stagewise.cli.doctor.privacy import scrubbed

_SET_PDEATHSIG = 1  # This is an option of Linux's prctl.
_OUTPUT_BYTES = 2**16
_OUTPUT_LINES = 12


class WorkerProcess:
    """Starts a worker. Its messages and output go to nameless files, since those block neither side as a pipe can."""

    def __init__(self, rank: int, variables: dict[str, str]) -> None:
        self.rank = rank
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._bytes_read = 0
        descriptor = self._messages.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "stagewise.cli.doctor.worker", str(descriptor)],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=[descriptor],
            start_new_session=True,  # Ctrl-C must reach only the supervisor, or it would look like a crash.
            preexec_fn=_prepare_child,
        )

    def new_messages(self) -> list[dict[str, Any]]:
        """Return the whole messages that have been written since the last call."""
        *lines, _ = os.pread(self._messages.fileno(), 2**24, self._bytes_read).split(b"\n")
        self._bytes_read += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def ending(self) -> str:
        """Return a sentence on how the process has ended, or "" if it is running."""
        status = self._process.poll()
        if status is None:
            return ""
        if status < 0:
            return f"Worker {self.rank} was killed by signal {-status} ({signal.strsignal(-status)})."
        return f"Worker {self.rank} exited with status {status}."

    def ask_for_stack(self) -> None:
        """Make the worker add its Python stack to its output, which works even while it is stuck in native code."""
        self._process.send_signal(signal.SIGUSR1)

    def last_output(self, private_names: list[str]) -> str:
        """Return the end of what the worker has printed and the top of any stack dump, with nothing private in them."""
        size = os.fstat(self._output.fileno()).st_size
        text = os.pread(self._output.fileno(), _OUTPUT_BYTES, max(size - _OUTPUT_BYTES, 0)).decode(errors="replace")
        printed, marker, stack = text.partition("Stack (most recent call first):")
        lines = printed.splitlines()[-_OUTPUT_LINES:] + (marker + stack).splitlines()[:_OUTPUT_LINES]
        lines = scrubbed("\n".join(lines), private_names).splitlines()
        return "\n".join(f"    {line[:300]}" for line in lines if line.strip())

    def kill(self) -> None:
        """Kill the worker, and any process that it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # All have ended. macOS raises the second.
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._messages.close()
        self._output.close()


def _prepare_child() -> None:
    """Have the new process die with its supervisor, and ignore requests for a stack until it can answer them."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
