"""The rows of the report, and their plain text."""

import importlib.metadata
import platform
from collections import Counter
from typing import Literal, NamedTuple

CHECKS = (
    "start-up",
    "devices",
    "transport",
    "pipeline",
    "replicas",
    "shard=optimizer",
    "shard=gradients",
    "shard=parameters",
    "tensor parallel",
    "bf16",
    "fp16",
    "offload",
    "cuda graphs",
)
"""The checks in the order in which they run. Graphs come last, since a failed capture can spoil the device's state."""

Result = Literal["passed", "skipped", "FAILED", "TIMED OUT", "STOPPED", "not run"]

_COLUMNS = "{:<18}{:<11}{:>7}{:>9}  "
HEADING = _COLUMNS.format("check", "result", "error", "time") + "notes"


class Row(NamedTuple):
    """The outcome of one check."""

    check: str
    result: Result
    note: str = ""
    error: float | None = None
    """The largest relative error among the gradients."""
    seconds: float | None = None

    @property
    def is_fine(self) -> bool:
        return self.result in ("passed", "skipped")

    def __str__(self) -> str:
        error = "" if self.error is None else f"{self.error:.1e}"
        seconds = "" if self.seconds is None else f"{self.seconds:.1f} s"
        start = _COLUMNS.format(self.check, self.result, error, seconds)
        return (start + self.note.replace("\n", "\n" + " " * len(start))).rstrip()


def versions() -> str:
    """Return the versions that can be read without importing anything."""
    words = []
    for name in ("Stagewise", "torch", "transformers"):
        try:
            words.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            words.append(f"{name} not installed")
    return ", ".join([*words, f"Python {platform.python_version()}", f"{platform.system()} {platform.machine()}"])


def summary(rows: list[Row]) -> str:
    """Return the report's last line, which counts the results and names the checks that went wrong."""
    counts = ", ".join(f"{count} {result.lower()}" for result, count in Counter(row.result for row in rows).items())
    if faults := [row.check for row in rows if not row.is_fine and row.result != "not run"]:
        return f"Not OK ({', '.join(faults)}): {counts}."
    return f"OK: {counts}."
