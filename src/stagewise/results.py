"""What the pipeline's calls return, and what `fit` passes to its callbacks."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StepResult:
    """The result of `train_step`, `forward_backward` and `optimizer_step`. It is the same in every process.

    Attributes:
        loss: The whole batch's loss.
        grad_norm: The whole model's gradient norm before clipping. It is None after `forward_backward`, and under an
            asynchronous schedule.
        skipped: Whether the optimizer's step was left out, because the scaled gradients overflowed.
        metrics: The mean of each figure that the model gave to `sw.log_metric`.
    """

    loss: float
    grad_norm: float | None = None
    skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)


class EvalResult(float):
    """The result of `eval_step`: the loss, as a float with further attributes.

    Attributes:
        metrics: The mean of each figure that the model gave to `sw.log_metric`.
        weight: The number of valid labels or rows that the loss is a mean over. Use it to average several batches.
    """

    metrics: dict[str, float]
    weight: float

    @property
    def loss(self) -> float:
        """The loss as a plain float, under the name that it has in a training step's result."""
        return float(self)


@dataclass(frozen=True)
class RunResult:
    """The result of `run`.

    Attributes:
        values: The value that the step function has returned for each batch, with its tensors detached, on the CPU.
        microbatches: The number of microbatches that a replica has run. It exceeds that of its batches after a cut.
    """

    values: list[Any]
    microbatches: int


@dataclass(frozen=True)
class Verification:
    """The result of `verify`, which has found that the pipeline agrees with the unsplit model.

    Attributes:
        loss: The batch's loss.
        gradients: The number of gradients that were compared.
        error: The largest relative difference among those gradients.
        reference: What the unsplit model ran on. If that was a loop over the microbatches, this says so, and why.
    """

    loss: float
    gradients: int
    error: float
    reference: str = "the whole batch"


@dataclass(frozen=True)
class StepReport:
    """What `fit` passes to `on_step` after each step.

    Attributes:
        step: The number of steps that this run has made, counted from 1 and across resumptions.
        epoch: The current epoch, counted from 0.
        result: What `train_step` returned.
        batch: The batch as the data gave it. It is None in a process that has no data, or whose data has run out.
        rows: The number of rows in the batches of all replicas together.
        seconds: The time that it took to fetch the batch and train on it.
    """

    step: int
    epoch: int
    result: StepResult
    batch: Any
    rows: int
    seconds: float


@dataclass(frozen=True)
class EvalReport:
    """What `fit` passes to `on_eval` after each evaluation. Checkpoints store these fields under their names.

    Attributes:
        step: The number of steps that the run had made.
        loss: The mean of the batches' losses, each weighted by its valid labels or else by its rows.
        metrics: The mean of each figure that the model gave to `sw.log_metric`, weighted in the same way.
    """

    step: int
    loss: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class FitResult:
    """The result of `fit`.

    Attributes:
        steps: The number of steps that the run has made, across resumptions.
        loss: The last step's loss.
        evaluation: The last evaluation, or None if there was none.
        restarts: How often this call started lost workers again.
        skipped: How many of the steps left the weights alone, because their gradients overflowed.
    """

    steps: int
    loss: float
    evaluation: EvalReport | None
    restarts: int
    skipped: int
