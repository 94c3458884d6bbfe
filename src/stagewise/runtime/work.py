"""One pass of a batch through the model: what every stage needs to know, and what the stages find."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.model.randomness import Draws
from stagewise.plan.step import Span
from stagewise.runtime.custody import Custody
from stagewise.values.parcel import Parcel

Goal = Literal["output", "loss", "gradients"]


@dataclass
class Work:
    goal: Goal
    microbatches: list[Batch]
    """This replica's."""
    weights: list[float]
    """The factor of each microbatch's loss."""
    draws: Draws
    counts: tuple[int, ...] = ()
    """How many microbatches each replica has, if there are several."""
    replica: int = 0
    all_weights: list[float] = field(default_factory=list)
    """Those of all replicas' microbatches."""
    size: float = 0.0
    """What the whole batch's loss is a mean over: its valid labels where they are known, or else its rows."""
    around: Callable[[int, int], contextlib.AbstractContextManager[Any]] | None = None
    """The context in which to run a stage's forward of a microbatch, which is numbered through all replicas."""
    custody: Custody | None = None
    answers: dict[int, Parcel] | None = None
    """For a step that pauses: the gradients of each microbatch's output, once the caller has given them."""
    spans: list[Span] | None = None
    """Where to record the actions' times."""
    mixed: bool = True
    """Whether `precision` applies."""

    @property
    def count(self) -> int:
        """All replicas run the program for the most microbatches that any has, and skip those that they lack."""
        return max(self.counts, default=len(self.microbatches))

    @property
    def first(self) -> int:
        """The number of this replica's first microbatch among all."""
        return sum(self.counts[: self.replica])

    def draws_of(self, microbatch: int) -> Draws:
        key, device, beyond_torch = self.draws
        return Draws((*key, microbatch), device, beyond_torch)


class Report(NamedTuple):
    """One rank's part of a step's figures."""

    loss: float
    metrics: dict[str, tuple[float, float]]
    """Each one's weighted sum, and the sum of the weights."""


@dataclass
class Findings:
    """Kept as tensors until the end, so that no action waits for the device."""

    losses: list[tuple[float, Tensor]] = field(default_factory=list)
    metrics: list[tuple[float, str, Tensor | float]] = field(default_factory=list)
    outputs: dict[int, Any] = field(default_factory=dict)

    def report(self) -> Report:
        values = torch.stack([loss for _, loss in self.losses]).tolist() if self.losses else []
        metrics: dict[str, tuple[float, float]] = {}
        for weight, name, value in self.metrics:
            total, weights = metrics.get(name, (0.0, 0.0))
            metrics[name] = total + weight * float(value), weights + weight
        return Report(sum(weight * value for (weight, _), value in zip(self.losses, values, strict=True)), metrics)


def combined(reports: list[Report]) -> tuple[float, dict[str, float]]:
    """The batch's loss and metrics."""
    parts: dict[str, list[tuple[float, float]]] = {}
    for report in reports:
        for name, part in report.metrics.items():
            parts.setdefault(name, []).append(part)
    metrics = {name: sum(total for total, _ in own) / sum(weight for _, weight in own) for name, own in parts.items()}
    return float(sum(report.loss for report in reports)), metrics
