"""What reading a base model's weights into its PEFT wrapper needs to know about PEFT."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from stagewise.model import huggingface

_WRAPPING = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def base_names(root: nn.Module, names: list[str]) -> dict[str, str]:
    """What each tensor was called before the model was wrapped. A module that is trained whole has a copy."""
    if not huggingface.is_peft(root):
        return {name: name for name in names}
    base = huggingface.unwrapped(root)
    prefix = next(path for path, module in root.named_modules() if module is base)
    return {name: _WRAPPING.sub("", name).removeprefix(f"{prefix}.") for name in names}


def is_copy(name: str) -> bool:
    return ".modules_to_save." in name


def unmade(root: nn.Module) -> set[str]:
    """The matrices that `make` can fill. PEFT puts them beside the base's weights, so on the meta device."""
    own = {id(tensor) for layer, adapter, _ in _layers(root) for tensor in _matrices(layer, adapter).parameters()}
    return {name for name, tensor in root.named_parameters() if id(tensor) in own and tensor.is_meta}


def make(root: nn.Module) -> None:
    """Give them their first values, as PEFT would have on a real device."""
    for layer, adapter, way in _layers(root):
        _matrices(layer, adapter).to_empty(device="cpu")
        layer.reset_lora_parameters(adapter, way)


def _layers(root: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each LoRA layer with each of its adapters, where the first values do not depend on the base's."""
    for adapter, config in root.peft_config.items() if huggingface.is_peft(root) else ():
        if (way := getattr(config, "init_lora_weights", None)) in (True, "gaussian"):
            layers = (module for module in root.modules() if hasattr(type(module), "reset_lora_parameters"))
            yield from ((layer, adapter, way) for layer in list(layers) if adapter in layer.lora_A)


def _matrices(layer: Any, adapter: str) -> nn.Module:
    return nn.ModuleList([layer.lora_A[adapter], layer.lora_B[adapter]])
