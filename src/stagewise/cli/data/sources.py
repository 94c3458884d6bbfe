"""Find the files or the data set that the arguments name, and read the records of each."""

import glob
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from stagewise.cli.data import objects, tables
from stagewise.cli.data.data_sets import DataSet, is_saved
from stagewise.cli.data.fields import Fields, folded
from stagewise.cli.data.file import File, Record
from stagewise.cli.terminal import warn
from stagewise.errors import ConfigError, listing

logger = logging.getLogger(__name__)

Source = File | DataSet
Reader = Callable[[File, Fields], Iterator[Record]]

_PLAIN = (".txt", ".text", ".md", ".rst")
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find(
    names: Sequence[str], encoding: str | None = None, split: str | None = None, subset: str | None = None
) -> list[Source]:
    """Return the sources for some files, folders, patterns and data sets. A file that is named twice counts once."""
    sources: dict[object, Source] = {}
    for name in names:
        path = Path(name).expanduser()
        is_by_name = not path.exists() and _NAME.fullmatch(name) and not (path.parent.exists() or _is_known(path))
        if is_by_name or (path.is_dir() and (split or subset or is_saved(path))):
            sources[name] = DataSet(name if is_by_name else str(path), split, subset)
            continue
        if split or subset:
            raise ConfigError(f"A split or a subset belongs to a data set, but {name} is none. Leave that flag out.")
        for file in _files(path):
            sources.setdefault(file.resolve(), File(file, encoding))
    return list(sources.values())


def records(source: Source, fields: Fields) -> Iterator[Record] | None:
    """Return an iterator over a source's records, or None if it is plain text."""
    if isinstance(source, DataSet):
        return source.records(fields)
    reader = _choose_reader(source, fields)
    return reader(source, fields) if reader else None


def _files(path: Path) -> list[Path]:
    """Return the file itself, or the data files in a folder, or those that match a pattern, in a fixed order."""
    if path.is_dir():
        found = _within(path)
    elif path.exists() or not any(character in str(path) for character in "*?["):
        return [path]
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        found = [file for match in matches for file in (_within(match) if match.is_dir() else [match])]
    files = [file for file in found if _is_known(file)]
    if any(_suffix(file) in _READERS for file in files):  # Beside records, these describe the data.
        files = [file for file in files if not file.name.upper().startswith(("README", "LICENSE"))]
    if not files:
        raise ConfigError(f"{path} has no data files. Their names end with one of: {listing([*_PLAIN, *_READERS])}.")
    if skipped := sorted(set(found).difference(files)):
        warn(f"These are not read as data: {listing(skipped, 5)}.")
    return files


def _within(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.rglob("*")) if not file.is_dir())
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]


def _suffix(path: Path) -> str:
    _, dot, suffix = path.name.lower().strip().removesuffix(".gz").rpartition(".")
    return dot + suffix if dot else ""


def _is_known(path: Path) -> bool:
    return _suffix(path) in (*_PLAIN, *_READERS)


def _json_records(file: File, fields: Fields) -> Iterator[Record]:
    for record in objects.records(file):
        if key := _wrapped_under(record, file, fields):
            shared = {name: value for name, value in record.value.items() if folded(name) in ("system", "tools")}
            for number, value in enumerate(record.value[key], start=1):
                yield Record(f"{record.place}, record {number}", shared | value if isinstance(value, dict) else value)
        else:
            yield record


def _wrapped_under(record: Record, file: File, fields: Fields) -> str | None:
    """Return the key under which a wrapper such as `{"data": [...]}` has its records, or None if it is no wrapper."""
    if not isinstance(record.value, dict):
        return None
    own = fields.among(record.value)
    lists = {key: item for key, item in record.value.items() if isinstance(item, list) and item and key not in own}
    keys = [key for key, item in lists.items() if isinstance(item[0], dict) and fields.among(item[0])]
    if keys and own and objects.is_one_object(file):
        raise file.broken(
            record.place,
            f"this may be one record with {listing(map(repr, own))}, or the {len(lists[keys[0]]):,} records in "
            f"{keys[0]!r:.60}. Remove the one that is not meant.",
        )
    return keys[0] if len(keys) == 1 and not own else None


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
    file.check()
    suffix = _suffix(file.path)
    if reader := _READERS.get(suffix):
        return reader
    if suffix and suffix not in _PLAIN:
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
