"""`stagewise train`: its options and their checks. `tuning/run.py` does the training.

Everything that can be checked without importing torch is checked first, so that most mistakes are reported at once.
"""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import stagewise as sw
from stagewise.cli import options
from stagewise.cli.data import sources
from stagewise.cli.data.fields import Fields
from stagewise.cli.data.reading import Data
from stagewise.cli.options import DATA, RECIPE, count
from stagewise.cli.source import Source
from stagewise.cli.terminal import say, working
from stagewise.cli.tuning import config, trackers
from stagewise.cli.tuning.folder import Folder
from stagewise.cli.tuning.recipe import Recipe, recipe_for
from stagewise.errors import ConfigError, listing

_NUMBER = re.compile(r"\s*(\d+\.?\d*|\.\d+)(e-?\d{1,3})?\s*(%?)\s*", re.ASCII | re.IGNORECASE)


def _number(metavar: str, help: str, default: str) -> Any:
    """Declare an option of the optimizer's panel, whose default the help describes so."""
    return Option(metavar=metavar, help=help, show_default=default, rich_help_panel=RECIPE)


def _name(help: str, *flags: str) -> Any:
    """Declare an option of the data panel whose value is a name."""
    return Option(*flags, metavar="NAME", help=help, rich_help_panel=DATA)


def _schedule_for_recipe(schedule: str, saved: Recipe | None) -> str | None:
    """Return `schedule` if it affects the run's result, and otherwise None.

    The synchronous schedules all give the same result, so a recipe records only an asynchronous one.
    """
    if sw.make_schedule(schedule, 1, 1).asynchronous:
        return schedule
    if saved and saved.schedule and schedule != "auto":
        return schedule  # It would replace the saved run's asynchronous schedule, which `recipe_for` refuses.
    return None


def _share(text: str | None) -> float | None:
    """Return the value of a text such as "0.1" or "10%", or None if it is no number."""
    match = _NUMBER.fullmatch(text or "")
    return float(match[1] + (match[2] or "")) / (100 if match[3] else 1) if match else None


def _warmup(text: str | None) -> float | None:
    """Return --warmup as a whole number of steps, or as a share below 1."""
    if text is None:
        return None
    if text.strip().isdecimal():
        return int(text)
    if (share := _share(text)) is None or share >= 1:
        raise ConfigError(f"--warmup {text} is neither steps nor a share below 1. Give one such as 100, 0.03 or 3%.")
    return share


