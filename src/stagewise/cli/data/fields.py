"""Choose the fields of a record that hold the text to train on."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from stagewise.errors import listing


@dataclass(frozen=True)
class Fields:
    """The field names from --field, --prompt-field and --completion-field. Without any, the usual names are tried."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def among(self, names: Collection[str]) -> tuple[str, ...]:
        """Return the fields to train on among a record's `names`, spelt as they are there.

        The result is one field, or the prompt's and the completion's. It is empty if the record has no such fields.
        """
        return _among(self, tuple(names))

    def missing(self, names: Collection[str]) -> str:
        """Return the message for a record whose fields `names` have nothing to train on."""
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
        return [("messages",), ("prompt", "completion"), ("text",)]


@functools.lru_cache(64)  # Most records of a file have the same field names.
def _among(fields: Fields, names: tuple[str, ...]) -> tuple[str, ...]:
    spellings = {_folded(name): name for name in names}
    for choice in fields.choices():
        if all(_folded(name) in spellings for name in choice):
            return tuple(name if name in names else spellings[_folded(name)] for name in choice)
    return ()


def _folded(name: str) -> str:
    return name.strip().casefold()
