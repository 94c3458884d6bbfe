"""Connect several ranks within one process."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from stagewise.transport import connect
from stagewise.transport.health import liveness
from stagewise.transport.health.status_store import KeyValueStatusStore


@contextlib.contextmanager
def transports(monkeypatch, hosts, store=None):
    """Connect one rank for each of `hosts` within this process. Each rank believes itself to be on its host."""
    store = store or dist.HashStore()
    per_thread = threading.local()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(liveness, "host", lambda: per_thread.host)

    def join(rank):
        per_thread.host = hosts[rank]
        status_store = KeyValueStatusStore(store, len(hosts))
        return connect.connect(store, status_store, rank, len(hosts), torch.device("cpu"), 30)

    with ThreadPoolExecutor(len(hosts)) as pool, contextlib.ExitStack() as stack:
        yield pool, [stack.enter_context(contextlib.closing(end)) for end in pool.map(join, range(len(hosts)))]


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's sockets")
