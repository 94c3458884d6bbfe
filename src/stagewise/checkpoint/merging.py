"""`sw.merge_adapter`, which folds a PEFT adapter into weights that it reads and writes one layer at a time."""

import copy
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.checkpoint import libraries, pretrained
from stagewise.checkpoint.folders import absolute
from stagewise.checkpoint.shards import group_by_size
from stagewise.checkpoint.weights import WeightFiles
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError
from stagewise.model import huggingface
from stagewise.model.state.tensors import Tensors

_LEAST_SHARDS = 4  # so that even a small model is never whole in memory


def merge_adapter(model: nn.Module, weights: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Fold an adapter into its base model, and write a folder that transformers' `from_pretrained` loads.

    Only one shard of the result is in memory at a time, of about a quarter of the model or 1 GiB, whichever is less.

    Args:
        model: A PEFT model around a transformers model. The base is on the meta device, and the adapter has its values.
            It is left as it was.
        weights: The folder or the safetensors file of the base model.
        path: The folder to write to.

    Raises:
        ConfigError: The model is not such a model or is quantised, the weights do not fit it, or writing has failed.
    """
    if not (huggingface.is_peft(model) and huggingface.is_pretrained(huggingface.unwrapped(model))):
        raise ConfigError(
            f"merge_adapter takes a PEFT model around a transformers model, not a {type(model).__name__}."
        )
    if Tensors(model).forms():
        raise ConfigError("An adapter cannot be merged into quantised weights. Give it the model that they came from.")
    wrapped: Any = copy.deepcopy(model)
    adapters: dict[nn.Module, list[Any]] = defaultdict(list)
    for layer in private.peft.adapter_layers(wrapped):
        if any(weight.is_meta for name, weight in layer.named_parameters() if "base_layer." not in name):
            raise ConfigError("The adapter is on the meta device. Load its values first.")
        adapters[layer.get_base_layer()].append(layer)
        layer.merge = lambda *_, **__: None  # It is merged later, when its base layer has values.
    with warnings.catch_warnings(action="ignore"):  # PEFT warns of tied weights, which are dealt with below.
        base = wrapped.merge_and_unload()
    tensors, library, folder = Tensors(base), libraries.library_of(base), absolute(path)
    assert library is not None
    missing = [name for name, tensor in tensors.items() if tensor.is_meta]
    files = WeightFiles(str(absolute(weights)), base, missing)
    keys = library.saved_keys(base, {key: tensors.names.get(key) for key in base.state_dict()})
    # Weights that the configuration ties must be untied if the adapter changes either of them.
    tied = {key for pair in private.transformers.tied_keys(base).items() for key in pair}
    if any(_owner(base, key) in adapters or not base.get_parameter(key).is_meta for key in tied):
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
        keys |= {key: tensors.names[key] for key in tied}
    limit = min(pretrained.SHARD_BYTES, sum(tensor.nbytes for tensor in tensors.values()) // _LEAST_SHARDS)
    with pretrained.scratch_in(folder) as scratch, saving_to(folder):
        shards: pretrained.Shards = {}
        for number, group in enumerate(group_by_size(_merged(base, list(keys), adapters, files), limit)):
            shards |= pretrained.write_shards(scratch, number, dict(group))
            group.clear()
        pretrained.write_index(scratch, shards, library.file_names)
        library.save_configuration(base, str(scratch))
        pretrained.publish(scratch, folder, library.file_names)


def _owner(base: nn.Module, key: str) -> nn.Module:
    return base.get_submodule(key.rpartition(".")[0])


@torch.no_grad()
def _merged(
    base: nn.Module, keys: list[str], adapters: dict[nn.Module, list[Any]], files: WeightFiles
) -> Iterator[tuple[str, Tensor]]:
    """Yield each key with its merged tensor. A module has its values only while its keys are being yielded."""
    names = Tensors(base).names
    by_module: dict[nn.Module, dict[str, str]] = defaultdict(dict)  # each key's attribute, by the module that has it
    for key in keys:
        by_module[_owner(base, key)][key] = key.rpartition(".")[2]
    for module, attributes in by_module.items():
        before = {key: getattr(module, attribute) for key, attribute in attributes.items()}
        stored = dict(files.read({names[key] for key, tensor in before.items() if tensor.is_meta}))
        for key, tensor in before.items():
            if tensor.is_meta:
                value = stored.pop(names[key]).to(tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, attributes[key], nn.Parameter(value, False) if is_parameter else value)
        for layer in adapters.get(module, ()):
            type(layer).merge(layer)
        for key, tensor in before.items():
            yield key, getattr(module, attributes[key]).detach()
            setattr(module, attributes[key], tensor)
