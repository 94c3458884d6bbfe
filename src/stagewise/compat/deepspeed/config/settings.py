"""Turn a DeepSpeed configuration into a checked `Config`.

A setting that would change the results is either followed or refused, and never ignored.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import stagewise as sw
from stagewise.compat.deepspeed.config import sections
from stagewise.compat.deepspeed.config.sections import Section
from stagewise.compat.deepspeed.errors import ConfigAssertionError

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float", "torch.float32"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half", "torch.float16"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16", "torch.bfloat16"), torch.bfloat16),
}
_KNOWN_KEYS = {
    "fp16": """enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale fp16_master_weights_and_grads""",
    "bf16": "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states",
    "zero_optimization": """stage contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
        use_multi_rank_bucket_allreduce allgather_bucket_size overlap_comm compute_grad_norm load_from_fp32_weights
        retain_gpu_grad_partition_until_step elastic_checkpoint offload_param offload_optimizer sub_group_size
        cpu_offload cpu_offload_param cpu_offload_use_pin_memory prefetch_bucket_size param_persistence_threshold
        model_persistence_threshold max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
        gather_fp16_weights_on_model_save module_granularity_threshold use_all_reduce_for_fetch_params
        allgather_sequential ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment
        zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients
        memory_efficient_linear pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings
        enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module zenflow reflow""",
}
_UNSUPPORTED = """amp torch_autocast compression_training quantize_training weight_quantization eigenvalue
    sparse_attention progressive_layer_drop curriculum_learning data_efficiency elasticity hybrid_engine
    expert_parallel deterministic_mode checkpoint.load_universal checkpoint.use_node_local_storage
    data_types.keep_in_fp32_modules fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads
    bf16.bf16_optimizer_states zero_optimization.zenflow zero_optimization.reflow
    zero_optimization.zero_quantized_weights zero_optimization.zero_quantized_nontrainable_weights
    zero_optimization.zero_quantized_gradients"""
_WITHOUT_EFFECT = """tensorboard wandb comet csv_monitor flops_profiler comms_logger wall_clock_breakdown autotuning
    compile.deepcompile activation_checkpointing.cpu_checkpointing"""
_WITHOUT_SWITCH = ("compression_training", "sparse_attention", "zenflow", "reflow")
"""The sections that have no "enabled", and are on if they have any setting."""


@dataclass(frozen=True)
class Config:
    """The settings that the adapter follows, with DeepSpeed's defaults filled in."""

    raw: Mapping[str, Any]
    """The configuration as the program gave it."""
    micro_batch_size: int
    microbatches: int
    """The number of microbatches in each replica's batch."""
    optimizer: Section
    """This is read only if the program passes no optimizer of its own."""
    scheduler: Section
    """This is read only if the program passes no scheduler of its own."""
    clip_norm: float
    """The limit on the gradient norm, or 0 for no clipping."""
    dtype: torch.dtype | None
    """The 16-bit type to which the model is converted, if any."""
    buffer_dtype: torch.dtype | None
    loss_scale: sw.LossScale | None
    zero_stage: int
    offload_optimizer: bool
    """Whether the optimizer's state and the master weights live in host memory."""
    allow_untested_optimizer: bool
    """Whether ZeRO may shard an optimizer that DeepSpeed has not tried."""
    checkpoint_interval: int
    """The number of layers that activation recomputation takes together, or 0 to keep the module's setting."""
    reentrant: bool
    drop_last: bool
    steps_per_print: int
    """The number of steps between progress lines, or 0 for none."""


def configure(source: Any, replicas: int) -> Config:
    """Read and check the configuration `source`, for a job with `replicas` data-parallel ranks."""
    raw = sections.read(source)
    top = Section(_normalize_spellings(raw))
    fp16, bf16, zero = (top.section(name).limited_to(keys.split()) for name, keys in _KNOWN_KEYS.items())
    dtype = _precision(fp16, bf16)
    zero_stage = _zero_stage(zero)
    pipeline = top.section("pipeline")
    if refused := [*_switched_on(top, _UNSUPPORTED), *_unsupported_values(top, dtype)]:
        raise sw.ConfigError(f"Not supported, and would change the results: {', '.join(refused)}. Leave that out.")
    if ignored := _switched_on(top, _WITHOUT_EFFECT):
        warnings.warn(f"These settings have no effect on Stagewise: {', '.join(ignored)}.", stacklevel=3)
    micro_batch_size, microbatches = _batch_sizes(top, replicas)
    return Config(
        raw=raw,
        micro_batch_size=micro_batch_size,
        microbatches=microbatches,
        optimizer=top.section("optimizer"),
        scheduler=top.section("scheduler"),
        clip_norm=top.limit("gradient_clipping", 1.0),
        dtype=dtype,
        buffer_dtype=_dtype(top.section("data_types"), "buffer_dtype"),
        loss_scale=_loss_scale(fp16, bf16, zero_stage),
        zero_stage=zero_stage,
        offload_optimizer=_offloads_optimizer(zero),
        allow_untested_optimizer=top.flag("zero_allow_untested_optimizer"),
        checkpoint_interval=pipeline.count("activation_checkpoint_interval", 0),
        reentrant=pipeline.flag("use_reentrant", True),
        drop_last=top.flag("dataloader_drop_last"),
        steps_per_print=int(top.limit("steps_per_print", 0)),
    )


def DeepSpeedConfig(config: Any, mpu: Any) -> Config:
    """Read a configuration for the `config_class=` of an engine that a program constructs itself."""
    return configure(config, mpu.get_data_parallel_world_size())


