"""The graphs of one microbatch's F, B and W on one stage, with the static tensors that they work on.

A graph always uses the same addresses. So a replay copies its inputs into the slot and its results out, and each
microbatch that is between its F and its W needs a slot of its own, which holds its activations.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stagewise.model.randomness import RngKey
from stagewise.runtime.engine.stage import Messages
from stagewise.runtime.engine.step import StepOutputs

BATCH = -1
"""The key of the microbatch among a forward's inputs, whose other keys are the stages that have sent them."""

Replay = Callable[[], None]
Signature = tuple[Hashable, ...]


def signature_of(messages: Messages, strides: bool = True) -> Signature:
    """Return a key for everything about the messages but their tensors' values. It refers to no tensor."""

    def describe(tensor: Tensor) -> Hashable:
        return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.stride() if strides else None

    return tuple((key, m.structure, m.note, tuple(map(describe, m.tensors))) for key, m in messages.items())


@dataclass
class Slot:
    """The graphs and static tensors for one microbatch. `Capture` fills in the fields that have defaults."""

    inputs: Messages
    output_grads: Messages
    loss_weight: Tensor
    forwards: list[tuple[int | str | None, Replay]] = field(default_factory=list)
    """The graphs of F, each with the unit to reseed for. A graph cannot reseed, so each unit starts a new one."""
    backwards: list[Replay] = field(default_factory=list)
    """The graph of B and the graph of W."""
    outputs: Messages = field(default_factory=dict)
    input_grads: Messages = field(default_factory=dict)
    step_outputs: StepOutputs = field(default_factory=StepOutputs)
    """The static tensors of the loss and the metrics."""
    static_grads: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The parameters that get a gradient, each with the tensor to which the graphs add it."""
    storages: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    """Keeps alive the memory that the graphs use and that outlived the capture, since they know only its address."""

    def forward(self, inputs: Messages, rng_key: RngKey, weight: float, step_outputs: StepOutputs) -> Messages:
        """Replay F, add its loss and metrics to `step_outputs`, and return what later stages read."""
        _copy_into(self.inputs, inputs)
        self.loss_weight.fill_(weight)
        for unit, replay in self.forwards:
            if unit is not None:
                rng_key.reseed(unit)
            replay()
        step_outputs.losses += [(weight, loss.clone()) for _, loss in self.step_outputs.losses]
        for _, name, value in self.step_outputs.metrics:
            step_outputs.metrics.append((weight, name, value.clone() if isinstance(value, Tensor) else value))
        # The results may outlive this use of the slot, and their reader may change them in place.
        return map_keeping_layout(torch.clone, self.outputs)

    def backward(self, gradients: Messages) -> Messages:
        """Replay B, and return the gradients of the inputs."""
        _copy_into(self.output_grads, gradients)
        # The static tensor becomes `.grad`. It takes over what eager actions have accumulated, and they add to it too.
        for parameter, static_grad in self.static_grads:
            if parameter.grad is not static_grad:
                static_grad.zero_()
                parameter.grad = static_grad if parameter.grad is None else static_grad.add_(parameter.grad)
        self.backwards[0]()
        return map_keeping_layout(torch.clone, self.input_grads)

    def weight_gradients(self) -> None:
        """Replay W."""
        self.backwards[1]()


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
            source = _unexpanded(tensor, target)
            if source.is_cpu and target.is_cuda:  # a copy from pageable memory could wait for the stream
                source = source.contiguous().pin_memory()
            _unexpanded(target, target).copy_(source, non_blocking=True)
