"""Read the records of a JSON or JSON Lines file. Either form is accepted, whatever the file's name says.

`json.load` would hold a whole array. Here the decoder takes one value at a time from a window that moves over the file.
"""

import json
import re
from collections.abc import Iterator

from stagewise.cli.data.file import LIMIT, File, Record
from stagewise.errors import ConfigError

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were concatenated keep their byte-order marks.
_LONGEST_WORD = len("-Infinity")
"""An error this close to the window's end may only mean that the window has cut one of JSON's keywords short."""


def records(file: File) -> Iterator[Record]:
    """Yield the file's top-level values. A top-level array yields its items instead."""
    window = _Window(file)
    while character := window.peek():
        if character == "[":
            yield from _array_items(window)
        elif character == ",":
            window.skip()
        else:
            yield window.record()


def is_one_object(file: File) -> bool:
    """Return whether the whole file is a single object."""
    window = _Window(file)
    if window.peek() != "{":
        return False
    window.record()
    return not window.peek()


def _array_items(window: "_Window") -> Iterator[Record]:
    """Yield the items of the array whose opening bracket is the next character."""
    window.skip()
    while window.peek() != "]":
        yield window.record()
        character = window.peek()
        if character == ",":
            window.skip()
        elif character != "]":
            raise window.invalid("Expecting ',' or ']'" if character else "the file ends before the closing ']'")
    window.skip()


class _Window:
    """A stretch of the file's text, with a position in it.

    The window reaches further ahead than a record may be long, so its end never cuts a valid record short.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self._pieces = file.pieces()
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0  # The position in `_text`.
        self._line = 1  # The file's line at that position.
        self._ended = False  # Whether `_text` reaches the end of the file.

    def peek(self) -> str:
        """Skip whitespace, and return the next character without consuming it. Return "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > LIMIT:
                return self._text[self._at : self._at + 1]
            self._fill()

    def skip(self) -> None:
        """Consume the character that `peek` has returned."""
        self._at += 1

    def record(self) -> Record:
        """Decode and consume the value that starts at the character which `peek` has returned."""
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
        """Return the error for invalid JSON in the current line."""
        return self._file.broken(f"line {self._line}", f"this is not valid JSON ({cause}). Mend or remove the record.")

    def _explained(self, error: json.JSONDecodeError, place: str) -> ConfigError:
        """Restate the decoder's error, whose positions are the window's, in terms of the file and the record."""
        at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
        if at_edge and len(self._text) - self._at > LIMIT:
            return self._file.too_long(place)
        later = self._text.count("\n", self._at, error.pos)  # The error is so many lines below the record's start.
        if not later:
            unclosed = self._text[error.pos : error.pos + 1] == "\n" and "control" in error.msg
            cause = "the line ends within a string" if unclosed else error.msg.removesuffix(" at")
            return self.invalid(f"{cause.removesuffix(' starting')}, at character {error.pos - self._at + 1:,}")
        return self.invalid(f"{error.msg.removesuffix(' at')}, where the record goes on in line {self._line + later}")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        """Drop the text that has been consumed, and read ahead."""
        parts = [self._text[self._at :]]
        size = len(parts[0])
        while size < 1.25 * LIMIT and not self._ended:
            piece = next(self._pieces, "")
            parts.append(piece)
            size += len(piece)
            self._ended = not piece
        self._text = "".join(parts)
        self._at = 0
