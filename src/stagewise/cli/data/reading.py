"""Read the examples of all sources of data, in whichever format they are."""

import copy
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from stagewise.cli.data import sources
from stagewise.cli.data.chats import Fault
from stagewise.cli.data.examples import Chat, Example, Text, example_of
from stagewise.cli.data.fields import Fields, folded
from stagewise.cli.data.file import LIMIT, TOO_LONG, File
from stagewise.errors import ConfigError, listing

_PASSAGE = 2**16
"""Plain text is divided into passages of about this many characters."""
_NOT_IN_FORMAT_2 = ("system", "input", "context", "history", "chat_template_kwargs")
"""The fields that do not count towards the checksum in an output folder of format 1 or 2."""


class Data:
    """An iterable of the sources' examples, which reads them anew each time.

    The constructor reads everything once, so that a broken record is reported before any weight is loaded.
    """

    def __init__(self, found: Sequence[sources.Source], fields: Fields) -> None:
        self.sources, self._fields = found, fields
        self.name = listing((source.path for source in found), 4)
        self.unused: dict[str, Any] = {}
        """Its keys are the names of the records' fields that have no bearing on the examples."""
        self._passage = _PASSAGE
        self._chosen: frozenset[int] = frozenset()
        self._keeps_chosen = False
        self._measure()

    def __iter__(self) -> Iterator[Example]:
        return (item for at, item in enumerate(self._examples()) if (at in self._chosen) == self._keeps_chosen)

    @property
    def summary(self) -> str:
        if self._is_plain:
            return "plain text"
        return "1 record" if self.count == 1 else f"{self.count:,} records"

    def identity(self, of_format_2: bool = False) -> str:
        """Return the examples' size and checksum, by which a run knows its data in any format of file."""
        size, checksum = self.size, self._checksum
        if of_format_2:
            size = checksum = 0
            for content in map(_encoded, self._examples(of_format_2=True)):
                size, checksum = size + len(content), zlib.crc32(content, checksum)
        return f"{size} bytes, checksum {checksum:08x}"

    def split(self, share: float) -> tuple["Data", "Data"]:
        """Return the data without a `share` of its examples, and that share. The same data always splits alike."""
        whole = copy.copy(self)
        whole._passage = min(_PASSAGE, max(256, round(self.size * min(share, 1 - share) / 4)))
        count = sum(1 for _ in whole)
        if count < 2:
            raise ConfigError(f"{self.name} is too short to set a share of it aside. Give --eval a file instead.")
        whole._chosen = frozenset(random.Random(0).sample(range(count), min(max(round(share * count), 1), count - 1)))
        held_out = copy.copy(whole)
        held_out._keeps_chosen = True
        for part in (whole, held_out):
            part._measure()
        return whole, held_out

    def empty(self) -> ConfigError:
        """Return the error for data with nothing to train on."""
        return ConfigError(f"{self.name} is empty: it has no text to train on. Give data with at least one record.")

    def _measure(self) -> None:
        self.count = self.size = self._checksum = longest_size = 0
        self.has_chats, self._is_plain = False, True
        for example in self:
            content = _encoded(example)
            self.count += 1
            self.size += len(content)
            self._checksum = zlib.crc32(content, self._checksum)
            self.has_chats |= isinstance(example, Chat)
            if len(content) > longest_size:
                self.longest, longest_size = example, len(content)
        if not self.count:
            raise self.empty()

    def _examples(self, of_format_2: bool = False) -> Iterator[Example]:
        for source in self.sources:
            records = sources.records(source, self._fields)
            if records is None:
                assert isinstance(source, File)
                yield from _passages(source, self._passage, is_stripped=of_format_2)
                continue
            self._is_plain = False
            for place, record in records:
                if of_format_2 and isinstance(record, dict):
                    chosen = self._fields.among(record)
                    record = {k: v for k, v in record.items() if k in chosen or folded(k) not in _NOT_IN_FORMAT_2}
                try:
                    example = example_of(f"{source.path}, {place}", record, self._fields, self.unused)
                except Fault as fault:
                    raise ConfigError(f"{source.path}, {place}: {fault}") from None
                if example:
                    yield example


def _encoded(example: Example) -> bytes:
    """Return the example's content in UTF-8. Refuse one that is too long or has a lone surrogate."""
    content = example.content()
    if len(content) > LIMIT + _PASSAGE:
        raise ConfigError(f"{example.place}: {TOO_LONG}")
    try:
        return content.encode()
    except UnicodeEncodeError as error:
        cause = f"the text has half of a character, {content[error.start]!a}. Mend or remove the record."
        raise ConfigError(f"{example.place}: {cause}") from None


def _passages(file: File, length: int, is_stripped: bool) -> Iterator[Text]:
    """Yield plain text as it is written. It is one document, but comes in passages that can be shuffled.

    If it `is_stripped`, blank lines and the spaces that end a line are left out.
    """
    lines: list[str] = []
    first, size, has_text = 1, 0, False  # `first` is the number of the passage's first line.
    for number, line in enumerate(file.lines(), start=1):
        line = line.removeprefix("\ufeff")  # Files that were concatenated keep their byte-order marks.
        is_blank = not line.strip()
        if is_stripped:
            line = "" if is_blank else f"{line.rstrip()}\n"
        # Blank lines stay with the text before them, which is where the model must learn to write them.
        if size >= (LIMIT if is_blank else length):
            yield Text(f"{file.path}, line {first}", "", "".join(lines), ends=False)
            lines, first, size = [], number, 0
        lines.append(line)
        size += len(line)
        has_text |= not is_blank
    if has_text:
        yield Text(f"{file.path}, line {first}", "", "".join(lines))
