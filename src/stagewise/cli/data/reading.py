"""Read the examples of a data file, in whichever format it is."""

import logging
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from stagewise.cli.data import objects, tables
from stagewise.cli.data.examples import Chat, Example, Fault, Text, example_of
from stagewise.cli.data.fields import Fields
from stagewise.cli.data.file import LIMIT, File, Record
from stagewise.errors import ConfigError, listing

logger = logging.getLogger(__name__)

_PASSAGE = 2**16
"""Plain text is divided into passages of about this many characters."""
_PLAIN = (".txt", ".text", ".md", ".rst")

Reader = Callable[[File, Fields], Iterator[Record]]


class Data:
    """An iterable of a file's examples, which reads the file anew each time.

    The constructor reads the whole file once, so that a broken record is reported before any weight is loaded.
    """

    def __init__(self, file: File, fields: Fields) -> None:
        file.check()
        self.file = file
        self._fields = fields
        self._reader = _choose_reader(file, fields)
        # The size and the checksum are those of the examples' bytes, so they do not depend on the file's format.
        self.size = 0
        self.checksum = 0
        self.has_chats = False
        count = 0
        longest_size = 0
        for example in self:
            content = self._encoded(example)
            count += 1
            self.size += len(content)
            self.checksum = zlib.crc32(content, self.checksum)
            self.has_chats |= isinstance(example, Chat)
            if len(content) > longest_size:
                self.longest = example
                longest_size = len(content)
        if not count:
            raise file.empty()
        if self._reader is None:
            self.summary = "plain text"
        else:
            self.summary = "1 record" if count == 1 else f"{count:,} records"

    def __iter__(self) -> Iterator[Example]:
        if self._reader is None:
            yield from _passages(self.file)
            return
        for place, record in self._reader(self.file, self._fields):
            try:
                example = example_of(place, record, self._fields)
            except Fault as fault:
                raise self.file.broken(place, str(fault)) from None
            if example:
                yield example

    def _encoded(self, example: Example) -> bytes:
        """Return the example's content in UTF-8. Refuse one that is too long or has a lone surrogate."""
        content = example.content()
        if len(content) > LIMIT + _PASSAGE:
            raise self.file.too_long(example.place)
        try:
            return content.encode()
        except UnicodeEncodeError as error:
            cause = f"the text has half of a character, {content[error.start]!a}. Mend or remove the record."
            raise self.file.broken(example.place, cause) from None


def _passages(file: File) -> Iterator[Text]:
    """Yield plain text, without its blank lines. It is one document, but comes in passages that can be shuffled."""
    lines: list[str] = []
    first = 0  # The number of the passage's first line.
    size = 0
    for number, line in enumerate(file.lines(), start=1):
        line = line.removeprefix("\ufeff").rstrip()
        if not line:
            continue
        if size >= _PASSAGE:
            yield Text(f"line {first}", "", "".join(lines), ends=False)
            lines = []
            size = 0
        if not lines:
            first = number
        lines.append(f"{line}\n")
        size += len(line) + 1
    if lines:
        yield Text(f"line {first}", "", "".join(lines))


def _json_records(file: File, fields: Fields) -> Iterator[Record]:
    for record in objects.records(file):
        if wrapped := _wrapped(record.value, fields):
            yield from (Record(f"{record.place}, record {i}", value) for i, value in enumerate(wrapped, start=1))
        else:
            yield record


def _wrapped(value: Any, fields: Fields) -> list[Any]:
    """Return the records in a wrapper object such as `{"data": [...]}`, or an empty list if `value` is no wrapper."""
    if not isinstance(value, dict) or fields.among(value):
        return []
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and fields.among(lists[0][0]) else []


_READERS: dict[str, Reader] = {
    ".jsonl": _json_records,
    ".ndjson": _json_records,
    ".json": _json_records,
    ".csv": tables.csv_records,
    ".tsv": tables.csv_records,
    ".parquet": tables.parquet_records,
}


def _choose_reader(file: File, fields: Fields) -> Reader | None:
    """Return the reader for the file's format, or None for plain text."""
    _, dot, suffix = file.path.name.lower().strip().removesuffix(".gz").rpartition(".")
    if reader := _READERS.get(dot + suffix):
        return reader
    if dot and dot + suffix not in _PLAIN:
        known = listing([*_PLAIN, *_READERS])
        raise ConfigError(f"Cannot tell the format of {file.path}. Save it as one of these, and name it so: {known}.")
    # Editors add .txt to any name, and spreadsheets use it for tables with tabs. So the first line decides.
    first = next((line for line in file.lines() if line.strip()), "")
    if re.match(r'\s*\[?\s*\{\s*"', first):
        logger.info("Reading %s as JSON, since it begins with an object.", file.path)
        return _json_records
    if "\t" in first and fields.among(first.split("\t")):
        logger.info("Reading %s as a table, since it begins with a header with tabs.", file.path)
        return tables.csv_records
    return None
