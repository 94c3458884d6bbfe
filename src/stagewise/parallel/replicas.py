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
from stagewise.model import absent
from stagewise.parallel.buckets import Item, deliver
from stagewise.parallel.gradients import accumulate
from stagewise.parallel.holdings import Holdings
from stagewise.parallel.team import Team


def sum_gradients(holdings: Holdings, team: Team) -> None:
    def add(name: str, gradient: Tensor) -> None:
        accumulate(parameters[name], gradient)

    axis, parameters = team.across_replicas, holdings.parameters
    if axis.partners:
        deliver(axis, "summing gradients", give_up_gradients(holdings, team), add)
    if axis.partners and not holdings.shard:
        sums = [(name, parameter.grad) for name, parameter in parameters.items() if parameter.grad is not None]
        deliver(axis, "spreading gradients", dict.fromkeys(axis.partners, sums), add)


def give_up_gradients(holdings: Holdings, team: Team) -> dict[int, list[Item]]:
    """Remove the gradients of what other replicas own, and return them by owner."""
    found: dict[int, list[Item]] = {}
    with private.plain_tensors():
        for name, parameter in holdings.parameters.items():
            if parameter.grad is not None and (owner := holdings.owners[name]) != team.replica:
                found.setdefault(owner, []).append((name, parameter.grad))
                parameter.grad = None
    return found


def spread(holdings: Holdings, team: Team, names: Iterable[str]) -> None:
    """Bring those tensors from the replica that speaks for each to the others that keep it."""
    if (axis := team.across_replicas).partners:
        own = [name for name in names if holdings.source(name) == team.replica and not holdings.is_lent(name)]
        deliver(axis, "spreading weights", dict.fromkeys(axis.partners, holdings.present(own)), holdings.store)


def watch(holdings: Holdings, team: Team) -> Callable[[], None]:
    """A check that no forward has changed a weight since now, which would be another in each replica."""

    def versions() -> dict[str, int]:
        with private.plain_tensors():
            return {name: private.version(own) for name, own in holdings.parameters.items()}

    def check() -> None:
        if changed := [name for name, version in versions().items() if version != before[name]]:
            raise ConfigError(
                f"The model changes {listing(changed, 3)} during forward, as an embedding with max_norm does, so "
                "each replica would have other weights. Do that between steps, with on_ranks."
            )

    if team.replicas == 1:
        return lambda: None
    before = versions()
    return check


@contextlib.contextmanager
def gathered(holdings: Holdings, team: Team) -> Iterator[None]:
    """Under `shard="parameters"`, give every replica all of its rank's weights for a while."""
    axis, tensors = team.across_replicas, holdings.tensors
    lent = [name for name in holdings.parameters if holdings.is_lent(name)]
    if lent:
        own = dict.fromkeys(axis.partners, holdings.present(lent))
        deliver(axis, "gathering weights", own, lambda name, data: absent.fill(tensors[name], data))
    try:
        yield
    finally:
        for name in lent:
            if holdings.owners[name] != team.replica:
                absent.empty(tensors[name], name, team.device)
