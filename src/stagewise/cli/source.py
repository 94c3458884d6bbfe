"""Find a model's files in a local folder, or download them from the Hugging Face Hub.

The weights are downloaded only on request, so that the commands can check everything else first.
"""

import glob
import json
import os
import sys
from pathlib import Path

from stagewise.cli.extras import require
from stagewise.cli.terminal import is_first
from stagewise.errors import ConfigError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_OLD_ADAPTER_WEIGHTS = "adapter_model.bin"
_METADATA = ["*.json", "*.txt", "*.model", "*.tiktoken"]
"""The files of the configuration and the tokenizer."""
_IN_SUBFOLDERS = [f"*/{pattern}" for pattern in _METADATA]
"""In a subfolder, such files belong to exports for other runtimes or to old checkpoints, and are not downloaded."""
_TEMPLATES = "*.jinja"
"""Chat templates are downloaded from subfolders too, which is where additional ones lie."""


class Source:
    """The model or adapter that the MODEL argument names. The constructor downloads all but its weights.

    With `is_base`, the name comes from an adapter's configuration, and is not taken for an adapter itself.
    """

    def __init__(self, name: str, is_base: bool = False) -> None:
        path = Path(os.path.expanduser(name))
        self._local = bool(name) and os.path.exists(path)
        if self._local and path.is_file() and path.suffix.lower() != ".json":
            raise ConfigError(f"{name} is a file, not a model. Give a model's folder or name, and then the data.")
        self.name = str(path.resolve()) if self._local else name
        """The name on the Hub, or an absolute path, which means the same in any working folder."""
        self.folder = Path(self.name) if self._local else self._download([*_METADATA, _TEMPLATES], _IN_SUBFOLDERS)
        """The local folder with the files. For `stagewise plan`, it may be a configuration file instead."""
        self.base = self
        """The model that an adapter adapts. A model is its own base."""
        if not is_base and (self.folder / ADAPTER_CONFIG).exists():
            self.base = Source(self._base_name(), is_base=True)
        elif self.folder.is_dir() and not (self.folder / "config.json").exists():
            raise ConfigError(f"Cannot find a model in {name}: it has no config.json. Give a folder with one.")

    @property
    def is_adapter(self) -> bool:
        return self.base is not self

    def weights(self) -> Path:
        """Return the folder with the model's weights. From the Hub, download only the files that will be read."""
        from stagewise.utils import weight_files  # It imports torch.

        if self._local:
            return self.folder
        for name in weight_files.candidates(self.folder):
            folder = self._download_files([name])
            file = folder / name
            if not file.exists():
                continue
            if file.suffix == ".json":  # An index may give its shards any names.
                shards = weight_files.shard_names(file)
                return self._download_files([str(Path(name).parent / shard) for shard in shards])
            return folder
        # The repository may have only a variant, such as model.fp16.safetensors.
        return self._download(["model*.safetensors"], ["*/*"], show_progress=True)

    def adapter_file(self) -> Path:
        """Return the file with the adapter's weights."""
        for name in (ADAPTER_WEIGHTS, _OLD_ADAPTER_WEIGHTS):
            folder = self.folder if self._local else self._download_files([name])
            if (folder / name).exists():
                return folder / name
        raise ConfigError(f"The adapter {self.name} has no {ADAPTER_WEIGHTS}. Save or download it again.")

    def _base_name(self) -> str:
        """Return the name of the base model, as the adapter's configuration gives it."""
        file = self.folder / ADAPTER_CONFIG
        message = f"{file} names no base_model_name_or_path. Write the model's there."
        try:
            name = json.loads(file.read_bytes())["base_model_name_or_path"]
        except (ValueError, TypeError, KeyError) as error:
            raise ConfigError(message) from error
        if not isinstance(name, str):
            raise ConfigError(message)
        return name

    def _download_files(self, names: list[str]) -> Path:
        """Download the files with exactly these names, if the repository has them, and return their folder."""
        return self._download([glob.escape(name) for name in names], [], show_progress=True)

    def _download(self, patterns: list[str], ignored: list[str], show_progress: bool = False) -> Path:
        """Download the files that match `patterns` and not `ignored`, and return their folder in the Hub's cache."""
        require("huggingface_hub", "Loading a model")
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        if show_progress and is_first() and sys.stderr.isatty():
            enable_progress_bars()
        else:
            disable_progress_bars()
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=ignored))
        except HFValidationError:
            raise ConfigError(
                f"Cannot find the model {self.name!r}: there is no such folder. Check its path."
            ) from None
        except Exception as error:  # It may come from huggingface_hub, from its HTTP library or from the disk.
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ConfigError(
                f"Cannot find the model {self.name!r}: it is no folder, and Hugging Face did not give it ({cause}). "
                "Check the name and the connection. For a private or gated model, run: hf auth login"
            ) from None
