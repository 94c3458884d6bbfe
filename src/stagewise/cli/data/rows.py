"""Tokenize an example into rows of a bounded length. Each token that is to be learnt has a label in exactly one row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewise.cli.data.examples import Chat, Example, Fault, Text
from stagewise.cli.terminal import warn

IGNORED = -100
"""The label of a token that does not count in the loss."""

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Row(NamedTuple):
    """One row of a batch. Each label is its token's id or `IGNORED`; the model shifts the labels itself."""

    ids: list[int]
    labels: list[int]


def ensure_template(tokenizer: Any) -> None:
    """Give the tokenizer a plain chat template, with a warning, if it has none."""
    if not tokenizer.chat_template:
        adds_bos = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        prefix = "{{ bos_token }}" if adds_bos else ""
        tokenizer.chat_template = prefix + _PLAIN_TEMPLATE
        warn('The tokenizer has no chat template, so it gets one: "User: ...", "Assistant: ...".')


def rendered(tokenizer: Any, chat: Chat, count: int | None = None, prompting: bool = False) -> str:
    """Return the chat's first `count` messages, or all, as the tokenizer's chat template writes them.

    With `prompting`, the text ends with the opening of the assistant's next message.
    """
    messages = chat.messages[:count]
    if not messages:  # The assistant speaks first, but templates refuse an empty chat.
        messages = [{"role": "assistant", "content": ""}]
        prompting = False
    try:
        return tokenizer.apply_chat_template(messages, chat.tools, add_generation_prompt=prompting, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise Fault(f"the tokenizer's chat template refuses these messages: {error}") from None


def check_known(ids: list[int], tokenizer: Any, vocabulary: int | None) -> None:
    """Raise `Fault` if one of `ids` lies beyond the model's vocabulary.

    Some tokenizers have more tokens than their model, which does no harm until one of those is used.
    """
    largest = max(ids, default=0)
    if vocabulary and largest >= vocabulary:
        raise Fault(
            f"the token {tokenizer.decode([largest])!r} has the number {largest}, but the model has only {vocabulary} "
            "tokens. Give it its own tokenizer, or enlarge it with resize_token_embeddings."
        )


def rows_of(example: Example, tokenizer: Any, length: int) -> Iterator[Row]:
    """Yield the example's rows of at most `length` tokens. A long example takes several, so nothing is cut off."""
    if isinstance(example, Chat):
        for row in _chat_rows(example, tokenizer):
            yield from _windows(row, length, context=length // 2)
    else:
        context = length // 2 if example.prompt else 1
        yield from _windows(_text_row(example, tokenizer), length, context)


def _text_row(text: Text, tokenizer: Any) -> Row:
    """Return a row of any length in which only the completion has labels.

    The prompt and the completion are tokenized together, as the model will meet them: a token may span the boundary.
    """
    prompt, ids = tokenizer([text.prompt, text.prompt + text.completion], verbose=False).input_ids
    start = _common_prefix_length(prompt, ids)
    eos = tokenizer.eos_token_id
    if text.ends and eos is not None and ids[-1:] != [eos]:
        ids.append(eos)
    return Row(ids, [IGNORED] * start + ids[start:])


def _chat_rows(chat: Chat, tokenizer: Any) -> Iterator[Row]:
    """Yield rows of any length in which only the assistant's messages have labels.

    A chat is usually one row. A new row starts wherever the template writes a message differently once another follows
    it, as templates that drop earlier reasoning do.
    """
    row = Row([], [])
    for count, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        texts = [rendered(tokenizer, chat, count, prompting=True), rendered(tokenizer, chat, count + 1)]
        prompt, ids = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        start = _common_prefix_length(prompt, ids)
        earlier = row.labels
        if ids[: len(row.ids)] != row.ids or start < len(earlier):
            yield row
            earlier = []
        row = Row(ids, earlier + [IGNORED] * (start - len(earlier)) + ids[start:])
    yield row


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return position
    return min(len(first), len(second))


def _windows(row: Row, length: int, context: int) -> Iterator[Row]:
    """Cut a row into overlapping windows of at most `length` tokens, so that each label is in exactly one.

    A window that does not start at the row's start begins at least `context` tokens before its first label.
    With `length` 4 and `context` 2, and capitals for the tokens that have labels:

        row       a B C D E F G H
        windows   a B C D
                      c d E F
                          e f G H
    """
    ids, labels = row
    end = 1  # The first token never has a label, since nothing precedes it to predict it from.
    while True:
        first = next((i for i in range(end, len(ids)) if labels[i] != IGNORED), None)
        if first is None:
            return
        start = 0 if first < length else min(first - context, len(ids) - length)
        end = start + length
        yield Row(ids[start:end], [IGNORED] * (first - start) + labels[first:end])
