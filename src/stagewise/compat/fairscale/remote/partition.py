"""The part of a `DistributedPipeline` that runs on the RPC workers."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import rpc
from torch.utils.checkpoint import checkpoint

from stagewise.compat.fairscale.checkpointing import Checkpoint
from stagewise.compat.fairscale.chunks import filled, gather, tensors_of
from stagewise.compat.nested import map_tensors

_RNG_LOCK = threading.Lock()
"""The random generators are global to the process, and several RPC threads may be running modules at once."""


class Task(NamedTuple):
    """A request to run one microbatch through one partition."""

    inputs: list[Any]
    """Each input is a value, or an `RRef` to an output of another partition."""
    seed: int
    grad_enabled: bool
    recompute: bool


class Chain(nn.ModuleList):
    """Holds a partition's modules on their worker, and runs them in order."""

    def __init__(self, modules: list[Any], device: str, num_outputs: int | None) -> None:
        super().__init__(module.local_value() for module in modules)
        self._num_outputs = num_outputs
        self._device = torch.device(device)
        if self._device.type == "cuda":
            self._device = torch.device("cuda", self._device.index or 0)

    def run(self, task: Task) -> list[Any]:
        """Run one microbatch, and return an `RRef` to each output. `_fetch_input` reads such an `RRef`."""
        inputs = tuple(map(_fetch_input, task.inputs))
        with torch.set_grad_enabled(task.grad_enabled):
            if task.recompute and task.grad_enabled and any(module.training for module in self):
                # A reentrant checkpoint would put the gradients into `.grad`, and not into the distributed context.
                forward = self._recomputable_forward(task.seed)
                result = checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                with self._seeded(task.seed):
                    result = self(*inputs)
            outputs = (result,) if self._num_outputs is None else tuple(result[i] for i in range(self._num_outputs))
            # Each output goes into a list, because PyTorch corrupts its memory when it sends an `RRef` of a tuple.
            return [rpc.RRef([output]) for output in _link(outputs, inputs)]

    def forward(self, *inputs: Any) -> Any:
        # The inputs are copied because a layer may change them in place.
        inputs = map_tensors(lambda tensor: tensor.to(self._device, copy=True), inputs)
        for module in self:
            inputs = (module(*inputs),)
        return inputs[0]

    def set_mode(self, training: bool) -> None:
        """Call `train`, but return nothing. RPC would send `train`'s result, the modules, back to the caller."""
        self.train(training)

    def _recomputable_forward(self, seed: int) -> Any:
        """Return a function whose first call is a microbatch's forward, and whose later calls recompute it."""
        phases = Checkpoint(self)
        has_run = False

        def forward(*inputs: Any) -> Any:
            nonlocal has_run
            phase = phases.recomputing() if has_run else phases.checkpointing()
            has_run = True
            with self._seeded(seed), phase:
                return self(*inputs)

        return forward

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed the generators of the CPU and of this device for the block, and restore their states afterwards."""
        gpus = [self._device.index] if self._device.type == "cuda" else []
        with _RNG_LOCK, torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield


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
