"""Keep a parameter equal across the traced partitions that use it.

Each worker builds its partition from a model of its own, so the pipeline cannot see that the copies are one parameter.
All copies start from the first one's value and get the sum of the gradients, so their optimizers keep them equal.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.colossalai.worker import Partitions


class TiedWeights:
    """Synchronizes the tied parameters of a pipeline. Constructing it gives each copy the first one's value."""

    def __init__(self, pipeline: sw.Pipeline) -> None:
        self._pipeline = pipeline
        values = dict(itertools.chain(*pipeline.on_ranks(_first_values)))
        self._has_ties = bool(values)
        pipeline.on_ranks(functools.partial(_set_values, values))

    @contextlib.contextmanager
    def summing_gradients(self) -> Iterator[None]:
        """Give every copy the sum of the copies' gradients after the backward that runs within this context.

        Only the first copy keeps its gradient from earlier batches meanwhile, so that the sum counts that once.
        """
        if self._has_ties:
            self._pipeline.on_ranks(_clear_later_gradients)
        yield
        if self._has_ties:
            sums: dict[int, Tensor] = {}
            for tie, gradient in itertools.chain(*self._pipeline.on_ranks(_gradients)):
                sums[tie] = sums[tie] + gradient if tie in sums else gradient
            self._pipeline.on_ranks(functools.partial(_set_gradients, sums))


class _Copy(NamedTuple):
    """One stage's copy of a tied parameter."""

    tie: int
    """The index in `Topology.ties`."""
    is_first: bool
    parameter: nn.Parameter


def _local_copies(partitions: Partitions) -> list[_Copy]:
    """Return this rank's copies of tied parameters, each once."""
    copies: dict[int, _Copy] = {}
    for partition in partitions.values():
        if not partition.topology:
            continue
        for tie, places in enumerate(partition.topology.ties):
            for stage, name in places:
                if stage == partition.stage:
                    parameter = partition.module.get_parameter(name)
                    copies.setdefault(id(parameter), _Copy(tie, stage == places[0].stage, parameter))
    return list(copies.values())


def _first_values(partitions: Partitions, _: Any) -> list[tuple[int, Tensor]]:
    return [(copy.tie, copy.parameter.detach().cpu()) for copy in _local_copies(partitions) if copy.is_first]


def _set_values(values: dict[int, Tensor], partitions: Partitions, _: Any) -> None:
    with torch.no_grad():
        for copy in _local_copies(partitions):
            copy.parameter.copy_(values[copy.tie])


def _clear_later_gradients(partitions: Partitions, _: Any) -> None:
    for copy in _local_copies(partitions):
        if not copy.is_first:
            copy.parameter.grad = None


def _gradients(partitions: Partitions, _: Any) -> list[tuple[int, Tensor]]:
    copies = _local_copies(partitions)
    return [(copy.tie, copy.parameter.grad.cpu()) for copy in copies if copy.parameter.grad is not None]


def _set_gradients(sums: dict[int, Tensor], partitions: Partitions, _: Any) -> None:
    for tie, _, parameter in _local_copies(partitions):
        parameter.grad = sums[tie].to(parameter.device, copy=True) if tie in sums else None
