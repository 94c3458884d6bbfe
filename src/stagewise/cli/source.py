"""Where a model's files are. Its weights are fetched last, once nothing else can be wrong."""

import contextlib
import json
import os
import sys
from pathlib import Path

from stagewise.cli.extras import require
from stagewise.cli.terminal import is_first
from stagewise.errors import ConfigError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors", ADAPTER_WEIGHTS]


class Source:
    """For an adapter, `base` is the model that it adapts."""

    def __init__(self, name: str, adapted: bool = False) -> None:
        path = Path(os.path.expanduser(name))
        self._local = bool(name) and os.path.exists(path)
        if self._local and path.is_file() and path.suffix.lower() != ".json":
            raise ConfigError(f"{name} is a file, not a model. Give a model's folder or name, and then the data.")
        self.name = str(path.resolve()) if self._local else name
        """It means the same in any working folder."""
        self.folder = Path(self.name) if self._local else self._fetched(_DESCRIPTION, shown=False)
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
        return self.folder if self._local else self._fetched(_WEIGHTS, shown=is_first() and sys.stderr.isatty())

    def _base_name(self) -> str:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if isinstance(
                name := json.loads((self.folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"], str
            ):
                return name
        raise ConfigError(f"{self.folder / ADAPTER_CONFIG} names no base_model_name_or_path. Write the model's there.")

    def _fetched(self, patterns: list[str], shown: bool) -> Path:
        require("huggingface_hub", "Loading a model")
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        (enable_progress_bars if shown else disable_progress_bars)()
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=["*/*"]))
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
