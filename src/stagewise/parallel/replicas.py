"""Data parallelism and ZeRO: the collectives that keep the replicas of a pipeline rank identical.

    shard          ZeRO stage   gradients         the update                 weights
    None           -            all-reduce        every replica does all     stay equal
    "optimizer"    1            reduce-scatter    each updates its shards    all-gather after the update
    "gradients"    2            the same, and may be resharded sooner
    "parameters"   3            the same          the same                   all-gather before their use

A parameter that is not divided has a single shard, on its owner. For it, the reduce-scatter becomes a reduce, and the
all-gather a broadcast. `runtime/weights/` makes these calls for a program's instructions.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent
from stagewise.parallel import buckets
from stagewise.parallel.buckets import Named, Pending, Take
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.group import Group
from stagewise.parallel.placement import ParameterPlacement
from stagewise.transport.collectives.base import Collectives


def collectives_of(context: ParallelContext, group: Group) -> Collectives:
    """Return the collectives of a group from `ParameterPlacement.by_replicas` that has more than one member."""
    return context.dp_collectives if group is context.dp_group else context.expert_dp_collectives


def reduce(placement: ParameterPlacement, context: ParallelContext, names: Iterable[str], take: Take) -> Pending:
    """Start to sum whole gradients over the replicas. The result has the part of each sum that this replica keeps."""
    pending: list[Pending] = []
    for group, members in placement.by_replicas(names).items():
        if group.ranks == 1:  # these experts have no copies, and have seen all tokens themselves
            pending.append({name: take(name) for name in members}.copy)
            continue
        collectives = collectives_of(context, group)
        divided, by_owner = _by_layout(placement, members)
        if divided:
            specs = buckets.specs_of({name: placement.parameters[name] for name in divided})
            pending.append(buckets.reduce_scatter(collectives, specs, context.device, take, placement.divisions))
        for owner, owned in by_owner.items():
            specs = buckets.specs_of({name: placement.parameters[name] for name in owned})
            pending.append(buckets.reduce(collectives, specs, context.device, take, owner))
    return _together(pending)


def all_gather(placement: ParameterPlacement, context: ParallelContext, wholes: Named) -> Pending:
    """Start to fill `wholes` with the sharded parameters of those names, from the replicas that store them."""
    group, pending = context.dp_collectives, []
    divided, by_owner = _by_layout(placement, wholes)
    if divided:
        shards = {name: placement.local[name].data for name in divided}
        targets = {name: wholes[name] for name in divided}
        pending.append(buckets.all_gather(group, shards, context.device, targets, placement.divisions))
    for owner, owned in by_owner.items():
        if owner == context.dp_rank:
            for name in owned:
                wholes[name].copy_(placement.parameters[name].data)
        pending.append(buckets.broadcast(group, {name: wholes[name] for name in owned}, context.device, owner or 0))
    return _together(pending)


def gather_new(placement: ParameterPlacement, context: ParallelContext, dtypes: Mapping[str, torch.dtype]) -> Pending:
    """Start to all-gather ZeRO-3's parameters into new tensors of these dtypes."""
    wholes = {}
    with private.plain_tensors():
        for name, dtype in dtypes.items():
            parameter = placement.parameters[name]
            if not absent.is_absent(parameter) and dtype == parameter.dtype:  # this replica owns it
                wholes[name] = parameter.data
            else:
                wholes[name] = placement.empty_whole(name, dtype)
    return all_gather(placement, context, wholes)


@contextlib.contextmanager
def gathered(placement: ParameterPlacement, context: ParallelContext) -> Iterator[None]:
    """Under ZeRO-3, all-gather all weights of this pipeline rank for the block, and free the copies afterwards."""
    sharded = {name: p.dtype for name, p in placement.parameters.items() if placement.is_zero3_sharded(name)}
    missing = [name for name in sharded if absent.is_absent(placement.parameters[name])]
    if sharded:
        wholes = gather_new(placement, context, sharded)()
        for name in missing:
            absent.fill(placement.parameters[name], wholes[name])
        wholes.clear()
    try:
        yield
    finally:
        for name in missing:
            placement.release_gathered(name)


def catch_up(
    placement: ParameterPlacement, context: ParallelContext, names: Iterable[str], counts: Sequence[int]
) -> None:
    """Give the replicas that had no microbatches these weights as the others' forwards have left them.

    A forward may write to a weight's `.data`, as a clamp does, and nothing shows that it has. `counts` are the
    replicas' numbers of microbatches.
    """
    if 0 in counts:
        common = placement.by_replicas(names).get(context.dp_group, [])
        parameters = {name: placement.parameters[name] for name in common}
        trained = {name: p.data for name, p in parameters.items() if p.requires_grad and p.layout == torch.strided}
        root = next(dp_rank for dp_rank, count in enumerate(counts) if count)
        buckets.broadcast(context.dp_collectives, trained, context.device, root)()


def weight_change_check(placement: ParameterPlacement, context: ParallelContext) -> Callable[[], None]:
    """Return a function that raises if a weight has been changed in place since this call.

    A forward that changes a weight would change it differently in each replica.
    """
    if context.dp_size == 1:
        return lambda: None

    def versions() -> dict[str, int]:
        with private.plain_tensors():
            return {name: private.version(parameter) for name, parameter in placement.parameters.items()}

    before = versions()

    def check() -> None:
        if changed := [name for name, version in versions().items() if version != before[name]]:
            raise ConfigError(
                f"The model changes {listing(changed, 3)} during forward, as an embedding with max_norm does, so "
                "each replica would have other weights. Do that between steps, with on_ranks."
            )

    return check


def _by_layout(placement: ParameterPlacement, names: Iterable[str]) -> tuple[list[str], dict[int | None, list[str]]]:
    """Return the names of the divided parameters, and the others by their owner, which is None if all replicas are."""
    divided: list[str] = []
    by_owner: dict[int | None, list[str]] = {}
    for name in names:
        if name in placement.divisions:
            divided.append(name)
        else:
            by_owner.setdefault(placement.owners.get(name), []).append(name)
    return divided, by_owner


def _together(pending: list[Pending]) -> Pending:
    """Return the function that waits for all these collectives, and returns all their results."""

    def wait() -> Named:
        results: Named = {}
        while pending:
            results |= pending.pop(0)()
        return results

    return wait
