"""`stagewise generate`, which continues a prompt and prints the text as it is generated."""

from typing import Annotated, Any

from typer import Argument, Option

import stagewise as sw
from stagewise.cli import options
from stagewise.cli.data.examples import Chat, Fault
from stagewise.cli.data.rows import check_known, ensure_template, rendered
from stagewise.cli.source import Source
from stagewise.cli.terminal import say, warn

_MIN_TEMPERATURE = 1e-6
"""Below this temperature the logits overflow, and sampling would give the likeliest token anyway."""


def command(
    name: options.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to go on from.")],
    max_new_tokens: Annotated[int, options.count("The most tokens to add.")] = 50,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    temperature: Annotated[float, Option(min=0, metavar="T", help="Sample; 0 takes the likeliest token.")] = 0,
    seed: Annotated[int | None, options.count("For sampling.", "a new one", least=0)] = None,
    quantize: options.Quantize = None,
    ranks: options.Ranks = None,
) -> None:
    """Print the prompt, and its continuation as it comes."""
    source = Source(name)
    import torch

    from stagewise.cli import model

    config = model.configuration(source, quantize and quantize.value)
    tokenizer = model.tokenizer_of(source)
    ids = torch.tensor([_encode_prompt(prompt, tokenizer, chat, model.vocabulary(config))])
    settings: dict[str, Any] = {
        "max_new_tokens": _limit_new_tokens(max_new_tokens, ids.shape[1], model.positions(config)),
        "do_sample": temperature >= _MIN_TEMPERATURE,
        "num_beams": 1,
        "num_return_sequences": 1,
        "stop_strings": None,
        "streamer": Printer(tokenizer, f"{prompt}\n" if chat else prompt),
    }
    if settings["do_sample"]:
        settings["temperature"] = temperature
    empty = model.empty_model(source, config, None)
    settings |= _end_token_settings(empty.generation_config.eos_token_id, tokenizer.eos_token_id)
    launch = options.launch_for({"ranks": ranks})
    if seed is None:
        seed = torch.seed() % 2**62
    with sw.Pipeline(empty, weights=source.base.weights(), ranks=ranks, launch=launch, seed=seed) as pipe:
        pipe.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)


def _encode_prompt(prompt: str, tokenizer: Any, chat: bool, vocabulary: int | None) -> list[int]:
    """Return the prompt's token ids. An empty prompt becomes the beginning-of-text token."""
    try:
        prompt.encode()  # This fails if the command line had bytes that are not text.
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


def _limit_new_tokens(wanted: int, used: int, limit: int | None) -> int:
    """Return how many of the `wanted` new tokens fit into the model's `limit`, after a prompt of `used` tokens."""
    if limit and used >= limit:
        raise sw.ConfigError(f"The prompt has {used} tokens, but the model takes {limit} in all. Shorten it.")
    if limit and used + wanted > limit:
        warn(f"The model takes {limit} tokens, which leaves room for {limit - used} new ones.")
        return limit - used
    return wanted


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
