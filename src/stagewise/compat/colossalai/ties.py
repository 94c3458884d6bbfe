"""Parameters that several traced partitions use.

Each worker builds its partition from a model of its own, so the pipeline cannot see that they are one. They start from
the first one's value, and all get the sum of the gradients; so their optimizers keep them equal.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.colossalai.worker import Layers


class Ties:
    def __init__(self, pipeline: sw.Pipeline) -> None:
        self._pipeline = pipeline
        values = {tie: value for own in pipeline.on_ranks(_first_values) for tie, value in own}
        self._exist = bool(values)
        pipeline.on_ranks(functools.partial(_set_values, values))

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Around a backward. During it, only the first replica has the gradient that was there before."""
        if self._exist:
            self._pipeline.on_ranks(_clear_later)
        yield
        if self._exist:
            sums: dict[int, Tensor] = {}
            for tie, gradient in (entry for own in self._pipeline.on_ranks(_gradients) for entry in own):
                sums[tie] = sums[tie] + gradient if tie in sums else gradient
            self._pipeline.on_ranks(functools.partial(_set_gradients, sums))


def _replicas(layers: Layers) -> list[tuple[int, bool, nn.Parameter]]:
    """This rank's: each with its tie's number, and whether it is the first."""
    found: dict[int, tuple[int, bool, nn.Parameter]] = {}
    for layer in layers.values():
        for tie, places in enumerate(layer.topology.ties if layer.topology else ()):
            for stage, name in places:
                if stage == layer.stage:
                    parameter = layer.module.get_parameter(name)
                    found.setdefault(id(parameter), (tie, stage == places[0].stage, parameter))
    return list(found.values())


def _first_values(layers: Layers, _: Any) -> list[tuple[int, Tensor]]:
    return [(tie, parameter.detach().cpu()) for tie, first, parameter in _replicas(layers) if first]


def _set_values(values: dict[int, Tensor], layers: Layers, _: Any) -> None:
    with torch.no_grad():
        for tie, _, parameter in _replicas(layers):
            parameter.copy_(values[tie])


def _clear_later(layers: Layers, _: Any) -> None:
    for _, first, parameter in _replicas(layers):
        parameter.grad = parameter.grad if first else None


def _gradients(layers: Layers, _: Any) -> list[tuple[int, Tensor]]:
    return [(tie, parameter.grad.cpu()) for tie, _, parameter in _replicas(layers) if parameter.grad is not None]


def _set_gradients(sums: dict[int, Tensor], layers: Layers, _: Any) -> None:
    for tie, _, parameter in _replicas(layers):
        parameter.grad = sums[tie].to(parameter.device, copy=True) if tie in sums else None
