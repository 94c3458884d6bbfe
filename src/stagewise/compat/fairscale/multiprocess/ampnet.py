"""`AMPnetPipe`: an epoch on the "ampnet" schedule, with the program's own optimizer and hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.fairscale.chunks import checked_count, mapped, tensors_of
from stagewise.compat.fairscale.multiprocess.calls import Surroundings
from stagewise.compat.fairscale.multiprocess.nodes import Skips, through
from stagewise.compat.fairscale.multiprocess.pipes import AsyncPipe


class AMPnetPipe(AsyncPipe):
    """An `AsyncPipe` that can also train without ever draining, on weights that change under its microbatches."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._epochs = 0

    def interleave(
        self,
        lm_dataloader: Any,
        criterion: Callable[[Any, Any], Tensor],
        optimizer: Any,
        transform_logger_object: Any,
        min_update_interval: int = 1,
        weight_prediction: bool = False,
    ) -> None:
        """Train for one epoch. Each item is one microbatch, and each stage steps on the sum of its gradients."""
        interval = self.chunks if weight_prediction else checked_count(min_update_interval, "min_update_interval")
        if self._ties.count or len(self._route) > len(self.balance):
            raise sw.ConfigError(
                "interleave cannot train reused layers or tied stages. Call the pipe, as an AsyncPipe."
            )
        if self.pipeline is None:
            return
        self._epochs += 1
        epoch = _Epoch(self, criterion, optimizer, transform_logger_object, weight_prediction)
        update = functools.partial(epoch.update, interval)
        options = {"schedule": "ampnet", "update_every": interval, "optimizer": lambda _: _Trigger(update)}
        with self._start(epoch.visit, -self._epochs, microbatches=1, **options) as pipeline:
            try:
                epoch.run(pipeline, lm_dataloader)
            finally:
                if hasattr(optimizer, "restore_weights"):
                    optimizer.restore_weights()


class _Epoch:
    """One stage's."""

    def __init__(self, pipe: AMPnetPipe, criterion: Any, optimizer: Any, delegate: Any, predicts: bool) -> None:
        self._pipe, self._criterion, self._optimizer, self._delegate = pipe, criterion, optimizer, delegate
        self._predicts, self._first, self._last = predicts, pipe.group.rank() == 0, pipe.final_stage
        self._surroundings, self._device = Surroundings(grad=True), pipe._device(())
        self._inputs: dict[int, Any] = {}
        self._targets: dict[int, Any] = {}
        self._batches: dict[int, Any] = {}
        self._losses: dict[int, Tensor] = {}
        self._backwards = self._applied = 0

    def run(self, pipeline: sw.Pipeline, loader: Any) -> None:
        for number, batch in enumerate(loader if self._first or self._last else range(len(loader))):
            if self._first:
                self._inputs[number] = self._delegate.transform_input(batch)
            if self._last:
                self._batches[number], self._targets[number] = batch, self._delegate.transform_target(batch)
            self._advance(pipeline.train_step, *(number, 1) if self._first else ())
        self._advance(pipeline.drain)

    def visit(self, stage: int, skips: Skips, number: int, _: int, value: Any, *popped: Any) -> tuple[Any, ...]:
        with self._surroundings.around_layers():
            self._predict(number, forward=True)
            value = self._inputs.pop(number) if self._first else value
            value, *stashed = through(self._layers, skips, value, popped, self._device)
            if self._last:
                value = self._loss(number, value)
        sent = [tensor for item in (value, *stashed) if item is not None for tensor in tensors_of(item)]
        torch.autograd.graph.register_multi_grad_hook(
            sent, functools.partial(self._before_backward, number), mode="any"
        )
        return value, *stashed

    def update(self, interval: int) -> None:
        self._applied += interval
        if self._optimizer is not None:
            with self._surroundings.around_layers():
                self._optimizer.step()
                self._optimizer.zero_grad()
                self._delegate.check_and_save_weights(self._applied)

    def _advance(self, call: Callable[..., Any], *args: Any) -> None:
        with self._surroundings.around_pipeline():
            call(*args)
        for number in [number for number in self._losses if number < self._backwards]:
            self._delegate.log_loss(self._batches.pop(number), self._losses.pop(number), number + 1)

    def _layers(self, value: Any) -> Any:
        (module,) = self._pipe.partitions
        return torch.func.functional_call(module, {n: _Live.apply(p) for n, p in module.named_parameters()}, (value,))

    def _loss(self, number: int, output: Any) -> Tensor:
        target = mapped(lambda tensor: tensor.to(self._device), self._targets.pop(number))
        loss = self._criterion(self._delegate.transform_output_before_loss(output), target)
        self._losses[number] = loss.detach()
        loss.register_hook(torch.ones_like)  # for a sum of gradients, where the pipeline would take their mean
        return loss

    def _before_backward(self, number: int, _: object) -> None:
        self._backwards = number + 1
        self._predict(number, forward=False)

    def _predict(self, number: int, forward: bool) -> None:
        pipe = self._pipe
        if self._predicts and self._optimizer is not None:
            predict = self._optimizer.update_weight_using_future_predictions
            predict(pipe.group.rank(), len(pipe.balance), number, pipe.chunks, forward=forward)


class _Live(torch.autograd.Function):
    """A parameter's own memory, which autograd lets an optimizer change between a forward and its backward."""

    @staticmethod
    def forward(context: Any, parameter: nn.Parameter) -> Tensor:
        context.set_materialize_grads(False)
        return parameter.data

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Trigger(torch.optim.Optimizer):
    """The pipeline's optimizer, which only passes on that an update is due."""

    def __init__(self, update: Callable[[], None]) -> None:
        super().__init__([{"params": []}], {"lr": 0.0})
        self._update = update

    def step(self, closure: Any = None) -> Any:
        self._update()
