"""Torchrun, as one host runs it. It is called, not given a command line, which it would take some words of."""

import functools
import os
import socket
import sys
import time
from typing import Any

from stagewise.cli.launch.orders import Orders
from stagewise.utils.routes import address_towards, interface_of

_LOOPBACK, _PORT = "127.0.0.1", 29500


def run(orders: Orders) -> int:
    """The exit status of the first process that fails, or 0."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Torchrun would go on trying for a quarter of an hour. Under a scheduler, the name may yet appear.
    if orders.patience and orders.master and not address_towards([orders.master]):
        print(f"This host finds no way to {orders.master}. Give its address with --master-addr.", file=sys.stderr)
        return 1
    for name, value in _defaults(orders).items():
        os.environ.setdefault(name, value)
    store = None if orders.node else _serve_store(orders)
    flags = {"nnodes": len(orders.hosts), "node-rank": orders.node, "nproc-per-node": orders.processes}
    meeting = {"master-addr": orders.master or _LOOPBACK, "master-port": store.port if store else orders.port or _PORT}
    logs = {"log-dir": orders.logs, "redirects": 3} if orders.logs else {}
    words = [f"--{name}={value}" for name, value in (flags | meeting | logs).items()]
    settings = torchrun.parse_args([*words, "--no-python", "program"])
    settings.training_script, *before = orders.program
    settings.training_script_args = [*map(_literal, before), *["--local_rank=${local_rank}"] * orders.local_rank]
    settings.training_script_args += map(_literal, orders.arguments)
    try:
        torchrun.run(settings)
    except SignalException as ending:
        return 128 + ending.sigval
    except ChildFailedError as error:
        # Torchrun ends the others with SIGTERM, often within the same second.
        rank, first = min(error.failures.items(), key=lambda item: (item[1].exitcode == -15, item[1].timestamp))
        how = f"exited with status {first.exitcode}" if first.exitcode > 0 else f"was killed by {first.signal_name()}"
        print(f"Process {rank} {how}.", file=sys.stderr, flush=True)
        return first.exitcode if first.exitcode > 0 else 128 - first.exitcode
    if store and len(orders.hosts) > 1:
        time.sleep(1.0)  # the others have yet to hear from the store that all have finished
    return 0


def _literal(word: str) -> str:
    """Torchrun takes each argument for a `string.Template`."""
    return word.replace("$", "$$")


def _defaults(orders: Orders) -> dict[str, str]:
    """The script's own process groups would listen wherever the host's name resolves to."""
    found = {"OMP_NUM_THREADS": "1"} if orders.processes > 1 else {}  # as torchrun does, without its warning
    if not orders.master:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return found | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    interface = interface_of(address_towards([orders.master, *orders.hosts]))
    return found | ({"GLOO_SOCKET_IFNAME": interface} if interface else {})


def _serve_store(orders: Orders) -> Any:
    """Torchrun joins a store that is there already. Its own would always listen on every address."""
    from torch.distributed import TCPStore

    serve = functools.partial(TCPStore, is_master=True, wait_for_workers=False, multi_tenant=True)
    if orders.master:
        return serve(_LOOPBACK, orders.port or _PORT)
    listener = socket.create_server((_LOOPBACK, orders.port or 0), backlog=socket.SOMAXCONN)
    return serve(_LOOPBACK, listener.getsockname()[1], master_listen_fd=listener.detach())
