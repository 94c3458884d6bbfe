"""What Stagewise knows about the diffusers library. Nothing here depends on a particular model."""

import json
import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.private.diffusers import ignored_on_load

logger = logging.getLogger(__name__)


def is_model(module: nn.Module) -> bool:
    """Return whether the module is a diffusers model with a configuration, without importing diffusers."""
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin) and hasattr(module, "config")


def is_obsolete(model: Any, key: str) -> bool:
    """Return whether diffusers would silently ignore this key of a checkpoint."""
    return any(re.search(pattern, key) for pattern in ignored_on_load(model))


def initialize(root: nn.Module) -> None:
    """Fill the buffers that are on a real device with the values that each model's constructor gives them.

    A diffusers model has no initialisers, so `from_pretrained` too gets the unsaved buffers from the constructor.
    """
    for model in filter(is_model, root.modules()):
        buffers = {name: buffer for name, buffer in model.named_buffers() if not buffer.is_meta}
        if not buffers:
            continue
        constructed = _constructed_buffers(model)
        for name, buffer in buffers.items():
            value = constructed.get(private.peft.unwrapped_name(name))
            if value is not None and not value.is_meta and value.shape == buffer.shape:
                buffer.copy_(value)


def _constructed_buffers(model: Any) -> dict[str, Tensor]:
    """Build the model again from its configuration, without weights, and return its buffers, or none on failure."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    settings = _settings(model)
    try:
        with torch.device("cpu"), register_module_parameter_registration_hook(to_meta):
            twin = type(model).from_config(dict(settings))
    except Exception as error:  # The constructor of a user's subclass may raise anything.
        logger.info("Cannot build a %s from its configuration: %r", type(model).__name__, error)
        return {}
    if _settings(twin) != settings:
        logger.info("The constructor of %s does not follow its configuration.", type(model).__name__)
        return {}
    return dict(twin.named_buffers(remove_duplicate=False))


def _settings(model: Any) -> dict[str, Any]:
    """Return the model's configuration without diffusers' own notes, such as its version."""
    return {key: value for key, value in model.config.items() if not key.startswith("_")}


def saved_keys(model: Any, names: Mapping[str, str | None]) -> dict[str, str]:
    """Return the entries of `names` to save. diffusers knows no ties, so a tied weight is saved under each key."""
    return {key: name for key, name in names.items() if name}


def save_configuration(model: Any, folder: str) -> None:
    """Write the model's configuration, as `save_pretrained` does."""
    model.save_config(folder)


def save_adapter(model: Any, config: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """Write a LoRA adapter for a diffusion pipeline's `load_lora_weights` and the model's `load_lora_adapter`.

    Each key begins with the name that the model has in such a pipeline. The adapter's configuration goes into the
    file's header, since the loaders would otherwise take alpha to equal the rank.
    """
    if config.peft_type != "LORA":
        raise ConfigError(
            f"diffusers' file for adapters is for LoRA, not for a {type(config).__name__}. Use state_dict(), or add "
            "the adapter with peft.get_peft_model."
        )
    prefix = getattr(model, "unet_name", "transformer")
    settings = {f"{prefix}.{key}": value for key, value in config.to_dict().items()}
    header = {"format": "pt", "lora_adapter_metadata": json.dumps(settings, default=sorted)}  # JSON has no sets.
    prefixed = {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}
    save_file(prefixed, folder / "pytorch_lora_weights.safetensors", header)
