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
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from stagewise import private
from stagewise.errors import ConfigError, RankLost, unknown
from stagewise.transport import descriptors
from stagewise.transport.base import Transport
from stagewise.transport.gloo import GlooTransport
from stagewise.transport.health import liveness
from stagewise.transport.health.heartbeat import Activity, Monitor, Stopwatch
from stagewise.transport.mixed import MixedTransport
from stagewise.transport.nccl import NcclTransport
from stagewise.transport.shm.transport import SharedMemoryTransport
from stagewise.transport.wire import Wire
from stagewise.utils.routes import address_towards, is_loopback

_WEEK = datetime.timedelta(days=7)  # for NCCL's own timeout: `Monitor` judges instead
_TOKEN_BYTES = 32


def connect(
    store: dist.Store, monitor: Monitor, rank: int, ranks: int, device: torch.device, activity: Activity
) -> Transport:
    """NCCL if each rank has a GPU of its own; else shared memory within a host, and gloo between hosts."""
    allowance = datetime.timedelta(seconds=activity.allowance)
    gather, waiting = functools.partial(_gather, store, rank, ranks, allowance), Stopwatch()

    def check(waited: float) -> None:
        monitor.check()
        if waiting.read(waited) > activity.allowance + activity.timeout * ranks:
            raise RankLost(
                rank, f"Rank {rank} waited {waited:.0f} s for the others. Every process must make each call."
            )

    def gloo(name: str) -> Any:
        terms = private.gloo_options(address, allowance) if address else allowance
        with _meeting(rank):
            return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, ranks, terms)

    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as unused:
        if host := liveness.host():
            listener.bind(f"\0stagewise-{secrets.token_hex(8)}")  # an abstract name, which leaves no file
            listener.listen(ranks)
            listener.settimeout(activity.allowance)
        own = [host, host and listener.getsockname().decode(), _gpu(device), forced_transport()]
        hosts, names, gpus, wishes = zip(*gather("address", own), strict=True)
        neighbours = {peer: name for peer, name in enumerate(names) if host and hosts[peer] == host}
        connections = _sockets(listener, rank, neighbours, hashlib.blake2b("".join(names).encode()).digest())
        for connection in connections.values():
            unused.enter_context(connection)
        one_host = len(neighbours) == ranks
        key = _key(store, gather, rank, connections if one_host else None)
        on_nccl = None not in gpus and len(set(gpus)) == ranks > 1 and "gloo" not in wishes
        near = None
        if all(hosts) and len(set(hosts)) < max(ranks, 2) and not on_nccl and "gloo" not in wishes:
            near = SharedMemoryTransport(rank, connections, device, activity, check)
            unused.pop_all()
    if near and one_host:
        return near
    descriptors.require(rank, ranks)
    route = _route(store, rank, ranks, allowance)
    address = None if os.environ.get("GLOO_SOCKET_IFNAME") else route
    transport: Transport
    if on_nccl:
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, ranks, private.nccl_options(_WEEK))
        transport = NcclTransport(Wire([gloo("headers")] * 2, nccl, key, device), nccl, activity, check)
    else:
        # On one connection, a receiver's word that it is ready would queue behind all that it sends itself.
        far = GlooTransport(Wire([gloo("down"), gloo("up")], None, key, device), activity, check)
        transport = MixedTransport(near, far) if near else far
    if not one_host:
        on_loopback = os.environ.get("GLOO_SOCKET_IFNAME") in ("lo", "lo0")  # as for local workers on macOS
        transport.address = "127.0.0.1" if on_loopback else route
    return transport


def _key(
    store: dist.Store, gather: Callable[[str, Any], list[Any]], rank: int, connections: dict[int, socket.socket] | None
) -> bytes:
    """Agree on the key that seals messages, from a token that rank 0 draws.

    Anyone who reaches the store can read it. So the token goes over the `connections` if they join all ranks, and
    otherwise lies in the store only until every rank has shown that it has the key.
    """
    token = secrets.token_bytes(_TOKEN_BYTES)
    with contextlib.ExitStack() as cleanup:
        if connections is None:
            if rank == 0:
                cleanup.callback(_remove, store, "token/0")
            token = bytes.fromhex(gather("token", token.hex() if rank == 0 else None)[0])
        elif rank == 0:
            for peer, connection in connections.items():
                with _joining(peer):
                    connection.sendall(token)
        else:
            with _joining(0):
                token = connections[0].recv(_TOKEN_BYTES, socket.MSG_WAITALL)
                if not token:
                    raise ConnectionResetError
        key = hashlib.blake2b(os.fsencode(os.environ.get("STAGEWISE_SECRET", "")) + token).digest()
        if len(set(gather("proof", _proof(key, "secret", 0).hex()))) > 1:
            raise ConfigError("The processes have different values of STAGEWISE_SECRET. Give each the same.")
    return key


def _remove(store: dist.Store, name: str) -> None:
    with _meeting(0):
        store.delete_key(name)


@contextlib.contextmanager
def _joining(peer: int) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise RankLost(peer, f"Rank {peer} failed or ended while the ranks were joining.") from None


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
        if descriptors.is_shortage(error):
            raise
        raise RankLost(
            rank,
            f"Rank {rank} could not join the others: {error}\nEvery process must make the pipeline. "
            "If their hosts have several networks, name one that all share in GLOO_SOCKET_IFNAME.",
        ) from None


def own_address(store: dist.Store, rank: int, ranks: int, limit: datetime.timedelta) -> str | None:
    """Where gloo is to listen, or None to leave that to it. All ranks must call this."""
    route = _route(store, rank, ranks, limit)
    return None if os.environ.get("GLOO_SOCKET_IFNAME") else route


def _route(store: dist.Store, rank: int, ranks: int, limit: datetime.timedelta) -> str | None:
    """Return this host's address on the route to the store, which all hosts reach.

    The store's own host may find that to be loopback, and then takes its route to another.
    """
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    own = address_towards([server.host]) if isinstance(server, dist.TCPStore) else None
    everyone = _gather(store, rank, ranks, limit, "route", own)
    if own is None:
        return None
    return address_towards(filter(None, everyone)) if is_loopback(own) else own


def forced_transport() -> str:
    """`STAGEWISE_TRANSPORT=gloo` rules out shared memory and NCCL."""
    name = os.environ.get("STAGEWISE_TRANSPORT") or "auto"
    if name not in ("auto", "gloo"):
        raise ConfigError(unknown("STAGEWISE_TRANSPORT", name, ("auto", "gloo")))
    return name


def _gpu(device: torch.device) -> str | None:
    """What tells NCCL that two ranks have the same GPU."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def _proof(key: bytes, purpose: str, rank: int) -> bytes:
    return rank.to_bytes(4) + hashlib.blake2b(f"{purpose} {rank}".encode(), key=key).digest()


def _sockets(listener: socket.socket, rank: int, names: dict[int, str], key: bytes) -> dict[int, socket.socket]:
    """Any process can reach an abstract socket, so each end checks the other's user. `key` tells jobs apart."""
    connections = {}
    for peer in filter(lambda peer: peer < rank, names):
        connections[peer] = connection = socket.socket(socket.AF_UNIX)
        with _joining(peer):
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
