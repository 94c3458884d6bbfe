"""Switch the weights between steps: to their moving average and back, or to a schedule-free optimizer's other mode.

As in a step, the worker that updates a parameter rewrites it in place, and the other workers that store it copy it.
"""

import operator
from collections.abc import Callable, Iterable

from torch import Tensor

from stagewise.parallel import ties
from stagewise.runtime.optim.optimizer import has_modes
from stagewise.runtime.rank import RankState


def switch_mode(rank: RankState, training: bool) -> bool:
    """Put schedule-free optimizers in train or eval mode, and return whether that may have changed the weights."""
    optimization = rank.training.optimization
    if optimization is None or optimization.in_train_mode is training:
        return False
    if not any(map(has_modes, optimization.optimizers)):
        return False

    optimization.in_train_mode = None
    task = "the optimizer's train()" if training else "the optimizer's eval()"
    rewrite(rank, task, lambda: optimization.switch(training))
    optimization.in_train_mode = training
    return True


def rewrite(rank: RankState, task: str, write: Callable[[], Iterable[Tensor]]) -> None:
    """Call `write`, which changes weights that this worker updates and returns them. All workers must call this."""
    context, placement = rank.context, rank.model.param_placement

    def write_locally() -> set[str]:
        placement.refresh_shards()
        written = set(write())
        return {name for name, weight in placement.updated.items() if weight in written}

    ties.spread(placement, context, context.all_reduce(task, write_locally, operator.or_))
