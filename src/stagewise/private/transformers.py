"""The names within transformers that Stagewise needs, and that transformers does not promise to keep."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LOOP_CONDITION = "_has_unfinished_sequences"
"""The method that greedy search and sampling ask before each step whether to take it. They pad the finished rows."""


def register_outputs(model: nn.Module) -> None:
    """Note for the whole process which outputs the model can collect, as its constructor does."""
    registry = sys.modules["transformers.utils.output_capturing"]._CAN_RECORD_REGISTRY
    key = str(type(model)) if type(registry) is dict else model  # older versions have a plain dict
    registry[key] = getattr(model, "_can_record_outputs", None)


def set_device(args: Any, device: torch.device) -> None:
    """Make `device` the device of some `TrainingArguments`."""
    vars(args)["_setup_devices"] = device


def note_prepared(accelerator: Any, model: nn.Module) -> None:
    """Count a model among those that an accelerator has prepared, or a trainer prepares it for every evaluation."""
    accelerator._models.append(model)


def loss_since_log(trainer: Any) -> tuple[float, int]:
    """Return the sum of the losses that a trainer has yet to log, and the number of finished steps among them."""
    return trainer._tr_loss.item(), trainer.state.global_step - trainer._globalstep_last_logged


def use_one_gpu(args: Any) -> None:
    """Keep a trainer with these `TrainingArguments` from multiplying its batch and its model by the number of GPUs."""
    args._n_gpu = min(args.n_gpu, 1)


@functools.cache
def make_window_sizes_on_device() -> None:
    """Let a cache with a sliding window make the tensor for the window's size on its device. The value is the same.

    Otherwise each layer copies it from the host in every forward, which waits for the GPU and spoils a CUDA graph.
    """
    from transformers.cache_utils import DynamicSlidingWindowLayer

    initialize = DynamicSlidingWindowLayer.lazy_initialization

    @functools.wraps(initialize)
    def lazy_initialization(layer: Any, key_states: Tensor, *args: Any, **kwargs: Any) -> None:
        layer._sliding_window_tensor = torch.full((), layer.sliding_window, dtype=torch.long, device=key_states.device)
        initialize(layer, key_states, *args, **kwargs)

    DynamicSlidingWindowLayer.lazy_initialization = lazy_initialization


def mark_uninitialized(module: nn.Module) -> None:
    """Make `initialize_weights` initialise the module again."""
    vars(module).pop("_is_hf_initialized", None)


def ignored_on_load(model: Any) -> list[str]:
    """Return the patterns of the checkpoint keys that the model declares it has no use for."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def tied_keys(model: nn.Module) -> dict[str, str]:
    """Map the key of each tied weight to the key of the weight that it is tied to."""
    return getattr(model, "all_tied_weights_keys", {})


def tensor_parallel_plan(model: nn.Module) -> dict[str, str]:
    """Return the style for each pattern of module names, including those of the models within this one."""
    return getattr(model, "_tp_plan", None) or {}


def has_eager_attention(model: Any) -> bool:
    """Return whether the model's attention makes the whole matrix of scores."""
    return model.config._attn_implementation == "eager"


def takes_standard_cache(model: Any) -> bool:
    """Return whether `generate` gives the model a `Cache`, and does not leave it to keep its past in its own way."""
    return model._supports_default_dynamic_cache()


def forget_static_cache(model: nn.Module) -> None:
    """Drop the static cache that older versions keep on the model for the next call of `generate`."""
    if isinstance(vars(model).get("_cache"), sys.modules["transformers.cache_utils"].Cache):
        del vars(model)["_cache"]


def generation_settings(root: Any, model: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the `GenerationConfig` that `root.generate(**arguments)` would use, and the other arguments.

    `model` is the transformers model, which `root` may wrap. A wrapper gives it its own defaults when it generates.
    """
    arguments, defaults = dict(arguments), model.generation_config
    model.generation_config = root.generation_config
    try:
        return model._prepare_generation_config(arguments.pop("generation_config", None), **arguments)
    finally:
        model.generation_config = defaults


def default_generation_settings(settings: Any) -> dict[str, Any]:
    """Return the values that `generate` fills in where neither the call nor the model has a setting."""
    return settings._get_default_generation_params()


class Conversion(NamedTuple):
    """Some keys of a checkpoint, and the function that turns their tensors into the model's."""

    keys: list[str]
    convert: Callable[[Callable[[str], Any]], dict[str, Tensor]]
    """Takes a function that reads a stored tensor by its key, and returns the model's tensors by name.

    Of several keys, those for which that function returns None are left out.
    """


def conversions(model: Any, keys: Iterable[str], state: Mapping[str, Any]) -> list[Conversion]:
    """Group a checkpoint's keys into the conversions that yield the tensors of the model's state dict, `state`.

    Checkpoints keep the names and layouts of older releases, such as one matrix for each expert.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    groups: dict[str, list[tuple[str, Any]]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, dict(state))
        if name not in state and (key in state or pattern is not None):  # the rule is not meant for this tensor
            name, pattern = key, None
        groups.setdefault(name, []).append((key, pattern))

    def convert(name: str, sources: list[tuple[str, Any]], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if sources[0][1] is None:  # no converter's pattern matched, so the tensor is at most renamed
            return {name: read(sources[0][0])}
        converter: Any = copy.deepcopy(next(rule for rule in converters if sources[0][1] in rule.source_patterns))
        for key, pattern in sources:
            if (tensor := read(key)) is not None:
                converter.add_tensor(name, key, pattern, tensor)
        converted = converter.convert(name, model=model, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in converted.items()}

    return [
        Conversion([key for key, _ in sources], functools.partial(convert, name, sources))
        for name, sources in groups.items()
    ]
