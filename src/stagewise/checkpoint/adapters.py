"""What reading weights into a PEFT wrapper on the meta device needs to know about PEFT."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.checkpoint.weight_files import warn_of_extra
from stagewise.errors import ConfigError, listing
from stagewise.model import huggingface
from stagewise.model.state.tensors import Tensors

_LOADED = "_stagewise_from_adapter"


def base_names(root: nn.Module, names: list[str]) -> dict[str, str]:
    """What each tensor was called before the model was wrapped. A module that is trained whole has a copy."""
    if not huggingface.is_peft(root):
        return {name: name for name in names}
    base = huggingface.unwrapped(root)
    prefix = next(path for path, module in root.named_modules() if module is base)
    return {name: private.peft.unwrapped_name(name).removeprefix(f"{prefix}.") for name in names}


def load(root: Any, saved: dict[str, Tensor], source: str) -> None:
    """Read a saved adapter into a wrapper on the meta device, where PEFT's own loading would drop the values.

    An adapter may carry weights of the base too, such as embeddings. The base's files do not replace those.
    """
    import peft

    tensors, filled = Tensors(root), set[str]()

    def make_room(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        """Only here do the keys have their final names."""
        filled.update(tensors.names[key] for key in state if key in tensors.names)
        _allocate(tensors, filled)

    with root.register_load_state_dict_pre_hook(make_room), warnings.catch_warnings(action="ignore"):
        unused = peft.set_peft_model_state_dict(root, saved).unexpected_keys
    for name in filter(private.peft.is_for_unmerging, tensors):
        _allocate(tensors, {name})
        tensors[name].detach().zero_()
    if missing := [name for name, own in tensors.parameters.items() if own.requires_grad and name not in filled]:
        raise ConfigError(
            f"The adapter in {source} lacks weights that its configuration calls for: {listing(missing, 4)}. "
            "Save it again, or merge it with PEFT first."
        )
    if extra := [key for key in unused if not private.peft.is_copy(key)]:  # PEFT may save a copy under two names
        warn_of_extra(source, extra)
    setattr(root, _LOADED, tuple(sorted(filled)))


def loaded(root: nn.Module) -> set[str]:
    """Return the names of the tensors that `load` has filled."""
    return set(vars(root).get(_LOADED, ()))


def carries_embeddings(root: Any) -> bool:
    """Return whether frozen embeddings came with the adapter, and so must be saved with it again."""
    if not (names := loaded(root)):
        return False
    tensors, layers = Tensors(root), [root.get_input_embeddings(), root.get_output_embeddings()]
    return any(name in names and not tensors[name].requires_grad for layer in layers for name in tensors.within(layer))


def unmade(root: nn.Module) -> set[str]:
    """The matrices that `make` can fill. PEFT puts them beside the base's weights, so on the meta device."""
    own = {id(tensor) for layer, adapter, _ in _layers(root) for tensor in private.peft.lora_matrices(layer, adapter)}
    return {name for name, tensor in root.named_parameters() if id(tensor) in own and tensor.is_meta}


def make(root: nn.Module) -> None:
    """Give them their first values, as PEFT would have on a real device."""
    _allocate(Tensors(root), unmade(root))
    for layer, adapter, way in _layers(root):
        private.peft.reset_lora(layer, adapter, way)


def _layers(root: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each LoRA layer with each of its adapters, where the first values do not depend on the base's."""
    if not huggingface.is_peft(root):
        return
    for adapter, config in root.peft_config.items():
        if (way := getattr(config, "init_lora_weights", None)) in (True, "gaussian"):
            for module in list(root.modules()):
                if private.peft.lora_matrices(module, adapter):
                    yield module, adapter, way


def _allocate(tensors: Tensors, names: set[str]) -> None:
    """Give memory to those that are on the meta device. Unlike `to_empty`, this keeps ties."""
    for name in names:
        if (old := tensors[name]).is_meta:
            new = torch.empty_like(old, device="cpu")
            if name in tensors.parameters:
                new = nn.Parameter(new, old.requires_grad)
            for table, key in tensors.places[name]:
                table[key] = new
