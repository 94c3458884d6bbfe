"""Read the prompts for `stagewise generate`, and encode them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewise.cli.data import sources
from stagewise.cli.data.chats import Fault, Message, decoded, kind_of, messages_of, text_of
from stagewise.cli.data.examples import Chat
from stagewise.cli.data.fields import Fields, folded
from stagewise.cli.data.file import File, Record
from stagewise.cli.data.rows import check_known
from stagewise.cli.data.template import Template
from stagewise.errors import ConfigError, listing

_NAMES = ("prompt", "messages", "text")


class _PromptFields(Fields):
    """A record's prompt is under one of `_NAMES`. All its other fields go into the output."""

    def choices(self) -> list[tuple[str, ...]]:
        return [(name,) for name in _NAMES]

    def columns(self, names: Any) -> list[str]:
        return list(names)

    def missing(self, names: Any) -> str:
        return (
            f"the field wanted is one of {listing(map(repr, _NAMES))}, but those found are {listing(map(repr, names))}."
        )


class Prompt(NamedTuple):
    """One prompt of a file."""

    record: dict[str, Any]
    ids: list[int]


class Encoder:
    """Turns prompts into token ids. With `chat`, a text is sent as a user's message. `limit` is the model's."""

    def __init__(self, tokenizer: Any, chat: bool, vocabulary: int | None, limit: int | None) -> None:
        self._tokenizer, self._chat, self._vocabulary, self._limit = tokenizer, chat, vocabulary, limit
        self._template: Template | None = None

    def encode(self, prompt: str | list[Message], system: str = "", tools: Any = None) -> list[int]:
        """Return the ids, or raise `Fault`. An empty prompt becomes the beginning-of-text token."""
        tokenizer, is_chat = self._tokenizer, self._chat or isinstance(prompt, list)
        if is_chat:
            self._template = self._template or Template(tokenizer)
            messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            if system and [message["role"] for message in messages[:1]] != ["system"]:
                messages = [{"role": "system", "content": system}, *messages]
            text = self._template.prompt(Chat("", messages, tools))
        else:
            text = f"{system}\n\n{prompt}" if system else str(prompt)
        try:
            text.encode()  # This fails if the command line had bytes that are not text.
        except UnicodeError as error:
            raise Fault(str(error)) from None
        ids = tokenizer(text, add_special_tokens=not is_chat, verbose=False).input_ids
        check_known(ids, tokenizer, self._vocabulary)
        if not ids and tokenizer.bos_token_id is None:
            raise Fault("it is empty, and the tokenizer has no token to begin with. Give some text.")
        if self._limit and len(ids) >= self._limit:
            raise Fault(f"it has {len(ids)} tokens, but the model takes {self._limit} in all. Shorten it.")
        return ids or [tokenizer.bos_token_id]

    def read(self, file: File) -> Iterator[Prompt]:
        """Yield a file's prompts: its records, or the lines of plain text that are not blank."""
        fields = _PromptFields()
        records = sources.records(file, fields)
        if records is None:
            lines = enumerate(file.lines(), start=1)
            records = (Record(f"line {number}", line.removesuffix("\n")) for number, line in lines if line.strip())
        for place, value in records:
            try:
                yield self._prompt_of({"prompt": value} if isinstance(value, str) else value, fields)
            except Fault as fault:
                raise ConfigError(f"{file.path}, {place}: cannot use the prompt: {fault}") from None

    def _prompt_of(self, record: Any, fields: Fields) -> Prompt:
        if not isinstance(record, dict):
            raise Fault(f'the record is {kind_of(record)}. Give an object, such as {{"prompt": "..."}}.')
        filled = {folded(name): value for name, value in record.items() if value is not None}
        if not (names := fields.among(filled)):
            raise Fault(fields.missing(filled))
        value = decoded("messages", filled["messages"]) if names[0] == "messages" else filled[names[0]]
        prompt = messages_of(value) if isinstance(value, list) else text_of(names[0], value)
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]  # It is the answer to compare with.
        system, tools = text_of("system", filled.get("system", "")), decoded("tools", filled.get("tools") or None)
        return Prompt(record, self.encode(prompt, system, tools))
