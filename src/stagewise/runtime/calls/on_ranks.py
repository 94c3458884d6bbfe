"""A rank's side of `Pipeline.on_ranks`: the user's function on this rank's modules and optimizer."""

import contextlib
from collections.abc import Callable
from typing import Any

from stagewise.changes.watch import Change
from stagewise.parallel import replicas, ties
from stagewise.runtime.rank import RankState


def run(rank: RankState, function: Callable[[Any, Any], Any], masters: bool) -> tuple[Any, list[Change]]:
    """Call the function with whole weights, and then make each weight's copies equal. All workers must call this.

    Return the function's result, and the attributes that it has set.
    """
    context, optimization, placement = rank.context, rank.training.optimization, rank.model.param_placement
    if optimization:
        optimization.in_train_mode = None  # the function may switch the optimizer

    def call() -> Any:
        weights = optimization.on_masters() if optimization and masters else contextlib.nullcontext()
        with placement.tensor_parallel.abandoned_on_failure(), rank.model.experts.serving(), weights:
            return function(rank.modules(), optimization.optimizer if optimization else None)

    def make_copies_equal() -> None:
        ties.spread_tied(placement, context, placement.parameters)
        ties.align(placement, context, placement.parameters)
        if optimization and masters:
            ties.align_masters(placement, context, optimization.masters.values)

    with rank.undivided(), ties.afterwards(make_copies_equal), replicas.gathered(placement, context):
        return rank.following.sharing(call)
