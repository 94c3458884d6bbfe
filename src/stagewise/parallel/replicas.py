"""Data parallelism and ZeRO: keep the replicas of a pipeline rank identical.

Each parameter has an owner among the data-parallel ranks, and a reduce-scatter sums its gradients there. `shard` says
what else only the owner has:

    shard          ZeRO stage   after the reduce-scatter
    None           -            the sums are all-gathered, which completes an all-reduce, and every replica updates
    "optimizer"    1            the owner alone has the optimizer's state and updates; the weights are all-gathered
    "gradients"    2            the same, but gradients already leave for their owner during backward
    "parameters"   3            only the owner stores the weights, and others fetch them for each use

The traffic of stages 2 and 3 within a forward or backward is in `runtime.weights.zero`. A parameter is owned whole
and never flattened, so every optimizer gives the unsplit model's result, and checkpoints do not depend on the grid.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent
from stagewise.model.state.gradients import accumulate
from stagewise.parallel.buckets import Item, all_gather, deliver
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.placement import ParameterPlacement


def sum_gradients(placement: ParameterPlacement, context: ParallelContext) -> None:
    """Sum the gradients over the replicas: a reduce-scatter to the owners under ZeRO, and otherwise an all-reduce."""

    def add(name: str, gradient: Tensor) -> None:
        accumulate(placement.parameters[name], gradient)

    if context.dp_size > 1:
        deliver(context.dp_group, "summing gradients", pop_foreign_gradients(placement, context), add)
        if not placement.shard:
            sums = [(name, p.grad) for name, p in placement.parameters.items() if p.grad is not None]
            all_gather(context.dp_group, "spreading gradients", sums, add)


def pop_foreign_gradients(placement: ParameterPlacement, context: ParallelContext) -> dict[int, list[Item]]:
    """Remove the gradients of the parameters that other replicas own, and return them by the owner's `dp_rank`."""
    by_owner: dict[int, list[Item]] = {}
    with private.plain_tensors():
        for name, parameter in placement.parameters.items():
            if parameter.grad is not None and placement.owners[name] != context.dp_rank:
                by_owner.setdefault(placement.owners[name], []).append((name, parameter.grad))
                parameter.grad = None
    return by_owner


def all_gather_weights(placement: ParameterPlacement, context: ParallelContext, names: Iterable[str]) -> None:
    """Copy each named tensor from its `source` replica to the other replicas that store it."""
    if context.dp_size > 1:
        to_send = [
            name for name in names if placement.source(name) == context.dp_rank and not placement.is_zero3_sharded(name)
        ]
        all_gather(context.dp_group, "spreading weights", placement.present(to_send), placement.store)


def weight_change_check(placement: ParameterPlacement, context: ParallelContext) -> Callable[[], None]:
    """Return a function that raises if a weight has been changed in place since this call.

    A forward that changes a weight would change it differently in each replica.
    """

    def versions() -> dict[str, int]:
        with private.plain_tensors():
            return {name: private.version(parameter) for name, parameter in placement.parameters.items()}

    def check() -> None:
        if changed := [name for name, version in versions().items() if version != before[name]]:
            raise ConfigError(
                f"The model changes {listing(changed, 3)} during forward, as an embedding with max_norm does, so "
                "each replica would have other weights. Do that between steps, with on_ranks."
            )

    if context.dp_size == 1:
        return lambda: None
    before = versions()
    return check


@contextlib.contextmanager
def gathered(placement: ParameterPlacement, context: ParallelContext) -> Iterator[None]:
    """Under ZeRO-3, all-gather all weights of this pipeline rank for the block, and free the copies afterwards."""
    sharded = [name for name in placement.parameters if placement.is_zero3_sharded(name)]
    if sharded:
        all_gather(
            context.dp_group,
            "gathering weights",
            placement.present(sharded),
            lambda name, data: absent.fill(placement.tensors[name], data),
        )
    try:
        yield
    finally:
        for name in sharded:
            if placement.owners[name] != context.dp_rank:
                absent.empty(placement.tensors[name], name, context.device)
