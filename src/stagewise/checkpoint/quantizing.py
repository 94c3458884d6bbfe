"""Read the quantised weights of a model from files that have them quantised, or that have their plain values."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.model import huggingface
from stagewise.model.state import quantized
from stagewise.model.state.quantized import Form
from stagewise.private import bitsandbytes


def companions(keys: Collection[str]) -> dict[str, list[str]]:
    """Map the key of each weight that is stored quantised to the keys of its scales and settings."""
    groups = {key: [other for other in bitsandbytes.companion_keys(key) if other in keys] for key in keys}
    return {key: others for key, others in groups.items() if others}


def stored_weight(key: str, others: list[str], read: Callable[[str], Tensor]) -> Tensor:
    """Return the library's tensor for a weight that is stored under `key` and the `others`."""
    return quantized.from_entries(key, {name: read(name) for name in (key, *others)})


def mismatch(stored: Form, own: Form) -> str | None:
    """Return why a layer whose weight has the form `own` cannot take a `stored` one, or None if it can."""
    if own.is_wrapper or stored.shape != own.shape or (stored.name == "int8") != (own.name == "int8"):
        return (
            f"it is {stored.name} {list(stored.shape)}, and the model has {own.name} {list(own.shape)}. Build the "
            "model with the folder's configuration"
        ).replace("torch.", "")
    # The kernels trust that the tensors are as large as the settings say.
    assert isinstance(stored.settings, bitsandbytes.Settings)
    for name, part in bitsandbytes.outline(stored.settings).items():
        if (stored.parts[name].shape.numel(), stored.parts[name].dtype) != (part.numel(), part.dtype):
            return f"the size or dtype of its {name} contradicts its settings. Save or download the model again"
    return None


def plain_shape(form: Form, layer: nn.Module) -> torch.Size:
    """Return the shape in which a file has the values from which a layer's weight is quantised."""
    return torch.Size(form.shape[::-1]) if bitsandbytes.is_stored_transposed(layer) else form.shape


def torchao_config(root: nn.Module) -> Any:
    """Return the configuration with which transformers has had torchao quantise the model, if it has one for all."""
    settings: Any = getattr(getattr(huggingface.unwrapped(root), "config", None), "quantization_config", None)
    config = settings.get_apply_tensor_subclass() if hasattr(settings, "get_apply_tensor_subclass") else None
    return None if hasattr(config, "fqn_to_config") else config


def quantize(name: str, values: Tensor, form: Form, layer: nn.Module, root: nn.Module) -> Tensor:
    """Return the library's tensor for the weight `name` of a layer of `root`, made from these values."""
    if not values.is_floating_point():
        raise ConfigError(f"{name} is stored as {values.dtype}, without its scales. Save or download the model again.")
    if isinstance(form.settings, bitsandbytes.Settings):
        return bitsandbytes.quantize(values.T if bitsandbytes.is_stored_transposed(layer) else values, form.settings)
    if (config := torchao_config(root)) is None:
        raise ConfigError(
            f"{name} is a {form.name}, and the model does not say how to make one from the stored values. Build it "
            "with from_pretrained and a TorchAoConfig of one kind, or quantise it on the CPU and leave out weights=."
        )
    from torchao.quantization import quantize_  # type: ignore[import-untyped]

    linear = nn.Linear(values.shape[-1], len(values), bias=False, device="meta")
    linear.weight = nn.Parameter(values.to(form.dtype), requires_grad=False)
    quantize_(linear, config)
    return linear.weight
