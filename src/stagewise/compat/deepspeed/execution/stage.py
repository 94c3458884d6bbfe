"""A PipelineModule's stage as one layer of a `sw.Pipeline`.

DeepSpeed gives each process only its own layers and its own data, and neither need be fit to copy or to send. So the
pipeline's batch is just the microbatches' numbers, by which the first and last stages look up what they have pulled.
And when the processes show each other their stages, each sends an outline of its tensors, with none of its code.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.ambient import Autocast, Drawing
from stagewise.compat.deepspeed.data import mapped
from stagewise.compat.deepspeed.model.module import PipelineModule, checkpoint
from stagewise.compat.outline import outline

EXHAUSTED = "The data iterator has ended within a batch."


@dataclass
class Run:
    """This process's side of one batch."""

    module: PipelineModule
    device: torch.device
    dtype: torch.dtype | None
    compute_loss: bool = True
    autocast: Autocast = field(default_factory=Autocast)
    items: list[Any] = field(default_factory=list)
    """Each microbatch's `(inputs, labels)`, in the first and the last stage."""
    failure: Exception | None = None
    """From pulling those. Raised within the pipeline, it stops all processes and leaves none waiting."""
    results: list[Any] = field(default_factory=list)
    """In evaluation, each microbatch's loss or output."""
    output: Any = None
    """In evaluation, the last microbatch's."""

    def keep(self, item: Any) -> None:
        """Copy what this stage will read, since an iterator may fill the same tensors again."""
        module = self.module
        has_loss = module.stage_id == module.num_stages - 1 and self.compute_loss and module.loss_fn is not None
        try:
            own = item[0] if module.stage_id == 0 else None, item[1] if has_loss else None
        except (TypeError, LookupError):
            raise sw.ConfigError(f"The data gave a {type(item).__name__}. Let it give (inputs, labels).") from None
        self.items.append([mapped(Tensor.clone, part) for part in own])

    def forward(self, value: Any) -> Any:
        if self.failure:
            raise EOFError(EXHAUSTED) if isinstance(self.failure, StopIteration) else self.failure
        return self.module(mapped(self._input, self.items[value][0]) if self.module.stage_id == 0 else value)

    def loss(self, output: Any, microbatch: int) -> Tensor:
        loss_fn, result = self.module.loss_fn, output
        if self.compute_loss and loss_fn is not None:
            result = loss_fn(output, mapped(lambda labels: labels.to(self.device), self.items[microbatch][1]))
        if not torch.is_grad_enabled():
            self.results.append(result)
            self.output = output
            return torch.zeros((), device=self.device)
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise sw.ConfigError(
                "The loss is not a tensor of one element. Give PipelineModule a loss_fn that gives one."
            )
        for name, value in (self.module.get_additional_losses() or {}).items():
            sw.log_metric(name, value)
        return result.reshape(()).float() if self.dtype else result.reshape(())

    def _input(self, tensor: Tensor) -> Tensor:
        """A copy, since a layer may change its input in place."""
        if not tensor.is_floating_point():
            return tensor.to(self.device, copy=True)
        module = self.module
        may_be_reentrant = module.activation_checkpoint_interval and module.activation_checkpoint_func is not checkpoint
        return tensor.detach().requires_grad_(bool(may_be_reentrant)).to(self.device, self.dtype, copy=True)


class Stage(Drawing):
    run: Run
    """Of the batch that is under way."""

    def __init__(self, tensors: nn.Module) -> None:
        super().__init__()
        self.tensors = tensors

    def forward(self, value: Any) -> Any:
        self.vary_draws()
        with self.run.autocast.resumed():
            return self.run.forward(value)

    def loss(self, output: Any, microbatch: int) -> Tensor:
        with self.run.autocast.resumed():
            return self.run.loss(output, microbatch)

    def __reduce__(self) -> tuple[Any, ...]:
        return nn.ModuleDict, ({"tensors": outline(self.tensors)},)
