"""Reach a Ray cluster: the user's, or else a local one that lasts while a pipeline needs it.

Ray lets a process have one connection, so pipelines have to share it.
"""

import contextlib
import importlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from stagewise.errors import ConfigError, PipelineError

_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps to loopback, and looks for no other address
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_LONGEST_FOLDER = 24  # characters, after which the names of Ray's sockets would be too long


@dataclass
class Cluster:
    folder: str = ""
    """That of a local cluster, which was started for pipelines."""
    session: object = None
    users: int = 0
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def connected(self) -> bool:
        """Once the user has called `ray.shutdown`, any call of Ray would start another cluster."""
        return self.session == _session()


_clusters: dict[object, Cluster] = {}
_lock = threading.RLock()


def library() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise ConfigError(f'launch="ray" needs Ray ({error}). Install it: pip install "stagewise[ray]".') from None


def users_cluster() -> bool:
    return bool(library().is_initialized() or _address())


@contextlib.contextmanager
def cluster() -> Iterator[Cluster]:
    with _lock:
        if (found := _clusters.get(_session())) is None:
            found = _connect()
        _clusters[found.session] = found
        found.users += 1
    try:
        yield found
    finally:
        with _lock:
            found.users -= 1
            if not found.users:
                _clusters.pop(found.session).held.close()


def _session() -> object:
    ray = library()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _address() -> str:
    return "" if (address := os.environ.get("RAY_ADDRESS", "")) == "local" else address


def _connect() -> Cluster:
    ray, address = library(), _address()
    if ray.util.client.ray.is_connected() or ("://" in address and not ray.is_initialized()):
        raise ConfigError(
            "The actors must reach the script's process, which Ray Client does not allow. Run the script on a node of "
            'the cluster, as `ray job submit` does, with RAY_ADDRESS="auto" or "HOST:PORT".'
        )
    if ray.is_initialized():
        return Cluster(session=_session())
    found = Cluster()
    with contextlib.ExitStack() as held, _keeping_sigterm():
        if address:
            _join(address)
        else:
            address, found.folder = held.enter_context(local_cluster())
            _join_local(address)
        held.callback(lambda: found.connected() and ray.shutdown())
        found.session, found.held = _session(), held.pop_all()
    return found


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        library().init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, ValueError) as error:
        raise ConfigError(
            f"RAY_ADDRESS={address!r} leads to no cluster that this process can join: {error}. "
            "Correct it, or unset it for a local cluster."
        ) from error


def _join_local(address: str) -> None:
    """Ray read these two of `_QUIET` when it was imported, and would put the host's public address for loopback."""
    constants = vars(importlib.import_module("ray._private.ray_constants"))
    before = {name: constants.get(name) for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")}
    constants.update(dict.fromkeys(before, False))
    try:
        library().init(address, logging_level=logging.WARNING, log_to_driver=False)
    finally:
        constants.update(before)


@contextlib.contextmanager
def local_cluster() -> Iterator[tuple[str, str]]:
    """Its address, and its folder."""
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="stagewise-", dir=None if short else "/tmp")
    command = [
        sys.executable,
        "-P",
        "-m",
        "stagewise.launch.ray_keeper",
        os.getpid(),
        torch.cuda.device_count(),
        folder,
    ]
    environment = os.environ | _QUIET | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with contextlib.ExitStack() as held:
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        log = held.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        keeper = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, text=True, **pipes)
        held.callback(_dismiss, keeper)
        address = next((line.split()[1] for line in keeper.stdout or () if line.startswith("address ")), None)
        if address is None:
            log.seek(0)
            raise PipelineError(f"A local Ray cluster did not start:\n{log.read()[-5000:]}")
        yield address, folder


def _dismiss(keeper: subprocess.Popen[str]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        keeper.communicate("\n", timeout=30)
    keeper.kill()
    keeper.wait()


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` replaces the script's handler."""
    handler = signal.getsignal(signal.SIGTERM) if threading.current_thread() is threading.main_thread() else None
    try:
        yield
    finally:
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)
