"""Parameters that layers of several stages share. Each holder gets the whole gradient, so that they step alike."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

import stagewise as sw
from stagewise.compat.fairscale.multiprocess.layout import Partition


class Ties:
    def __init__(self, route: list[Partition], rank: int) -> None:
        holders: dict[Tensor, set[int]] = {}
        for partition in route:
            for parameter in (p for layer in partition.built_layers() for p in layer.parameters()):
                holders.setdefault(parameter, set()).add(partition.rank)
        tied = [parameter for parameter, ranks in holders.items() if len(ranks) > 1]
        self.count = len(tied)
        self._own = {number: parameter for number, parameter in enumerate(tied) if rank in holders[parameter]}
        uses = Counter(p for partition in route if partition.module for p in partition.module.parameters())
        self._reused = [parameter for parameter, count in uses.items() if count > 1]

    def align(self, pipeline: sw.Pipeline) -> None:
        """The first holder's weights count."""
        for parameter, weights in self._exchange(pipeline, Tensor.detach):
            parameter.data.copy_(weights[0])

    @contextlib.contextmanager
    def summed(self, pipeline: sw.Pipeline) -> Iterator[None]:
        """Around a backward. As in autograd, the uses are summed from last to first, and then added to `.grad`."""
        pending = {parameter: parameter.grad for parameter in (*self._reused, *self._own.values())}
        for parameter in pending:
            parameter.grad = None
        try:
            yield
            found: dict[Tensor, list[Any]] = {parameter: [parameter.grad] for parameter in self._reused}
            found.update(self._exchange(pipeline, lambda parameter: parameter.grad))
            for parameter, shares in found.items():
                terms = [term for term in (*reversed(shares), pending[parameter]) if term is not None]
                pending[parameter] = sum(terms[1:], terms[0]) if terms else None
        finally:
            for parameter, gradient in pending.items():
                parameter.grad = gradient

    def _exchange(self, pipeline: sw.Pipeline, part: Callable[[Tensor], Any]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each own parameter, with the `part` of it that each holder has."""
        own = {number: share for number, parameter in self._own.items() if (share := part(parameter)) is not None}
        found = pipeline.on_ranks(lambda *_: own) if self.count else []
        for number, parameter in self._own.items():
            yield parameter, [shares[number].to(parameter.device) for shares in found if number in shares]
