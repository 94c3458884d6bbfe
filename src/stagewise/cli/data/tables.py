"""Read the records of CSV and Parquet files."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stagewise.cli.data.fields import Fields
from stagewise.cli.data.file import LIMIT, File, Record
from stagewise.cli.extras import require
from stagewise.errors import ConfigError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # In a table of one column, a comma is part of the text.
_HEADER_LINES = 10
"""The header must be among this many first lines that are not blank."""


class _Header(NamedTuple):
    """A line read as a header: its number, the columns' names, and the keywords with which `csv.reader` reads it."""

    line: int
    names: list[str]
    dialect: dict[str, Any]


def csv_records(file: File, fields: Fields) -> Iterator[Record]:
    """Yield the rows below the header as dicts, and skip blank ones."""
    csv.field_size_limit(LIMIT)
    if (header := _find_header(file, fields)) is None:
        return
    reader = csv.reader(itertools.islice(file.lines(), header.line, None), strict=True, **header.dialect)
    width = len(header.names)
    place = f"line {header.line + 1}"
    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    remedy = (
                        "Give each column a cell, and put quotes round text that has the separator or a line break."
                    )
                    raise file.broken(place, f"the header has {width} columns, but this row {len(cells)}. {remedy}")
                yield Record(place, dict(zip(header.names, cells, strict=False)))
            place = f"line {header.line + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise file.too_long(place) from None
        remedy = "Close each quoted cell, and double the quotes within it."
        raise file.broken(place, f"this is not valid CSV: a quote is left open or stray ({error}). {remedy}") from None


def _find_header(file: File, fields: Fields) -> _Header | None:
    """Return the first line that names the wanted fields under one of the separators, which settles the separator too.

    Only titles may lie above the header. A title has one filled cell, or fewer than the header. A file
    that has only blank lines gives None.
    """
    nonblank = ((number, line) for number, line in enumerate(file.lines(), start=1) if line.strip(f' "\n{_SEPARATORS}'))
    above: list[_Header] = []
    for number, line in itertools.islice(nonblank, _HEADER_LINES):
        candidates = [_parse_header(number, line, separator) for separator in _SEPARATORS]
        candidates.sort(key=lambda candidate: -len(candidate.names))
        for header in candidates:
            wanted = fields.among(header.names)
            if wanted and all(_filled_cells(title) < max(_filled_cells(header), 2) for title in above):
                if twice := [name for name in wanted if header.names.count(name) > 1]:
                    raise file.broken(f"line {number}", f"two columns are named {twice[0]!r}. Rename one.")
                return header
        above.append(candidates[0])
    if not above:
        return None
    raise file.broken(f"line {above[0].line}", fields.missing(above[0].names))


def _parse_header(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    dialect = {"delimiter": separator if len(cells) > 1 else _NO_SEPARATOR, "skipinitialspace": f"{separator} " in line}
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return _Header(number, names, dialect)


def _filled_cells(header: _Header) -> int:
    return sum(map(bool, header.names))


def parquet_records(file: File, fields: Fields) -> Iterator[Record]:
    """Yield the rows as dicts. Only the wanted columns are read, a few rows at a time."""
    require("pyarrow", "Reading Parquet")
    import pyarrow.parquet

    if not file.path.stat().st_size:
        return
    try:
        with (
            file.path.open("rb") as raw,
            pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as table,
        ):
            names = table.schema_arrow.names
            if not table.metadata.num_rows:
                return
            if not fields.among(names):
                raise file.broken("row 1", fields.missing(names))
            batches = table.iter_batches(batch_size=32, columns=fields.columns(names), use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Record(f"row {number}", record_of(row, names))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {file.path} as Parquet: {str(error).strip()} Save or copy it again.") from None


def record_of(row: dict[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """Return the record for a row of a table in Arrow's format. A column that was not read has the value `...`."""
    return dict.fromkeys(columns, ...) | {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Drop the keys that Arrow has added to an object, because another object in its column has them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
