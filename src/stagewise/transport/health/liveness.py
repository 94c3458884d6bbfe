"""Tell a stopped process from one that holds the GIL in a long native call.

The heartbeat is a Python thread, so it falls silent in both cases. On the same host, the kernel knows which case it is.
For other hosts, a rank keeps a port open that a native thread serves: that thread needs no GIL, but it stops when its
process does.
"""

import contextlib
import os
import socket
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from stagewise.utils.polling import wait_until

PATIENCE = 5.0
"""The seconds within which a running process must give a sign of life."""


class Process(NamedTuple):
    """Identifies a rank's process: by its pid for the same host, and by an address and a port for other hosts."""

    namespace: str
    """The value of `pid_namespace` under which `pid` is valid."""
    pid: int
    address: str = ""
    port: int = 0

    def has_stopped(self) -> bool:
        """Return whether the process is suspended, gone or unreachable. If there is no way to tell, return False."""
        if self.namespace and self.namespace == pid_namespace():
            return not _is_running(self.pid)
        if self.address:
            return not _answers(self.address, self.port)
        return False


def host() -> str:
    """Return a text that is equal for the processes of one user that can reach each other's abstract sockets.

    Only Linux has abstract sockets. Elsewhere the text is empty.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino} {os.getuid()}"
    except OSError:
        return ""


def pid_namespace() -> str:
    """Return a text that is equal for the processes of one host that see each other in /proc, or else an empty text."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # otherwise /proc belongs to another namespace
            return f"{host()} {os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def serve_store(address: str) -> dist.TCPStore:
    """Start a key-value store on a free port of this address only. By default, a store listens on every address."""
    family = socket.getaddrinfo(address, 0)[0][0]
    with socket.create_server((address, 0), family=family) as listener:
        port = listener.getsockname()[1]
        return dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())


def _is_running(pid: int) -> bool:
    """Return whether the process exists and, within `PATIENCE` seconds, is neither stopped, traced nor a zombie."""

    def is_awake() -> bool:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        return state not in (b"T", b"t", b"Z")

    try:
        return wait_until(is_awake, PATIENCE, interval=0.1)  # a profiler stops a process too, but only for a moment
    except (FileNotFoundError, ProcessLookupError):
        return False


def _answers(address: str, port: int) -> bool:
    """Return whether the store at this address is running.

    The kernel accepts a connection even for a stopped process, but only a running store closes its end after we do.
    """
    try:
        with socket.create_connection((address, port), PATIENCE) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except OSError as error:
        return isinstance(error, ConnectionResetError)  # a reset also comes from a running store
    return True
