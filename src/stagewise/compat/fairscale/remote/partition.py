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
from stagewise.compat.fairscale.chunks import filled, gather, mapped, tensors_of

_GENERATORS = threading.Lock()  # they belong to the process, whose RPC threads recompute side by side


class Task(NamedTuple):
    """One microbatch for one partition."""

    inputs: list[Any]
    """Values, or references to those that other partitions have made."""
    seed: int
    grad: bool
    recompute: bool


class Chain(nn.ModuleList):
    """A partition's modules."""

    def __init__(self, modules: list[Any], device: str, num_outputs: int | None) -> None:
        super().__init__(module.local_value() for module in modules)
        self._device, self._num_outputs = torch.device(device), num_outputs
        if self._device.type == "cuda":
            self._device = torch.device("cuda", self._device.index or 0)

    def run(self, task: Task) -> list[Any]:
        """A reference to each output."""
        inputs = tuple(map(_unboxed, task.inputs))
        with torch.set_grad_enabled(task.grad):
            if task.recompute and task.grad and any(module.training for module in self):
                # The reentrant kind would put the gradients into `.grad`, past the distributed context.
                result = checkpoint(self._runner(task.seed), *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                with self._seeded(task.seed):
                    result = self(*inputs)
            outputs = (result,) if self._num_outputs is None else tuple(result[i] for i in range(self._num_outputs))
            # In a list, since PyTorch corrupts its memory when it sends an `RRef(value)` of a tuple.
            return [rpc.RRef([output]) for output in _knotted(outputs, inputs)]

    def forward(self, *inputs: Any) -> Any:
        inputs = mapped(lambda tensor: tensor.to(self._device, copy=True), inputs)  # a layer may work in place
        for module in self:
            inputs = (module(*inputs),)
        return inputs[0]

    def set_mode(self, training: bool) -> None:
        """As `train`, which would send the modules back."""
        self.train(training)

    def _runner(self, seed: int) -> Any:
        kept, ran = Checkpoint(self), False

        def run(*inputs: Any) -> Any:
            nonlocal ran
            phase, ran = kept.again() if ran else kept.first(), True
            with self._seeded(seed), phase:
                return self(*inputs)

        return run

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        gpus = [self._device.index] if self._device.type == "cuda" else []
        with _GENERATORS, torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            yield


class _Knot(torch.autograd.Function):
    """Ties a partition's outputs to each other and to its inputs.

    Distributed autograd waits for a gradient from everything that was sent. An input that the partition ignores
    would never give one, and the partitions before it would silently learn nothing.
    """

    @staticmethod
    def forward(context: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.inputs = len(tensors) - count
        outputs = [tensor.detach() for tensor in tensors[:count]]
        if any(wanted := context.needs_input_grad[1 : count + 1]):
            context.mark_non_differentiable(*(output for output, w in zip(outputs, wanted, strict=True) if not w))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients, *[None] * context.inputs


def _knotted(outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    made = tensors_of(outputs)
    return filled(outputs, _Knot.apply(len(made), *made, *tensors_of(inputs)))


def fetched(value: Any) -> Any:
    return value.to_here() if isinstance(value, rpc.PyRRef) else value


def _unboxed(value: Any) -> Any:
    """A partition's output, or one of the model's arguments."""
    return value.to_here()[0] if isinstance(value, rpc.PyRRef) else value


def joined(outputs: list[list[Any]]) -> Any:
    """The whole batch's output, from each microbatch's."""
    whole = gather([tuple(map(_unboxed, references)) for references in outputs])
    return whole[0] if len(whole) == 1 else whole


def loss_of(function: Any, output: Any, target: Any) -> Tensor:
    output = fetched(output)
    device = tensors_of(output)[0].device
    return function(output, mapped(lambda tensor: tensor.to(device), fetched(target)))
