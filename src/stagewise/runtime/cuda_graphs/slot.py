"""The graphs of one microbatch's F, B and W on one stage, with the static tensors that they work on.

A graph always uses the same addresses. So a replay copies its inputs into the slot and its results out, and each
microbatch that is between its F and its W needs a slot of its own, which holds its activations.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.randomness import GpuPosition, RngKey
from stagewise.runtime.cuda_graphs.draws import Position
from stagewise.runtime.engine.stage import Messages
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.utils import accelerator
from stagewise.values.nested import map_tensors

BATCH = -1
"""The key of the microbatch among a forward's inputs, whose other keys are the stages that have sent them."""

Signature = tuple[Hashable, ...]


def signature_of(messages: Messages, strides: bool = True) -> Signature:
    """Return a key for everything about the messages but their tensors' values. It refers to no tensor."""

    def describe(tensor: Tensor) -> Hashable:
        return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.stride() if strides else None

    return tuple((key, m.structure, m.note, tuple(map(describe, m.tensors))) for key, m in messages.items())


class Graph(NamedTuple):
    """One CUDA graph."""

    replay: Callable[[], None]
    first_draw: Position | None
    """Where the generator must stand before a replay, or None if the graph draws nothing."""


@dataclass
class Slot:
    """The graphs and static tensors for one microbatch. `Capture` fills in the fields that have defaults."""

    inputs: Messages
    output_grads: Messages
    loss_weight: Tensor
    pool: Any = None
    """The memory pool of the graphs. Slots that are never in use at the same time can share one."""
    graphs: dict[str, list[Graph]] = field(default_factory=dict)
    """The graphs of "F", "B" and "W". An action has several if it moves the generator between its draws."""
    outputs: Messages = field(default_factory=dict)
    input_grads: Messages = field(default_factory=dict)
    step_outputs: StepOutputs = field(default_factory=StepOutputs)
    """The static tensors of the loss, the metrics and the objective's record."""
    static_grads: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The parameters that get a gradient, each with the tensor to which the graphs add it."""
    storages: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    """Keeps alive the memory that the graphs use and that outlived the capture, since they know only its address."""

    def forward(
        self, inputs: Messages, step_inputs: StepInputs, microbatch: int, step_outputs: StepOutputs
    ) -> Messages:
        """Replay F, add its loss, metrics and record to `step_outputs`, and return what later stages read."""
        rng_key, weight = step_inputs.rng_key_of(microbatch), step_inputs.loss_weights[microbatch]
        _copy_into(self.inputs, inputs)
        self.loss_weight.fill_(weight)
        self._replay("F", rng_key)
        step_outputs.losses += [(weight, loss.clone()) for _, loss in self.step_outputs.losses]
        for _, name, value in self.step_outputs.metrics:
            step_outputs.metrics.append((weight, name, value.clone() if isinstance(value, Tensor) else value))
        for (stage, _), record in self.step_outputs.records.items():
            step_outputs.records[stage, step_inputs.first + microbatch] = map_tensors(torch.clone, record)
        # The results may outlive this use of the slot, and their reader may change them in place.
        return map_keeping_layout(torch.clone, self.outputs)

    def backward(self, gradients: Messages, rng_key: RngKey) -> Messages:
        """Replay B, and return the gradients of the inputs."""
        _copy_into(self.output_grads, gradients)
        # The static tensor becomes `.grad`. It takes over what eager actions have accumulated, and they add to it too.
        if new := [pair for pair in self.static_grads if pair[0].grad is not pair[1]]:
            private.zero_all([static_grad for _, static_grad in new])
            for parameter, static_grad in new:
                parameter.grad = static_grad if parameter.grad is None else static_grad.add_(parameter.grad)
        self._replay("B", rng_key)
        return map_keeping_layout(torch.clone, self.input_grads)

    def weight_gradients(self, rng_key: RngKey) -> None:
        """Replay W."""
        self._replay("W", rng_key)

    def _replay(self, action: str, rng_key: RngKey) -> None:
        for replay, first_draw in self.graphs[action]:
            if first_draw:
                rng_key.set_gpu_position(GpuPosition(rng_key.seed(first_draw.unit), first_draw.offset))
            replay()


def map_messages(function: Callable[[Tensor], Tensor], messages: Messages) -> Messages:
    """Return the messages with `function` applied to each of their tensors."""
    return {key: message._replace(tensors=list(map(function, message.tensors))) for key, message in messages.items()}


def map_keeping_layout(function: Callable[[Tensor], Tensor], messages: Messages) -> Messages:
    """Like `map_messages`, but keep `requires_grad`, and keep an expanded tensor expanded, as eager stages do."""

    def apply(tensor: Tensor) -> Tensor:
        return function(_unexpanded(tensor, tensor)).expand(tensor.shape).detach().requires_grad_(tensor.requires_grad)

    return map_messages(apply, messages)


def _unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """Narrow the tensor to one element in each dimension in which `like` is expanded."""
    if 0 not in like.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in like.stride())]


@torch.no_grad()
def _copy_into(static: Messages, messages: Messages) -> None:
    for key, message in static.items():
        for target, tensor in zip(message.tensors, messages[key].tensors, strict=True):
            source = accelerator.staged(_unexpanded(tensor, target), target.device)
            _unexpanded(target, target).copy_(source, non_blocking=True)
