"""Join the other ranks through a key-value store, on the best transport that suits them all.

No process group is registered with torch.distributed, so the user's own groups and other pipelines are
never disturbed.
"""

import contextlib
import datetime
import functools
import hashlib
import json
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stagewise import private
from stagewise.errors import ConfigError, RankLost, unknown
from stagewise.transport.base import Transport
from stagewise.transport.gloo import GlooTransport
from stagewise.transport.mixed import MixedTransport
from stagewise.transport.nccl import NcclTransport
from stagewise.transport.pulse import Activity, Monitor
from stagewise.transport.routes import address_towards, is_loopback
from stagewise.transport.shared import SharedMemoryTransport
from stagewise.transport.wire import Wire

_WEEK = datetime.timedelta(days=7)  # for NCCL's own timeout: `Monitor` judges instead


def connect(
    store: dist.Store, monitor: Monitor, rank: int, ranks: int, device: torch.device, activity: Activity
) -> Transport:
    """NCCL if each rank has a GPU of its own; else shared memory within a host, and gloo between hosts."""
    allowance = datetime.timedelta(seconds=activity.allowance)
    gather = functools.partial(_gather, store, rank, ranks, allowance)

    def check(waited: float) -> None:
        monitor.check()
        if waited > activity.allowance + activity.timeout * ranks:
            raise RankLost(
                rank, f"Rank {rank} waited {waited:.0f} s for the others. Every process must make each call."
            )

    def gloo(name: str) -> Any:
        terms = private.gloo_options(address, allowance) if address else allowance
        with _meeting(rank):
            return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, ranks, terms)

    with socket.socket(socket.AF_UNIX) as listener:
        if host := _host():
            listener.bind(f"\0stagewise-{secrets.token_hex(8)}")  # an abstract name, which leaves no file
            listener.listen(ranks)
            listener.settimeout(activity.allowance)
        own = [host, host and listener.getsockname().decode(), _gpu(device), forced_transport(), secrets.token_hex()]
        hosts, names, gpus, wishes, tokens = zip(*gather("address", own), strict=True)
        key = hashlib.blake2b((os.environ.get("STAGEWISE_SECRET", "") + tokens[0]).encode()).digest()
        if len(set(gather("proof", _proof(key, "secret", 0).hex()))) > 1:
            raise ConfigError("The processes have different values of STAGEWISE_SECRET. Give each the same.")
        on_nccl = None not in gpus and len(set(gpus)) == ranks > 1 and "gloo" not in wishes
        near = None
        if all(hosts) and len(set(hosts)) < max(ranks, 2) and not on_nccl and "gloo" not in wishes:
            neighbours = {peer: name for peer, name in enumerate(names) if hosts[peer] == host}
            near = SharedMemoryTransport(rank, _sockets(listener, rank, neighbours, key), device, activity, check)
    if near and near.ranks == ranks:
        return near
    address = own_address(store, rank, ranks, allowance)
    if on_nccl:
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, ranks, private.nccl_options(_WEEK))
        return NcclTransport(Wire([gloo("headers")] * 2, nccl, key, device), nccl, activity, check)
    # On one connection, a receiver's word that it is ready would queue behind all that it sends itself.
    far = GlooTransport(Wire([gloo("down"), gloo("up")], None, key, device), activity, check)
    return MixedTransport(near, far) if near else far


def _gather(store: dist.Store, rank: int, ranks: int, limit: datetime.timedelta, topic: str, value: Any) -> list[Any]:
    keys = [f"{topic}/{other}" for other in range(ranks)]
    with _meeting(rank):
        store.set(keys[rank], json.dumps(value))
        store.wait(keys, limit)
        return [json.loads(text) for text in store.multi_get(keys)]


@contextlib.contextmanager
def _meeting(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(
            rank,
            f"Rank {rank} could not join the others: {error}\nEvery process must make the pipeline. "
            "If their hosts have several networks, name one that all share in GLOO_SOCKET_IFNAME.",
        ) from None


def own_address(store: dist.Store, rank: int, ranks: int, limit: datetime.timedelta) -> str | None:
    """Where gloo is to listen, or None to leave that to it: on the route to the store, which all hosts reach.

    The store's own host may find that to be loopback, and then takes its route to another. All ranks must call this.
    """
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    own = address_towards([server.host]) if isinstance(server, dist.TCPStore) else None
    everyone = _gather(store, rank, ranks, limit, "route", own)
    if own is None or os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    return address_towards(filter(None, everyone)) if is_loopback(own) else own


def forced_transport() -> str:
    """`STAGEWISE_TRANSPORT=gloo` rules out shared memory and NCCL."""
    name = os.environ.get("STAGEWISE_TRANSPORT") or "auto"
    if name not in ("auto", "gloo"):
        raise ConfigError(unknown("STAGEWISE_TRANSPORT", name, ("auto", "gloo")))
    return name


def _host() -> str:
    """Equal for the processes of one user that can reach each other's abstract sockets. Only Linux has those."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino} {os.getuid()}"
    except OSError:
        return ""


def _gpu(device: torch.device) -> str | None:
    """What tells NCCL that two ranks have the same GPU."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def _proof(key: bytes, purpose: str, rank: int) -> bytes:
    return rank.to_bytes(4) + hashlib.blake2b(f"{purpose} {rank}".encode(), key=key).digest()


def _sockets(listener: socket.socket, rank: int, names: dict[int, str], key: bytes) -> dict[int, socket.socket]:
    """Any process can reach an abstract socket, so each end checks the other's user, and the caller gives a proof."""
    connections = {}
    for peer in filter(lambda peer: peer < rank, names):
        connections[peer] = connection = socket.socket(socket.AF_UNIX)
        connection.connect(names[peer])
        if not _is_ours(connection):
            raise RankLost(peer, f"Another user's process answers at the address of rank {peer}.")
        connection.sendall(_proof(key, f"to {peer}", rank))
    expected = {_proof(key, f"to {rank}", peer): peer for peer in names if peer > rank}
    while expected:
        connection, _ = listener.accept()
        proof = connection.recv(len(next(iter(expected))), socket.MSG_WAITALL) if _is_ours(connection) else b""
        if proof in expected:
            connections[expected.pop(proof)] = connection
        else:
            connection.close()
    return connections


def _is_ours(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()
