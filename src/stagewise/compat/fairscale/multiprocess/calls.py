"""One call of a pipe in one process, from its forward to the backward that the user starts."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise import private
from stagewise.compat.ambient import Autocast
from stagewise.compat.fairscale.checkpointing import Checkpoint, recomputes
from stagewise.compat.fairscale.chunks import Value, filled, gather, mapped, scatter, tensors_of
from stagewise.compat.fairscale.multiprocess.layout import Partition
from stagewise.compat.fairscale.multiprocess.nodes import Skips, through
from stagewise.compat.fairscale.multiprocess.ties import Ties
from stagewise.compat.pipelining.wrappers import average_gradients

_current: ContextVar["Call"] = ContextVar("stagewise.fairscale.call")


def visit(*args: Any) -> tuple[Any, ...]:
    """For `graph_of`."""
    return _current.get().visit(*args)


class Surroundings:
    """What a layer would have had around it in the caller, and the way back there for its exception."""

    def __init__(self, grad: bool) -> None:
        self.grad, self._autocast = grad, Autocast()
        self._errors: list[Exception] = []

    @contextlib.contextmanager
    def around_layers(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), self._autocast.resumed():
            try:
                yield
            except Exception as error:
                self._errors.append(error)
                raise

    @contextlib.contextmanager
    def around_pipeline(self) -> Iterator[None]:
        """Where a layer fails, its own exception is raised; in the other processes, `sw.RankError`."""
        with Autocast().lifted():
            try:
                yield
                return
            except sw.RankError:
                if not self._errors:
                    raise
        raise self._errors.pop()


class Call:
    def __init__(self, route: list[Partition], ties: Ties, device: torch.device, checkpoint: str, grad: bool) -> None:
        self._route, self._ties, self._device, self._checkpoint = route, ties, device, checkpoint
        self._surroundings = Surroundings(grad)
        self._checkpoints: dict[tuple[int, int], Checkpoint] = {}
        self._step: Any = None
        wrapper = private.running_ddp()
        self._wrapper = wrapper if wrapper and wrapper.require_backward_grad_sync else None

    def forward(self, pipeline: sw.Pipeline, input: Value, chunks: int) -> int:
        """Returns the number of microbatches. They stay in this process, so that gradients can reach `input`."""
        first = self._route[0].module is not None
        leaves = mapped(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), input)
        self._microbatches = scatter(leaves, chunks)
        self._inputs, self._leaves = (tensors_of(input), tensors_of(leaves)) if first else ([], [])
        count = len(self._microbatches)
        with self._running():
            self._step = pipeline.forward(*(sw.Microbatches(range(count)), count) if first else ())
        self._pipeline = pipeline
        return count

    def output(self) -> Value:
        """On the final stage. A backward through it goes on through all stages."""
        with torch.set_grad_enabled(self._surroundings.grad):
            joined = gather(self._step.outputs)
            anchor = torch.empty(0, requires_grad=True)
            return filled(joined, _Output.apply(self, tensors_of(joined), anchor, *self._inputs))

    def help_backward(self) -> None:
        """On the other stages."""
        _backward(self._inputs, self.backward())

    def backward(self) -> list[Tensor | None]:
        """Returns the gradients of the input's tensors."""
        step, self._step = self._step, None
        if step is None:
            raise RuntimeError("Each output of a pipe allows one backward. Add the losses up, or call the pipe again.")
        with self._running(), self._ties.summed(self._pipeline):
            step.backward()
        if self._wrapper and len(self._microbatches) > 1:  # the wrapper has seen only one microbatch's backward
            average_gradients(self._wrapper)
        gradients = [leaf.grad for leaf in self._leaves]
        self._microbatches, self._inputs, self._leaves = [], [], []  # the user may keep the loss
        return gradients

    def visit(self, position: int, skips: Skips, number: int, count: int, value: Any, *popped: Any) -> tuple[Any, ...]:
        module = self._route[position].module
        assert module is not None
        with self._surroundings.around_layers(), self._phase(module, (position, number), count):
            # Microbatches are views of one tensor, and may be run twice, so a layer must not change them.
            value = value if position else mapped(Tensor.clone, self._microbatches[number])
            return through(module, skips, value, popped, self._device)

    def _phase(self, module: nn.Module, visit: tuple[int, int], count: int) -> contextlib.AbstractContextManager[None]:
        if kept := self._checkpoints.pop(visit, None):
            return kept.again()
        if self._surroundings.grad and recomputes(self._checkpoint, visit[1], count):
            return self._checkpoints.setdefault(visit, Checkpoint(module)).first()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self._surroundings.around_pipeline():
                yield
        finally:
            _current.reset(token)


class _Output(torch.autograd.Function):
    """Stands for the whole pipe in the final stage's graph."""

    @staticmethod
    def forward(context: Any, call: Call, joined: list[Tensor], anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.call, context.joined = call, joined
        return tuple(tensor.detach() for tensor in joined)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        joined, context.joined = context.joined, []
        _backward(joined, gradients)
        return None, None, None, *context.call.backward()


def _backward(tensors: list[Tensor], gradients: Any) -> None:
    if pairs := [(t, g) for t, g in zip(tensors, gradients, strict=False) if t.requires_grad and g is not None]:
        torch.autograd.backward(*zip(*pairs, strict=True))
