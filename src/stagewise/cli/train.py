"""`stagewise train`: its options and their checks. `tuning/run.py` does the training.

Everything that can be checked without importing torch is checked first, so that most mistakes are reported at once.
"""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import stagewise as sw
from stagewise.cli import options
from stagewise.cli.data.fields import Fields
from stagewise.cli.data.file import File
from stagewise.cli.data.reading import Data
from stagewise.cli.options import DATA, count
from stagewise.cli.source import Source
from stagewise.cli.terminal import working
from stagewise.cli.tuning.folder import Folder
from stagewise.cli.tuning.recipe import Recipe, recipe_for
from stagewise.errors import ConfigError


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


def command(
    name: options.Model,
    data: Annotated[Path, Argument(metavar="DATA", help="A file of plain text, JSON Lines, JSON, CSV or Parquet.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the model, metrics and checkpoint.")],
    steps: Annotated[int | None, count("Train for so many steps, going round the data as often as needed.")] = None,
    epochs: Annotated[int | None, count("Go through the data so many times.", "1, without --steps")] = None,
    batch_size: Annotated[int | None, count("Rows in a step.", "8")] = None,
    max_length: options.MaxLength = None,
    lr: Annotated[
        float | None, Option(metavar="RATE", help="AdamW's learning rate.", show_default="5e-5, or 2e-4 with --lora")
    ] = None,
    warmup: Annotated[int | None, count("Steps over which the rate rises.", "none", least=0)] = None,
    lora: options.Lora = False,
    lora_rank: options.LoraRank = None,
    quantize: options.Quantize = None,
    seed: Annotated[int | None, count("For shuffling, dropout and a new adapter.", "0", least=0)] = None,
    save_every: Annotated[int, count("Steps between checkpoints.")] = 500,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in DIR, if there is one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run or the model in DIR.")] = False,
    evaluation: Annotated[
        Path | None, Option("--eval", metavar="FILE", help="Data to report the loss on.", rich_help_panel=DATA)
    ] = None,
    eval_every: Annotated[int | None, count("Steps between evaluations.", "an epoch", DATA)] = None,
    field: Annotated[str | None, _name("The field with the text, or the messages.", "--field", "--text-field")] = None,
    prompt_field: Annotated[str | None, _name("The field with the prompt.")] = None,
    completion_field: Annotated[str | None, _name("The field with the completion.")] = None,
    encoding: Annotated[str | None, _name("Of a file that is neither UTF-8 nor UTF-16, as in cp1252.")] = None,
    ranks: options.Ranks = None,
    replicas: options.Replicas = 1,
    shard: options.Shard = None,
    tensor_parallel: options.TensorParallel = 1,
    microbatches: options.Microbatches = None,
    schedule: options.Schedule = "auto",
    precision: options.Precision = None,
    memory_limit: options.MemoryLimit = None,
) -> None:
    """Fine-tune a causal language model, which no process holds whole. Ctrl-C saves."""
    mistakes = []
    if lr is not None and not 0 <= lr < math.inf:
        mistakes.append(f"--lr {lr} is not a learning rate. Give a number such as 5e-5.")
    if seed is not None and seed >= 2**63:
        mistakes.append(f"--seed {seed} is too large. Give one below 2**63.")
    if resume and overwrite:
        mistakes.append("--resume keeps the run, and --overwrite replaces it. Give one of the two.")
    if eval_every and not evaluation:
        mistakes.append("--eval-every needs data to evaluate on. Add --eval FILE.")
    if field and (prompt_field or completion_field):
        mistakes.append("--field is for data without prompts. Leave it out, or the other two.")
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    layout = options.layout(ranks, replicas, tensor_parallel, shard, microbatches, schedule, memory_limit)
    folder = Folder(output.expanduser(), resume, overwrite)
    fields = Fields(field, prompt_field, completion_field)
    if folder.metrics.resolve() in [path.expanduser().resolve() for path in (data, evaluation) if path]:
        raise ConfigError(f"The run would write its metrics over the data, {folder.metrics}. Give another --output.")
    with working("Checking the data"):
        training = Data(File(data.expanduser(), encoding), fields)
        held_out = Data(File(evaluation.expanduser(), encoding), fields) if evaluation else None
    source = Source(name)
    folder.check_apart(source)
    if lora_rank and source.is_adapter:
        raise ConfigError(f"{name} is an adapter, and keeps its rank. Leave --lora-rank out, or give its base model.")
    recipe_options = {
        "model": source.name,
        "data": f"{training.size} bytes, checksum {training.checksum:08x}",
        "steps": steps,
        "epochs": epochs,
        "batch_size": batch_size,
        "max_length": max_length,
        "lr": lr,
        "warmup": warmup,
        "lora": True if lora or lora_rank or quantize or source.is_adapter else None,
        "lora_rank": lora_rank,
        "quantize": quantize.value if quantize else None,
        "seed": seed,
        "precision": precision.value if precision else None,
        "schedule": _schedule_for_recipe(layout["schedule"], folder.recipe),
    }
    recipe = recipe_for(recipe_options, folder.recipe)
    layout["schedule"] = recipe.schedule or layout["schedule"]
    from stagewise.cli.tuning.run import run

    run(source, training, held_out, folder, recipe, layout, save_every, eval_every)
