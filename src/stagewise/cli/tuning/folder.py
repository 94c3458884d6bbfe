"""The output folder. Nothing in it changes before training starts, and no model before a new one is written.

stagewise-run.json    the format's version, and the recipe
metrics.jsonl         a line for each step and each evaluation
checkpoints/          `fit`'s
...                   the model or adapter, and the tokenizer
"""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagewise.cli.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from stagewise.cli.terminal import is_first
from stagewise.cli.tuning.recipe import Recipe
from stagewise.errors import ConfigError, listing
from stagewise.utils import locks

_FORMAT = 1
# Left from another model, these would be loaded with the new one.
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
    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path, self.resume, self._overwrite = path, resume, overwrite
        self._record, self.metrics = path / "stagewise-run.json", path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        nearest = next(own for own in (path.absolute(), *path.absolute().parents) if os.path.lexists(own))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise ConfigError(f"Cannot write to {path}: {nearest} is not a folder that you may change. Give another.")
        self.recipe = self._examined()
        """That of the run to go on with."""

    def check_apart(self, source: Source) -> None:
        if self.path.resolve() in (source.folder.resolve(), source.base.folder.resolve()):
            raise ConfigError(f"--output {self.path} is the folder of the model to start from. Give another.")

    @contextlib.contextmanager
    def claimed(self, recipe: Recipe) -> Iterator[None]:
        """Keeps other runs out, which may have started while this one loaded its weights."""
        if not is_first():
            yield
            return
        with locks.for_run(self.path):
            if self._examined() != self.recipe:
                raise ConfigError(f"Another run has used {self.path} since this one began. Give another --output.")
            self._begin(recipe)
            yield

    def save(self, pipe: Any, tokenizer: Any, adapter: bool) -> None:
        """Nothing is replaced or removed until all has been written, so a full disk leaves the earlier model whole."""
        from stagewise.checkpoint import pretrained

        if not is_first():
            pipe.save_pretrained(self.path)
            return
        with pretrained.scratch_in(self.path) as scratch:
            try:
                tokenizer.save_pretrained(scratch)
            except Exception as error:  # tokenizers raises a bare Exception for a full disk
                raise ConfigError(
                    f"Cannot save the tokenizer to {self.path}: {error}. Make room there, and add --resume."
                ) from error
            card = self.path / "README.md"  # PEFT writes one, which the user may have filled in since
            if adapter and not self._overwrite and card.is_file():
                shutil.copy(card, scratch)
            pipe.save_pretrained(self.path)
            other = [*_MODEL, _SHARDS] if adapter else [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
            stale = [file for pattern in (*other, *_TOKENIZER) for file in self.path.glob(pattern)]
            stale = [file for file in stale if not (scratch / file.relative_to(self.path)).exists()]
            pretrained.publish(scratch, self.path)
            for file in stale:
                file.unlink()

    def _examined(self) -> Recipe | None:
        found = sorted(file.name for file in self.path.glob("[!.]*"))
        if self._overwrite or not found or self._has_no_step(found):
            return None
        if not self._record.exists():
            raise ConfigError(
                f"{self.path} exists already, and has {listing(found, 4)}, but no run to resume. "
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

    def _has_no_step(self, found: list[str]) -> bool:
        """As after a run that failed at once."""
        own = {self._record.name, self.metrics.name}
        return set(found) - {self.checkpoints.name} == own and not self.metrics.stat().st_size

    def _saved_recipe(self) -> Recipe:
        try:
            record = json.loads(self._record.read_bytes())
            if record["format"] == _FORMAT:
                return Recipe(**record["recipe"])
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{self._record} is damaged: {error}. Restore it, or give another --output.") from None
        raise ConfigError(f"{self._record} has format {record['format']}, not {_FORMAT}. Upgrade Stagewise.")

    def _begin(self, recipe: Recipe) -> None:
        if self.recipe is None:
            for checkpoint in list(self.checkpoints.glob("save-[0-9][0-9][0-9][0-9][0-9][0-9]")):
                checkpoint.unlink() if checkpoint.is_symlink() else shutil.rmtree(checkpoint)
            self.metrics.write_bytes(b"")
        draft = self.path / ".stagewise-run.draft"
        draft.write_text(json.dumps({"format": _FORMAT, "recipe": dataclasses.asdict(recipe)}, indent=2) + "\n")
        draft.replace(self._record)
