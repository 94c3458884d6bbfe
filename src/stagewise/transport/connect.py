"""Connect the ranks through a key-value store, with the best transport that suits them all.

No process group is registered with torch.distributed, so the user's own process groups and other pipelines are
never disturbed.
"""

import contextlib
import datetime
import functools
import hashlib
import json
import logging
import os
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from stagewise.transport.health.status_store import StatusStore
from stagewise.transport.mixed import MixedTransport
from stagewise.transport.nccl import NcclTransport, nccl_group
from stagewise.transport.shm.transport import SharedMemoryTransport
from stagewise.transport.wire import Wire
from stagewise.utils import accelerator
from stagewise.utils.routes import address_towards, is_loopback

logger = logging.getLogger(__name__)

_TOKEN_BYTES = 32


def connect(
    store: dist.Store, status_store: StatusStore, rank: int, ranks: int, device: torch.device, timeout: float
) -> Transport:
    """Return this rank's transport. All ranks must call this.

    The choice is NCCL if each rank has a GPU of its own. Otherwise it is shared memory within a host, and gloo
    between hosts. If any rank has `STAGEWISE_TRANSPORT=gloo`, all use gloo alone.
    """
    activity = Activity(timeout)
    monitor = Monitor(status_store, timeout, rank)
    allowance = datetime.timedelta(seconds=activity.allowance)
    all_gather = functools.partial(_all_gather, store, rank, ranks, allowance)
    stopwatch = Stopwatch()

    def check_peers(waited: float) -> None:
        """Raise `RankLost` if a rank is stuck or gone. A transport calls this regularly while it waits."""
        monitor.check()
        if stopwatch.read(waited) > activity.allowance + timeout * ranks:
            raise RankLost(
                rank, f"Rank {rank} waited {waited:.0f} s for the others. Every process must make each call."
            )

    made: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def store_for(name: str, members: Sequence[int]) -> dist.Store:
        """Return a part of the store for a new process group. The same members may have several."""
        key = name, tuple(members)
        made[key] += 1
        digest = hashlib.blake2b(repr(list(members)).encode(), digest_size=8).hexdigest()
        return dist.PrefixStore(f"{name}/{digest}/{made[key]}", store)

    def gloo_group(name: str, members: Sequence[int] = range(ranks)) -> Any:
        options = private.gloo_options(address, allowance) if address else allowance
        with _explain_store_errors(rank):
            return dist.ProcessGroupGloo(store_for(name, members), members.index(rank), len(members), options)

    def new_nccl_group(name: str, members: Sequence[int] = range(ranks)) -> Any:
        return nccl_group(store_for(name, members), members.index(rank), len(members))

    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as close_unless_used:
        if host := liveness.host():
            listener.bind(f"\0stagewise-{secrets.token_hex(8)}")  # an abstract name, which leaves no file
            listener.listen(ranks)
            listener.settimeout(activity.allowance)
        description = [host, listener.getsockname().decode() if host else "", _gpu_id(device), forced_transport()]
        hosts, socket_names, gpus, requested = zip(*all_gather("address", description), strict=True)
        same_host = {peer: name for peer, name in enumerate(socket_names) if host and hosts[peer] == host}
        connections = _sockets(listener, rank, same_host, hashlib.blake2b("".join(socket_names).encode()).digest())
        for connection in connections.values():
            close_unless_used.enter_context(connection)
        one_host = len(same_host) == ranks
        key = _agree_on_key(store, all_gather, rank, connections if one_host else None)
        use_nccl = None not in gpus and len(set(gpus)) == ranks > 1 and "gloo" not in requested
        shared_memory = None
        if all(hosts) and len(set(hosts)) < max(ranks, 2) and not use_nccl and "gloo" not in requested:
            shared_memory = SharedMemoryTransport(rank, connections, device, activity, check_peers)
            close_unless_used.pop_all()
    if shared_memory and one_host:
        logger.info("Rank %d uses shared memory: all %d ranks are on one host, without a GPU each.", rank, ranks)
        return shared_memory
    descriptors.require(rank, ranks)
    route = _route_address(store, rank, ranks, allowance)
    address = None if os.environ.get("GLOO_SOCKET_IFNAME") else route
    transport: Transport
    if use_nccl:
        nccl = new_nccl_group("nccl")
        wire = Wire([gloo_group("headers")] * 2, nccl, key, device)
        transport = NcclTransport(wire, nccl, functools.partial(new_nccl_group, "collectives"), activity, check_peers)
    else:
        # Each direction has its own process group. On a single connection, a receiver's signal that it is ready
        # would queue behind all the data that it is sending itself.
        wire = Wire([gloo_group("down"), gloo_group("up")], None, key, device)
        gloo = GlooTransport(wire, functools.partial(gloo_group, "collectives"), activity, check_peers)
        transport = MixedTransport(shared_memory, gloo) if shared_memory else gloo
    if not one_host:
        on_loopback = os.environ.get("GLOO_SOCKET_IFNAME") in ("lo", "lo0")  # as for local workers on macOS
        transport.address = "127.0.0.1" if on_loopback else route
    logger.info(
        "Rank %d uses %s: %d ranks have %d different GPUs, %d share this host's memory, and %d ask for gloo.",
        rank,
        transport.name,
        ranks,
        len(set(gpus) - {None}),
        len(same_host),
        requested.count("gloo"),
    )
    return transport


