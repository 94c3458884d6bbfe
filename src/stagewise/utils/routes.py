"""Find the address and the network interface at which other hosts can reach this one.

Gloo takes the address that the host's name resolves to, which is loopback on many systems. This asks the routing table.
"""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterable

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def address_towards(hosts: Iterable[str]) -> str | None:
    """Return this host's address on the route to the first of `hosts` that is not reached over loopback.

    If every route is over loopback, return the loopback address. If there is no route to any host, return None.
    """
    address = None
    for host in hosts:
        address = _source_address(host) or address
        if address and not is_loopback(address):
            break
    return address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str | None) -> str | None:
    """Return the name of the network interface that has `address`, or None if that is loopback or unknown.

    The name can be found only on Linux, and only for an interface's first IPv4 address.
    """
    if not address or is_loopback(address):
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # The interface has no IPv4 address, or this is not Linux.
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _source_address(host: str) -> str | None:
    """Return the address from which this host would send to `host`, or None if it has no route there."""
    # IPv4 is always tried first, because all ranks must choose the same address family.
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, UnicodeError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # Connecting a UDP socket sends nothing.
            return probe.getsockname()[0]
    return None
