"""Tied weights: parameters that several pipeline ranks hold, such as an embedding that is also the output layer.

    after backward    `sum_gradients`: the other holders send their gradients to the first holder, which adds them
    the update        the first holder alone has the optimizer's state, and updates the weight
    after the update  `refreshed`: the first holder sends the new weight to the other holders

So the copies are identical whatever the optimizer does, and no two ranks compute the same update.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from stagewise.errors import PipelineError, RankLost
from stagewise.model.state.gradients import accumulate
from stagewise.parallel import buckets, replicas
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.group import Group
from stagewise.parallel.placement import ParameterPlacement
from stagewise.values.message import Message

_PIECE = {"cpu": 2**19, "cuda": 2**26}  # bytes; pieces need no second copy of the whole, and both ends work at once


def sum_gradients(placement: ParameterPlacement, context: ParallelContext) -> None:
    """Reduce each tied weight's gradient to its first holder, and leave the other holders without a gradient.

    If the parameters are the caller's own (`in_place`), this is an all-reduce: the other holders get the sum too.
    """
    for parameter, first, others in placement.ties:
        add_whole = functools.partial(accumulate, parameter)
        for holder in others:
            _transfer(context.pp_group, holder, first, parameter.grad, Tensor.add_, add_whole)
        if context.pp_rank != first:
            parameter.grad = None
        if placement.in_place:
            for holder in others:
                _transfer(context.pp_group, first, holder, parameter.grad, Tensor.add_, add_whole)


@contextlib.contextmanager
def refreshed(placement: ParameterPlacement, context: ParallelContext, frozen_too: bool = False) -> Iterator[None]:
    """After the block, copy the weights from the workers that update them to all others that store them.

    That covers tied weights and, under ZeRO, the other replicas. With `frozen_too`, it covers every parameter, replica
    and tensor-parallel rank. The block must fail on all workers or on none. The weights are copied after a failure
    too, since some may have changed, unless a rank has been lost.
    """
    try:
        yield
    except RankLost:
        raise
    except PipelineError:
        _refresh(placement, context, frozen_too)
        raise
    _refresh(placement, context, frozen_too)


def _refresh(placement: ParameterPlacement, context: ParallelContext, frozen_too: bool) -> None:
    for parameter, first, others in placement.ties:
        weight = parameter.detach() if frozen_too or parameter.requires_grad else None
        for holder in others:
            _transfer(context.pp_group, first, holder, weight, Tensor.copy_, parameter.detach().copy_)
    if frozen_too:
        align(placement, context, list(placement.parameters))
    elif placement.shard:
        trained = [name for name, parameter in placement.parameters.items() if parameter.requires_grad]
        replicas.all_gather_weights(placement, context, trained)


def align(placement: ParameterPlacement, context: ParallelContext, names: list[str]) -> None:
    """Make the named tensors equal on all replicas, and also on all tensor-parallel ranks unless they are split."""
    replicas.all_gather_weights(placement, context, names)
    to_send = [name for name in names if context.tp_rank == 0 and name not in placement.tensor_parallel.cuts]
    buckets.all_gather(context.tp_group, "spreading weights", placement.present(to_send), placement.store)


def _transfer(
    group: Group,
    source: int,
    target: int,
    tensor: Tensor | None,
    merge_piece: Callable[[Tensor, Tensor], Any],
    take_whole: Callable[[Tensor], Any],
) -> None:
    """Send the source's `tensor`, if it has one, to the target. On any other rank, do nothing.

    A large tensor travels in pieces, and the target calls `merge_piece(part, piece)` with the matching part of its own
    `tensor`. If the tensor comes in one piece, or the target's has no flat view, it calls `take_whole` instead.
    """
    if group.rank == source:
        pieces = [] if tensor is None else [tensor]
        if tensor is not None and _is_flat(tensor) and tensor.nbytes > _PIECE[tensor.device.type]:
            pieces = list(tensor.view(-1).split(_PIECE[tensor.device.type] // tensor.itemsize))
        note: Any = len(pieces), None if tensor is None else tuple(tensor.shape)
        group.send(target, Message(b"", pieces[:1], note))
        for piece in pieces[1:]:
            group.send(target, Message(b"", [piece]))
        group.flush()
    elif group.rank == target:
        _, head, note = group.receive(source)()
        count, shape = note
        if count == 1:
            take_whole(head[0].to(group.device))
        elif count > 1 and tensor is not None and _is_flat(tensor):
            _receive_pieces(group, source, head[0], tensor, merge_piece)
        elif count > 1:
            whole = head[0].new_empty(shape, device=group.device)
            _receive_pieces(group, source, head[0], whole, Tensor.copy_)
            take_whole(whole)


def _receive_pieces(
    group: Group, source: int, first_piece: Tensor, into: Tensor, merge_piece: Callable[[Tensor, Tensor], Any]
) -> None:
    for index, part in enumerate(into.view(-1).split(len(first_piece))):
        merge_piece(part, group.receive(source)().tensors[0] if index else first_piece)


def _is_flat(tensor: Tensor) -> bool:
    return not tensor.is_sparse and tensor.is_contiguous()
