"""The part of a `DistributedPipeline` that runs on the RPC workers."""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import rpc
from torch.utils.checkpoint import checkpoint

from stagewise.compat.fairscale.checkpointing import Checkpoint
from stagewise.compat.fairscale.chunks import filled, gather, tensors_of
from stagewise.compat.nested import map_tensors

_RNG_LOCK = threading.Lock()
"""The random generators are global to the process, and several RPC threads may be running modules at once."""


class Chain(nn.ModuleList):
    """Holds a partition's modules on their worker, and runs them in order."""

    def __init__(self, modules: list[Any], device: str, num_outputs: int | None) -> None:
        super().__init__(module.local_value() for module in modules)
        self._num_outputs = num_outputs
        self._device = torch.device(device)
        if self._device.type == "cuda":
            self._device = torch.device("cuda", self._device.index or 0)

    def run(self, inputs: list[Any], seed: int, grad_enabled: bool, recompute: bool) -> list[Any]:
        """Run one microbatch, and return an `RRef` to each output. Each input is such an `RRef`, or a plain value."""
        values = tuple(map(_fetch_input, inputs))
        with torch.set_grad_enabled(grad_enabled):
            if recompute and grad_enabled and any(module.training for module in self):
                # A reentrant checkpoint would put the gradients into `.grad`, and not into the distributed context.
                phase = Checkpoint(self).running
                result = checkpoint(self, seed, phase, *values, use_reentrant=False, preserve_rng_state=False)
            else:
                result = self(seed, contextlib.nullcontext, *values)
            outputs = (result,) if self._num_outputs is None else tuple(result[i] for i in range(self._num_outputs))
            # Each output goes into a list, because PyTorch corrupts its memory when it sends an `RRef` of a tuple.
            return [rpc.RRef([output]) for output in _link(outputs, values)]

    def forward(self, seed: int, phase: Any, *inputs: Any) -> Any:
        """Run the modules within `phase()`. The generators are seeded for them, and restored afterwards."""
        gpus = [self._device.index] if self._device.type == "cuda" else []
        with _RNG_LOCK, torch.random.fork_rng(gpus), phase():
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            # The inputs are copied because a layer may change them in place.
            inputs = map_tensors(lambda tensor: tensor.to(self._device, copy=True), inputs)
            for module in self:
                inputs = (module(*inputs),)
        return inputs[0]

    def set_mode(self, training: bool) -> None:
        """Call `train`, but return nothing. RPC would send `train`'s result, the modules, back to the caller."""
        self.train(training)


class _Link(torch.autograd.Function):
    """Makes each output of a partition depend, for autograd, on its other outputs and on all its inputs.

    Distributed autograd waits for a gradient from everything that was sent. An input that the partition ignores
    would never give one, and the partitions before it would silently learn nothing.
    """

    @staticmethod
    def forward(context: Any, num_outputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Take the outputs followed by the inputs, and return the outputs."""
        context.set_materialize_grads(False)
        context.num_inputs = len(tensors) - num_outputs
        outputs = [tensor.detach() for tensor in tensors[:num_outputs]]
        needs_grad = context.needs_input_grad[1 : num_outputs + 1]
        if any(needs_grad):  # Otherwise the outputs must stay differentiable, so that a backward reaches the inputs.
            constants = [output for output, needed in zip(outputs, needs_grad, strict=True) if not needed]
            context.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients, *[None] * context.num_inputs


def _link(outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    output_tensors = tensors_of(outputs)
    return filled(outputs, _Link.apply(len(output_tensors), *output_tensors, *tensors_of(inputs)))


def _fetch(value: Any) -> Any:
    return value.to_here() if isinstance(value, rpc.PyRRef) else value


def _fetch_input(value: Any) -> Any:
    """Fetch a partition's output from the list in which `Chain.run` put it. A model argument passes unchanged."""
    return value.to_here()[0] if isinstance(value, rpc.PyRRef) else value


def gather_outputs(outputs: list[list[Any]]) -> Any:
    """Fetch every microbatch's outputs, and concatenate them into the whole batch's output."""
    whole = gather([tuple(map(_fetch_input, references)) for references in outputs])
    return whole[0] if len(whole) == 1 else whole


def compute_loss(function: Any, output: Any, target: Any) -> Tensor:
    """Return `function(output, target)`, computed on the output's device. Either argument may be an `RRef`."""
    output = _fetch(output)
    device = tensors_of(output)[0].device
    return function(output, map_tensors(lambda tensor: tensor.to(device), _fetch(target)))
