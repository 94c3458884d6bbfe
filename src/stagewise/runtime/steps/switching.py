"""Switch the weights between steps: to their moving average and back, or to a schedule-free optimizer's other mode.

As in a step, the worker that updates a parameter rewrites it in place, and the other workers that store it copy it.
"""

import operator
from collections.abc import Callable, Iterable

from torch import Tensor

from stagewise.parallel import ties
from stagewise.runtime.optim.optimizer import has_modes, set_mode
from stagewise.runtime.rank import RankState


def switch_mode(rank: RankState, training: bool) -> bool:
    """Put schedule-free optimizers in train or eval mode, and return whether that may have changed the weights."""
    optimization = rank.training.optimization
    if optimization is None or optimization.in_train_mode is training:
        return False
    if not any(map(has_modes, optimization.optimizers)):
        return False

    def switch() -> list[Tensor]:
        with optimization.masters.in_place():
            set_mode(optimization.optimizers, training)
        # A parameter that has been frozen since its last step still has state, and so is switched too.
        return [
            weight
            for weight in rank.model.param_placement.updated.values()
            if weight.requires_grad or any(optimizer.state.get(weight) for optimizer in optimization.optimizers)
        ]

    optimization.in_train_mode = None
    rewrite(rank, "the optimizer's train()" if training else "the optimizer's eval()", switch)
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
