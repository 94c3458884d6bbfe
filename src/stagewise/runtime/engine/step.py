"""What goes into one pass of a batch through the stages, and what comes out of it."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from stagewise.batch.arguments import Batch, on_host, with_tensors_on_host
from stagewise.model.randomness import RngKey
from stagewise.parallel.exchange import ReplicaExchange
from stagewise.plan.step import Span
from stagewise.runtime.losses.objective import NEGLIGIBLE, Objective
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.utils import accelerator
from stagewise.values.message import Message

Goal = Literal["output", "loss", "gradients"]
"""How far a pass goes: to the model's output, on to the loss, or on through backward."""


@dataclass
class StepInputs:
    """What every stage of one replica needs to know for a pass."""

    goal: Goal
    microbatches: list[Batch]
    """This replica's microbatches."""
    loss_weights: list[float]
    """The factor by which each microbatch's loss counts in the batch's."""
    rng_key: RngKey
    counts: tuple[int, ...] = ()
    """The number of microbatches that each replica has."""
    dp_rank: int = 0
    all_loss_weights: list[float] = field(default_factory=list)
    """The `loss_weights` of all replicas, one after the other."""
    rows: int = 0
    """The number of rows in all replicas together."""
    size: float = 0.0
    """What the whole batch's loss is a mean over: its valid labels where they are known, or else its rows."""
    objective: Objective = field(default_factory=Objective)
    """Turns a microbatch's forward into its part of the whole batch's loss."""
    preliminary: bool = False
    """Whether the pass only finds the totals or the results that the loss of the real pass needs."""
    as_in_training: bool = False
    """Whether the forwards run with gradients enabled although no backward follows."""
    loss_inputs: dict[tuple[int, int], Message] = field(default_factory=dict)
    """The `StepOutputs.loss_inputs` of a preliminary pass."""
    pauses: bool = False
    """Whether the output goes to the caller, who gives its gradients in a later call."""
    no_randomness: bool = False
    """Whether randomness is held still, so that `verify` can compare with the whole batch."""
    weight_provider: WeightProvider | None = None
    loss_input_gradients: dict[tuple[int, int], Message] = field(default_factory=dict)
    """The gradients of `StepOutputs.loss_inputs`, by stage and microbatch, once they are known."""
    spans: list[Span] | None = None
    """If given, the executor adds each action's times to it, and waits for the device to take them."""
    exchange: ReplicaExchange | None = None
    """If this is set, the forwards may exchange values with those of the other replicas."""
    mixed: bool = True
    """Whether `precision=` applies."""

    @property
    def count(self) -> int:
        """The most microbatches that any replica has. All run the program for that many, and skip what they lack."""
        return max(self.counts, default=len(self.microbatches))

    @functools.cached_property
    def first(self) -> int:
        """The number of this replica's first microbatch, counting through all replicas."""
        return sum(self.counts[: self.dp_rank])

    @functools.cached_property
    def host_microbatches(self) -> list[Batch]:
        """The microbatches with their small tensors on the CPU, where reading them does not wait for the GPU."""
        return on_host(self.microbatches)

    def rng_key_of(self, microbatch: int | str) -> RngKey:
        key, device, seeds_python_rng = self.rng_key
        return RngKey((*key, microbatch), device, seeds_python_rng)


class Report(NamedTuple):
    """One rank's part of a step's figures, as it is sent to the others."""

    loss: float
    metrics: dict[str, tuple[float, float]]
    """Each metric's weighted sum, and the sum of its weights."""
    records: dict[tuple[int, int], Any]

    def plus(self, other: "Report") -> "Report":
        """Return the report of both sets of ranks or replicas."""
        metrics = dict(self.metrics)
        for name, (total, weight) in other.metrics.items():
            earlier_total, earlier_weight = metrics.get(name, (0.0, 0.0))
            metrics[name] = earlier_total + total, earlier_weight + weight
        return Report(self.loss + other.loss, metrics, self.records | other.records)

    def mean_metrics(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.metrics.items()}


@dataclass
class StepOutputs:
    """What a rank's stages produce in a pass. The figures stay tensors, so that no action waits for the device."""

    losses: list[tuple[float, Tensor]] = field(default_factory=list)
    """Each forward's weight and loss."""
    metrics: list[tuple[float, str, Tensor | float]] = field(default_factory=list)
    """The weight, name and value of each call of `log_metric`."""
    outputs: dict[int, Any] = field(default_factory=dict)
    """The model's output for each microbatch, if that is the goal, or else the value of a step function."""
    loss_inputs: dict[tuple[int, int], Message] = field(default_factory=dict)
    """The values for a loss that runs outside the stages, by stage and microbatch."""
    records: dict[tuple[int, int], Any] = field(default_factory=dict)
    """What the objective needs to check its assumptions, by stage and microbatch, counting through all replicas."""
    departures: list[accelerator.Copy] = field(default_factory=list)
    """The copies of the latest action's activations to host memory, which keep them on the device meanwhile."""

    def report(self, scale: float) -> Report:
        """Read the figures from the device, with one wait. The weights include `scale`, the loss scale."""
        losses, logged, records = with_tensors_on_host((self.losses, self.metrics, self.records))
        metrics: dict[str, tuple[float, float]] = {}
        for weight, name, value in logged:
            if weight == NEGLIGIBLE * scale and math.isnan(value):  # the microbatch had nothing to average
                continue
            total, weights = metrics.get(name, (0.0, 0.0))
            metrics[name] = total + weight * float(value), weights + weight
        return Report(sum(weight * loss.item() for weight, loss in losses), metrics, records)
