"""Tokenize an example into rows of a bounded length. Each token that is to be learnt has a label in exactly one row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewise.cli.data.chats import Fault, is_learnt
from stagewise.cli.data.examples import Chat, Example, Text
from stagewise.cli.data.template import Template, common_prefix_length

IGNORED = -100
"""The label of a token that does not count in the loss."""


class Row(NamedTuple):
    """One row of a batch. Each label is its token's id or `IGNORED`; the model shifts the labels itself."""

    ids: list[int]
    labels: list[int]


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


def rows_of(example: Example, tokenizer: Any, template: Template | None, length: int) -> Iterator[Row]:
    """Yield the example's rows of at most `length` tokens. A long example takes several, so nothing is cut off."""
    if isinstance(example, Chat):
        assert template is not None
        for row in _chat_rows(example, tokenizer, template):
            yield from _windows(row, length, context=length // 2)
    else:
        context = length // 2 if example.prompt else 1
        yield from _windows(_text_row(example, tokenizer), length, context)


def _text_row(text: Text, tokenizer: Any) -> Row:
    """Return a row of any length in which only the completion has labels.

    The prompt and the completion are tokenized together, as the model will meet them: a token may span the boundary.
    """
    prompt, ids = tokenizer([text.prompt, text.prompt + text.completion], verbose=False).input_ids
    start = common_prefix_length(prompt, ids)
    eos = tokenizer.eos_token_id
    if text.ends and eos is not None and ids[-1:] != [eos]:
        ids.append(eos)
    return Row(ids, [IGNORED] * start + ids[start:])


def _chat_rows(chat: Chat, tokenizer: Any, template: Template) -> Iterator[Row]:
    """Yield rows of any length in which only the learnt messages have labels.

    A chat is usually one row. A new row starts wherever the template writes a message differently once another follows
    it, as templates that drop earlier reasoning do.
    """
    row = Row([], [])
    for count, message in enumerate(chat.messages):
        if not is_learnt(message):
            continue
        texts = [template.prompt(chat, count), template.with_reply(chat, count)]
        prompt, ids = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        start = common_prefix_length(prompt, ids)
        earlier = row.labels
        if ids[: len(row.ids)] != row.ids or start < len(earlier):
            yield row
            earlier = []
        row = Row(ids, earlier + [IGNORED] * (start - len(earlier)) + ids[start:])
    yield row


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
