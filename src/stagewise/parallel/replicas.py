"""Keep a rank's replicas as one.

Each parameter has an owner among the replicas, which sums its gradients. Without `shard` the sum goes back to
all, and all update. With it, the owner alone has the optimizer's state, and the others get its weights.
Parameters are owned whole, so every optimizer gives the unsplit model's result and checkpoints know no layout.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent
from stagewise.parallel.buckets import Item, deliver
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.gradients import accumulate
from stagewise.parallel.placement import ParameterPlacement


def sum_gradients(param_placement: ParameterPlacement, context: ParallelContext) -> None:
    def add(name: str, gradient: Tensor) -> None:
        accumulate(parameters[name], gradient)

    group, parameters = context.dp_group, param_placement.parameters
    if group.partners:
        deliver(group, "summing gradients", give_up_gradients(param_placement, context), add)
    if group.partners and not param_placement.shard:
        sums = [(name, parameter.grad) for name, parameter in parameters.items() if parameter.grad is not None]
        deliver(group, "spreading gradients", dict.fromkeys(group.partners, sums), add)


def give_up_gradients(param_placement: ParameterPlacement, context: ParallelContext) -> dict[int, list[Item]]:
    """Remove the gradients of what other replicas own, and return them by owner."""
    found: dict[int, list[Item]] = {}
    with private.plain_tensors():
        for name, parameter in param_placement.parameters.items():
            if parameter.grad is not None and (owner := param_placement.owners[name]) != context.dp_rank:
                found.setdefault(owner, []).append((name, parameter.grad))
                parameter.grad = None
    return found


def spread(param_placement: ParameterPlacement, context: ParallelContext, names: Iterable[str]) -> None:
    """Bring those tensors from the replica that speaks for each to the others that keep it."""
    if (group := context.dp_group).partners:
        own = [
            name
            for name in names
            if param_placement.source(name) == context.dp_rank and not param_placement.is_lent(name)
        ]
        deliver(
            group,
            "spreading weights",
            dict.fromkeys(group.partners, param_placement.present(own)),
            param_placement.store,
        )


def watch(param_placement: ParameterPlacement, context: ParallelContext) -> Callable[[], None]:
    """A check that no forward has changed a weight since now, which would be another in each replica."""

    def versions() -> dict[str, int]:
        with private.plain_tensors():
            return {name: private.version(own) for name, own in param_placement.parameters.items()}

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
def gathered(param_placement: ParameterPlacement, context: ParallelContext) -> Iterator[None]:
    """Under `shard="parameters"`, give every replica all of its rank's weights for a while."""
    group, tensors = context.dp_group, param_placement.tensors
    lent = [name for name in param_placement.parameters if param_placement.is_lent(name)]
    if lent:
        own = dict.fromkeys(group.partners, param_placement.present(lent))
        deliver(group, "gathering weights", own, lambda name, data: absent.fill(tensors[name], data))
    try:
        yield
    finally:
        for name in lent:
            if param_placement.owners[name] != context.dp_rank:
                absent.empty(tensors[name], name, context.device)
