"""The choice of transport is logged, with the facts that decided it."""

import contextlib
import logging
import sys

import pytest
import torch
import torch.distributed as dist

from stagewise.transport.connect import connect
from stagewise.transport.health.status_store import KeyValueStatusStore


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's sockets")
@pytest.mark.parametrize(
    ("requested", "name", "reason"), [("auto", "shared memory", "on one host"), ("gloo", "gloo", "1 ask for gloo")]
)
def test_the_choice_of_transport_is_logged(monkeypatch, caplog, requested, name, reason):
    monkeypatch.setenv("STAGEWISE_TRANSPORT", requested)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    with caplog.at_level(logging.INFO, "stagewise.transport"):
        transport = connect(store, KeyValueStatusStore(store, 1), 0, 1, torch.device("cpu"), 30)
    with contextlib.closing(transport):
        (line,) = caplog.messages
        assert transport.name == name
        assert line.startswith(f"Rank 0 uses {name}:") and reason in line
