"""Which of this host's addresses the other hosts can reach.

Gloo takes the one that the host's name resolves to, and on many systems that is loopback. The routing table knows.
"""

import contextlib
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterable

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def address_towards(hosts: Iterable[str]) -> str | None:
    """Ours on the route to the first of them that is elsewhere; else loopback; and None if there is no route."""
    found = None
    for host in hosts:
        found = _source(host) or found
        if found and not is_loopback(found):
            break
    return found


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_of(address: str | None) -> str | None:
    """Known only on Linux, for an interface's first IPv4 address, and not for loopback."""
    if not address or is_loopback(address):
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def _source(host: str) -> str | None:
    """IPv4 comes first, as all ranks must choose the same kind."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, UnicodeError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # this sends nothing
            return probe.getsockname()[0]
    return None
