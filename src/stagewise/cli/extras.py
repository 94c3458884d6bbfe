"""Import optional libraries, and name the extra to install when one is missing."""

import importlib
import os

from stagewise.errors import ConfigError

_EXTRAS = {
    "huggingface_hub": "hf",
    "transformers": "hf",
    "peft": "lora",
    "pyarrow": "parquet",
    "bitsandbytes": "bitsandbytes",
    "yaml": "hf",
    "datasets": "datasets",
    "accelerate": "tensorboard",
    "tensorboard": "tensorboard",
}
_VERBOSITY = {"huggingface_hub": "HF_HUB_VERBOSITY", "transformers": "TRANSFORMERS_VERBOSITY"}


def require(library: str, purpose: str) -> None:
    """Import `library`, or raise a `ConfigError` that says which extra `purpose` needs."""
    if library in _VERBOSITY:
        # These libraries' warnings are meant for Python programmers, and every worker would repeat them.
        os.environ.setdefault(_VERBOSITY[library], "error")
    try:
        importlib.import_module(library)
    except ImportError as error:
        extra = _EXTRAS[library]
        raise ConfigError(
            f'{purpose} needs the extra "{extra}", for {library} ({error}). Run: pip install "stagewise[{extra}]"'
        ) from None
