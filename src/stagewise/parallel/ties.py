"""Keep the copies of a weight equal: those on several pipeline ranks, which are *tied*, and those on other replicas.

    after backward    `ReduceTied` sums a tied weight's gradients on its first holder
    the update        the first holder alone has the optimizer's state, and updates the weight
    after the update  `spread` broadcasts it to the other holders, and under ZeRO all-gathers it from the replicas

So the copies are identical whatever the optimizer does, and no two ranks compute the same update.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from stagewise.errors import PipelineError, RankLost
from stagewise.model.state import absent
from stagewise.parallel import buckets, replicas
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.group import Group
from stagewise.parallel.placement import ParameterPlacement
from stagewise.transport.collectives.base import Collectives


@contextlib.contextmanager
def afterwards(collective: Callable[[], None]) -> Iterator[None]:
    """Call `collective` after a block that fails on all workers or on none, unless a rank has been lost in it."""
    try:
        yield
    except RankLost:
        raise
    except PipelineError:
        collective()
        raise
    collective()


def spread(placement: ParameterPlacement, context: ParallelContext, names: Collection[str]) -> None:
    """Copy these parameters from the workers that update them to the others that store them."""
    spread_tied(placement, context, names)
    _spread_sharded(placement, context, names)


def spread_tied(placement: ParameterPlacement, context: ParallelContext, names: Collection[str]) -> None:
    """Copy the tied weights among these parameters from their first holders to the others."""
    for holders, tied in placement.ties.items():
        stored = [name for name in tied if name in names and placement.is_kept(name)]
        ranks = context.pp_group.subgroup(holders)
        _broadcast(placement, ranks, context.tie_collectives[holders], context.device, stored)


def _spread_sharded(placement: ParameterPlacement, context: ParallelContext, names: Collection[str]) -> None:
    """Under ZeRO-1 and ZeRO-2, all-gather these parameters from the replicas that update them."""
    if placement.shard in ("optimizer", "gradients"):
        sharded = [name for name in placement.parameters if name in names and name in placement.owners]
        if not placement.divides:  # each owner needs buckets of its own
            sharded.sort(key=placement.source)
        wholes = {name: placement.parameters[name].data for name in sharded}
        gather = functools.partial(replicas.all_gather, placement, context)
        buckets.one_at_a_time(context.dp_collectives, wholes, context.device, gather)


def align(placement: ParameterPlacement, context: ParallelContext, names: Collection[str]) -> None:
    """Give these tensors the values of their `source` replica and, unless they are split, of tensor-parallel rank 0.

    No parameter may be divided among the replicas. One that its source has not loaded yet is left out.
    """
    placement.share_memory_orders()
    dense = {name for name, parameter in placement.parameters.items() if parameter.layout == torch.strided}
    names = {name for name in names if name in placement.memory_orders or name not in dense}
    for name in names.intersection(dense, placement.held):
        if absent.is_absent(parameter := placement.parameters[name]):
            absent.fill(parameter, placement.offloaded.placed(parameter, placement.empty_whole(name, parameter.dtype)))
    _spread_sharded(placement, context, names)
    for group, collectives, alike in _copies(placement, context, [name for name in placement.held if name in names]):
        _broadcast(placement, group, collectives, context.device, alike)


def align_masters(placement: ParameterPlacement, context: ParallelContext, masters: Mapping[Tensor, Tensor]) -> None:
    """Like `align`, for the `masters` of the weights that several replicas or tensor-parallel ranks update alike."""
    named = {name: masters[weight] for name, weight in placement.updated.items() if weight in masters}
    for _, collectives, alike in _copies(placement, context, named):
        _broadcast_dense(collectives, context.device, {name: named[name] for name in alike})


def _copies(
    placement: ParameterPlacement, context: ParallelContext, names: Collection[str]
) -> Iterator[tuple[Group, Collectives, list[str]]]:
    """Yield each group of replicas or tensor-parallel ranks, with the tensors that its members keep alike."""
    for group, alike in placement.by_replicas(name for name in names if name not in placement.owners).items():
        if group.ranks > 1:
            yield group, replicas.collectives_of(context, group), alike
    if context.tp_size > 1:
        whole = [name for name in names if name not in placement.tensor_parallel.cuts]
        yield context.tp_group, context.tp_collectives, whole


def _broadcast_dense(collectives: Collectives, device: torch.device, tensors: buckets.Named) -> None:
    broadcast = functools.partial(buckets.broadcast, collectives, device=device, root=0)
    buckets.one_at_a_time(collectives, tensors, device, broadcast)


def _broadcast(
    placement: ParameterPlacement, group: Group, collectives: Collectives, device: torch.device, names: list[str]
) -> None:
    """Overwrite this worker's part of each tensor with the first member's.

    Buffers and sparse parameters travel as objects, since another worker's may have another size.
    """
    dense = [name for name in names if name in placement.local and placement.local[name].layout == torch.strided]
    _broadcast_dense(collectives, device, {name: placement.local[name].data for name in dense})
    if others := sorted(set(names).difference(dense)):
        for name, data in group.broadcast_object("spreading weights", placement.present(others)):
            if group.rank > 0:
                placement.store(name, data)
