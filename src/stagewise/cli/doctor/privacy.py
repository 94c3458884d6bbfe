"""Take names, folders, addresses and secrets out of errors and output, so that a report can be made public."""

import contextlib
import getpass
import ipaddress
import os
import re
import socket
from collections.abc import Iterable

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Shorter values are settings, as in TOKENIZERS_PARALLELISM=false.
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s'\"]+")
_FOLDERS = re.compile(r"(?<![\w/])/(?:[^\s/'\"]+/)+")
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)")
_LIKE_IPV6 = re.compile(r"(?<![\w:])[0-9a-fA-F]*(?::[0-9a-fA-F]*){2,}(?![\w:])")


def own_names() -> list[str]:
    """Return the names of this process's user and host, and of its job's first host."""
    host = socket.gethostname()
    names = [host.partition(".")[0], host, os.environ.get("MASTER_ADDR", "")]
    with contextlib.suppress(KeyError, OSError):  # In a container, the user may have no name.
        names.append(getpass.getuser())
    return names


def scrubbed(text: str, other_names: Iterable[str] = ()) -> str:
    """Return `text` with placeholders for all that is private. `other_names` are the other workers' `own_names`."""
    for variable, value in os.environ.items():
        if _SECRET_NAME.search(variable) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = _URL.sub("<address>", text)
    if home := os.path.expanduser("~").rstrip("/"):
        text = re.sub(rf"{re.escape(home)}\b", "/~", text)
    text = _FOLDERS.sub(".../", text)
    text = _LIKE_IPV6.sub(_without_ipv6, _IPV4.sub("<address>", text))
    for name in sorted({*own_names(), *other_names} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "<name>", text)
    return text


def _without_ipv6(match: re.Match[str]) -> str:
    address = match[0] if match[0].endswith("::") else match[0].rstrip(":")
    try:
        ipaddress.IPv6Address(address)
    except ValueError:  # It is a time of day, for example.
        return match[0]
    return "<address>" + match[0].removeprefix(address)
