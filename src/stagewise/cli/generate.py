"""`stagewise generate`, which streams the continuation of one prompt, or writes those of a file as JSON Lines."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import stagewise as sw
from stagewise.cli import options
from stagewise.cli.data.chats import Fault
from stagewise.cli.data.file import File
from stagewise.cli.data.prompts import Encoder, Prompt
from stagewise.cli.source import Source
from stagewise.cli.terminal import is_first, say, warn

_MIN_TEMPERATURE = 1e-6
"""Below this temperature the logits overflow, and sampling would give the likeliest token anyway."""


def command(
    name: options.Model,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The text to go on from.")] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Prompts, as lines or records.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A new file for --prompts' JSON Lines.")
    ] = None,
    batch_size: Annotated[int, options.count("Prompts of the file that run together.")] = 64,
    max_new_tokens: Annotated[int, options.count("The most tokens to add.")] = 50,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    temperature: Annotated[float, Option(min=0, metavar="T", help="Sample; 0 takes the likeliest token.")] = 0,
    seed: Annotated[int | None, options.count("For sampling.", "a new one", least=0)] = None,
    quantize: options.Quantize = None,
    ranks: options.Ranks = None,
) -> None:
    """Print the prompt and its continuation as it comes, or write JSON Lines for a file of prompts."""
    if (prompt is None) == (prompts is None):
        raise BadParameter("Give either a PROMPT or --prompts FILE.")
    if output and not prompts:
        raise BadParameter("--output is for the results of --prompts FILE.")
    if output and is_first() and output.expanduser().exists():
        raise sw.ConfigError(f"{output} exists already. Give a new file as --output.")
    source = Source(name)
    import torch

    from stagewise.cli import model

    config = model.configuration(source, quantize and quantize.value)
    tokenizer, limit = model.tokenizer_of(source), model.positions(config)
    encoder = Encoder(tokenizer, chat, model.vocabulary(config), limit)
    file = File(prompts.expanduser()) if prompts else None
    try:
        ids = [] if prompt is None else encoder.encode(prompt)
    except Fault as fault:
        raise sw.ConfigError(f"Cannot use the prompt: {fault}") from None
    longest = max((len(one.ids) for one in encoder.read(file)), default=0) if file else len(ids)
    if not longest:
        raise sw.ConfigError(f"{prompts} is empty. Give a file with at least one prompt.")
    if limit and longest + max_new_tokens > limit:
        warn(f"The model takes {limit} tokens, which leaves room for {limit - longest} new ones after {longest}.")

    def new_tokens(ids: list[int]) -> int:
        return min(max_new_tokens, limit - len(ids)) if limit else max_new_tokens

    empty = model.empty_model(source, config, None)
    settings: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "stop_strings": None}
    if temperature >= _MIN_TEMPERATURE:
        settings |= {"do_sample": True, "temperature": temperature}
    settings |= _end_token_settings(empty.generation_config.eos_token_id, tokenizer.eos_token_id)
    launch = options.launch_for({"ranks": ranks})
    seed = torch.seed() % 2**62 if seed is None else seed
    with sw.Pipeline(empty, weights=source.base.weights(), ranks=ranks, launch=launch, seed=seed) as pipe:
        if file is None:
            printer = Printer(tokenizer, f"{prompt}\n" if chat else str(prompt))
            _continuations(pipe, [ids], settings | {"max_new_tokens": new_tokens(ids), "streamer": printer})
            return
        with _writing(output) as write:
            for count, batch in _batches(encoder.read(file), batch_size, new_tokens):
                results = _continuations(pipe, [one.ids for one in batch], settings | {"max_new_tokens": count})
                for one, new_ids in zip(batch, results, strict=True):
                    write(_result(one, new_ids, tokenizer))


def _batches(
    prompts: Iterable[Prompt], size: int, new_tokens: Callable[[list[int]], int]
) -> Iterator[tuple[int, list[Prompt]]]:
    """Yield batches of consecutive prompts that may all get the same number of new tokens, with that number."""
    for count, alike in itertools.groupby(prompts, lambda prompt: new_tokens(prompt.ids)):
        while batch := list(itertools.islice(alike, size)):
            yield count, batch


def _continuations(pipe: Any, prompts: list[list[int]], settings: dict[str, Any]) -> list[list[int]]:
    """Return the new tokens of each prompt, without the one that ends it."""
    import torch

    width, ends = max(map(len, prompts)), settings.get("eos_token_id", [])
    # Padding repeats a token of the prompt, since a penalty for repetitions would count any other.
    ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    rows = pipe.generate(input_ids=ids, attention_mask=mask, return_dict_in_generate=False, **settings)
    return [list(itertools.takewhile(lambda token: token not in ends, row[width:].tolist())) for row in rows]


def _result(prompt: Prompt, new_ids: list[int], tokenizer: Any) -> dict[str, Any]:
    """Return the prompt's record with the new text as its "completion". A former one is kept as "reference"."""
    plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    start = len(tokenizer.decode(prompt.ids, **plainly))  # A token's spelling may depend on those before it.
    record = dict(prompt.record)
    if "completion" in record:
        record.setdefault("reference", record["completion"])
    return record | {"completion": tokenizer.decode(prompt.ids + new_ids, **plainly)[start:]}


@contextlib.contextmanager
def _writing(path: Path | None) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Yield a function that writes a record as a line, to a new file or else to standard output."""
    if path is None or not is_first():
        yield lambda record: say(json.dumps(record, default=str))
        return
    path.expanduser().parent.mkdir(parents=True, exist_ok=True)
    with path.expanduser().open("x", encoding="utf-8", errors="backslashreplace", buffering=1) as file:
        yield lambda record: file.write(f"{json.dumps(record, ensure_ascii=False, default=str)}\n")


def _end_token_settings(model_eos: int | list[int] | None, tokenizer_eos: int | None) -> dict[str, Any]:
    """Return the arguments that make `generate` stop at the model's and at the tokenizer's end-of-text tokens.

    `stagewise train` ends each text with the tokenizer's token, which the model's settings may not list.
    """
    if not isinstance(model_eos, list):
        model_eos = [] if model_eos is None else [model_eos]
    end_ids = [token for token in (*model_eos, tokenizer_eos) if token is not None]
    if not end_ids:
        return {}
    return {"eos_token_id": end_ids, "pad_token_id": end_ids[0]}


class Printer:
    """A streamer for transformers' `generate`, which prints the prompt and then each new piece of text.

    It decodes the whole text each time, since a token's spelling may depend on the tokens before it.
    """

    def __init__(self, tokenizer: Any, prompt: str) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._ids: list[int] = []
        self._shown: int | None = None
        """How many characters of the decoded text are on the screen. It is None until the prompt is."""

    def put(self, ids: Any) -> None:
        """Take the prompt's ids as a batch of one row, or the next token's id as a vector."""
        if ids.ndim == 2:
            self._ids = ids[0].tolist()
        else:
            self._ids += ids.tolist()
        if self._shown is None:
            say(self._prompt, end="")
            self._shown = len(self._text())
            return
        text = self._text().rstrip("\ufffd\r")  # The rest of a character, or of a line break, may still follow.
        say(text[self._shown :], end="")
        self._shown = max(len(text), self._shown)

    def end(self) -> None:
        """Print the text that was held back, and end the line."""
        say(self._text()[self._shown :])

    def _text(self) -> str:
        return self._tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
