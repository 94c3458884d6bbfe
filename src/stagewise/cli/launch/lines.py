"""Read the launcher's small text files: the hostfile and .deepspeed_env."""

from collections.abc import Iterator
from pathlib import Path

from stagewise.errors import ConfigError

_MAX_CHARACTERS = 2**20


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line's number and its stripped text, except for blank lines and comments."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:  # Comments may be in any encoding.
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check its name and permissions.") from None
    if len(text) > _MAX_CHARACTERS:
        raise ConfigError(f"{path} is longer than {_MAX_CHARACTERS:,} characters. Check that it is the right file.")
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            yield number, line
