"""Run one call of a pipe in one process, from its forward to the backward that the program starts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import stagewise as sw
from stagewise import private
from stagewise.compat.ambient import Autocast
from stagewise.compat.fairscale.checkpointing import Checkpoint, recomputes
from stagewise.compat.fairscale.chunks import Value, filled, gather, scatter, tensors_of
from stagewise.compat.fairscale.multiprocess.driver import Stage
from stagewise.compat.nested import map_tensors
from stagewise.compat.nodes import Node, visiting
from stagewise.compat.pipelining.wrappers import average_gradients


class CallerContext:
    """Carries the caller's grad mode and autocast state to the layers, and a layer's exception back to the caller."""

    def __init__(self, grad_enabled: bool) -> None:
        self.grad_enabled = grad_enabled
        self._autocast = Autocast()
        self._errors: list[Exception] = []

    @contextlib.contextmanager
    def around_layers(self) -> Iterator[None]:
        """Wrap the program's code inside the pipeline: restore the caller's modes, and record any exception."""
        with torch.set_grad_enabled(self.grad_enabled), self._autocast.resumed():
            try:
                yield
            except Exception as error:
                self._errors.append(error)
                raise

    @contextlib.contextmanager
    def around_pipeline(self, visit: Callable[..., Any]) -> Iterator[None]:
        """Wrap a call of the pipeline, whose nodes then call `visit`.

        If a layer fails, its process gets the layer's exception, and the other processes get `sw.RankError`.
        """
        with visiting(visit):
            try:
                yield
                return
            except sw.RankError:
                if not self._errors:
                    raise
        raise self._errors.pop()


class Call:
    """The state of one `pipe(x)` in one process, which lasts until its backward.

    The pipeline's batch holds only the microbatches' indices. Their data stays here, because a pipeline lets no
    gradient flow back into its arguments, and FairScale does.
    """

    def __init__(self, stages: dict[int, Stage], device: torch.device, checkpoint: str, grad_enabled: bool) -> None:
        self._stages = stages
        self._device = device
        self._checkpoint_mode = checkpoint
        self._caller = CallerContext(grad_enabled)
        self._checkpoints: dict[tuple[int, int], Checkpoint] = {}
        self._step: Any = None
        self._count = 0
        self._microbatches: list[Value] = []
        self._inputs: list[Tensor] = []
        self._leaves: list[Tensor] = []
        ddp = private.running_ddp()
        self._syncing_ddp = ddp if ddp and ddp.require_backward_grad_sync else None

    def forward(self, pipeline: sw.Pipeline, input: Value, chunks: int) -> int:
        """Run this process's forwards, and return the number of microbatches."""
        args: tuple[Any, ...] = ()
        if 0 in self._stages:
            leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), input)
            self._microbatches = scatter(leaves, chunks)
            self._inputs = tensors_of(input)
            self._leaves = tensors_of(leaves)
            args = sw.Microbatches(range(len(self._microbatches))), len(self._microbatches)
        with self._caller.around_pipeline(self._visit):
            self._step = pipeline.forward(*args)
        return self._count

    def output(self) -> Value:
        """Return the whole batch's output, on the final stage. A backward through it continues through all stages."""
        with torch.set_grad_enabled(self._caller.grad_enabled):
            joined = gather(self._step.outputs)
            anchor = torch.empty(0, requires_grad=True)
            return filled(joined, _PipeOutput.apply(self, tensors_of(joined), anchor, *self._inputs))

    def help_backward(self) -> None:
        """Run the backward on an earlier stage. On the first stage, continue it into the graph behind the input."""
        _backward(self._inputs, self.backward())

    def backward(self) -> list[Tensor | None]:
        """Run this process's backwards. Return the gradients of the input's tensors, or [] after the first stage."""
        step = self._step
        if step is None:
            raise RuntimeError("Each output of a pipe allows one backward. Add the losses up, or call the pipe again.")
        self._step = None
        with self._caller.around_pipeline(self._visit):
            step.backward()
        if self._syncing_ddp and self._count > 1:
            # DDP expects one backward for each forward, so it has all-reduced only one microbatch's gradients.
            average_gradients(self._syncing_ddp)
        gradients = [leaf.grad for leaf in self._leaves]
        # The program may keep the loss, whose graph refers to this call, so the batch is released here.
        self._microbatches = []
        self._inputs = []
        self._leaves = []
        self._checkpoints.clear()
        return gradients

    def _visit(self, node: Node, microbatch: int, count: int, value: Any, *popped: Any) -> tuple[Any, ...]:
        """Run one microbatch through one stage. `Driver` describes the arguments."""
        self._count = count
        stage = self._stages[node.index]
        phase: Any = contextlib.nullcontext()
        if self._caller.grad_enabled and recomputes(self._checkpoint_mode, microbatch, count):
            phase = self._checkpoints.setdefault((node.index, microbatch), Checkpoint(stage.layers)).running()
        with self._caller.around_layers(), phase:
            if node.index == 0:
                # Microbatches are views of one tensor, and may be run twice, so a layer must not change them.
                value = map_tensors(Tensor.clone, self._microbatches[microbatch])
            return stage.run(value, popped, self._device)


class _PipeOutput(torch.autograd.Function):
    """Stands for the whole pipe in the final stage's autograd graph, and starts the pipeline's backward.

    `anchor` requires a gradient, so that the result does even if no input does. `joined` is passed as a list, which
    autograd does not follow: its gradients must reach the pipeline's outputs before the pipeline's backward begins.
    """

    @staticmethod
    def forward(context: Any, call: Call, joined: list[Tensor], anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.call = call
        context.joined = joined
        return tuple(tensor.detach() for tensor in joined)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        joined = context.joined
        context.joined = []
        _backward(joined, gradients)
        return None, None, None, *context.call.backward()


def _backward(tensors: list[Tensor], gradients: Any) -> None:
    """Run autograd from those tensors that require a gradient and have been given one."""
    pairs = [
        (tensor, gradient)
        for tensor, gradient in zip(tensors, gradients, strict=False)
        if tensor.requires_grad and gradient is not None
    ]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))
