"""A checkpoint's manifest: all its state but the tensors' data. docs/checkpoints.md describes the format."""

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stagewise.checkpoint import folders, shards
from stagewise.checkpoint.encoding import decode
from stagewise.errors import ConfigError

FORMAT = 1
_BYTES = 256 * 2**20

Sections = dict[str, dict[str, Any]]
"""For each kind of state, its entries by name. One rank writes an entry, and any rank can read it alone."""


def joined(parts: Iterable[dict[str, Any]]) -> bytes:
    """The manifest, from each rank's `state` and `tensors`."""
    state: Sections = {}
    table: shards.Table = {}
    for part in parts:
        for section, entries in part["state"].items():
            state.setdefault(section, {}).update(entries)
        table |= part["tensors"]
    body = {"format": FORMAT, "state": state, "tensors": table}
    data = _compact(body | {"crc32": zlib.crc32(_compact(body))}) + b"\n"
    if len(data) > _BYTES:
        raise ConfigError(f"The state besides tensors takes over {_BYTES // 2**20} MiB. Keep large data in tensors.")
    return data


class Checkpoint:
    """A complete checkpoint whose manifest has been checked. Tensors are checked as they are read."""

    def __init__(self, folder: Path, progress: Callable[[], None] = lambda: None) -> None:
        body = _read(folder)
        self.folder, self._state, self._tensors = folder, body["state"], body["tensors"]
        self._reader = shards.Reader(folder, body["tensors"], progress)

    def names(self, section: str) -> list[str]:
        return list(self._state.get(section, ()))

    def has(self, section: str, name: str) -> bool:
        return name in self._state.get(section, ())

    def read(self, section: str, name: str) -> Any:
        """None if there is no such entry."""
        return decode(self._state.get(section, {}).get(name), self._reader.read)

    def section(self, section: str) -> dict[str, Any]:
        return {name: self.read(section, name) for name in self.names(section)}

    def checksum(self, section: str) -> int:
        """Return a checksum of a section's tensors, which does not depend on the ranks that wrote them."""
        names = sorted(name for name in self._tensors if name.startswith(f"{section}/"))
        slices = {name: [place["crc32"] for place in self._tensors[name]["slices"]] for name in names}
        return zlib.crc32(_compact(slices))

    def check(self, section: str, names: Iterable[str]) -> None:
        """Read entries for their checksums alone, so that memory is needed for only one at a time."""
        for name in names:
            self.read(section, name)


def _read(folder: Path) -> dict[str, Any]:
    file = folder / folders.MANIFEST
    try:
        if file.stat().st_size > _BYTES:
            raise ValueError(f"it is larger than {_BYTES // 2**20} MiB")
        body = json.loads(file.read_bytes())
        if not isinstance(body, dict) or type(body.get("format")) is not int:
            raise ValueError("it states no format")
    except (OSError, ValueError, RecursionError) as error:
        raise folders.damaged(folder, f"{file.name} cannot be read: {error}") from None
    if body["format"] > FORMAT:
        raise ConfigError(
            f"The checkpoint {folder} has format {body['format']}, but this version of Stagewise reads formats up to "
            f"{FORMAT}. Upgrade Stagewise."
        )
    if body.pop("crc32", None) != zlib.crc32(_compact(body)):
        raise folders.damaged(folder, f"{file.name} does not match its checksum")
    return body


def _compact(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
