"""Where a model's files are. Its weights are fetched last, once nothing else can be wrong."""

import contextlib
import glob
import json
import os
import sys
from pathlib import Path

from stagewise.cli.extras import require
from stagewise.cli.terminal import is_first
from stagewise.errors import ConfigError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OLD_ADAPTER_WEIGHTS = "adapter_model.bin"
_DESCRIPTION = ["*.json", "*.txt", "*.model", "*.tiktoken"]
_ELSEWHERE = [f"*/{pattern}" for pattern in _DESCRIPTION]  # of exports for other runtimes, and of old checkpoints
_TEMPLATES = "*.jinja"  # additional ones lie in a subfolder


class Source:
    """For an adapter, `base` is the model that it adapts."""

    def __init__(self, name: str, adapted: bool = False) -> None:
        path = Path(os.path.expanduser(name))
        self._local = bool(name) and os.path.exists(path)
        if self._local and path.is_file() and path.suffix.lower() != ".json":
            raise ConfigError(f"{name} is a file, not a model. Give a model's folder or name, and then the data.")
        self.name = str(path.resolve()) if self._local else name
        """It means the same in any working folder."""
        self.folder = Path(self.name) if self._local else self._fetched([*_DESCRIPTION, _TEMPLATES], _ELSEWHERE)
        self.base = self
        if not adapted and (self.folder / ADAPTER_CONFIG).exists():
            self.base = Source(self._base_name(), adapted=True)
        elif self.folder.is_dir() and not (self.folder / "config.json").exists():
            raise ConfigError(f"Cannot find a model in {name}: it has no config.json. Give a folder with one.")

    @property
    def is_adapter(self) -> bool:
        return self.base is not self

    def weights(self) -> Path:
        """The folder that has them."""
        from stagewise.checkpoint import weight_files

        if self._local:
            return self.folder
        for name in weight_files.candidates(self.folder):
            folder = self._with_files([name])
            if (file := folder / name).exists():
                if file.suffix == ".json":  # an index may give its shards any names
                    shards = weight_files.shard_names(file)
                    return self._with_files([str(Path(name).parent / shard) for shard in shards])
                return folder
        return self._fetched(["model*.safetensors"], ["*/*"], shown=True)

    def adapter_file(self) -> Path:
        """Return the file with the adapter's weights."""
        for name in (ADAPTER_WEIGHTS, _OLD_ADAPTER_WEIGHTS):
            if (file := (self.folder if self._local else self._with_files([name])) / name).exists():
                return file
        raise ConfigError(f"The adapter {self.name} has no {ADAPTER_WEIGHTS}. Save or download it again.")

    def _base_name(self) -> str:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if isinstance(
                name := json.loads((self.folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"], str
            ):
                return name
        raise ConfigError(f"{self.folder / ADAPTER_CONFIG} names no base_model_name_or_path. Write the model's there.")

    def _with_files(self, names: list[str]) -> Path:
        return self._fetched([glob.escape(name) for name in names], [], shown=True)

    def _fetched(self, patterns: list[str], ignored: list[str], shown: bool = False) -> Path:
        require("huggingface_hub", "Loading a model")
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        (enable_progress_bars if shown and is_first() and sys.stderr.isatty() else disable_progress_bars)()
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=ignored))
        except HFValidationError:
            raise ConfigError(
                f"Cannot find the model {self.name!r}: there is no such folder. Check its path."
            ) from None
        except Exception as error:  # the hub's own, its HTTP library's, or the disk's
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ConfigError(
                f"Cannot find the model {self.name!r}: it is no folder, and Hugging Face did not give it ({cause}). "
                "Check the name and the connection. For a private or gated model, run: hf auth login"
            ) from None
