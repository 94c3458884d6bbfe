"""Worker processes on this host, started and watched by the caller's process.

`multiprocessing` would run the user's script again in each, or fork a process that has threads. These
are fresh interpreters that import only what the model needs, so a script needs no `__main__` guard.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from typing import Any

import torch

from stagewise.errors import PipelineError, RankLost
from stagewise.launch.base import Arguments, Launch, copying
from stagewise.launch.local_worker import Settings
from stagewise.model import blueprint
from stagewise.model.front import Front
from stagewise.model.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.batch import Batch
from stagewise.transport.bulletin import InFile
from stagewise.transport.connect import forced_transport
from stagewise.transport.link import Board, Link
from stagewise.transport.pulse import TICK, Activity, Monitor
from stagewise.transport.segment import nameless_file
from stagewise.transport.shared import cores
from stagewise.values.parcel import Parcel, pack, unpack

_BOOTSTRAP = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from stagewise.launch.local_worker import main
main(*map(int, sys.argv[2:]))
"""
_JOB_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

# Or glibc returns a step's activations to the system, and each page costs a fault in the next step.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Local(Launch):
    def __init__(self, front: Front, options: Options, devices: list[torch.device]) -> None:
        super().__init__(options.workers)
        forced_transport()
        with copying():
            model = blueprint.for_workers((front, options), Tensors(front.root)).parcel
        self._recipe = model, options, devices
        self.restart()

    def restart(self) -> None:
        (model, options, devices), self._ended = self._recipe, None
        self._owner = os.getpid()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Link] = []
        self._board = Board(self._links)
        self._warned: dict[Any, Any] = {}
        self._files = contextlib.ExitStack()
        self._files.callback(os.close, bulletin := nameless_file())
        inherited, store = _meeting_place(self._files)
        self._monitor = Monitor(InFile(bulletin, self.workers), options.timeout)
        self._deadline: float | None = time.monotonic() + Activity(options.timeout).allowance
        threads = max(1, min(cores() // self.workers, torch.get_num_threads()))
        settings = [
            Settings.here(rank, self.workers, d, store, threads, options.timeout) for rank, d in enumerate(devices)
        ]
        try:
            for _ in devices:
                self._spawn(threads, [bulletin, inherited])
            self._guarded("start-up", lambda: self._run("", [(own, model) for own in settings], bulk=True))
        except BaseException:
            self.close()
            raise
        self._deadline = None

    def _spawn(self, threads: int, files: list[int]) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES}
        environment |= {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        environment = _KEEP_MEMORY | environment
        ours, theirs = socket.socketpair()
        self._links.append(Link(ours, torch.device("cpu")))
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        with theirs:
            files = [theirs.fileno(), *files]
            command = [sys.executable, "-P", "-c", _BOOTSTRAP, path, str(os.getpid()), *map(str, files)]
            # In a session of its own, a worker does not get the terminal's Ctrl-C; the parent decides.
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                start_new_session=True,
            )
        self._processes.append(process)

    def _run(self, method: str, arguments: list[Arguments], bulk: bool = False) -> list[Any]:
        with copying():
            packed = {key: pack([method, args, bulk], True) for key, args in {id(a): a for a in arguments}.items()}
        self._replies: dict[int, Parcel] = {}
        self._warnings: list[tuple[Any, ...]] = []
        self._checked = time.monotonic()
        try:
            if arguments[0] and isinstance(arguments[0][0], Batch):  # each rank reads just the part that it needs
                self._board.show(packed[id(arguments[0])])
            else:
                for link, args in zip(self._links, arguments, strict=True):
                    link.send(packed[id(args)], bulk, lambda: self._listen(0.001))
        except ConnectionError:
            while True:  # until the link that has closed shows itself
                self._listen(TICK)
        while len(self._replies) < self.workers:
            self._listen(TICK)
        for message, category, file, line in self._warnings:  # only now, as a filter may turn one into an error
            warnings.warn_explicit(message, category, file, line, registry=self._warned)
        for _, reply in sorted(self._replies.items()):
            if reply.note == "error":
                raise unpack(reply)[0]
        return [unpack(self._replies[rank])[0] for rank in range(self.workers)]

    def _listen(self, seconds: float) -> None:
        poll, ranks = select.poll(), {link.fileno(): rank for rank, link in enumerate(self._links)}
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(1e3 * seconds):
            try:
                message = self._links[ranks[descriptor]].receive()
            except ConnectionError:
                raise self._death(ranks[descriptor]) from None
            self._take(ranks[descriptor], message)
        if time.monotonic() - self._checked > TICK:
            self._checked = time.monotonic()
            self._monitor.check()
            if self._deadline and self._checked > self._deadline:
                late = min(set(range(self.workers)) - self._replies.keys())
                raise RankLost(late, f"Rank {late} did not finish starting.")

    def _take(self, rank: int, message: Parcel) -> None:
        match message.note:
            case "stdout" | "stderr":
                print(*unpack(message), end="", file=getattr(sys, str(message.note)), flush=True)
            case "warning":
                self._warnings.append(tuple(unpack(message)[0]))
            case "lost":
                error: PipelineError = unpack(message)[0]
                raise error
            case _:
                self._replies[rank] = message

    def _cause(self, error: RankLost) -> RankLost:
        dead = [rank for rank, process in enumerate(self._processes) if process.poll() is not None]
        return self._death(dead[0]) if dead else error

    def _death(self, rank: int) -> RankLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(1.0)
        code = self._processes[rank].returncode or 0
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
        return RankLost(rank, f"Rank {rank} has gone: its process {how}.{hint}")

    def _release(self) -> None:
        if os.getpid() != self._owner:  # a forked copy, such as a data loader's worker
            return
        for link in self._links:
            with contextlib.suppress(OSError):
                link.connection.shutdown(socket.SHUT_RDWR)  # reaches the worker even if a fork holds the socket too
            link.close()
        deadline = time.monotonic() + (0.0 if isinstance(self._ended, RankLost) else 2.0)
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0.0))
            process.kill()
            process.wait()
        self._files.close()
        del self._board


def _meeting_place(files: contextlib.ExitStack) -> tuple[int, str]:
    """A file for the workers' store, which only they can open: its descriptor, and its name if it must have one."""
    if os.path.isdir("/proc/self/fd"):
        files.callback(os.close, descriptor := nameless_file())
        return descriptor, ""
    file = files.enter_context(tempfile.NamedTemporaryFile(prefix="stagewise-"))  # noqa: SIM115
    return file.fileno(), file.name
