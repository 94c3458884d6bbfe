"""Write and read a checkpoint's manifest, the JSON file that holds everything except the tensors' data.

docs/checkpoints.md describes the format.
"""

import functools
import json
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from stagewise.checkpoint import folders, shards
from stagewise.checkpoint.encoding import decode
from stagewise.errors import ConfigError
from stagewise.values.regions import Region

FORMAT = 2
BASE = "base"
"""The section that format 2 has added. A checkpoint without it is written as format 1, for older releases to read."""
_MAX_BYTES = 256 * 2**20

Sections = dict[str, dict[str, Any]]
"""A checkpoint's state, by section and then by entry name. Any rank can read an entry, whichever ranks wrote it."""


def from_receipts(receipts: Iterable[dict[str, Any]]) -> bytes:
    """Return the manifest's content, which merges the `state` and the `tensors` of every rank's receipt."""
    state: Sections = {}
    table: shards.Table = {}
    for receipt in receipts:
        for section, entries in receipt["state"].items():
            state.setdefault(section, {}).update(entries)
        for name, entry in receipt["tensors"].items():
            table.setdefault(name, entry | {"slices": []})["slices"] += entry["slices"]
    body = {"format": FORMAT if state.get(BASE) else 1, "state": state, "tensors": table}
    data = _compact(body | {"crc32": zlib.crc32(_compact(body))}) + b"\n"
    if len(data) > _MAX_BYTES:
        raise ConfigError(
            f"The state besides tensors takes over {_MAX_BYTES // 2**20} MiB. Keep large data in tensors."
        )
    return data


class Checkpoint:
    """Reads a complete checkpoint. The manifest is verified at once, and each tensor when it is read.

    `progress` is called after each slice of a tensor has been read.
    """

    def __init__(self, folder: Path, progress: Callable[[], None] = lambda: None) -> None:
        self.folder = folder
        body = _read(folder)
        self._state, self._tensors = body["state"], body["tensors"]
        self._reader = shards.Reader(folder, body["tensors"], progress)

    def names(self, section: str) -> Collection[str]:
        """Return the names of a section's entries."""
        return self._state.get(section, {}).keys()

    def read(self, section: str, name: str, region: Region | None = None) -> Any:
        """Return an entry, with its tensors on the CPU, or None if there is none. For `region`, see `Reader.read`."""
        return decode(self._state.get(section, {}).get(name), functools.partial(self._reader.read, region=region))

    def section(self, section: str) -> dict[str, Any]:
        """Return all entries of a section, by name."""
        return {name: self.read(section, name) for name in self.names(section)}

    def checksum(self, section: str) -> int:
        """Return a checksum of a section's tensors, by which a copy of this checkpoint is known again."""
        names = sorted(name for name in self._tensors if name.startswith(f"{section}/"))
        slices = {name: [stored["crc32"] for stored in self._tensors[name]["slices"]] for name in names}
        return zlib.crc32(_compact(slices))

    def check(
        self, section: str, names: Iterable[str], region_of: Callable[[str], Region | None] = lambda _: None
    ) -> None:
        """Verify the checksums of these entries. They are read and dropped, so only one is in memory at a time."""
        for name in names:
            self.read(section, name, region_of(name))


def _read(folder: Path) -> dict[str, Any]:
    """Return the parsed manifest, after checking its size, its format and its checksum."""
    file = folder / folders.MANIFEST
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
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
