"""`stagewise plan`, which estimates a training job's memory and speed with `sw.make_plan`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Option

import stagewise as sw
from stagewise.cli import options
from stagewise.cli.source import Source
from stagewise.cli.terminal import say
from stagewise.cli.tuning.recipe import LORA_RANK, ROWS


def command(
    name: options.Model,
    ranks: Annotated[int, options.count("Depth of the pipeline.", panel=options.PIPELINE)] = 2,
    memory_limit: options.MemoryLimit = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Also save it, as .html, .svg or .json.")] = None,
    hardware: Annotated[str, Option(metavar="NAME", help="The GPU, such as H100, A100 or RTX4090.")] = "H100",
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="What a host has for offloading.", show_default="not checked")
    ] = None,
    batch_size: Annotated[int | None, options.count("Rows in a step.", "one for each microbatch, at least 8")] = None,
    max_length: options.MaxLength = None,
    lora: options.Lora = False,
    lora_rank: options.LoraRank = None,
    lora_targets: options.LoraTargets = None,
    quantize: options.Quantize = None,
    replicas: options.Replicas = 1,
    shard: options.Shard = None,
    tensor_parallel: options.TensorParallel = 1,
    expert_parallel: options.ExpertParallel = 1,
    microbatches: options.Microbatches = None,
    schedule: options.Schedule = "auto",
    precision: options.Precision = None,
) -> None:
    """Will training fit, and how fast will it be? An estimate, from the model's configuration alone."""
    if output and output.suffix.lower() not in (".html", ".svg", ".json"):
        raise sw.ConfigError(f"Cannot tell in which form to save {output}. End its name with .html, .svg or .json.")
    layout = options.layout(
        ranks, replicas, tensor_parallel, expert_parallel, shard, microbatches, schedule, memory_limit
    )
    source = Source(name)
    import torch

    from stagewise.cli import model, quantization
    from stagewise.cli.tuning import arithmetic

    device = dataclasses.replace(sw.Hardware.named(hardware), host_memory=host_memory)
    config = model.configuration(source, quantize and quantize.value)
    precision_name = precision.value if precision else "bf16"
    rows = batch_size or max(ROWS, replicas * (microbatches or 4 * ranks))
    ids = torch.zeros(rows, model.row_length(config, max_length), dtype=torch.long)
    if lora_rank is None and (lora or lora_targets or quantize or source.is_adapter):
        lora_rank = LORA_RANK
    quantization.prepare_training(config, name, precision_name, lora_rank is not None, layout)
    dtype = arithmetic.weight_dtype(config, precision_name, lora=lora_rank is not None)
    adapter = model.Lora(lora_rank, targets=options.lora_targets(lora_targets)) if lora_rank else None
    empty = model.empty_model(source, config, dtype, adapter)
    with options.advice_as_flags():
        plan = sw.make_plan(
            empty,
            {"input_ids": ids, "labels": ids, "use_cache": False},
            hardware=device,
            optimizer=arithmetic.adamw(1.0),
            **arithmetic.precision_keywords(precision_name),
            **layout,
        )
    assert plan.predicted is not None
    answer = (
        f"It fits on {ranks * replicas * tensor_parallel} x {device.name}, at an estimated "
        f"{ids.numel() / plan.predicted.seconds:,.0f} tokens a second."
    )
    subject = (
        f"{name}: {model.described(empty)}, with AdamW and "
        f"--batch-size {rows} --max-length {ids.shape[1]} --precision {precision_name}."
    )
    plan = dataclasses.replace(plan, remarks=(*plan.remarks, subject, answer))
    say(plan)
    if output:
        plan.save(output)
        say(f"Saved to {output}")
