"""The table of what differs between transformers and diffusers when a model is loaded or saved."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise import private
from stagewise.model import diffusers, huggingface
from stagewise.private.diffusers import current_keys
from stagewise.private.transformers import Conversion
from stagewise.utils import weight_files


class Library(NamedTuple):
    """How one library stores its models. Each function takes the model first."""

    has: Callable[[nn.Module], bool]
    """Returns whether a module is one of the library's models."""
    file_names: weight_files.FileNames
    conversions: Callable[[Any, Iterable[str], Mapping[str, Any]], list[Conversion]]
    """Groups a checkpoint's keys into the conversions that yield the tensors of a state dict."""
    is_obsolete: Callable[[Any, str], bool]
    """Returns whether the library would silently ignore a key of a checkpoint."""
    initialize: Callable[[nn.Module], None]
    """Fills the buffers that the library does not save, in all its models within a module."""
    saved_keys: Callable[[Any, Mapping[str, str | None]], dict[str, str]]
    """Chooses the keys to save from a map of the state dict's keys to the tensors' names."""
    save_configuration: Callable[[Any, str], None]
    save_adapter: Callable[[Any, Any, dict[str, Tensor], Path], None]
    """Writes the PEFT configuration and the tensors of an adapter from `add_adapter` into a folder."""


def renaming(key: str, new_key: str) -> Conversion:
    """Return the conversion that gives the stored tensor `key` as it is, under `new_key`."""
    return Conversion([key], lambda read: {new_key: read(key)})


def _diffusers_conversions(model: Any, keys: Iterable[str], state: Mapping[str, Any]) -> list[Conversion]:
    return [renaming(key, new_key) for new_key, key in current_keys(model, keys).items()]


LIBRARIES = [
    Library(
        has=huggingface.is_pretrained,
        file_names=weight_files.TRANSFORMERS,
        conversions=private.transformers.conversions,
        is_obsolete=huggingface.is_obsolete,
        initialize=huggingface.initialize,
        saved_keys=huggingface.saved_keys,
        save_configuration=huggingface.save_configuration,
        save_adapter=huggingface.save_adapter,
    ),
    Library(
        has=diffusers.is_model,
        file_names=weight_files.DIFFUSERS,
        conversions=_diffusers_conversions,
        is_obsolete=diffusers.is_obsolete,
        initialize=diffusers.initialize,
        saved_keys=diffusers.saved_keys,
        save_configuration=diffusers.save_configuration,
        save_adapter=diffusers.save_adapter,
    ),
]


def library_of(model: nn.Module) -> Library | None:
    """Return the library that the model is from, or None for any other module."""
    return next((library for library in LIBRARIES if library.has(model)), None)