def command(
    name: options.Model,
    data: Annotated[
        list[str], Argument(metavar="DATA...", help="Files, folders or patterns of text or records, or a data set.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="For the model, metrics and checkpoint.")
    ] = None,
    config_file: Annotated[
        Path | None,
        Option("--config", metavar="FILE", callback=config.load, is_eager=True, help="Options, in YAML or TOML."),
    ] = None,
    preview: Annotated[bool, Option("--preview", help="Only show the first rows, and what is learnt of them.")] = False,
    steps: Annotated[int | None, count("Train for so many steps, going round the data as often as needed.")] = None,
    epochs: Annotated[int | None, count("Go through the data so many times.", "1, without --steps")] = None,
    batch_size: Annotated[int | None, count("Rows in a step.", "8")] = None,
    max_length: options.MaxLength = None,
    pack: Annotated[bool | None, Option(help="Fill each row with whole documents.", show_default=False)] = None,
    lr: Annotated[float | None, _number("RATE", "AdamW's learning rate.", "5e-5, or 2e-4 with --lora")] = None,
    warmup: Annotated[str | None, _number("N", "Steps over which the rate rises, or a share of all.", "none")] = None,
    decay: Annotated[
        options.Decays | None,
        Option(help="How the rate then falls to 0.", show_default="none", case_sensitive=False, rich_help_panel=RECIPE),
    ] = None,
    weight_decay: Annotated[float | None, _number("X", "AdamW's weight decay, for the matrices.", "0")] = None,
    clip_norm: Annotated[float | None, _number("X", "The limit on the gradient norm, or 0 for none.", "1")] = None,
    lora: options.Lora = False,
    lora_rank: options.LoraRank = None,
    lora_alpha: Annotated[
        float | None, Option(metavar="X", help="The adapter's alpha.", show_default="twice the rank")
    ] = None,
    lora_dropout: Annotated[float | None, Option(metavar="P", help="The adapter's dropout.", show_default="0")] = None,
    lora_targets: options.LoraTargets = None,
    quantize: options.Quantize = None,
    seed: Annotated[int | None, count("For shuffling, dropout and a new adapter.", "0", least=0)] = None,
    save_every: Annotated[int, count("Steps between checkpoints.")] = 500,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR, if there is one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run or the model in DIR.")] = False,
    report_to: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Trackers for the metrics, such as tensorboard or wandb.")
    ] = None,
    evaluation: Annotated[
        str | None,
        Option("--eval", metavar="DATA", help="Data to report the loss on, or a share: 5%.", rich_help_panel=DATA),
    ] = None,
    eval_every: Annotated[int | None, count("Steps between evaluations.", "an epoch", DATA)] = None,
    split: Annotated[str | None, _name("The data set's split, if that is not train.")] = None,
    eval_split: Annotated[str | None, _name("The split to evaluate on, of --eval or else of DATA.")] = None,
    subset: Annotated[str | None, _name("The data set's configuration, if it has several.")] = None,
    field: Annotated[str | None, _name("The field with the text, or the messages.", "--field", "--text-field")] = None,
    prompt_field: Annotated[str | None, _name("The field with the prompt.")] = None,
    completion_field: Annotated[str | None, _name("The field with the completion.")] = None,
    encoding: Annotated[str | None, _name("Of a file that is neither UTF-8 nor UTF-16, as in cp1252.")] = None,
    ranks: options.Ranks = None,
    replicas: options.Replicas = 1,
    shard: options.Shard = None,
    tensor_parallel: options.TensorParallel = 1,
    expert_parallel: options.ExpertParallel = 1,
    microbatches: options.Microbatches = None,
    schedule: options.Schedule = "auto",
    precision: options.Precision = None,
    memory_limit: options.MemoryLimit = None,
) -> None:
    """Fine-tune a causal language model, which no process holds whole. Ctrl-C saves."""
    if output is None and not preview:
        raise BadParameter("Missing option '--output', the folder for the model.")
    eval_share = None if evaluation is None or Path(evaluation).exists() else _share(evaluation)
    adapter_options = {
        "lora_rank": lora_rank,
        "lora_alpha": lora_alpha,
        "lora_dropout": lora_dropout,
        "lora_targets": options.lora_targets(lora_targets),
    }
    shapes_adapter = bool(lora_targets) or any(value is not None for value in adapter_options.values())
    mistakes = []
    if lr is not None and not 0 <= lr < math.inf:
        mistakes.append(f"--lr {lr} is not a learning rate. Give a number such as 5e-5.")
    for flag, value in ("--weight-decay", weight_decay), ("--clip-norm", clip_norm):
        if value is not None and not 0 <= value < math.inf:
            mistakes.append(f"{flag} {value} is out of range. Give a number from 0 up.")
    if lora_alpha is not None and not 0 < lora_alpha < math.inf:
        mistakes.append(f"--lora-alpha {lora_alpha} is out of range. Give a number above 0.")
    if lora_dropout is not None and not 0 <= lora_dropout < 1:
        mistakes.append(f"--lora-dropout {lora_dropout} is out of range. Give a number from 0 to below 1.")
    if eval_share is not None and not 0 < eval_share < 1:
        mistakes.append(f"--eval {evaluation} is no share of the data. Give one such as 0.05 or 5%, or a file.")
    if eval_share and eval_split:
        mistakes.append("--eval is a share of the training data, so it takes no --eval-split. Give one of the two.")
    if seed is not None and seed >= 2**63:
        mistakes.append(f"--seed {seed} is too large. Give one below 2**63.")
    if resume and overwrite:
        mistakes.append("--resume keeps the run, and --overwrite replaces it. Give one of the two.")
    if field and (prompt_field or completion_field):
        mistakes.append("--field is for data without prompts. Leave it out, or the other two.")
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    warmup_value = _warmup(warmup)
    layout = options.layout(
        ranks, replicas, tensor_parallel, expert_parallel, shard, microbatches, schedule, memory_limit
    )
    folder = None if output is None or preview else Folder(output.expanduser(), resume, overwrite)
    saved = folder.recipe if folder else None
    if eval_every and not (evaluation or eval_split or (saved and saved.eval_share)):
        raise ConfigError("--eval-every needs data to evaluate on. Add --eval FILE, or a share such as --eval 5%.")

    found, found_for_eval = sources.find(data, encoding, split, subset), []
    if evaluation and eval_share is None:
        found_for_eval = sources.find([evaluation], encoding, eval_split)
    elif eval_split:
        found_for_eval = sources.find(data, encoding, eval_split, subset)
    if folder:
        folder.check_apart_from_data([*data, *([evaluation] if evaluation else [])], [*found, *found_for_eval])
    fields = Fields(field, prompt_field, completion_field)
    with working("Checking the data"):
        training = Data(found, fields)
        held_out = Data(found_for_eval, fields) if found_for_eval else None
        identity = training.identity(of_format_2=folder is not None and folder.format <= 2)

    source = Source(name)
    if folder:
        folder.check_apart(source)
    if shapes_adapter and source.is_adapter:
        raise ConfigError(
            f"{name} is an adapter, and keeps its rank, alpha, dropout and targets. Leave those flags out, or give its "
            "base model."
        )
    recipe_options = adapter_options | {
        "model": source.name,
        "data": identity,
        "steps": steps,
        "epochs": epochs,
        "batch_size": batch_size,
        "max_length": max_length,
        "pack": pack,
        "lr": lr,
        "warmup": warmup_value,
        "decay": decay.value if decay else None,
        "weight_decay": weight_decay,
        "clip_norm": clip_norm,
        "lora": True if lora or shapes_adapter or quantize or source.is_adapter else None,
        "quantize": quantize.value if quantize else None,
        "seed": seed,
        "eval_share": eval_share,
        "precision": precision.value if precision else None,
        "schedule": _schedule_for_recipe(layout["schedule"], saved),
    }
    recipe = recipe_for(recipe_options, saved)
    if recipe.eval_share:
        training, set_aside = training.split(recipe.eval_share)
        held_out = held_out or set_aside
    layout["schedule"] = recipe.schedule or layout["schedule"]
    tracker_names = [tracker for tracker in options.names_in(report_to) if tracker != "none"]
    trackers.check(tracker_names)
    if training.unused:
        say(f"These fields of the records are not used: {listing(name[:60] for name in training.unused)}")
    from stagewise.cli.tuning import run

    if folder is None:
        run.preview(source, training, recipe)
    else:
        run.train(source, training, held_out, folder, recipe, layout, save_every, eval_every, tracker_names)
