"""Parameters that several ranks hold.

The first holder sums the gradients and alone has the optimizer's state; the others then get its weights.
So the copies are identical whatever the optimizer does, and no rank does the same update twice.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from stagewise.errors import PipelineError, RankLost
from stagewise.parallel import replicas
from stagewise.parallel.buckets import deliver
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.gradients import accumulate
from stagewise.parallel.placement import ParameterPlacement
from stagewise.values.message import Message

_PIECE = {"cpu": 2**19, "cuda": 2**26}  # bytes; pieces need no second copy of the whole, and both ends work at once


def sum_gradients(param_placement: ParameterPlacement, context: ParallelContext) -> None:
    """The other holders end without a gradient; or, if the parameters are the caller's own, with the sum too."""
    for parameter, first, others in param_placement.ties:
        for other in others:
            _add_gradient(context, parameter, other, first)
        if context.pp_rank != first:
            parameter.grad = None
        for other in others if param_placement.in_place else ():
            _add_gradient(context, parameter, first, other)


@contextlib.contextmanager
def refreshed(
    param_placement: ParameterPlacement, context: ParallelContext, frozen_too: bool = False
) -> Iterator[None]:
    """Around what may change the weights where they are updated, and fails on all workers or on none."""
    try:
        yield
    except RankLost:
        raise
    except PipelineError:
        _refresh(param_placement, context, frozen_too)
        raise
    _refresh(param_placement, context, frozen_too)


def _refresh(param_placement: ParameterPlacement, context: ParallelContext, frozen_too: bool) -> None:
    for parameter, first, others in param_placement.ties:
        for other in others:
            if context.pp_rank == first:
                _send(context, other, parameter.detach() if frozen_too or parameter.requires_grad else None)
            elif context.pp_rank == other:
                _receive(context, first, parameter.detach(), Tensor.copy_, parameter.detach().copy_)
    if frozen_too:
        align(param_placement, context, list(param_placement.parameters))
    elif param_placement.shard:
        replicas.spread(
            param_placement, context, [name for name, own in param_placement.parameters.items() if own.requires_grad]
        )


def align(param_placement: ParameterPlacement, context: ParallelContext, names: list[str]) -> None:
    """Make those tensors the same in all replicas, and in all slices unless they are sliced."""
    replicas.spread(param_placement, context, names)
    group, whole = (
        context.tp_group,
        [] if context.tp_rank else [name for name in names if name not in param_placement.tensor_parallel.cuts],
    )
    deliver(
        group, "spreading weights", dict.fromkeys(group.partners, param_placement.present(whole)), param_placement.store
    )


def _add_gradient(context: ParallelContext, parameter: Tensor, source: int, target: int) -> None:
    if context.pp_rank == source:
        _send(context, target, parameter.grad)
    elif context.pp_rank == target:
        _receive(context, source, parameter.grad, Tensor.add_, lambda whole: accumulate(parameter, whole))


def _send(context: ParallelContext, peer: int, tensor: Tensor | None) -> None:
    pieces = [] if tensor is None else [tensor]
    if tensor is not None and _is_flat(tensor) and tensor.nbytes > (size := _PIECE[tensor.device.type]):
        pieces = list(tensor.view(-1).split(size // tensor.itemsize))
    note = len(pieces), None if tensor is None else tuple(tensor.shape)
    context.pp_group.send(peer, Message(b"", pieces[:1], note))
    for piece in pieces[1:]:
        context.pp_group.send(peer, Message(b"", [piece]))
    context.pp_group.flush()


def _receive(
    context: ParallelContext,
    peer: int,
    into: Tensor | None,
    merge: Callable[[Tensor, Tensor], Any],
    take: Callable[[Tensor], Any],
) -> None:
    """`merge` each piece into its part of `into`; or where that cannot be, `take` the whole."""
    head = context.pp_group.receive(peer)()
    note: Any = head.note
    count, shape = note
    if count < 2:
        for whole in head.tensors:
            take(whole.to(context.device))
        return
    direct = into is not None and _is_flat(into)
    flat = (
        into.view(-1)
        if into is not None and direct
        else head.tensors[0].new_empty(shape, device=context.device).view(-1)
    )
    for index, part in enumerate(flat.split(len(head.tensors[0]))):
        (piece,) = (context.pp_group.receive(peer)() if index else head).tensors
        (merge if direct else Tensor.copy_)(part, piece)
    if not direct:
        take(flat.view(shape))


def _is_flat(tensor: Tensor) -> bool:
    return not tensor.is_sparse and tensor.is_contiguous()
