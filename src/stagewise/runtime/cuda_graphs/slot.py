"""One microbatch's actions on one stage, as graphs over memory of their own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.model.randomness import RngKey
from stagewise.runtime.engine.stage import Messages
from stagewise.runtime.engine.step import StepOutputs

BATCH = -1
"""Stands among the stages that a forward has its inputs from."""

Replay = Callable[[], None]


class Form(NamedTuple):
    """All about some parcels but their tensors' values. It holds no memory."""

    messages: tuple[tuple[int, bytes, Hashable, tuple[Any, ...]], ...]

    @classmethod
    def of(cls, messages: Messages, strides: bool = True) -> "Form":
        def brief(t: Tensor) -> Any:
            return t.shape, t.dtype, t.requires_grad, t.stride() if strides else None

        return cls(tuple((key, p.structure, p.note, tuple(map(brief, p.tensors))) for key, p in messages.items()))


@dataclass
class Slot:
    inputs: Messages
    gradients: Messages
    weight: Tensor
    forwards: list[tuple[int | str | None, Replay]] = field(default_factory=list)
    """A generator cannot be reseeded within a graph, so there is one for each unit."""
    backwards: list[Replay] = field(default_factory=list)
    """`B` and `W`."""
    outputs: Messages = field(default_factory=dict)
    answers: Messages = field(default_factory=dict)
    step_outputs: StepOutputs = field(default_factory=StepOutputs)
    sums: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The parameters that get a gradient, each with the tensor to which the graphs add that."""
    kept: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    """The memory that the graphs use and that outlived their capture. They know only its address."""

    def forward(self, inputs: Messages, rng_key: RngKey, weight: float, step_outputs: StepOutputs) -> Messages:
        _fill(self.inputs, inputs)
        self.weight.fill_(weight)
        for unit, replay in self.forwards:
            if unit is not None:
                rng_key.reseed(unit)
            replay()
        step_outputs.losses += [(weight, loss.clone()) for _, loss in self.step_outputs.losses]
        for _, name, value in self.step_outputs.metrics:
            step_outputs.metrics.append((weight, name, value.clone() if isinstance(value, Tensor) else value))
        return alike(torch.clone, self.outputs)  # they may outlive this use of the slot, and be changed in place

    def backward(self, gradients: Messages) -> Messages:
        _fill(self.gradients, gradients)
        self._take_over()
        self.backwards[0]()
        return alike(torch.clone, self.answers)

    def weight_gradients(self) -> None:
        self.backwards[1]()

    def _take_over(self) -> None:
        """Eager actions may have begun the sums, and go on with them in place."""
        for parameter, total in self.sums:
            if (begun := parameter.grad) is not total:
                parameter.grad = total.zero_() if begun is None else total.zero_().add_(begun)


def mapped(function: Callable[[Tensor], Tensor], messages: Messages) -> Messages:
    return {key: message._replace(tensors=list(map(function, message.tensors))) for key, message in messages.items()}


def alike(make: Callable[[Tensor], Tensor], messages: Messages) -> Messages:
    """As `mapped`, but an expanded tensor stays expanded, as it does between eager stages."""

    def one(tensor: Tensor) -> Tensor:
        return make(_narrowed(tensor, tensor)).expand(tensor.shape).detach().requires_grad_(tensor.requires_grad)

    return mapped(one, messages)


def _narrowed(tensor: Tensor, model: Tensor) -> Tensor:
    """Without the repeats along the dimensions in which `model` is expanded."""
    return tensor if 0 not in model.stride() else tensor[tuple(slice(None if s else 1) for s in model.stride())]


@torch.no_grad()
def _fill(fixed: Messages, given: Messages) -> None:
    for key, message in fixed.items():
        for old, whole in zip(message.tensors, given[key].tensors, strict=True):
            tensor, new = _narrowed(old, old), _narrowed(whole, old)
            # From pageable memory, the copy could wait for the stream.
            tensor.copy_(new.contiguous().pin_memory() if new.is_cpu and tensor.is_cuda else new, non_blocking=True)
