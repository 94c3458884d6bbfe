"""Run torchrun on one host.

Torchrun is called as a function, because on a command line it would take some of the script's arguments for its own.
"""

import functools
import os
import signal
import socket
import sys
import time
from typing import Any

from stagewise.cli.launch.orders import Orders
from stagewise.utils.routes import address_towards, interface_of

_LOOPBACK = "127.0.0.1"
_PORT = 29500


def run(orders: Orders) -> int:
    """Run this host's processes, and return the exit status of the first that fails, or 0."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Torchrun would try to reach the first host for a quarter of an hour, so fail at once if there is no route.
    # Without ssh there is no `patience` and no such check, since under a scheduler the name may appear later.
    if orders.patience and orders.master and not address_towards([orders.master]):
        print(f"This host finds no way to {orders.master}. Give its address with --master-addr.", file=sys.stderr)
        return 1
    for name, value in _default_variables(orders).items():
        os.environ.setdefault(name, value)
    store = _serve_store(orders) if orders.node == 0 else None
    flags = [
        f"--nnodes={len(orders.hosts)}",
        f"--node-rank={orders.node}",
        f"--nproc-per-node={orders.processes}",
        f"--master-addr={orders.master or _LOOPBACK}",
        f"--master-port={store.port if store else orders.port or _PORT}",
    ]
    if orders.logs:
        flags += [f"--log-dir={orders.logs}", "--redirects=3"]  # The value 3 redirects both output streams.
    settings = torchrun.parse_args([*flags, "--no-python", "program"])
    settings.training_script = orders.program[0]
    settings.training_script_args = [_literal(word) for word in orders.program[1:]]
    if orders.local_rank:
        settings.training_script_args.append("--local_rank=${local_rank}")
    settings.training_script_args += map(_literal, orders.arguments)
    try:
        torchrun.run(settings)
    except SignalException as ending:
        return 128 + ending.sigval
    except ChildFailedError as error:
        # Torchrun ends the other processes with SIGTERM, often within the same second, so these are blamed last.
        rank, first = min(
            error.failures.items(), key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp)
        )
        if first.exitcode > 0:
            print(f"Process {rank} exited with status {first.exitcode}.", file=sys.stderr, flush=True)
            return first.exitcode
        print(f"Process {rank} was killed by {first.signal_name()}.", file=sys.stderr, flush=True)
        return 128 - first.exitcode
    if store and len(orders.hosts) > 1:
        time.sleep(1.0)  # The other hosts have yet to hear from this host's store that all have finished.
    return 0


def _literal(word: str) -> str:
    """Escape an argument, since torchrun treats each one as a `string.Template`."""
    return word.replace("$", "$$")


def _default_variables(orders: Orders) -> dict[str, str]:
    """Return the environment variables to set unless the user has set them.

    Without a named interface, the script's own process groups would listen wherever the host's name resolves to.
    """
    defaults = {}
    if orders.processes > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # Torchrun would do the same, but with a warning.
    if not orders.master:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return defaults | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    interface = interface_of(address_towards([orders.master, *orders.hosts]))
    if interface:
        defaults["GLOO_SOCKET_IFNAME"] = interface
    return defaults


def _serve_store(orders: Orders) -> Any:
    """Start the job's key-value store. For a job on one host, it listens only on loopback.

    Torchrun joins a store that is there already. One that it started itself would always listen on every address.
    """
    from torch.distributed import TCPStore

    serve = functools.partial(TCPStore, is_master=True, wait_for_workers=False, multi_tenant=True)
    if orders.master:
        return serve(_LOOPBACK, orders.port or _PORT)
    listener = socket.create_server((_LOOPBACK, orders.port or 0), backlog=socket.SOMAXCONN)
    return serve(_LOOPBACK, listener.getsockname()[1], master_listen_fd=listener.detach())
