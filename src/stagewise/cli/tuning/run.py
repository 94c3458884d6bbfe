"""One run: load, train and save."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Iterator
from typing import Any

import torch

import stagewise as sw
from stagewise.cli import model, options
from stagewise.cli.data.batches import Batches
from stagewise.cli.data.reading import Data
from stagewise.cli.source import Source
from stagewise.cli.terminal import say, working
from stagewise.cli.tuning import arithmetic
from stagewise.cli.tuning.folder import Folder
from stagewise.cli.tuning.monitor import Monitor
from stagewise.cli.tuning.recipe import Recipe


def run(
    source: Source,
    data: Data,
    held_out: Data | None,
    folder: Folder,
    recipe: Recipe,
    layout: dict[str, Any],
    intervals: dict[str, Any],
) -> None:
    config, tokenizer = model.configuration(source), model.tokenizer_of(source)
    length = model.row_length(config, recipe.max_length)
    precision = recipe.precision or arithmetic.usual_precision()
    recipe, dtype = (
        dataclasses.replace(recipe, precision=precision),
        arithmetic.weight_dtype(config, precision, recipe.lora),
    )
    batching = tokenizer, recipe.batch_size, length, recipe.seed, model.vocabulary(config)
    batches, eval_batches = Batches(data, *batching), held_out and Batches(held_out, *batching)
    empty = model.empty_model(source, config, dtype, recipe.lora_rank if recipe.lora else None)
    say(f"Model: {source.name}, {model.described(empty)}")
    say(f"Data: {data.file.path}, {data.summary}, in rows of up to {length} tokens; longer texts take several")
    if folder.resume:
        say(
            f"Resuming from {folder.checkpoints}" if folder.recipe else "There is no run to resume: starting a new one."
        )
    with (
        _pipeline(empty, source, recipe, batches, layout) as pipe,
        _noting_signals() as signals,
        folder.claimed(recipe),
    ):
        say(f"\n{pipe.plan}\n")
        monitor = Monitor(pipe, recipe, batches, folder.metrics)

        def stepped(report: Any) -> bool:
            monitor.stepped(report)
            return bool(signals)  # one may have come before `fit` listened

        with monitor.bar:
            result = pipe.fit(
                batches,
                steps=recipe.steps,
                epochs=recipe.epochs,
                eval_data=eval_batches,
                on_step=stepped,
                on_eval=monitor.evaluated if eval_batches else None,
                checkpoints=folder.checkpoints,
                keep=1,
                extra=monitor.state,
                progress=False,
                **intervals,
            )
        with working("Saving"):
            folder.save(pipe, tokenizer, adapter=recipe.lora)
    say(f"Saved the {'adapter' if recipe.lora else 'model'} to {folder.path}, after step {result.steps}.")
    if signals:
        say("The run was interrupted. To go on with it, add --resume.")
        raise SystemExit(128 + signals[0])


def _pipeline(empty: Any, source: Source, recipe: Recipe, batches: Batches, layout: dict[str, Any]) -> sw.Pipeline:
    weights = source.base.weights()
    torch.manual_seed(recipe.seed)  # for a new adapter
    if recipe.schedule == "pipedream_2bw":  # it updates after so many, however few rows a batch has
        layout = {"microbatches": math.ceil(recipe.batch_size / layout.get("replicas", 1))} | layout
    with working("Loading the weights and planning"), options.in_flags():
        return sw.Pipeline(
            empty,
            weights=weights,
            example=batches.widest(),
            optimizer=arithmetic.adamw(recipe.lr),
            lr_scheduler=arithmetic.scheduler(recipe.warmup),
            clip_norm=arithmetic.clip_norm(layout["schedule"]),
            seed=recipe.seed,
            launch=options.launch_for(layout),
            **arithmetic.precision(str(recipe.precision)),
            **layout,
        )


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """`fit` saves a checkpoint, calls these handlers in every process and returns, so that the model is saved too."""
    received: list[int] = []
    before = {
        own: signal.signal(own, lambda number, _: received.append(number)) for own in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for own, handler in before.items():
            signal.signal(own, handler)
