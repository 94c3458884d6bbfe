"""The output folder of `stagewise train`.

Nothing in the folder changes before training starts, and an earlier model stays until the new one has been written.

    stagewise-run.json    the format's version, and the recipe
    metrics.jsonl         a line for each step and each evaluation
    logs/                 what --report-to writes
    checkpoints/          the checkpoints that `fit` saves
    ...                   the model or adapter, and the tokenizer
"""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stagewise.cli.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from stagewise.cli.terminal import is_first
from stagewise.cli.tuning.recipe import Recipe
from stagewise.errors import ConfigError, listing
from stagewise.utils import locks
from stagewise.utils.moving import move_files

_FORMAT = 3
_FIRST_FIELDS = ("model", "data", "lr", "steps", "epochs", "batch_size", "max_length", "warmup", "lora", "lora_rank")
_FIELDS: dict[int, tuple[str, ...]] = {1: (*_FIRST_FIELDS, "seed", "precision", "schedule")}
"""The recipe's fields in each earlier format. A run keeps its format, since that says how its data was summed up."""
_FIELDS[2] = (*_FIELDS[1], "quantize")
# If an earlier model left any of the following files behind, they would be loaded together with the new model.
_MODEL = ["config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"]
_SHARDS = "model-?????-of-?????.safetensors"
_TOKENIZER = [
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


class Folder:
    """The output folder. The constructor checks that the run may use it, and changes nothing."""

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path = path
        self.resume = resume
        self._overwrite = overwrite
        self._record = path / "stagewise-run.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.logs = path / "logs"
        nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise ConfigError(f"Cannot write to {path}: {nearest} is not a folder that you may change. Give another.")
        self.format = _FORMAT
        self.recipe = self._recipe_to_resume()
        """The recipe of the run to resume, or None if a new run starts."""

    def check_apart(self, source: Source) -> None:
        """Refuse to write into the folder of the model that the run starts from."""
        if self.path.resolve() in (source.folder.resolve(), source.base.folder.resolve()):
            raise ConfigError(f"--output {self.path} is the folder of the model to start from. Give another.")

    def check_apart_from_data(self, names: Iterable[str], sources: Iterable[Any]) -> None:
        """Refuse to write over a data file, or into a folder whose files are all read as data."""
        if any(Path(source.path).resolve() == self.metrics.resolve() for source in sources):
            raise ConfigError(f"The run would write its metrics over the data, {self.metrics}. Give another --output.")
        for folder in (Path(name).expanduser() for name in names):
            if folder.is_dir() and self.path.resolve().is_relative_to(folder.resolve()):
                raise ConfigError(f"--output {self.path} lies within the data's folder, {folder}. Give another.")

    @contextlib.contextmanager
    def claimed(self, recipe: Recipe) -> Iterator[None]:
        """Lock the folder against other runs, and record the recipe. Only the first process does either."""
        if not is_first():
            yield
            return
        with locks.for_run(self.path):
            # Another run may have used the folder while this one loaded its weights.
            if self._recipe_to_resume() != self.recipe:
                raise ConfigError(f"Another run has used {self.path} since this one began. Give another --output.")
            self._begin(recipe)
            yield

    def save(self, pipe: Any, tokenizer: Any, adapter: bool) -> None:
        """Save the model or adapter and the tokenizer, and remove the files that an earlier model has left.

        Nothing is replaced or removed until all has been written, so a full disk leaves the earlier model intact.
        Every process of a job must call this.
        """
        if not is_first():
            pipe.save_pretrained(self.path)
            return
        with contextlib.ExitStack() as cleanup:
            try:
                temporary = tempfile.TemporaryDirectory(prefix=".saving-", dir=self.path, ignore_cleanup_errors=True)
                scratch = Path(cleanup.enter_context(temporary))
                tokenizer.save_pretrained(scratch)
            except Exception as error:  # tokenizers raises a bare Exception for a full disk.
                raise ConfigError(
                    f"Cannot save the tokenizer to {self.path}: {error}. Make room there, and add --resume."
                ) from error
            card = self.path / "README.md"  # PEFT writes this model card anew, but the user may have filled it in.
            if adapter and not self._overwrite and card.is_file():
                shutil.copy(card, scratch)
            pipe.save_pretrained(self.path)
            superseded = [*_MODEL, _SHARDS] if adapter else [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
            stale = [file for pattern in (*superseded, *_TOKENIZER) for file in self.path.glob(pattern)]
            stale = [file for file in stale if not (scratch / file.relative_to(self.path)).exists()]
            move_files(scratch, self.path)
            for file in stale:
                file.unlink()

    def _recipe_to_resume(self) -> Recipe | None:
        """Return the saved run's recipe, or None for a new run. Raise if the flags do not allow using the folder."""
        names = sorted(file.name for file in self.path.glob("[!.]*"))
        if self._overwrite or not names or self._has_no_step(names):
            return None
        if not self._record.exists():
            raise ConfigError(
                f"{self.path} exists already, and has {listing(names, 4)}, but no run to resume. "
                "Give another --output, or add --overwrite to replace any model there."
            )
        if not self.resume:
            raise ConfigError(
                f"{self.path} has a run already. Add --resume to go on with it, or --overwrite to replace it, "
                "or give another --output."
            )
        if not any(self.checkpoints.glob("save-*/stagewise.json")):
            raise ConfigError(
                f"{self.checkpoints} has no checkpoint to resume. Start a new run, with another --output."
            )
        return self._saved_recipe()

    def _has_no_step(self, names: list[str]) -> bool:
        """Return whether the folder, whose entries are `names`, holds only a run that failed before its first step."""
        run_files = {self._record.name, self.metrics.name}
        return set(names) - {self.checkpoints.name, self.logs.name} == run_files and not self.metrics.stat().st_size

    def _saved_recipe(self) -> Recipe:
        try:
            record = json.loads(self._record.read_bytes())
            if record["format"] in range(1, _FORMAT + 1):
                self.format = record["format"]
                return Recipe(**record["recipe"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{self._record} is damaged: {error}. Restore it, or give another --output.") from None
        raise ConfigError(f"{self._record} has format {record['format']!r}, not 1 to {_FORMAT}. Upgrade Stagewise.")

    def _begin(self, recipe: Recipe) -> None:
        """Write the run's record. A new run first removes any earlier checkpoints, metrics and curves."""
        if self.recipe is None:
            for checkpoint in list(self.checkpoints.glob("save-[0-9][0-9][0-9][0-9][0-9][0-9]")):
                if checkpoint.is_symlink():
                    checkpoint.unlink()
                else:
                    shutil.rmtree(checkpoint)
            self.metrics.write_bytes(b"")
            for events in list(self.logs.glob("stagewise/**/events.out.tfevents.*")):
                events.unlink()
        draft = self.path / ".stagewise-run.draft"
        fields = dataclasses.asdict(recipe)
        record = {"format": self.format, "recipe": {name: fields[name] for name in _FIELDS.get(self.format, fields)}}
        draft.write_text(json.dumps(record, indent=2) + "\n")
        draft.replace(self._record)