def _normalize_spellings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with one spelling for each that DeepSpeed accepts in two."""
    values = {"bf16": raw.get("bfloat16"), **raw}
    zero = raw.get("zero_optimization")
    if isinstance(zero, bool):
        values["zero_optimization"] = {"stage": int(zero)}
    elif isinstance(zero, Mapping):
        values["zero_optimization"] = {key.removeprefix("stage3_"): value for key, value in zero.items()}
    return values


def _batch_sizes(top: Section, replicas: int) -> tuple[int, int]:
    """Return the rows in a microbatch and the number of microbatches, from whichever of the three sizes are set."""
    total_key, rows_key, count_key = _BATCH_KEYS
    sizes = {key: top.count(key, 0) for key in _BATCH_KEYS if key in top.values}
    total, rows, count = map(sizes.get, _BATCH_KEYS)
    if total is None and rows is None:
        raise ConfigAssertionError(f"The configuration has no batch size. Give {total_key} or {rows_key}.")
    if count is None:
        count = total // (rows * replicas) if total and rows else 1
    if rows is None:
        rows = total // (count * replicas) if total and count else 0
    if rows == 0 or count == 0 or total not in (None, rows * count * replicas):
        shown = ", ".join(f"{key}={value}" for key, value in sizes.items())
        raise ConfigAssertionError(
            f"The batch sizes do not fit: {shown}, with {replicas} replicas. Give numbers from 1 up, such that "
            f"{total_key} = {rows_key} x {count_key} x replicas."
        )
    return rows, count


def _precision(fp16: Section, bf16: Section) -> torch.dtype | None:
    if fp16.flag("enabled") and bf16.flag("enabled"):
        raise ConfigAssertionError("Both fp16 and bf16 are enabled. Enable one of them.")
    if fp16.flag("enabled"):
        return torch.float16
    return torch.bfloat16 if bf16.flag("enabled") else None


def _loss_scale(fp16: Section, bf16: Section, zero_stage: int) -> sw.LossScale | None:
    if not fp16.flag("enabled"):
        if bf16.flag("enabled") and zero_stage and bf16.flag("check_grad_overflow", True):
            # A fixed scale of 1 changes no gradient, but makes the pipeline skip a step that overflows.
            return sw.LossScale(initial=1.0, dynamic=False)
        return None
    if fixed := fp16.number("loss_scale", 0):
        return sw.LossScale(initial=fixed, minimum=fixed, dynamic=False)
    power = fp16.count("initial_scale_power", 16)
    if power > 127:
        raise sw.ConfigError(f"fp16.initial_scale_power is {power}, but is an exponent of 2. Give one such as 16.")
    return sw.LossScale(
        initial=2.0**power,
        window=fp16.count("loss_scale_window", 1000),
        hysteresis=max(1, fp16.count("hysteresis", 2)),
        consecutive=fp16.flag("consecutive_hysteresis"),
        minimum=min(2.0**power, fp16.number("min_loss_scale", 1)),
    )


def _zero_stage(zero: Section) -> int:
    stage = zero.count("stage", 0)
    if stage > 1:
        raise ConfigAssertionError(
            f"DeepSpeed's pipelines take ZeRO stage 0 or 1, not {stage}. Give one of those, or use "
            'stagewise.Pipeline with shard="gradients" or "parameters".'
        )
    return stage


def _offloads_optimizer(zero: Section) -> bool:
    """Return whether to offload. DeepSpeed's ZeRO-1 keeps the state in host memory even with the device "nvme"."""
    device = zero.section("offload_optimizer").text("device", "none")
    if device not in ("none", "auto", "cpu", "nvme"):
        raise sw.ConfigError(f'zero_optimization.offload_optimizer.device is {device!r}. Give "cpu" or "none".')
    return device in ("cpu", "nvme") or zero.flag("cpu_offload")


def _dtype(section: Section, key: str) -> torch.dtype | None:
    if key in section.values and section.text(key).lower() not in _DTYPES:
        raise sw.ConfigError(f'{section.path}{key} is {section.text(key)!r}. Give "fp32", "fp16" or "bf16".')
    return _DTYPES.get(section.text(key, "").lower())


def _switched_on(top: Section, paths: str) -> list[str]:
    """Return the dotted paths, among the words of `paths`, whose settings are switched on."""

    def look_up(path: str) -> Any:
        value: Any = top.values
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, Mapping) and key not in _WITHOUT_SWITCH:
            return value.get("enabled")
        return value

    return [path for path in paths.split() if _is_on(look_up(path))]


def _is_on(value: Any) -> bool:
    """A section is on if its "enabled" is. Without that key, it is on if any of its values is."""
    if isinstance(value, Mapping):
        return _is_on(value["enabled"]) if "enabled" in value else any(map(_is_on, value.values()))
    return bool(value) and str(value).lower() not in ("false", "none", "auto")


def _unsupported_values(top: Section, dtype: torch.dtype | None) -> Iterator[str]:
    """Yield the path of each setting that is supported with some values only, and has another."""
    types = top.section("data_types")
    for section, key in ((top, "communication_data_type"), (types, "grad_accum_dtype")):
        if _dtype(section, key) not in (None, torch.float32, dtype):
            yield section.path + key
    if _dtype(types, "param_dtype") not in (None, dtype or torch.float32):
        yield "data_types.param_dtype"
    for section, key in ((top, "sequence_parallel_size"), (top.section("tensor_parallel"), "autotp_size")):
        if section.count(key, 1) > 1:
            yield section.path + key
    if top.text("gradient_allreduce_op", "mean").lower() != "mean":
        yield "gradient_allreduce_op"
    if not top.flag("managed_gradient_accumulation", True):
        yield "managed_gradient_accumulation"
