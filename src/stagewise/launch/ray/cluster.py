"""Reach a Ray cluster: the user's, or else a local one that lasts while a pipeline needs it.

Ray lets a process have one connection, so pipelines have to share it.
"""

import contextlib
import importlib
import json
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

from stagewise import private
from stagewise.errors import ConfigError, PipelineError, listing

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
    with private.ray.on_loopback():
        library().init(address, logging_level=logging.WARNING, log_to_driver=False)


@contextlib.contextmanager
def local_cluster() -> Iterator[tuple[str, str]]:
    """Its address, and its folder."""
    if missing := private.ray.missing_names():
        raise ConfigError(
            f"Ray {library().__version__} has no {listing(missing)}, without which a local cluster might reach the "
            'network, so none is started. Use launch="local", install Ray 2.61, or start a cluster with ray.init().'
        )
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="stagewise-", dir=None if short else "/tmp")
    # Ray would ask a metadata server about any device that may be a TPU.
    options = {"num_gpus": torch.cuda.device_count(), "resources": {"TPU": 0}, "include_dashboard": False}
    orders = [os.getpid(), folder, options | private.ray.folder_option(folder), private.ray.STARTERS]
    command = [sys.executable, "-P", "-m", "stagewise.launch.ray.keeper", json.dumps(orders)]
    environment = os.environ | private.ray.local_environment()
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with contextlib.ExitStack() as held:
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        log = held.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        keeper = subprocess.Popen(command, env=environment, start_new_session=True, text=True, **pipes)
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
