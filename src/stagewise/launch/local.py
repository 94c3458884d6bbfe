"""The local launch: worker processes on this host, which the caller's process starts and watches.

`multiprocessing` would run the user's script again in each worker, or fork a process that has threads. The workers here
are fresh interpreters that import only what the model needs, so a script needs no `__main__` guard.
"""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from stagewise.errors import RankLost
from stagewise.launch.remote import ON_LOOPBACK, Remote, threads_per_worker
from stagewise.launch.serving import Settings
from stagewise.model.front import FrontEnd
from stagewise.options import Options
from stagewise.transport import descriptors
from stagewise.transport.health.heartbeat import TICK, announce
from stagewise.transport.health.status_store import FileStatusStore, StatusStore
from stagewise.transport.shm.link import Broadcaster, Link
from stagewise.transport.shm.segment import nameless_file
from stagewise.values.message import Message

_BOOTSTRAP = """
import gc, json, sys
gc.disable()  # collections while torch is imported find nothing, and later ones need not look at it again
sys.path[:] = json.loads(sys.argv[1])
from stagewise.launch.local_worker import main
gc.freeze()
gc.enable()
main(sys.argv[2], *map(int, sys.argv[3:]))
"""
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Local(Remote):
    """Starts a process for each worker, and talks to it over a Unix socket and shared memory."""

    def __init__(self, front: FrontEnd, options: Options, devices: list[torch.device]) -> None:
        self._devices = devices
        super().__init__(front, options)

    @descriptors.explained(None)
    def _start_processes(self) -> tuple[StatusStore, list[Settings]]:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Link] = []
        self._broadcaster = Broadcaster(self._links)
        self._cleanup.callback(os.close, status_file := nameless_file())
        store_file, store_path = _open_store_file(self._cleanup)
        self._cleanup.callback(self._end_processes)
        threads = threads_per_worker(self.world_size)
        status_store = FileStatusStore(status_file, self.world_size)
        for rank in range(self.world_size):
            self._spawn(threads, status_file, store_file, store_path)
            announce(status_store, rank, self._processes[rank].pid, self._timeout)
        return status_store, [
            Settings(rank, device, threads, torch.get_default_dtype()) for rank, device in enumerate(self._devices)
        ]

    def _spawn(self, threads: int, status_file: int, store_file: int, store_path: str) -> None:
        """Start one worker, which inherits the two files' descriptors and runs `local_worker.main`."""
        environment = {name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES}
        environment |= ON_LOOPBACK | {"OMP_NUM_THREADS": str(threads)}
        our_end, worker_end = socket.socketpair()
        self._links.append(Link(our_end, torch.device("cpu")))
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        with worker_end:
            files = [worker_end.fileno(), status_file, store_file]
            arguments = [store_path, os.getpid(), worker_end.fileno(), status_file]
            command = [sys.executable, "-P", "-c", _BOOTSTRAP, path, *map(str, arguments)]
            # In a session of its own, a worker does not get the terminal's Ctrl-C; the parent decides.
            self._processes.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, pass_fds=files, start_new_session=True
                )
            )

    @descriptors.explained(None)
    def _send(self, requests: list[Message], bulk: bool, same_batch: bool) -> None:
        try:
            if same_batch:  # the batch is shared, and each worker reads just the part that it needs
                self._broadcaster.send(requests[0])
            else:
                for link, request in zip(self._links, requests, strict=True):
                    link.send(request, bulk, self._listen_until)
        except ConnectionError:
            while True:  # a worker has gone, and `_receive` will raise the error that names it
                self._listen(TICK)

    def _listen_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._listen(0.001)

    @descriptors.explained(None)
    def _receive(self, seconds: float) -> None:
        poll = select.poll()
        ranks = {link.fileno(): rank for rank, link in enumerate(self._links)}
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(1e3 * seconds):
            try:
                message = self._links[ranks[descriptor]].receive()
            except ConnectionError:
                raise self._death(ranks[descriptor]) from None
            self._handle(ranks[descriptor], message)

    def _root_cause(self, error: RankLost) -> RankLost:
        dead = [rank for rank, process in enumerate(self._processes) if process.poll() is not None]
        return self._death(dead[0]) if dead else error

    def _death(self, rank: int) -> RankLost:
        """Return the error for a worker that has gone. Its exit status may come a moment after its socket closes."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(1.0)
        code = self._processes[rank].returncode or 0
        if code == errno.EMFILE:
            return descriptors.shortage(rank)
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
        return RankLost(rank, f"Rank {rank} has gone: its process {how}.{hint}")

    def _end_processes(self) -> None:
        """Close the links, so that the workers exit. Kill the rest after 2 seconds, or at once after a loss."""
        for link in self._links:
            with contextlib.suppress(OSError):
                link.connection.shutdown(socket.SHUT_RDWR)  # the worker sees this even if a fork holds the socket too
            link.close()
        deadline = time.monotonic() + (0.0 if isinstance(self._end_reason, RankLost) else 2.0)
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0.0))
            process.kill()
            process.wait()
        del self._broadcaster


def _open_store_file(cleanup: contextlib.ExitStack) -> tuple[int, str]:
    """Make a private file for the workers' store. Return its descriptor, and the path by which they open it."""
    if os.path.isdir("/proc/self/fd"):
        cleanup.callback(os.close, descriptor := nameless_file())
        return descriptor, f"/proc/self/fd/{descriptor}"  # a worker inherits it under the same number
    file = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="stagewise-"))  # noqa: SIM115
    return file.fileno(), file.name
