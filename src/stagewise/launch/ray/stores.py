"""The stores through which actors connect to each other and post their heartbeats.

The caller's process hosts them, so that they outlast any actor. It sends each actor an address, which the actor joins.
"""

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
from stagewise.transport.health.status_store import FileStatusStore, KeyValueStatusStore


class FolderAddress(NamedTuple):
    """The address of `FolderStores`."""

    path: Path

    def join(self, world_size: int) -> Stores:
        """Open the stores in an actor, and send what the actor prints to the folder."""
        printed = os.open(self.path / "printed", os.O_WRONLY | os.O_APPEND)
        forward_output(lambda stream, text: os.write(printed, f"{json.dumps([stream, text])}\n".encode()))
        status_store = FileStatusStore(os.open(self.path / "status", os.O_RDWR), world_size)
        return dist.FileStore(str(self.path / "store"), -1), status_store


class PortAddress(NamedTuple):
    """The address of `TcpStores`."""

    host: str
    port: int

    def join(self, world_size: int) -> Stores:
        """Connect an actor to the stores. Heartbeats get their own connection, since NCCL blocks the first for long."""
        store = dist.TCPStore(self.host, self.port, timeout=datetime.timedelta(seconds=60))
        return store, KeyValueStatusStore(private.clone_store(store), world_size)


class FolderStores:
    """The stores on a local cluster: files that only this user can open, and no port."""

    def __init__(self, parent: str, world_size: int, cleanup: contextlib.ExitStack) -> None:
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)))
        self.address = FolderAddress(path)
        self.status_store = FileStatusStore(cleanup.enter_context((path / "status").open("w+b")).fileno(), world_size)
        self._printed = cleanup.enter_context((path / "printed").open("w+b", buffering=0))
        self._partial_line = b""

    def relay_output(self) -> None:
        """Print what the actors have printed since the last call."""
        *lines, self._partial_line = (self._partial_line + self._printed.read()).split(b"\n")
        for line in lines:
            echo(*json.loads(line))


class TcpStores:
    """The stores on the user's cluster: one `TCPStore` in the caller's process."""

    def __init__(self, host: str, world_size: int) -> None:
        store = serve_store(host)
        self.address = PortAddress(host, store.port)
        self.status_store = KeyValueStatusStore(store, world_size)

    def relay_output(self) -> None:
        """Do nothing, since on the user's cluster Ray itself passes on what actors print."""
