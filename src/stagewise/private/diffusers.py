"""The names within diffusers that Stagewise needs, and that diffusers does not promise to keep."""

from collections.abc import Iterable
from typing import Any


def current_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map the present name of each of a checkpoint's tensors to its key. Old attention blocks had other names."""
    from diffusers import ModelMixin

    renamed = {key: key for key in keys}
    ModelMixin._fix_state_dict_keys_on_load(model, renamed)  # A subclass's method may also change the model.
    return renamed


def ignored_on_load(model: Any) -> list[str]:
    """Return the patterns of the checkpoint keys that the model declares it has no use for."""
    return list(model._keys_to_ignore_on_load_unexpected or ())
