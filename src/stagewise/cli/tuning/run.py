"""Carry out a run of `stagewise train`: load the model, train it with `fit`, and save it."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Iterator
from typing import Any

import torch

import stagewise as sw
from stagewise.cli import model, options, quantization
from stagewise.cli.data.batches import Batches
from stagewise.cli.data.reading import Data
from stagewise.cli.source import Source
from stagewise.cli.terminal import say, working
from stagewise.cli.tuning import arithmetic, trackers
from stagewise.cli.tuning.folder import Folder
from stagewise.cli.tuning.monitor import Monitor
from stagewise.cli.tuning.pipeline import DealingPipeline
from stagewise.cli.tuning.preview import show
from stagewise.cli.tuning.recipe import Recipe


def preview(source: Source, data: Data, recipe: Recipe) -> None:
    """Show the first rows as the model will see them. No weights are read."""
    config, tokenizer = model.configuration(source), model.tokenizer_of(source)
    length, vocabulary = model.row_length(config, recipe.max_length), model.vocabulary(config)
    say(f"Data: {data.name}, {data.summary}")
    show(Batches(data, tokenizer, recipe.batch_size, length, recipe.seed, vocabulary, recipe.pack), tokenizer)


def train(
    source: Source,
    data: Data,
    held_out: Data | None,
    folder: Folder,
    recipe: Recipe,
    layout: dict[str, Any],
    save_every: int,
    eval_every: int | None,
    tracker_names: list[str],
) -> None:
    """Train the model of `source` on `data`, and save it to `folder`. `layout` has keywords for `sw.Pipeline`.

    SIGINT and SIGTERM end the run early. It is saved all the same, and then exits with the signal's status.
    """
    config = model.configuration(source, recipe.quantize)
    tokenizer = model.tokenizer_of(source)
    length = model.row_length(config, recipe.max_length)
    precision = recipe.precision or arithmetic.default_precision()
    recipe = dataclasses.replace(recipe, precision=precision)
    quantization.prepare_training(config, source.name, precision, recipe.lora, layout)
    dtype = arithmetic.weight_dtype(config, precision, recipe.lora)
    batching = tokenizer, recipe.batch_size, length, recipe.seed, model.vocabulary(config), recipe.pack
    batches = Batches(data, *batching)
    eval_batches = Batches(held_out, *batching) if held_out else None
    lora = model.Lora(recipe.lora_rank, recipe.lora_alpha, recipe.lora_dropout, recipe.lora_targets)
    empty = model.empty_model(source, config, dtype, lora if recipe.lora else None)
    say(f"Model: {source.name}, {model.described(empty)}")
    say(f"Data: {data.name}, {data.summary}, in rows of up to {length} tokens; longer texts take several")
    if folder.recipe:
        say(f"Resuming from {folder.checkpoints}")
    elif folder.resume:
        say("There is no run to resume: starting a new one.")
    with (
        _pipeline(empty, source, recipe, batches, layout) as pipe,
        _recording_signals() as signals,
        folder.claimed(recipe),
        trackers.reporting(tracker_names, folder.logs, recipe) as report_figures,
    ):
        say(f"\n{pipe.plan}\n")
        if folder.format <= 2:
            # Such a run may have had other batches from the same data, whose checksum has been compared already.
            pipe.load(folder.checkpoints)
        monitor = Monitor(pipe, recipe, batches, folder.metrics, report_figures)

        def stepped(report: Any) -> bool:
            monitor.stepped(report)
            return bool(signals)  # Stop for a signal that came before `fit` installed its own handlers.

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
                save_every=save_every,
                eval_every=eval_every,
            )
        with working("Saving"):
            folder.save(pipe, tokenizer, adapter=recipe.lora)
    say(f"Saved the {'adapter' if recipe.lora else 'model'} to {folder.path}, after step {result.steps}.")
    if signals:
        say("The run was interrupted. To go on with it, add --resume.")
        raise SystemExit(128 + signals[0])


def _pipeline(empty: Any, source: Source, recipe: Recipe, batches: Batches, layout: dict[str, Any]) -> sw.Pipeline:
    """Download the weights if necessary, and return the pipeline that trains the meta-device model `empty`."""
    weights = source.base.weights()
    torch.manual_seed(recipe.seed)  # A new adapter's initial values come from torch's generator.
    if recipe.schedule == "pipedream_2bw":
        # This schedule updates after a fixed count of microbatches, however few rows a batch has.
        # With one microbatch for each row, every full batch gives one update.
        layout = {"microbatches": math.ceil(recipe.batch_size / layout.get("replicas", 1))} | layout
    total = _total_steps(recipe, batches) if recipe.needs_total_steps else 0
    with working("Loading the weights and planning"), options.advice_as_flags(), contextlib.ExitStack() as on_failure:
        pipe = DealingPipeline(
            empty,
            weights=weights,
            example=batches.widest(),
            optimizer=arithmetic.adamw(recipe.lr),
            param_groups=arithmetic.param_groups(recipe.weight_decay),
            lr_scheduler=arithmetic.scheduler(recipe.warmup, recipe.decay, total),
            clip_norm=arithmetic.clip_norm(recipe.clip_norm, layout["schedule"]),
            seed=recipe.seed,
            launch=options.launch_for(layout),
            **arithmetic.precision_keywords(str(recipe.precision)),
            **layout,
        )
        on_failure.callback(pipe.close)
        if recipe.pack:
            pipe.check_packing(batches.longest, source.name, str(recipe.precision))
        on_failure.pop_all()
    return pipe


def _total_steps(recipe: Recipe, batches: Batches) -> int:
    """Return the number of steps in the whole run."""
    if recipe.steps and not recipe.epochs:
        return recipe.steps
    with working("Counting the steps"):
        in_epochs = batches.count(recipe.epochs or 1)
    return min(in_epochs, recipe.steps or in_epochs)


@contextlib.contextmanager
def _recording_signals() -> Iterator[list[int]]:
    """Yield a list to which SIGINT and SIGTERM are added, instead of ending the process.

    On such a signal, `fit` saves a checkpoint, calls these handlers in every process and returns. So the run can go on
    to save the model too.
    """
    received: list[int] = []
    previous_handlers = {}
    for signum in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[signum] = signal.signal(signum, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
