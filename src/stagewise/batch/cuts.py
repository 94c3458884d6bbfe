"""A `Cut` says how one argument is divided among microbatches. A `Reading` gives the cut of every argument."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stagewise.errors import listing

Kind = Literal["rows", "whole", "list", "images", "videos", "tokens", "seq_idx", "cu_seq_lens", "max_length"]


class Cut(NamedTuple):
    """How one argument is divided among microbatches.

        rows             a tensor is split along `dim`
        whole            every microbatch gets all of it
        list             a list, tuple or NumPy array has an entry for each row
        images, videos   each row gets the entries that its placeholder tokens stand for
        tokens           a flattened sequence is split along `dim`, between documents

    "seq_idx", "cu_seq_lens" and "max_length" describe the documents' boundaries, and are rebuilt for each microbatch.
    """

    kind: Kind
    dim: int = 0


ROWS = Cut("rows")
WHOLE = Cut("whole")
LIST = Cut("list")

MEDIA: tuple[Kind, ...] = ("images", "videos")
"""The kinds of cut that follow each row's placeholder tokens."""
FLATTENED: tuple[Kind, ...] = ("tokens", "seq_idx", "cu_seq_lens", "max_length")
"""The kinds of cut for a batch whose documents lie end to end in one sequence. Each document counts as a row."""


@dataclass(frozen=True)
class Reading:
    """One way to cut a batch. It holds for all batches of the same form (see `readings.form_and_rows`)."""

    cuts: tuple[tuple[str, Cut], ...] = ()
    """The cuts by argument name.

    A tensor that is not listed is cut along dimension 0, and any other value goes whole.
    """
    guessed: bool = False
    """Whether the reading may be used only after the probe has confirmed it on the model."""
    doubt: str = field(default="", compare=False)
    """The error message for when no reading is confirmed. It is empty if the default cut fits the batch."""
    uncut: bool = False
    """Whether the whole batch counts as a single row."""

    def __str__(self) -> str:
        if self.uncut:
            return "The batch is not cut."
        names: dict[str, list[str]] = {}
        for name, cut in self.cuts:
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
