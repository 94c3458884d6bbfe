"""Tell the stages how to turn one microbatch's forward into its part of the batch's loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch, with_tensors_on_host
from stagewise.errors import ConfigError
from stagewise.model.scope import Observer, Scope

NEGLIGIBLE = 2.0**-40
"""The weight of a microbatch that has nothing to average. With a weight of 0, its gradients would be None."""

_IGNORE = -100


class StopForward(BaseException):
    """Ends a microbatch's forward, because the rest of the model runs once, on the whole batch."""


class Objective:
    """The rule by which one pass combines its microbatches' losses.

    This base class leaves each microbatch's loss as it is, so the batch's loss is their weighted sum.
    """

    computes_loss = True
    """Whether the last stage computes the microbatch's loss."""
    last_unit: str | None = None
    """The unit after which a microbatch's forward stops, if it does not run to the end."""
    watches_units = False
    """Whether the operations within some units must be seen, which rules out compiling them."""

    def observer(self, scope: Scope, last_stage: bool, microbatch: int) -> Observer | None:
        """Return the observer for one stage's forward. Microbatches are numbered through all replicas."""
        return None

    def hand_over(self, scope: Scope) -> Any:
        """Return the results of a forward that go into a loss outside the stages, if there are any."""
        return None

    def record(self, scope: Scope) -> Any:
        """Return what `check` needs to know of one stage's forward."""
        return None

    def check(self, records: dict[tuple[int, int], Any], stages: int) -> None:
        """Raise an error if the records of all workers, by stage and microbatch, show that the pass was not exact."""

    def is_sum(self) -> bool:
        """Return whether the loss is known to be a sum that divides by no count of the batch."""
        return False

    def can_replay(self, last_stage: bool, microbatch: int) -> bool:
        """Return whether this microbatch may replay a CUDA graph, in which the observer replaces nothing."""
        return True

    def for_capture(self) -> "Objective":
        """Return the objective for a capture. Each replay repeats its `record`, so `check` covers replays too."""
        return self

    def records_like(self, other: "Objective") -> bool:
        """Return whether a graph that was captured under the other objective records what this one would."""
        return type(self) is type(other)


class Unprobed(Objective):
    """The objective for a model that failed in the probe.

    The step runs anyway, so that the user sees the model's own error. If it succeeds instead, `check` refuses it, since
    the microbatches' weights were a guess.
    """

    def __init__(self, failure: str) -> None:
        self._failure = failure

    def record(self, scope: Scope) -> bool:
        return True

    def check(self, records: dict[tuple[int, int], Any], stages: int) -> None:
        raise ConfigError(
            f"Stagewise cannot find out how the loss adds up, because in its trial {self._failure}. "
            "If the loss is a mean, say what it is a mean over with loss_weight=. Else give microbatches=1."
        )


def loss_weight_sizes(microbatches: list[Batch], loss_weight: Callable[[Any], Any]) -> list[float]:
    """Return the result of the user's `loss_weight` for each microbatch: the count that its loss is a mean over."""
    sizes = []
    results = [loss_weight(_target(microbatch)) for microbatch in microbatches]
    for size in with_tensors_on_host(results):
        if (isinstance(size, Tensor) and size.numel() != 1) or size is None or not 0 <= size < float("inf"):
            raise ConfigError(f"loss_weight returned {size!r}. It must return one number, 0 or more.")
        sizes.append(float(size))
    return sizes


def valid_labels(microbatch: Batch) -> tuple[int, int] | None:
    """Return the number of labels that are not -100 and the number of all labels, for `survey=False`.

    Return None if the target is not a tensor of integers.
    """
    labels = _target(microbatch)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dtype == torch.bool:
        return None
    return int((labels != _IGNORE).sum()), labels.numel()


def shares(amounts: list[Any]) -> list[float]:
    """Return each amount divided by the sum of all, or zeros if the sum is zero."""
    total = sum(amounts)
    return [amount / total if total else 0.0 for amount in amounts]


def _target(microbatch: Batch) -> Any:
    """Return the microbatch's target, or else its `labels`, or else all its keyword arguments."""
    if microbatch.target is None:
        return microbatch.kwargs.get("labels", microbatch.kwargs)
    return microbatch.target
