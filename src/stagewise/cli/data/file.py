"""A data file as lines of text."""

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
"""The characters that one record may have."""


class Record(NamedTuple):
    place: str
    """Such as "line 3"."""
    value: Any


@dataclass(frozen=True)
class File:
    path: Path
    encoding: str | None = None
    """For a file that does not show its own."""

    def broken(self, place: str, cause: str) -> ConfigError:
        return ConfigError(f"{self.path}, {place}: {cause}")

    def too_long(self, place: str) -> ConfigError:
        return self.broken(place, f"the record is longer than the limit of {LIMIT:,} characters. Split it up.")

    def empty(self) -> ConfigError:
        return ConfigError(f"{self.path} is empty: it has no text to train on. Give a file with at least one record.")

    def check(self) -> None:
        with self._reading():
            size = self.path.stat().st_size
        if not self.path.is_file():
            raise ConfigError(f"{self.path} is a folder or a pipe. Give a file, which can be read again in each epoch.")
        if not size:
            raise self.empty()

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.pieces(), start=1):
            if len(line) > LIMIT and not line.endswith("\n"):
                raise self.too_long(f"line {number}")
            yield line

    def pieces(self) -> Iterator[str]:
        """Lines, of which a long one comes in several pieces."""
        number = 1
        with self._reading(), self._open() as stream:
            try:
                while piece := stream.readline(LIMIT + 1):
                    if "\0" in piece:
                        raise self._not_text(number, stream.encoding, "it has a NUL character")
                    number += piece.endswith("\n")
                    yield piece
            except UnicodeDecodeError as error:  # it is decoded ahead, a block at a time
                number += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                cause = f"{error.reason}, 0x{error.object[error.start]:02x}"
                raise self._not_text(number, stream.encoding, cause) from None

    def _open(self) -> io.TextIOWrapper:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rb") as stream:
            shown = json.detect_encoding(stream.read(4))  # by the byte-order mark, or by the zeros of UTF-16
        return opener(self.path, "rt", encoding=(self.encoding or shown) if shown == "utf-8" else shown)

    def _not_text(self, number: int, encoding: str, cause: str) -> ConfigError:
        remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        return self.broken(f"line {number}", f"this is not text in {encoding} ({cause}). {remedy}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ConfigError(f"Cannot find the file {self.path}: it does not exist. Check its path.") from None
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfigError(f"Cannot read {self.path}: {cause}. Give a whole file that you may read.") from None
        except LookupError:
            raise ConfigError(f"Unknown --encoding {self.encoding!r}. Give one such as cp1252 or shift_jis.") from None
