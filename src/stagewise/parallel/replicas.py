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
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent
from stagewise.parallel import buckets
from stagewise.parallel.buckets import Named, Pending, Take
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.placement import ParameterPlacement


def reduce(placement: ParameterPlacement, context: ParallelContext, names: Iterable[str], take: Take) -> Pending:
    """Start to sum whole gradients over the replicas. The result has the part of each sum that this replica keeps."""
    group, pending, names = context.dp_collectives, [], list(names)
    if experts := [name for name in names if name in placement.experts.cuts]:
        pending.append(_reduce_experts(placement, context, experts, take))
    divided, by_owner = _by_layout(placement, (name for name in names if name not in placement.experts.cuts))
    if divided:
        specs = buckets.specs_of({name: placement.parameters[name] for name in divided})
        pending.append(buckets.reduce_scatter(group, specs, context.device, take, placement.divisions))
    for owner, owned in by_owner.items():
        specs = buckets.specs_of({name: placement.parameters[name] for name in owned})
        pending.append(buckets.reduce(group, specs, context.device, take, owner))
    return _together(pending)


def _reduce_experts(placement: ParameterPlacement, context: ParallelContext, names: list[str], take: Take) -> Pending:
    """Start to all-reduce the experts' gradients among their copies, which have each seen all tokens of their group."""
    if context.expert_dp_group.ranks == 1:
        gradients = {name: take(name) for name in names}
        return lambda: gradients
    specs = buckets.specs_of({name: placement.parameters[name] for name in names})
    return buckets.reduce(context.expert_dp_collectives, specs, context.device, take, None)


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
        parameters = {name: placement.parameters[name] for name in names if name not in placement.experts.cuts}
        trained = {name: p.data for name, p in parameters.items() if p.requires_grad and p.layout == torch.strided}
        root = next(dp_rank for dp_rank, count in enumerate(counts) if count)
        buckets.broadcast(context.dp_collectives, trained, context.device, root)()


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
    def wait() -> dict[str, Tensor]:
        results: Named = {}
        while pending:
            results |= pending.pop(0)()
        return results

    return wait
