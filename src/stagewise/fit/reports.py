"""What `fit` tells its callbacks, and what it returns."""

from dataclasses import dataclass
from typing import Any

from stagewise.results import StepResult


@dataclass(frozen=True)
class StepReport:
    step: int
    """Steps done in this run, from 1, counted across resumptions."""
    epoch: int
    """From 0."""
    result: StepResult
    batch: Any
    """As the data gave it. None in a process that has no data, or whose replica has run out."""
    rows: int
    """Of all replicas together."""
    seconds: float
    """For fetching the batch and training on it."""


@dataclass(frozen=True)
class EvalReport:
    step: int
    loss: float
    """The mean of the batches' losses, each counted by its rows."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class FitResult:
    steps: int
    loss: float
    """Of the last step."""
    evaluation: EvalReport | None
    """The last one."""
    restarts: int
    """How often this call started lost workers again."""
    skipped: int
    """How many of the steps left the weights alone, as their gradients overflowed."""
