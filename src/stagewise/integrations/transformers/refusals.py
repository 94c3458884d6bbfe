"""The settings of a trainer that cannot work on a pipeline."""

import os
from typing import Any

from torch import nn

from stagewise.errors import ConfigError

_SHARDING = 'To shard the optimizer or the weights among replicas, give pipelined replicas= and shard="optimizer".'
_SAMPLING = "The pipeline generates the completions itself."
_REMEDIES = {
    "deepspeed": _SHARDING,
    "fsdp": _SHARDING,
    "parallelism_config": "Give pipelined replicas= and tensor_parallel= instead.",
    "auto_find_batch_size": 'Give a batch size, and let recompute="auto" and memory_limit= make it fit.',
    "fp16_full_eval": "Evaluate a saved model in that dtype instead.",
    "bf16_full_eval": "Evaluate a saved model in that dtype instead.",
    "activation_offloading": 'Give pipelined recompute="offload" instead.',
    "use_vllm": _SAMPLING,
    "use_transformers_continuous_batching": _SAMPLING,
}
_LAUNCHER_SETTINGS = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")


def check_arguments(args: Any) -> None:
    """Raise a `ConfigError` that lists all that a pipeline cannot do among the `TrainingArguments`, if any."""
    problems = [
        f"{name} cannot be used with a pipeline. Leave it out. {remedy}"
        for name, remedy in _REMEDIES.items()
        if getattr(args, name, None)
    ]
    problems += [
        f"accelerate's configuration sets {name}, which cannot be used with a pipeline. Leave that out. {_SHARDING}"
        for name in _LAUNCHER_SETTINGS
        if os.environ.get(name, "").lower() == "true"
    ]
    if any(word in (optimizer := str(getattr(args, "optim", "")).lower()) for word in ("lomo", "layerwise")):
        problems.append(f"{optimizer} steps during backward, before all microbatches are done. Choose another optim.")
    if getattr(args, "mixed_precision", None) == "fp8":
        problems.append("A pipeline has no fp8. Use bf16 or fp16.")
    if problems:
        raise ConfigError("\n".join(problems))


def check_model(model: nn.Module) -> None:
    """Refuse a model that accelerate has spread over devices."""
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ConfigError("The model has been spread with device_map, which the pipeline replaces. Leave that out.")
