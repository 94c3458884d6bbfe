"""Read the records of a data set through Hugging Face's `datasets`: one on the Hub, or one in a folder."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagewise.cli.data.fields import Fields
from stagewise.cli.data.file import Record
from stagewise.cli.data.tables import record_of
from stagewise.cli.extras import require
from stagewise.cli.terminal import is_watched
from stagewise.errors import ConfigError, unknown


def is_saved(folder: Path) -> bool:
    """Return whether `save_to_disk` has written this folder."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


class DataSet:
    """One split of the data set with this name or in this folder. It is "train", or the only one, by default."""

    def __init__(self, name: str, split: str | None, subset: str | None) -> None:
        self.path, self._split, self._subset = name, split, subset

    def records(self, fields: Fields) -> Iterator[Record]:
        """Yield the rows as dicts. The library maps its files into memory, and only the wanted columns are read."""
        table = self._table
        if not fields.among(table.column_names):
            raise ConfigError(f"{self.path}, row 1: {fields.missing(table.column_names)}")
        try:
            for number, row in enumerate(table.select_columns(fields.columns(table.column_names)), start=1):
                yield Record(f"row {number}", record_of(row, table.column_names))
        except Exception as error:  # Decoding a row may need a library that is not installed.
            raise ConfigError(f"Cannot read the data set {self.path}: {error}") from None

    @functools.cached_property
    def _table(self) -> Any:
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Otherwise even a local folder is reported.
        require("datasets", f"The data set {self.path}")
        import datasets

        if not is_watched():
            datasets.disable_progress_bars()
        try:
            if is_saved(Path(self.path)):
                if self._subset:
                    raise ValueError("one that was saved to disk has no subsets")
                loaded = datasets.load_from_disk(self.path)
            else:
                loaded = datasets.load_dataset(self.path, self._subset, split=self._split)
        except Exception as error:  # It may come from the library, from its HTTP library or from the disk.
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise ConfigError(
                f"Cannot load {self.path} as a data set: {cause}. Check its name or path, --split and --subset."
            ) from None
        if isinstance(loaded, dict):
            split = self._split or (str(next(iter(loaded))) if len(loaded) == 1 else "train")
            if split not in loaded:
                raise ConfigError(f"{self.path}: {unknown('split', split, map(str, loaded))} Name one with --split.")
            return loaded[split]
        if self._split and is_saved(Path(self.path)):
            raise ConfigError(f"{self.path} was saved without splits. Leave out the flag that names {self._split!r}.")
        return loaded
