"""The state that training changes from step to step, apart from the model's tensors."""

import math
from dataclasses import dataclass, field

from stagewise.results import StepResult
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.optim.scaler import Scaler


@dataclass
class TrainingState:
    """The optimizer, the loss scale and the counters. Only `Worker` assigns to these fields."""

    scaler: Scaler | None
    optimization: Optimization | None = None
    steps: int = 0
    """The number of optimizer steps, counting those that were skipped for an overflow."""
    calls: int = 0
    """The number of training batches. It is part of the RNG key, so that each batch gets other dropout masks."""
    generations: int = 0
    """The number of calls of `generate`, which is part of their RNG key."""
    weights_version: int = 0
    """A number that rises whenever the weights may have changed: by an update, a load or `on_ranks`."""
    pending: int = 0
    """The number of microbatches whose gradients wait for an update, after an asynchronous schedule has drained."""
    last_result: StepResult = field(default_factory=lambda: StepResult(math.nan))
    """The loss and the metrics of the latest training batch."""
