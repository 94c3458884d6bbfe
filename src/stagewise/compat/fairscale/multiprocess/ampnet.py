"""`AMPnetPipe`, which trains an epoch on Stagewise's "ampnet" schedule, with the program's optimizer and hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.fairscale.chunks import checked_count, tensors_of
from stagewise.compat.fairscale.multiprocess.calls import CallerContext
from stagewise.compat.fairscale.multiprocess.driver import Stage
from stagewise.compat.fairscale.multiprocess.pipes import AsyncPipe, check_unchanged, device_of
from stagewise.compat.nested import map_tensors
from stagewise.compat.nodes import Node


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
        (stage,) = self.pipeline.stages.values()
        ranks = len(self.pipeline.processes)
        epoch = _Epoch(self, stage, criterion, optimizer, transform_logger_object, weight_prediction, ranks)
        # This optimizer has no parameters. The pipeline steps it whenever an update is due.
        trigger = torch.optim.SGD([{"params": []}])
        trigger.register_step_post_hook(lambda *_: epoch.update(interval))
        with self.pipeline.start(
            device=epoch.device, microbatches=1, schedule="ampnet", update_every=interval, optimizer=lambda _: trigger
        ) as pipeline:
            try:
                epoch.run(pipeline, lm_dataloader)
            finally:
                if hasattr(optimizer, "restore_weights"):
                    optimizer.restore_weights()


@dataclass
class _Epoch:
    """The state of one `interleave` call on one stage.

    The pipeline's batch is only a microbatch's index. Its input, target and loss stay here. One of each is enough,
    because a `train_step` runs all of its microbatch's forwards, and also the last stage's backward.
    """

    pipe: AMPnetPipe
    stage: Stage
    criterion: Any
    optimizer: Any
    hooks: Any
    predicts: bool
    ranks: int
    gradients_applied: int = 0

    def __post_init__(self) -> None:
        self.device = device_of(self.pipe, ())
        self._rank = self.pipe.group.rank()
        self._caller = CallerContext(grad_enabled=True)

    def run(self, pipeline: sw.Pipeline, loader: Any) -> None:
        """Feed every item of `loader` to the pipeline, and drain it. A middle stage uses only the loader's length."""
        is_first, is_last = self._rank == 0, self.pipe.final_stage
        for microbatch, batch in enumerate(loader if is_first or is_last else range(len(loader))):
            args: tuple[int, ...] = ()
            if is_first:
                self._input = self.hooks.transform_input(batch)
                args = microbatch, 1  # The graph's inputs are the index and the number of microbatches in this step.
            if is_last:
                self._target = self.hooks.transform_target(batch)
            with self._caller.around_pipeline(self._visit):
                pipeline.train_step(*args)
            if is_last:
                self.hooks.log_loss(batch, self._loss, microbatch + 1)
        with self._caller.around_pipeline(self._visit):
            pipeline.drain()

    def _visit(self, node: Node, microbatch: int, count: int, value: Any, *popped: Any) -> tuple[Any, ...]:
        """Run this stage's forward, and on the last stage the loss. `Driver` describes the arguments."""
        with self._caller.around_layers():
            self._predict(microbatch, forward=True)
            if self._rank == 0:
                value = self._input
            value, *stashed = self.stage._replace(layers=self._call_layers).run(value, popped, self.device)
            if self.pipe.final_stage:
                target = map_tensors(lambda tensor: tensor.to(self.device), self._target)
                value = self.criterion(self.hooks.transform_output_before_loss(value), target)
                self._loss = value.detach()
                # The pipeline would scale the backward to average the gradients of an update, but FairScale sums them.
                value.register_hook(torch.ones_like)
        sent = [tensor for item in (value, *stashed) if item is not None for tensor in tensors_of(item)]
        torch.autograd.graph.register_multi_grad_hook(sent, lambda _: self._predict(microbatch, False), mode="any")
        return value, *stashed

    def update(self, interval: int) -> None:
        """Step the program's optimizer. The pipeline calls this after every `interval` backwards."""
        self.gradients_applied += interval
        if self.optimizer is not None:
            with self._caller.around_layers():
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.hooks.check_and_save_weights(self.gradients_applied)

    def _call_layers(self, value: Any) -> Any:
        weights = {name: _LiveWeight.apply(parameter) for name, parameter in self.stage.layers.named_parameters()}
        return torch.func.functional_call(self.stage.layers, weights, (value,))

    def _predict(self, microbatch: int, forward: bool) -> None:
        if self.predicts and self.optimizer is not None:
            predict = self.optimizer.update_weight_using_future_predictions
            predict(self._rank, self.ranks, microbatch, self.pipe.chunks, forward=forward)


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
