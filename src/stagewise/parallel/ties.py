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
from stagewise.parallel.gradients import accumulate
from stagewise.parallel.holdings import Holdings
from stagewise.parallel.team import Team
from stagewise.values.parcel import Parcel

_PIECE = {"cpu": 2**19, "cuda": 2**26}  # bytes; pieces need no second copy of the whole, and both ends work at once


def sum_gradients(holdings: Holdings, team: Team) -> None:
    """The other holders end without a gradient; or, if the parameters are the caller's own, with the sum too."""
    for parameter, first, others in holdings.ties:
        for other in others:
            _add_gradient(team, parameter, other, first)
        if team.rank != first:
            parameter.grad = None
        for other in others if holdings.in_place else ():
            _add_gradient(team, parameter, first, other)


@contextlib.contextmanager
def refreshed(holdings: Holdings, team: Team, frozen_too: bool = False) -> Iterator[None]:
    """Around what may change the weights where they are updated, and fails on all workers or on none."""
    try:
        yield
    except RankLost:
        raise
    except PipelineError:
        _refresh(holdings, team, frozen_too)
        raise
    _refresh(holdings, team, frozen_too)


def _refresh(holdings: Holdings, team: Team, frozen_too: bool) -> None:
    for parameter, first, others in holdings.ties:
        for other in others:
            if team.rank == first:
                _send(team, other, parameter.detach() if frozen_too or parameter.requires_grad else None)
            elif team.rank == other:
                _receive(team, first, parameter.detach(), Tensor.copy_, parameter.detach().copy_)
    if frozen_too:
        align(holdings, team, list(holdings.parameters))
    elif holdings.shard:
        replicas.spread(holdings, team, [name for name, own in holdings.parameters.items() if own.requires_grad])


def align(holdings: Holdings, team: Team, names: list[str]) -> None:
    """Make those tensors the same in all replicas, and in all slices unless they are sliced."""
    replicas.spread(holdings, team, names)
    axis, whole = team.across_slices, [] if team.slice else [name for name in names if name not in holdings.slices.cuts]
    deliver(axis, "spreading weights", dict.fromkeys(axis.partners, holdings.present(whole)), holdings.store)


def _add_gradient(team: Team, parameter: Tensor, source: int, target: int) -> None:
    if team.rank == source:
        _send(team, target, parameter.grad)
    elif team.rank == target:
        _receive(team, source, parameter.grad, Tensor.add_, lambda whole: accumulate(parameter, whole))


def _send(team: Team, peer: int, tensor: Tensor | None) -> None:
    pieces = [] if tensor is None else [tensor]
    if tensor is not None and _is_flat(tensor) and tensor.nbytes > (size := _PIECE[tensor.device.type]):
        pieces = list(tensor.view(-1).split(size // tensor.itemsize))
    note = len(pieces), None if tensor is None else tuple(tensor.shape)
    team.transport.send(peer, Parcel(b"", pieces[:1], note))
    for piece in pieces[1:]:
        team.transport.send(peer, Parcel(b"", [piece]))
    team.transport.flush()


def _receive(
    team: Team, peer: int, into: Tensor | None, merge: Callable[[Tensor, Tensor], Any], take: Callable[[Tensor], Any]
) -> None:
    """`merge` each piece into its part of `into`; or where that cannot be, `take` the whole."""
    head = team.transport.receive(peer)()
    note: Any = head.note
    count, shape = note
    if count < 2:
        for whole in head.tensors:
            take(whole.to(team.device))
        return
    direct = into is not None and _is_flat(into)
    flat = (
        into.view(-1) if into is not None and direct else head.tensors[0].new_empty(shape, device=team.device).view(-1)
    )
    for index, part in enumerate(flat.split(len(head.tensors[0]))):
        (piece,) = (team.transport.receive(peer)() if index else head).tensors
        (merge if direct else Tensor.copy_)(part, piece)
    if not direct:
        take(flat.view(shape))


def _is_flat(tensor: Tensor) -> bool:
    return not tensor.is_sparse and tensor.is_contiguous()
