"""Read small files, and write them atomically. A failure becomes a `ConfigError` that names the file."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from stagewise.errors import ConfigError

PathLike = str | os.PathLike[str]


def path_of(path: object) -> Path:
    """Check that the user's argument is a path, and expand `~` in it."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"Got a {type(path).__name__} in place of a file's path. Give the path as a str or a Path.")
    return Path(os.path.expanduser(path))


def read(path: Path, max_bytes: int) -> bytes:
    """Return the start of a file, up to `max_bytes`."""
    try:
        with path.open("rb") as file:
            return file.read(max_bytes)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {_cause(error)}. Give the path of a file that save() wrote.") from None


def write(path: Path, text: str) -> None:
    """Replace a file whole or not at all. This makes missing folders, follows links and keeps permissions."""
    try:
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".saving-{uuid.uuid4().hex}")  # Every process of a job may be saving here.
        try:
            with temporary.open("xb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):  # A new file has no permissions to keep.
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot save to {path}: {_cause(error)}. Give a file that can be written to.") from None


def _cause(error: Exception) -> object:
    return getattr(error, "strerror", None) or error
