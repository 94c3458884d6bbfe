"""Where actors find each other and post their reports. The caller's process keeps it, so it outlasts any of them."""

import contextlib
import datetime
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from stagewise import private
from stagewise.launch.remote import echo
from stagewise.launch.serving import Stores, forward_output
from stagewise.transport.health.liveness import serve_store
from stagewise.transport.health.status_store import InFile, InStore


class Folder(NamedTuple):
    """On a local cluster: files that only this user can open, and no port. What actors print goes there too."""

    path: Path

    def join(self, workers: int) -> Stores:
        printed = os.open(self.path / "printed", os.O_WRONLY | os.O_APPEND)
        forward_output(lambda stream, text: os.write(printed, f"{json.dumps([stream, text])}\n".encode()))
        status_store = InFile(os.open(self.path / "bulletin", os.O_RDWR), workers)
        return dist.FileStore(str(self.path / "store"), -1), status_store


class Port(NamedTuple):
    """On the user's cluster, where Ray passes on what actors print."""

    host: str
    port: int

    def join(self, workers: int) -> Stores:
        store = dist.TCPStore(self.host, self.port, timeout=datetime.timedelta(seconds=60))
        status_store = InStore(private.own_connection(store), workers)  # NCCL makes long waits on the other connection
        return store, status_store


class InFolder:
    def __init__(self, parent: str, workers: int, held: contextlib.ExitStack) -> None:
        path = Path(held.enter_context(tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)))
        self.address = Folder(path)
        self.status_store = InFile(held.enter_context((path / "bulletin").open("w+b")).fileno(), workers)
        self._printed, self._rest = held.enter_context((path / "printed").open("w+b", buffering=0)), b""

    def relay(self) -> None:
        """Print what the actors have printed."""
        *lines, self._rest = (self._rest + self._printed.read()).split(b"\n")
        for line in lines:
            echo(*json.loads(line))


class AtPort:
    def __init__(self, host: str, workers: int) -> None:
        store = serve_store(host)
        self.address = Port(host, store.port)
        self.status_store = InStore(store, workers)

    def relay(self) -> None:
        pass
