"""The libraries that only an extra installs."""

import importlib
import os

from stagewise.errors import ConfigError

_EXTRAS = {"huggingface_hub": "hf", "transformers": "hf", "peft": "lora", "pyarrow": "parquet"}
_VERBOSITY = {"huggingface_hub": "HF_HUB_VERBOSITY", "transformers": "TRANSFORMERS_VERBOSITY"}


def require(library: str, purpose: str) -> None:
    if library in _VERBOSITY:  # their advice is for those who write the Python, and every worker would repeat it
        os.environ.setdefault(_VERBOSITY[library], "error")
    try:
        importlib.import_module(library)
    except ImportError as error:
        extra = _EXTRAS[library]
        raise ConfigError(
            f'{purpose} needs the extra "{extra}", for {library} ({error}). Run: pip install "stagewise[{extra}]"'
        ) from None
