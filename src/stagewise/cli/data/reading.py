"""A file's examples, whatever its form."""

import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from stagewise.cli.data import objects, tables
from stagewise.cli.data.examples import Chat, Example, Fault, Text, example_of
from stagewise.cli.data.fields import Fields
from stagewise.cli.data.file import LIMIT, File, Record
from stagewise.errors import ConfigError, listing

_PASSAGE = 2**16  # characters
_PLAIN = (".txt", ".text", ".md", ".rst")

Reader = Callable[[File, Fields], Iterator[Record]]


class Data:
    """Making one reads the file through, so that a broken record shows before any weight is loaded."""

    def __init__(self, file: File, fields: Fields) -> None:
        file.check()
        self.file, self._fields, self._reader = file, fields, _reader(file, fields)
        self.size = self.checksum = 0
        """Of the examples' bytes, so the same for every form of the same data."""
        self.chats, count, most = False, 0, 0
        for example in self:
            content = self._encoded(example)
            count, self.size, self.checksum = count + 1, self.size + len(content), zlib.crc32(content, self.checksum)
            self.chats |= isinstance(example, Chat)
            if len(content) > most:
                self.longest, most = example, len(content)
        if not count:
            raise file.empty()
        self.summary = f"{count:,} record{'s' * (count > 1)}" if self._reader else "plain text"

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
        if len(content := example.content()) > LIMIT + _PASSAGE:
            raise self.file.too_long(example.place)
        try:
            return content.encode()
        except UnicodeEncodeError as error:
            cause = f"the text has half of a character, {content[error.start]!a}. Mend or remove the record."
            raise self.file.broken(example.place, cause) from None


def _passages(file: File) -> Iterator[Text]:
    """Plain text is one document. It comes in passages, so that a large one can be shuffled."""
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(file.lines(), start=1):
        if not (line := line.removeprefix("\ufeff").rstrip()):
            continue
        if size >= _PASSAGE:
            yield Text(f"line {first}", "", "".join(lines), ends=False)
            lines, first, size = [], 0, 0
        lines.append(f"{line}\n")
        first, size = first or number, size + len(line) + 1
    if lines:
        yield Text(f"line {first}", "", "".join(lines))


def _json_records(file: File, fields: Fields) -> Iterator[Record]:
    for record in objects.records(file):
        if wrapped := _wrapped(record.value, fields):
            yield from (Record(f"{record.place}, record {i}", value) for i, value in enumerate(wrapped, start=1))
        else:
            yield record


def _wrapped(value: Any, fields: Fields) -> list[Any]:
    """The records of `{"data": [...]}`."""
    if not isinstance(value, dict) or fields.among(value):
        return []
    lists = [own for own in value.values() if isinstance(own, list) and own and isinstance(own[0], dict)]
    return lists[0] if len(lists) == 1 and fields.among(lists[0][0]) else []


_READERS: dict[str, Reader] = {
    ".jsonl": _json_records,
    ".ndjson": _json_records,
    ".json": _json_records,
    ".csv": tables.csv_records,
    ".tsv": tables.csv_records,
    ".parquet": tables.parquet_records,
}


def _reader(file: File, fields: Fields) -> Reader | None:
    """None for plain text."""
    _, dot, suffix = file.path.name.lower().strip().removesuffix(".gz").rpartition(".")
    if reader := _READERS.get(dot + suffix):
        return reader
    if dot and dot + suffix not in _PLAIN:
        known = listing([*_PLAIN, *_READERS])
        raise ConfigError(f"Cannot tell the format of {file.path}. Save it as one of these, and name it so: {known}.")
    # Editors add .txt to any name, and spreadsheets give it to tables with tabs.
    first = next((line for line in file.lines() if line.strip()), "")
    if re.match(r'\s*\[?\s*\{\s*"', first):
        return _json_records
    return tables.csv_records if "\t" in first and fields.among(first.split("\t")) else None
