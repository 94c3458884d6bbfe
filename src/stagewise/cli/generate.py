"""`stagewise generate`."""

from typing import Annotated, Any

from typer import Argument, Option

import stagewise as sw
from stagewise.cli import options
from stagewise.cli.data.examples import Chat, Fault
from stagewise.cli.data.rows import check_known, ensure_template, rendered
from stagewise.cli.source import Source
from stagewise.cli.terminal import say, warn

_COLDEST = 1e-6  # below it the logits overflow, and the likeliest token is certain anyway


def command(
    name: options.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to go on from.")],
    max_new_tokens: Annotated[int, options.count("The most tokens to add.")] = 50,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    temperature: Annotated[float, Option(min=0, metavar="T", help="Sample; 0 takes the likeliest token.")] = 0,
    seed: Annotated[int | None, options.count("For sampling.", "a new one", least=0)] = None,
    ranks: options.Ranks = None,
) -> None:
    """Print the prompt, and its continuation as it comes."""
    source, temperature = Source(name), temperature if temperature >= _COLDEST else 0
    import torch

    from stagewise.cli import model

    config, tokenizer = model.configuration(source), model.tokenizer_of(source)
    ids = torch.tensor([_encoded(prompt, tokenizer, chat, model.vocabulary(config))])
    settings = {
        "max_new_tokens": _room(max_new_tokens, ids.shape[1], model.positions(config)),
        "do_sample": temperature > 0,
        "num_beams": 1,
        "num_return_sequences": 1,
        "stop_strings": None,
        "streamer": Printer(tokenizer, f"{prompt}\n" if chat else prompt),
    } | ({"temperature": temperature} if temperature else {})
    empty = model.empty_model(source, config, None)
    settings |= _endings(empty.generation_config.eos_token_id, tokenizer.eos_token_id)
    launch, seed = options.launch_for({"ranks": ranks}), torch.seed() % 2**62 if seed is None else seed
    with sw.Pipeline(empty, weights=source.base.weights(), ranks=ranks, launch=launch, seed=seed) as pipe:
        pipe.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)


def _encoded(prompt: str, tokenizer: Any, chat: bool, vocabulary: int | None) -> list[int]:
    try:
        prompt.encode()
        if chat:
            ensure_template(tokenizer)
            prompt = rendered(tokenizer, Chat("", [{"role": "user", "content": prompt}]), prompting=True)
        ids = tokenizer(prompt, add_special_tokens=not chat, verbose=False).input_ids
        check_known(ids, tokenizer, vocabulary)
    except (UnicodeError, Fault) as error:
        raise sw.ConfigError(f"Cannot use the prompt: {error}") from None
    if not ids and tokenizer.bos_token_id is None:
        raise sw.ConfigError("The prompt is empty, and the tokenizer has no token to begin with. Give some text.")
    return ids or [tokenizer.bos_token_id]


def _room(wanted: int, used: int, limit: int | None) -> int:
    if limit and used >= limit:
        raise sw.ConfigError(f"The prompt has {used} tokens, but the model takes {limit} in all. Shorten it.")
    if limit and used + wanted > limit:
        warn(f"The model takes {limit} tokens, which leaves room for {limit - used} new ones.")
        return limit - used
    return wanted


def _endings(models: int | list[int] | None, tokenizers: int | None) -> dict[str, Any]:
    """Training ends a text with the tokenizer's token, which the model's settings may not list."""
    ends = [end for end in (*(models if isinstance(models, list) else [models]), tokenizers) if end is not None]
    return {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}


class Printer:
    """A streamer. It decodes the whole text each time, since a token's spelling may depend on those before it."""

    def __init__(self, tokenizer: Any, prompt: str) -> None:
        self._tokenizer, self._prompt, self._ids = tokenizer, prompt, list[int]()
        self._shown: int | None = None

    def put(self, ids: Any) -> None:
        self._ids = ids[0].tolist() if ids.ndim == 2 else self._ids + ids.tolist()
        text = self._text().rstrip("\ufffd\r")  # the rest of a character, or of a line's end, may follow
        say(self._prompt if self._shown is None else text[self._shown :], end="")
        self._shown = len(self._text()) if self._shown is None else max(len(text), self._shown)

    def end(self) -> None:
        say(self._text()[self._shown :])

    def _text(self) -> str:
        return self._tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
