"""`stagewise merge`, which folds a LoRA adapter into its base model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stagewise as sw
from stagewise.cli.source import Source
from stagewise.cli.terminal import is_first, say, working
from stagewise.errors import ConfigError


def command(
    name: Annotated[str, Argument(metavar="ADAPTER", help="A LoRA adapter: its name on Hugging Face, or a folder.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new folder for the merged model.")],
) -> None:
    """Fold an adapter into its base model, one layer at a time."""
    if not is_first():
        return
    output = output.expanduser()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise ConfigError(f"{output} exists already. Give a new or an empty folder as --output.")
    source = Source(name)
    if not source.is_adapter:
        raise ConfigError(f"{name} is a whole model, and no adapter. Give the folder that train --lora has written.")
    from stagewise.cli import model

    config = model.configuration(source)
    tokenizer = model.tokenizer_of(source)
    empty, weights = model.empty_model(source, config, None), source.base.weights()
    with working("Merging"):
        sw.merge_adapter(empty, weights, output)
    try:
        tokenizer.save_pretrained(output)
    except Exception as error:  # tokenizers raises a bare Exception for a full disk.
        raise ConfigError(f"Cannot save the tokenizer to {output}: {error}. Make room, and merge again.") from None
    say(f"Saved the merged model to {output}.")
