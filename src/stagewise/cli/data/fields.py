"""Which of a record's fields hold what is trained on."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from stagewise.errors import listing


@dataclass(frozen=True)
class Fields:
    """The names that the user has given."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def among(self, names: Collection[str]) -> tuple[str, ...]:
        """The one field, or the prompt and the completion, as `names` spells them. Empty if it has none."""
        return _among(self, tuple(names))

    def missing(self, names: Collection[str]) -> str:
        wanted = ", or ".join(" and ".join(map(repr, choice)) for choice in self.choices())
        found = listing((repr(name[:60]) for name in names), 30) or "none"
        return (
            f"the field wanted is {wanted}, but the fields found are {found}. "
            "Name yours with --field, or with --prompt-field and --completion-field."
        )

    def choices(self) -> list[tuple[str, ...]]:
        pair = self.prompt or "prompt", self.completion or "completion"
        if self.text:
            return [(self.text,)]
        return [pair] if self.prompt or self.completion else [("messages",), pair, ("text",)]


@functools.lru_cache(64)  # record after record has the same names
def _among(fields: Fields, names: tuple[str, ...]) -> tuple[str, ...]:
    spelt = {_folded(name): name for name in names}
    for choice in fields.choices():
        if all(_folded(name) in spelt for name in choice):
            return tuple(name if name in names else spelt[_folded(name)] for name in choice)
    return ()


def _folded(name: str) -> str:
    return name.strip().casefold()
