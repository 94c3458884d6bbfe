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

from stagewise import private
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.utils import accelerator

logger = logging.getLogger(__name__)

_LONGEST_FOLDER = 24
"""In a temporary folder whose path has more characters, the paths of Ray's sockets would be too long."""


@dataclass
class Cluster:
    """This process's connection to a Ray cluster, which its pipelines share."""

    folder: str = ""
    """The folder of a local cluster that Stagewise has started. It is empty for the user's cluster."""
    session: object = None
    """Identifies the connection, so that a later `ray.init` is not taken for it."""
    users: int = 0
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def connected(self) -> bool:
        """Return whether the connection still stands. After `ray.shutdown`, calling Ray would start a new cluster."""
        return self.session == _session()


_clusters: dict[object, Cluster] = {}
_lock = threading.RLock()


def library() -> Any:
    """Import and return `ray`, or raise a `ConfigError` that says how to install it."""
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise ConfigError(f'launch="ray" needs Ray ({error}). Install it: pip install "stagewise[ray]".') from None


def user_has_cluster() -> bool:
    """Return whether the user has called `ray.init` or set `RAY_ADDRESS`."""
    return bool(library().is_initialized() or _address())


@contextlib.contextmanager
def cluster() -> Iterator[Cluster]:
    """Share the current connection, or make one. A connection made here ends when its last user leaves."""
    with _lock:
        if (connection := _clusters.get(_session())) is None:
            connection = _connect()
        _clusters[connection.session] = connection
        connection.users += 1
    try:
        yield connection
    finally:
        with _lock:
            connection.users -= 1
            if not connection.users:
                _clusters.pop(connection.session).cleanup.close()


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
    connection = Cluster()
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as restore:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGTERM, handler)  # `ray.init` replaces the script's handler
        if address:
            _join(address)
        else:
            logger.info("Starting a local Ray cluster, because ray.init has not been called and RAY_ADDRESS is unset.")
            address, connection.folder = cleanup.enter_context(local_cluster())
            with private.ray.on_loopback():
                ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
        cleanup.callback(_disconnect, connection)
        connection.session, connection.cleanup = _session(), cleanup.pop_all()
    return connection


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():  # try the port first, because Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        library().init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, ValueError) as error:
        raise ConfigError(
            f"RAY_ADDRESS={address!r} leads to no cluster that this process can join: {error}. "
            "Correct it, or unset it for a local cluster."
        ) from error


def _disconnect(connection: Cluster) -> None:
    if connection.connected():
        library().shutdown()


@contextlib.contextmanager
def local_cluster() -> Iterator[tuple[str, str]]:
    """Run a cluster on loopback, in the process of keeper.py, within the block. Yield its address and folder."""
    if missing := private.ray.missing_names():
        raise ConfigError(
            f"Ray {library().__version__} has no {listing(missing)}, without which a local cluster might reach the "
            'network, so none is started. Use launch="local", install Ray 2.61, or start a cluster with ray.init().'
        )
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER
    folder = tempfile.mkdtemp(prefix="stagewise-", dir=None if short else "/tmp")
    # Ray would ask a metadata server about any device that may be a TPU.
    options = {"num_gpus": accelerator.count(), "resources": {"TPU": 0}, "include_dashboard": False}
    arguments = [os.getpid(), folder, options | private.ray.folder_option(folder), private.ray.STARTERS]
    command = [sys.executable, "-P", "-m", "stagewise.launch.ray.keeper", json.dumps(arguments)]
    environment = os.environ | private.ray.local_environment()
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        keeper = subprocess.Popen(command, env=environment, start_new_session=True, text=True, **pipes)
        cleanup.callback(_dismiss, keeper)
        assert keeper.stdout is not None
        address = next((line.split()[1] for line in keeper.stdout if line.startswith("address ")), None)
        if address is None:
            log.seek(0)
            raise PipelineError(f"A local Ray cluster did not start:\n{log.read()[-5000:]}")
        yield address, folder


def _dismiss(keeper: subprocess.Popen[str]) -> None:
    """Tell the process of keeper.py to remove the cluster, and kill that process if it takes too long."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        keeper.communicate("\n", timeout=30)
    keeper.kill()
    keeper.wait()
