"""Handle a model with PEFT's adapters: match its tensors to the base model's files, and initialise new adapters.

PEFT has either wrapped the model, as `get_peft_model` does, or only its layers, as a model's `add_adapter` does.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model import huggingface
from stagewise.model.state.tensors import Tensors
from stagewise.utils import saved_adapters


def base_names(root: nn.Module, names: list[str]) -> dict[str, str]:
    """Map each of `names` to the name that the tensor had before PEFT added the adapters.

    Two names may map to the same one, since PEFT keeps a copy of each module in `modules_to_save`.
    """
    if not huggingface.is_peft(root) and not private.peft.adapter_layers(root):
        return {name: name for name in names}
    prefix = next(path for path, module in root.named_modules() if module is huggingface.unwrapped(root))
    return {name: private.peft.unwrapped_name(name).removeprefix(f"{prefix}.") for name in names}


def carries_embeddings(root: Any) -> bool:
    """Return whether frozen embeddings came with the adapter, and so must be saved with it again."""
    if not (loaded := saved_adapters.loaded_names(root)):
        return False
    tensors = Tensors(root)
    names = [*tensors.within(root.get_input_embeddings()), *tensors.within(root.get_output_embeddings())]
    return any(name in loaded and not tensors[name].requires_grad for name in names)


def active(root: nn.Module) -> tuple[Any, dict[str, Tensor]]:
    """Return the configuration of the active adapter from `add_adapter`, and its tensors under PEFT's keys."""
    import peft

    configs = huggingface.adapter_configs(root)
    names = {name for layer in private.peft.adapter_layers(root) for name in layer.active_adapters if name in configs}
    if len(names) != 1:
        raise ConfigError(
            f"A folder holds one adapter, but {len(names)} of the model's are active. It has: {listing(configs)}. "
            "Use state_dict(), or choose one with set_adapter before making the pipeline."
        )
    (name,) = names
    return configs[name], peft.get_peft_model_state_dict(root, root.state_dict(keep_vars=True), name)


def uninitialized(root: nn.Module) -> dict[str, Tensor]:
    """Return the LoRA matrices on the meta device that `initialize` can fill, by name.

    PEFT creates a new adapter on the device of the base model's weights, so on the meta device it has no values.
    """
    ids = {id(matrix) for layer, name, _ in _lora_layers(root) for matrix in private.peft.lora_matrices(layer, name)}
    return {name: tensor for name, tensor in root.named_parameters() if id(tensor) in ids and tensor.is_meta}


def initialize(root: nn.Module) -> None:
    """Give the LoRA matrices their initial values on the CPU, as PEFT would have done on a real device."""
    saved_adapters.allocate(root, uninitialized(root).values())
    for layer, adapter, method in _lora_layers(root):
        private.peft.reset_lora(layer, adapter, method)


def _lora_layers(root: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield (layer, adapter name, `init_lora_weights`) wherever the initial values do not depend on the base model."""
    for adapter, config in huggingface.adapter_configs(root).items():
        if getattr(config, "init_lora_weights", None) in (True, "gaussian"):
            for module in list(root.modules()):
                if private.peft.lora_matrices(module, adapter):
                    yield module, adapter, config.init_lora_weights
