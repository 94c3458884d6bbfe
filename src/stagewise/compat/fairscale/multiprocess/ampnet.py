"""`AMPnetPipe`, which trains an epoch on Stagewise's "ampnet" schedule, with the program's optimizer and hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.fairscale.chunks import checked_count, tensors_of
from stagewise.compat.fairscale.multiprocess.calls import CallerContext
from stagewise.compat.fairscale.multiprocess.nodes import Skips, run_layers
from stagewise.compat.fairscale.multiprocess.pipes import AsyncPipe, check_unchanged, device_of
from stagewise.compat.nested import map_tensors


class AMPnetPipe(AsyncPipe):
    """An `AsyncPipe` that can also train asynchronously: each stage updates while microbatches are still in flight."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def interleave(
        self,
        lm_dataloader: Any,
        criterion: Callable[[Any, Any], Tensor],
        optimizer: Any,
        transform_logger_object: Any,
        min_update_interval: int = 1,
        weight_prediction: bool = False,
    ) -> None:
        """Train for one epoch, with each item of `lm_dataloader` as one microbatch.

        Each stage steps its `optimizer` on the sum of `min_update_interval` microbatches' gradients. With
        `weight_prediction` it steps after every `chunks` microbatches instead, and the optimizer predicts the weights
        before each forward and backward. `transform_logger_object` has the program's hooks: `transform_input`,
        `transform_target`, `transform_output_before_loss`, `log_loss` and `check_and_save_weights`.
        """
        interval = self.chunks if weight_prediction else checked_count(min_update_interval, "min_update_interval")
        check_unchanged(self)
        if self.pipeline is None:
            return
        if self.pipeline.shares_weights:
            raise sw.ConfigError(
                "interleave cannot train reused layers or tied stages. Call the pipe, as an AsyncPipe."
            )
        device = device_of(self, ())
        epoch = _Epoch(self, device, criterion, optimizer, transform_logger_object, weight_prediction)
        update = functools.partial(epoch.update, interval)
        with self.pipeline.start(
            epoch.visit,
            device,
            microbatches=1,
            schedule="ampnet",
            update_every=interval,
            optimizer=lambda _: _CallbackOptimizer(update),
        ) as pipeline:
            try:
                epoch.run(pipeline, lm_dataloader)
            finally:
                if hasattr(optimizer, "restore_weights"):
                    optimizer.restore_weights()


class _Epoch:
    """The state of one `interleave` call on one stage.

    The pipeline's batch is only a microbatch's index. Inputs, targets and losses wait here under that index.
    """

    def __init__(
        self, pipe: AMPnetPipe, device: torch.device, criterion: Any, optimizer: Any, hooks: Any, predicts: bool
    ) -> None:
        self._pipe = pipe
        self._device = device
        self._criterion = criterion
        self._optimizer = optimizer
        self._hooks = hooks
        self._predicts = predicts
        self._is_first = pipe.group.rank() == 0
        self._is_last = pipe.final_stage
        self._caller = CallerContext(grad_enabled=True)
        self._inputs: dict[int, Any] = {}
        self._targets: dict[int, Any] = {}
        self._batches: dict[int, Any] = {}
        self._losses: dict[int, Tensor] = {}
        self._backwards_begun = 0
        self._gradients_applied = 0

    def run(self, pipeline: sw.Pipeline, loader: Any) -> None:
        """Feed every item of `loader` to the pipeline, and drain it. A middle stage uses only the loader's length."""
        batches = loader if self._is_first or self._is_last else range(len(loader))
        for microbatch, batch in enumerate(batches):
            args: tuple[int, ...] = ()
            if self._is_first:
                self._inputs[microbatch] = self._hooks.transform_input(batch)
                args = microbatch, 1  # The graph's inputs are the index and the number of microbatches in this step.
            if self._is_last:
                self._batches[microbatch] = batch
                self._targets[microbatch] = self._hooks.transform_target(batch)
            self._advance(pipeline.train_step, *args)
        self._advance(pipeline.drain)

    def visit(self, stage: int, skips: Skips, microbatch: int, count: int, value: Any, *popped: Any) -> tuple[Any, ...]:
        """Run this stage's forward, and on the last stage the loss. `graph_of` describes the arguments."""
        with self._caller.around_layers():
            self._predict(microbatch, forward=True)
            if self._is_first:
                value = self._inputs.pop(microbatch)
            value, *stashed = run_layers(self._call_partition, skips, value, popped, self._device)
            if self._is_last:
                value = self._loss(microbatch, value)
        sent = [tensor for item in (value, *stashed) if item is not None for tensor in tensors_of(item)]
        torch.autograd.graph.register_multi_grad_hook(
            sent, functools.partial(self._before_backward, microbatch), mode="any"
        )
        return value, *stashed

    def update(self, interval: int) -> None:
        """Step the program's optimizer. The pipeline calls this after every `interval` backwards."""
        self._gradients_applied += interval
        if self._optimizer is not None:
            with self._caller.around_layers():
                self._optimizer.step()
                self._optimizer.zero_grad()
                self._hooks.check_and_save_weights(self._gradients_applied)

    def _advance(self, method: Callable[..., Any], *args: Any) -> None:
        """Call a method of the pipeline, and then log the loss of each microbatch whose backward has run."""
        with self._caller.around_pipeline():
            method(*args)
        finished = [microbatch for microbatch in self._losses if microbatch < self._backwards_begun]
        for microbatch in finished:
            self._hooks.log_loss(self._batches.pop(microbatch), self._losses.pop(microbatch), microbatch + 1)

    def _call_partition(self, value: Any) -> Any:
        (module,) = self._pipe.partitions
        weights = {name: _LiveWeight.apply(parameter) for name, parameter in module.named_parameters()}
        return torch.func.functional_call(module, weights, (value,))

    def _loss(self, microbatch: int, output: Any) -> Tensor:
        target = map_tensors(lambda tensor: tensor.to(self._device), self._targets.pop(microbatch))
        loss = self._criterion(self._hooks.transform_output_before_loss(output), target)
        self._losses[microbatch] = loss.detach()
        # The pipeline would scale the backward to average the gradients of an update, but FairScale sums them.
        loss.register_hook(torch.ones_like)
        return loss

    def _before_backward(self, microbatch: int, _: object) -> None:
        self._backwards_begun = microbatch + 1
        self._predict(microbatch, forward=False)

    def _predict(self, microbatch: int, forward: bool) -> None:
        pipe = self._pipe
        if self._predicts and self._optimizer is not None and pipe.pipeline is not None:
            predict = self._optimizer.update_weight_using_future_predictions
            predict(pipe.group.rank(), len(pipe.pipeline.processes), microbatch, pipe.chunks, forward=forward)


class _LiveWeight(torch.autograd.Function):
    """Returns a tensor that shares a parameter's memory but not its version counter.

    Any optimizer may then change the parameter between a forward and its backward, which sees the newest values.
    """

    @staticmethod
    def forward(context: Any, parameter: nn.Parameter) -> Tensor:
        context.set_materialize_grads(False)
        return parameter.data

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _CallbackOptimizer(torch.optim.Optimizer):
    """An optimizer without parameters, through which the pipeline calls `update` whenever an update is due."""

    def __init__(self, update: Callable[[], None]) -> None:
        super().__init__([{"params": []}], {"lr": 0.0})
        self._update = update

    def step(self, closure: Any = None) -> Any:
        self._update()
