"""Load a saved PEFT adapter into a model on the meta device, where PEFT's own loading would drop the values."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.utils.weight_files import warn_of_extra

_LOADED = "_stagewise_from_adapter"
"""The attribute in which `load` lists the tensors that it has filled. It travels with every copy of the model."""


def load(root: Any, saved: dict[str, Tensor], source: str) -> None:
    """Put the `saved` tensors into the PEFT model `root`, on the CPU. `source` names the adapter in messages.

    An adapter may also carry weights of its base model, such as embeddings. `weights=` then leaves these alone.
    """
    import peft

    loaded_keys: set[str] = set()

    def allocate_loaded(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        # PEFT renames the saved keys, and only this hook sees their final names.
        loaded_keys.update(state)
        allocate(root, [tensor for name, tensor in _all_tensors(root) if name in state])

    with root.register_load_state_dict_pre_hook(allocate_loaded), warnings.catch_warnings(action="ignore"):
        unexpected = peft.set_peft_model_state_dict(root, saved).unexpected_keys
    # No file has the buffers that only `unmerge` reads, and they may not stay on the meta device.
    allocate(root, [tensor for name, tensor in _all_tensors(root) if private.peft.is_for_unmerging(name)])
    filled = {id(tensor) for name, tensor in _all_tensors(root) if name in loaded_keys}
    missing = [name for name, weight in root.named_parameters() if weight.requires_grad and id(weight) not in filled]
    if missing:
        raise ConfigError(
            f"The adapter in {source} lacks weights that its configuration calls for: {listing(missing, 4)}. "
            "Save it again, or merge it with PEFT first."
        )
    if extra := [key for key in unexpected if not private.peft.is_copy(key)]:  # PEFT may save a copy under two names.
        warn_of_extra(source, extra)
    setattr(root, _LOADED, tuple(name for name, tensor in _all_tensors(root) if id(tensor) in filled))


def loaded_names(root: nn.Module) -> set[str]:
    """Return every name of the tensors that `load` has filled."""
    return set(vars(root).get(_LOADED, ()))


def allocate(root: nn.Module, tensors: Iterable[Tensor]) -> None:
    """Replace each meta tensor among `tensors` with zeros on the CPU. Unlike `to_empty`, this keeps ties."""
    replacements: dict[int, Tensor] = {}
    for tensor in tensors:
        if tensor.is_meta:
            zeros = torch.zeros_like(tensor, device="cpu")
            replacements[id(tensor)] = (
                nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros
            )
    for module in root.modules():
        for table in (private.parameter_table(module), private.buffer_table(module)):
            table.update({key: replacements.get(id(tensor), tensor) for key, tensor in table.items()})


def _all_tensors(root: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the parameters and buffers with their names. A tied tensor appears under each of its names."""
    return [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
