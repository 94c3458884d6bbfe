"""The records of JSON and JSON Lines, whichever the file's name says.

`json.load` would hold a whole array. Here the decoder takes one value at a time from a window that moves over the file.
"""

import json
import re
from collections.abc import Iterator

from stagewise.cli.data.file import LIMIT, File, Record
from stagewise.errors import ConfigError

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_LONGEST_WORD = len("-Infinity")


def records(file: File) -> Iterator[Record]:
    window = _Window(file)
    while mark := window.peek():
        if mark == "[":
            yield from _items(window)
        elif mark == ",":
            window.skip()
        else:
            yield window.record()


def _items(window: "_Window") -> Iterator[Record]:
    window.skip()
    while window.peek() != "]":
        yield window.record()
        if (mark := window.peek()) == ",":
            window.skip()
        elif mark != "]":
            raise window.invalid("Expecting ',' or ']'" if mark else "the file ends before the closing ']'")
    window.skip()


class _Window:
    """It reaches further ahead than a record may be long, so a good record is never cut short by its edge."""

    def __init__(self, file: File) -> None:
        self._file, self._pieces, self._decoder = file, file.pieces(), json.JSONDecoder()
        self._text, self._at, self._line, self._ended = "", 0, 1, False

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > LIMIT:
                return self._text[self._at : self._at + 1]
            self._fill()

    def skip(self) -> None:
        self._at += 1

    def record(self) -> Record:
        """The one that `peek` has found."""
        place = f"line {self._line}"
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            raise self._explained(error, place) from None
        except (RecursionError, ValueError):
            raise self.invalid("it is nested too deeply, or has a number that is too long") from None
        if end - self._at > LIMIT:
            raise self._file.too_long(place)
        self._advance(end)
        return Record(place, value)

    def invalid(self, cause: str) -> ConfigError:
        return self._file.broken(f"line {self._line}", f"this is not valid JSON ({cause}). Mend or remove the record.")

    def _explained(self, error: json.JSONDecodeError, place: str) -> ConfigError:
        at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
        if at_edge and len(self._text) - self._at > LIMIT:
            return self._file.too_long(place)
        if not (later := self._text.count("\n", self._at, error.pos)):
            unclosed = self._text[error.pos : error.pos + 1] == "\n" and "control" in error.msg
            cause = "the line ends within a string" if unclosed else error.msg.removesuffix(" at")
            return self.invalid(f"{cause.removesuffix(' starting')}, at character {error.pos - self._at + 1:,}")
        return self.invalid(f"{error.msg.removesuffix(' at')}, where the record goes on in line {self._line + later}")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        parts, size = [self._text[self._at :]], len(self._text) - self._at
        while size < 1.25 * LIMIT and not self._ended:
            parts.append(piece := next(self._pieces, ""))
            size, self._ended = size + len(piece), not piece
        self._text, self._at = "".join(parts), 0
