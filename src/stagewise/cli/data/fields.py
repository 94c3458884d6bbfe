"""Choose the fields of a record that hold the text to train on."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from stagewise.errors import listing

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
COMPANIONS = ("system", "tools", "input", "context", "history", "chat_template_kwargs", "label", "weight", *MEDIA)
"""The further fields that bear on what is learnt from a record."""
PREFERENCE = (
    "this is preference data, which says what the model should not write, too. Keep only the good answers, or train "
    "with TRL's DPOTrainer on a pipeline."
)
_USUAL: list[tuple[str, ...]] = [
    ("messages",),
    ("prompt", "completion"),
    ("text",),
    ("conversations",),
    ("instruction", "output"),
    ("instruction", "response"),
]


@dataclass(frozen=True)
class Fields:
    """The field names from --field, --prompt-field and --completion-field. Without any, the usual names are tried."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    @property
    def are_named(self) -> bool:
        return any((self.text, self.prompt, self.completion))

    def among(self, names: Collection[str]) -> tuple[str, ...]:
        """Return the fields to train on among a record's `names`, spelt as they are there.

        The result is one field, or the prompt's and the completion's. It is empty if the record has no such fields.
        """
        return _among(self, tuple(names))

    def columns(self, names: Collection[str]) -> list[str]:
        """Return those of a table's columns whose values must be read. Any record may use another of the choices."""
        wanted = {folded(name) for choice in self.choices() for name in choice}.union(COMPANIONS)
        if self.are_named or [folded(name) for name in self.among(names)] == ["text"]:
            wanted.difference_update(MEDIA)
        return [name for name in names if folded(name) in wanted]

    def missing(self, names: Collection[str]) -> str:
        """Return the message for a record whose fields `names` have nothing to train on."""
        if not self.are_named and {"chosen", "rejected"} <= set(map(folded, names)):
            return f"{PREFERENCE} To learn only the chosen answers, give --completion-field chosen."
        wanted = ", or ".join(" and ".join(map(repr, choice)) for choice in self.choices())
        listed = listing((repr(name[:60]) for name in names), 30) or "none"
        return (
            f"the field wanted is {wanted}, but the fields found are {listed}. "
            "Name yours with --field, or with --prompt-field and --completion-field."
        )

    def choices(self) -> list[tuple[str, ...]]:
        """Return the sets of fields that a record may have, the preferred one first."""
        if self.text:
            return [(self.text,)]
        if self.prompt or self.completion:
            return [(self.prompt or "prompt", self.completion or "completion")]
        return _USUAL


@functools.lru_cache(64)  # Most records of a file have the same field names.
def _among(fields: Fields, names: tuple[str, ...]) -> tuple[str, ...]:
    spellings = {folded(name): name for name in names}
    for choice in fields.choices():
        if all(folded(name) in spellings for name in choice):
            return tuple(name if name in names else spellings[folded(name)] for name in choice)
    return ()


def folded(name: str) -> str:
    """Return a field's name without regard to its case and the spaces round it."""
    return name.strip().casefold()
