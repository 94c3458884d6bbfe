"""One pass of a batch through the model: what every stage needs to know, and what the stages find."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.model.randomness import RngKey
from stagewise.plan.step import Span
from stagewise.runtime.losses.objective import NEGLIGIBLE, Objective
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import Message
from stagewise.values.nested import map_tensors

Goal = Literal["output", "loss", "gradients"]


@dataclass
class StepInputs:
    goal: Goal
    microbatches: list[Batch]
    """This replica's."""
    weights: list[float]
    """The factor of each microbatch's loss."""
    rng_key: RngKey
    counts: tuple[int, ...] = ()
    """How many microbatches each replica has, if there are several."""
    replica: int = 0
    all_weights: list[float] = field(default_factory=list)
    """Those of all replicas' microbatches."""
    rows: int = 0
    """In all replicas together."""
    size: float = 0.0
    """What the whole batch's loss is a mean over: its valid labels where they are known, or else its rows."""
    objective: Objective = field(default_factory=Objective)
    counting: bool = False
    """Whether the pass only finds what the loss of a later one needs."""
    rehearsal: bool = False
    """Whether the forwards must run as in training, though no backward follows."""
    handed: dict[tuple[int, int], Message] = field(default_factory=dict)
    """What such a pass has handed over, for a loss that runs on the whole batch."""
    pauses: bool = False
    """Whether the output goes to the caller, who gives its gradients in a later call."""
    still: bool = False
    """Whether randomness is held still, so that `verify` can compare with the whole batch."""
    weight_provider: WeightProvider | None = None
    answers: dict[tuple[int, int], Message] = field(default_factory=dict)
    """By stage and microbatch, the gradients of what the forward has handed over, once they are known."""
    spans: list[Span] | None = None
    """Where to record the actions' times."""
    mixed: bool = True
    """Whether `precision` applies."""

    @property
    def count(self) -> int:
        """All replicas run the program for the most microbatches that any has, and skip those that they lack."""
        return max(self.counts, default=len(self.microbatches))

    @functools.cached_property
    def first(self) -> int:
        """The number of this replica's first microbatch among all."""
        return sum(self.counts[: self.replica])

    def rng_key_of(self, microbatch: int | str) -> RngKey:
        key, device, beyond_torch = self.rng_key
        return RngKey((*key, microbatch), device, beyond_torch)


class Report(NamedTuple):
    """One rank's part of a step's figures."""

    loss: float
    metrics: dict[str, tuple[float, float]]
    """Each one's weighted sum, and the sum of the weights."""
    records: dict[tuple[int, int], Any]


@dataclass
class StepOutputs:
    """Kept as tensors until the end, so that no action waits for the device."""

    losses: list[tuple[float, Tensor]] = field(default_factory=list)
    metrics: list[tuple[float, str, Tensor | float]] = field(default_factory=list)
    outputs: dict[int, Any] = field(default_factory=dict)
    handed: dict[tuple[int, int], Message] = field(default_factory=dict)
    """By stage and microbatch, the values whose gradients are found outside the stages."""
    records: dict[tuple[int, int], Any] = field(default_factory=dict)
    """For the objective's check, by stage and by microbatch, which is numbered through all replicas."""

    def report(self, scale: float) -> Report:
        """Read the figures from the device. The weights include `scale`, the loss scale."""
        values = torch.stack([loss for _, loss in self.losses]).tolist() if self.losses else []
        metrics: dict[str, tuple[float, float]] = {}
        for weight, name, value in self.metrics:
            if weight == NEGLIGIBLE * scale and math.isnan(value):  # the microbatch had nothing to average
                continue
            total, weights = metrics.get(name, (0.0, 0.0))
            metrics[name] = total + weight * float(value), weights + weight
        loss = sum(weight * value for (weight, _), value in zip(self.losses, values, strict=True))
        return Report(loss, metrics, map_tensors(Tensor.cpu, self.records))


def combined(reports: list[Report]) -> tuple[float, dict[str, float]]:
    """The batch's loss and metrics."""
    parts: dict[str, list[tuple[float, float]]] = {}
    for report in reports:
        for name, part in report.metrics.items():
            parts.setdefault(name, []).append(part)
    metrics = {name: sum(total for total, _ in own) / sum(weight for _, weight in own) for name, own in parts.items()}
    return float(sum(report.loss for report in reports)), metrics
