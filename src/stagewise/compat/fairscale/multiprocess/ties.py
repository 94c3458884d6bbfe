"""Keep tied parameters equal. Every rank that holds one gets the whole gradient, so that all update it alike."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

import stagewise as sw
from stagewise.compat.fairscale.multiprocess.layout import Partition


class Ties:
    """Tracks the parameters that several ranks hold (tied), and those that this rank's partitions repeat (reused)."""

    def __init__(self, route: list[Partition], rank: int) -> None:
        holders: dict[Tensor, set[int]] = {}
        for partition in route:
            for layer in partition.built_layers():
                for parameter in layer.parameters():
                    holders.setdefault(parameter, set()).add(partition.rank)
        tied = [parameter for parameter, ranks in holders.items() if len(ranks) > 1]
        self.count = len(tied)
        """This is the number of tied parameters in the whole model."""
        # A parameter's index in `tied` is the same in every process, and identifies it in an exchange.
        self._tied = {index: parameter for index, parameter in enumerate(tied) if rank in holders[parameter]}
        modules = [partition.module for partition in route if partition.module]
        uses = Counter(parameter for module in modules for parameter in module.parameters())
        self._reused = [parameter for parameter, count in uses.items() if count > 1]

    def sync_weights(self, pipeline: sw.Pipeline) -> None:
        """Give each tied parameter the value that it has on the first rank that holds it."""
        for parameter, weights in self._all_gather(pipeline, Tensor.detach):
            parameter.data.copy_(weights[0])

    @contextlib.contextmanager
    def summing_gradients(self, pipeline: sw.Pipeline) -> Iterator[None]:
        """Wrap a backward, and add up the gradients of each tied or reused parameter afterwards.

        The order is autograd's, which keeps the result exact to the bit: the uses are summed from last to first, and
        only then added to the earlier `.grad`.
        """
        totals = {parameter: parameter.grad for parameter in (*self._reused, *self._tied.values())}
        for parameter in totals:
            parameter.grad = None
        try:
            yield
            new_gradients: dict[Tensor, list[Any]] = {parameter: [parameter.grad] for parameter in self._reused}
            new_gradients.update(self._all_gather(pipeline, lambda parameter: parameter.grad))
            for parameter, by_rank in new_gradients.items():
                terms = [term for term in (*reversed(by_rank), totals[parameter]) if term is not None]
                totals[parameter] = sum(terms[1:], terms[0]) if terms else None
        finally:
            for parameter, gradient in totals.items():
                parameter.grad = gradient

    def _all_gather(
        self, pipeline: sw.Pipeline, select: Callable[[Tensor], Any]
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yield each local tied parameter with every holder's `select(parameter)` that is not None, in rank order."""
        if not self.count:
            return
        selected = {index: select(parameter) for index, parameter in self._tied.items()}
        local = {index: tensor for index, tensor in selected.items() if tensor is not None}
        by_rank = pipeline.on_ranks(lambda *_: local)
        for index, parameter in self._tied.items():
            yield parameter, [tensors[index].to(parameter.device) for tensors in by_rank if index in tensors]
