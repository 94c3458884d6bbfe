"""How one argument is cut, and a reading, which says that for all arguments of a batch."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stagewise.errors import listing

Kind = Literal["rows", "whole", "list", "images", "videos", "tokens", "seq_idx", "cu_seq_lens", "max_length"]


class Cut(NamedTuple):
    """How one argument is cut. Only "rows" and "tokens" have a use for `dim`."""

    kind: Kind
    dim: int = 0


ROWS = Cut("rows")
WHOLE = Cut("whole")
LIST = Cut("list")

MEDIA: tuple[Kind, ...] = ("images", "videos")
"""The kinds that follow their rows' placeholder tokens."""
FLATTENED: tuple[Kind, ...] = ("tokens", "seq_idx", "cu_seq_lens", "max_length")
"""The kinds of a batch whose documents lie end to end in one sequence. Its rows are the documents."""


@dataclass(frozen=True)
class Reading:
    """One way to cut batches of a certain form."""

    cuts: tuple[tuple[str, Cut], ...] = ()
    """By the argument's name. Any other tensor is cut along dimension 0, and anything else goes whole."""
    guessed: bool = False
    """Whether it may be used only after a trial on the model has confirmed it."""
    doubt: str = field(default="", compare=False)
    """The error to raise if no reading is confirmed. It is empty if the usual rule applies to the batch."""
    uncut: bool = False
    """Whether the whole batch counts as a single row."""

    def __str__(self) -> str:
        if self.uncut:
            return "The batch is not cut."
        names: dict[str, list[str]] = {}
        for name, cut in self.cuts:
            if cut != ROWS:
                names.setdefault(_phrase(cut), []).append(name)
        if not names:
            return ""
        clauses = [f"{listing(group)} {phrase}" for phrase, group in names.items()]
        return f"Microbatches get {'; '.join(clauses)}."


def _phrase(cut: Cut) -> str:
    if cut.kind == "rows":
        return f"cut along dimension {cut.dim}"
    if cut.kind in FLATTENED:
        return "cut between documents"
    if cut.kind in MEDIA:
        return f"with the {cut.kind} of their own rows"
    if cut.kind == "list":
        return "with the entries of their own rows"
    return "whole"
