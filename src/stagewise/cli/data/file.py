"""Read a data file as lines of text, whatever its encoding and whether or not it is compressed."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stagewise.errors import ConfigError

LIMIT = 5_000_000
"""The most characters that one record may have."""
TOO_LONG = f"the record is longer than the limit of {LIMIT:,} characters. Split it up."


class Record(NamedTuple):
    """A JSON value or a table's row, as it was read from a file."""

    place: str
    """Where the record is in its file, such as "line 3"."""
    value: Any


@dataclass(frozen=True)
class File:
    """A data file. It also makes the errors that point at a place in the file."""

    path: Path
    encoding: str | None = None
    """The value of --encoding. A UTF-8 byte-order mark, or the signs of UTF-16 or UTF-32, take precedence."""

    def broken(self, place: str, cause: str) -> ConfigError:
        """Return the error for something wrong at `place`."""
        return ConfigError(f"{self.path}, {place}: {cause}")

    def too_long(self, place: str) -> ConfigError:
        """Return the error for a record that exceeds `LIMIT`."""
        return self.broken(place, TOO_LONG)

    def check(self) -> None:
        """Raise `ConfigError` unless this is a regular file."""
        with self._reading():
            self.path.stat()
        if not self.path.is_file():
            raise ConfigError(f"{self.path} is a folder or a pipe. Give a file, which can be read again in each epoch.")

    def lines(self) -> Iterator[str]:
        """Yield the lines with their line breaks, and refuse one that is longer than `LIMIT`."""
        for number, line in enumerate(self.pieces(), start=1):
            if len(line) > LIMIT and not line.endswith("\n"):
                raise self.too_long(f"line {number}")
            yield line

    def pieces(self) -> Iterator[str]:
        """Yield the lines with their line breaks. A line that is longer than `LIMIT` comes in several pieces."""
        number = 1
        with self._reading(), self._open() as stream:
            try:
                while piece := stream.readline(LIMIT + 1):
                    if "\0" in piece:
                        raise self._not_text(number, stream.encoding, "it has a NUL character")
                    if piece.endswith("\n"):
                        number += 1
                    yield piece
            except UnicodeDecodeError as error:
                # The stream decodes a block at a time, so the bad byte may lie some lines ahead.
                number += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                cause = f"{error.reason}, 0x{error.object[error.start]:02x}"
                raise self._not_text(number, stream.encoding, cause) from None

    def _open(self) -> io.TextIOWrapper:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rb") as stream:
            encoding: str = json.detect_encoding(stream.read(4))  # It goes by a byte-order mark, or by UTF-16's zeros.
        if encoding == "utf-8" and self.encoding:  # UTF-8 is also the answer when the bytes give no sign.
            encoding = self.encoding
        return opener(self.path, "rt", encoding=encoding)

    def _not_text(self, number: int, encoding: str, cause: str) -> ConfigError:
        remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        return self.broken(f"line {number}", f"this is not text in {encoding} ({cause}). {remedy}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn a failure to open or read the file into a `ConfigError`."""
        try:
            yield
        except FileNotFoundError:
            raise ConfigError(f"Cannot find the file {self.path}: it does not exist. Check its path.") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfigError(f"Cannot read {self.path}: {cause}. Give a whole file that you may read.") from None
        except LookupError:
            raise ConfigError(f"Unknown --encoding {self.encoding!r}. Give one such as cp1252 or shift_jis.") from None
