"""An example as rows of tokens. Each token that is to be learnt has a label in exactly one row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewise.cli.data.examples import Chat, Example, Fault, Text
from stagewise.cli.terminal import warn

IGNORED = -100

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Row(NamedTuple):
    ids: list[int]
    labels: list[int]


def ensure_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        begins = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{ bos_token }}" * begins + _PLAIN_TEMPLATE
        warn('The tokenizer has no chat template, so it gets one: "User: ...", "Assistant: ...".')


def rendered(tokenizer: Any, chat: Chat, count: int | None = None, prompting: bool = False) -> str:
    """The first `count` messages, through the template."""
    if not (messages := chat.messages[:count]):  # the assistant begins, and templates refuse an empty chat
        messages, prompting = [{"role": "assistant", "content": ""}], False
    try:
        return tokenizer.apply_chat_template(messages, chat.tools, add_generation_prompt=prompting, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise Fault(f"the tokenizer's chat template refuses these messages: {error}") from None


def check_known(ids: list[int], tokenizer: Any, vocabulary: int | None) -> None:
    """Some tokenizers have more tokens than their model, which does no harm until one is used."""
    if vocabulary and (last := max(ids, default=0)) >= vocabulary:
        raise Fault(
            f"the token {tokenizer.decode([last])!r} has the number {last}, but the model has only {vocabulary} "
            "tokens. Give it its own tokenizer, or enlarge it with resize_token_embeddings."
        )


def rows_of(example: Example, tokenizer: Any, length: int) -> Iterator[Row]:
    if isinstance(example, Chat):
        for row in _turns(example, tokenizer):
            yield from _windows(row, length, length // 2)
    else:
        yield from _windows(_completion(example, tokenizer), length, length // 2 if example.prompt else 1)


def _completion(text: Text, tokenizer: Any) -> Row:
    """The two are encoded together, as the model will meet them: a token may lie across the joint."""
    prompt, ids = tokenizer([text.prompt, text.prompt + text.completion], verbose=False).input_ids
    start = _shared(prompt, ids)
    if text.ends and (end := tokenizer.eos_token_id) is not None and ids[-1:] != [end]:
        ids.append(end)
    return Row(ids, [IGNORED] * start + ids[start:])


def _turns(chat: Chat, tokenizer: Any) -> Iterator[Row]:
    """One row, unless the template writes a turn differently once another follows, as those that drop reasoning do."""
    row = Row([], [])
    for count in (count for count, message in enumerate(chat.messages) if message["role"] == "assistant"):
        texts = [rendered(tokenizer, chat, count, prompting=True), rendered(tokenizer, chat, count + 1)]
        prompt, ids = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        start, earlier = _shared(prompt, ids), row.labels
        if ids[: len(row.ids)] != row.ids or start < len(earlier):
            yield row
            earlier = []
        row = Row(ids, earlier + [IGNORED] * (start - len(earlier)) + ids[start:])
    yield row


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _windows(row: Row, length: int, context: int) -> Iterator[Row]:
    """A later window begins at least `context` tokens before its first label."""
    ids, labels, end = row.ids, row.labels, 1
    while first := next((i for i in range(end, len(ids)) if labels[i] != IGNORED), 0):
        start = 0 if first < length else min(first - context, len(ids) - length)
        end = start + length
        yield Row(ids[start:end], [IGNORED] * (first - start) + labels[first:end])
