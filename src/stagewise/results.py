"""What the pipeline's calls return."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepResult:
    """The same in every process."""

    loss: float
    grad_norm: float | None = None
    """The whole model's gradient norm before clipping. None from `forward_backward`."""
    skipped: bool = False
    """Whether the optimizer's step was left out."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The mean of each figure given to `log_metric`."""


class EvalResult(float):
    """The loss, as a float that also has the fields of a training step's result."""

    metrics: dict[str, float]
    weight: float
    """What it is a mean over, such as the valid labels, by which to average several batches."""

    @property
    def loss(self) -> float:
        return float(self)


@dataclass(frozen=True)
class Verification:
    """What `verify` compared and found to agree."""

    loss: float
    gradients: int
    """How many gradients were compared."""
    error: float
    """The largest relative difference among them."""
    reference: str = "the whole batch"
    """What the unsplit model ran on. It says so, and why, if that was a loop over the microbatches."""
