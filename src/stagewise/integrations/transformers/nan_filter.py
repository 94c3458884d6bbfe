"""Let `logging_nan_inf_filter` treat each batch by itself, although the trainer's loop gets the sum of their losses."""

import math
from typing import Any

from torch import Tensor

from stagewise import private


class FilteredStep:
    """Stands in for a trainer's `training_step`, whose result the loop adds to the loss that it will log.

    In place of a loss that is not finite, the loop adds the mean of its steps so far. It would do that for a whole sum
    with one such term, so this returns what the loop would have added for the terms one by one.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._step = trainer, trainer.training_step
        self._reported_share = 1.0
        """What the step returns, divided by what it calls backward on. Only a subclass's step makes that differ."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = self._step(*args, **kwargs)
        window = self._trainer.pipeline_window
        if not self._trainer.args.logging_nan_inf_filter or len(window.losses) < 2:
            return result
        losses = [window.factor * loss for loss in window.losses]
        if all(map(math.isfinite, losses)):
            if sum(losses):
                self._reported_share = result.item() / sum(losses)
            return result
        before, steps = private.transformers.loss_since_log(self._trainer)
        total = before
        for loss in losses:
            total += loss * self._reported_share if math.isfinite(loss) else total / (1 + steps)
        return result.new_tensor(total - before)
