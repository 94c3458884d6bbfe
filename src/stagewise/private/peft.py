"""The names within PEFT's layers that Stagewise needs, and that PEFT does not promise to keep."""

import re
import sys
from typing import Any

from torch import Tensor, nn

_WRAPPING = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


def unwrapped_name(name: str) -> str:
    """Return a tensor's name without the parts that PEFT's wrappers of single layers have added."""
    return _WRAPPING.sub("", name)


def is_copy(name: str) -> bool:
    """Return whether a tensor's name is that of PEFT's trainable copy of a module in `modules_to_save`."""
    return ".modules_to_save." in name


def is_for_unmerging(name: str) -> bool:
    """Return whether a buffer is PEFT's copy of some rows of the base model, which only `unmerge` reads."""
    return ".trainable_tokens_original." in name


def adapter_layers(root: nn.Module) -> list[Any]:
    """Return the layers in which PEFT has put adapters, without importing PEFT. Each lists its `active_adapters`."""
    library = sys.modules.get("peft.tuners.tuners_utils")
    if library is None:
        return []
    return [module for module in root.modules() if isinstance(module, library.BaseTunerLayer)]


def lora_matrices(module: Any, adapter: str) -> list[Tensor]:
    """Return the adapter's parameters that `reset_lora` fills, or none if the module is not one of its LoRA layers."""
    if not hasattr(type(module), "reset_lora_parameters"):
        return []
    if adapter in module.lora_A:
        return [*module.lora_A[adapter].parameters(), *module.lora_B[adapter].parameters()]
    if adapter in module.lora_embedding_A:
        return [module.lora_embedding_A[adapter], module.lora_embedding_B[adapter]]
    return []


def reset_lora(layer: nn.Module, adapter: str, method: bool | str) -> None:
    """Give the adapter's matrices their first values. `method` is the configuration's `init_lora_weights`."""
    layer.reset_lora_parameters(adapter, method)  # type: ignore[operator]