def own_address(store: dist.Store, rank: int, ranks: int, timeout: datetime.timedelta) -> str | None:
    """Return the address at which gloo should listen, or None to let gloo choose. All ranks must call this."""
    route = _route_address(store, rank, ranks, timeout)
    return None if os.environ.get("GLOO_SOCKET_IFNAME") else route


def forced_transport() -> str:
    """Return the checked value of `STAGEWISE_TRANSPORT`: "auto", or "gloo" to rule out shared memory and NCCL."""
    name = os.environ.get("STAGEWISE_TRANSPORT") or "auto"
    if name not in ("auto", "gloo"):
        raise ConfigError(unknown("STAGEWISE_TRANSPORT", name, ("auto", "gloo")))
    return name


def _agree_on_key(
    store: dist.Store,
    all_gather: Callable[[str, Any], list[Any]],
    rank: int,
    connections: dict[int, socket.socket] | None,
) -> bytes:
    """Return the key that authenticates messages, derived from `STAGEWISE_SECRET` and a token that rank 0 draws.

    Anyone who reaches the store can read it. So the token travels over `connections` if these join all ranks.
    Otherwise it stays in the store only until every rank has proved that it has the key.
    """
    token = secrets.token_bytes(_TOKEN_BYTES)
    try:
        if connections is None:
            token = bytes.fromhex(all_gather("token", token.hex() if rank == 0 else None)[0])
        elif rank == 0:
            for peer, connection in connections.items():
                with _explain_socket_errors(peer):
                    connection.sendall(token)
        else:
            with _explain_socket_errors(0):
                token = connections[0].recv(_TOKEN_BYTES, socket.MSG_WAITALL)
                if not token:
                    raise ConnectionResetError
        key = hashlib.blake2b(os.fsencode(os.environ.get("STAGEWISE_SECRET", "")) + token).digest()
        if len(set(all_gather("proof", _proof(key, "secret", 0).hex()))) > 1:
            raise ConfigError("The processes have different values of STAGEWISE_SECRET. Give each the same.")
    finally:
        if connections is None and rank == 0:
            with _explain_store_errors(0):
                store.delete_key("token/0")
    return key


def _all_gather(
    store: dist.Store, rank: int, ranks: int, timeout: datetime.timedelta, topic: str, value: Any
) -> list[Any]:
    """All-gather a JSON value through the store, since no transport exists yet."""
    keys = [f"{topic}/{peer}" for peer in range(ranks)]
    with _explain_store_errors(rank):
        store.set(keys[rank], json.dumps(value))
        store.wait(keys, timeout)
        return [json.loads(text) for text in store.multi_get(keys)]


@contextlib.contextmanager
def _explain_socket_errors(peer: int) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise RankLost(peer, f"Rank {peer} failed or ended while the ranks were joining.") from None


@contextlib.contextmanager
def _explain_store_errors(rank: int) -> Iterator[None]:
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


def _route_address(store: dist.Store, rank: int, ranks: int, timeout: datetime.timedelta) -> str | None:
    """Return this host's address on its route to the store, which all hosts reach. All ranks must call this.

    On the store's own host that address may be loopback, and then the route to another rank's host is used.
    """
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    address = address_towards([server.host]) if isinstance(server, dist.TCPStore) else None
    all_addresses = _all_gather(store, rank, ranks, timeout, "route", address)
    if address is not None and is_loopback(address):
        return address_towards(filter(None, all_addresses))
    return address


def _gpu_id(device: torch.device) -> str | None:
    """Return a text that is equal for ranks that NCCL takes to share a GPU, or None if NCCL cannot use the device."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{accelerator.describe(device).uuid}"


def _proof(key: bytes, purpose: str, rank: int) -> bytes:
    """Return bytes with which a rank proves that it has the key, without revealing the key."""
    return rank.to_bytes(4) + hashlib.blake2b(f"{purpose} {rank}".encode(), key=key).digest()


def _sockets(listener: socket.socket, rank: int, names: dict[int, str], key: bytes) -> dict[int, socket.socket]:
    """Return a Unix socket to each other rank in `names`: connect to the lower ranks, and accept the higher ones.

    Any process can reach an abstract socket, so each end checks the other end's user, and `key` tells jobs apart.
    """
    connections = {}
    for peer in filter(lambda peer: peer < rank, names):
        connections[peer] = connection = socket.socket(socket.AF_UNIX)
        with _explain_socket_errors(peer):
            connection.connect(names[peer])
            if not _is_same_user(connection):
                raise RankLost(peer, f"Another user's process answers at the address of rank {peer}.")
            connection.sendall(_proof(key, f"to {peer}", rank))
    expected = {_proof(key, f"to {rank}", peer): peer for peer in names if peer > rank}
    while expected:
        connection, _ = listener.accept()
        proof = connection.recv(len(next(iter(expected))), socket.MSG_WAITALL) if _is_same_user(connection) else b""
        if proof in expected:
            connections[expected.pop(proof)] = connection
        else:
            logger.info("Rank %d refused a connection from a process that is not of this job.", rank)
            connection.close()
    return connections


def _is_same_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()
