"""Present a `PipelineModule`'s stage as one layer of a `sw.Pipeline`.

DeepSpeed gives each process only its own layers and its own data, and does not require either to be picklable. So the
pipeline's batch consists only of the microbatches' indices, by which the first and last stages look up the data that
they have read. And when the pipeline pickles a stage for the other processes, they get its tensors without its code.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.ambient import Autocast, Drawing
from stagewise.compat.deepspeed.data import map_tensors
from stagewise.compat.deepspeed.model.module import PipelineModule, checkpoint
from stagewise.compat.outline import outline

EXHAUSTED = "The data iterator has ended within a batch."


@dataclass
class LocalBatch:
    """This process's data and results for one batch, with the forward and the loss that use them."""

    module: PipelineModule
    device: torch.device
    dtype: torch.dtype | None
    """The 16-bit type to which floating-point inputs are converted, if any."""
    compute_loss: bool = True
    autocast: Autocast = field(default_factory=Autocast)
    inputs: list[Any] = field(default_factory=list)
    """Each microbatch's inputs, on the first stage."""
    labels: list[Any] = field(default_factory=list)
    """Each microbatch's labels, on the last stage if it computes a loss."""
    failure: Exception | None = None
    """An error from preparing the batch. It is raised within the pipeline, so that no process is left waiting."""
    results: list[Any] = field(default_factory=list)
    """In evaluation, each microbatch's loss or output."""
    last_output: Any = None
    """In evaluation, the last microbatch's output."""

    def add(self, item: Any) -> None:
        """Keep what this stage needs of `(inputs, labels)`, as copies, since an iterator may reuse its tensors."""
        module = self.module
        has_loss = module.stage_id == module.num_stages - 1 and self.compute_loss and module.loss_fn is not None
        try:
            inputs = item[0] if module.stage_id == 0 else None
            labels = item[1] if has_loss else None
        except (TypeError, LookupError):
            raise sw.ConfigError(f"The data gave a {type(item).__name__}. Let it give (inputs, labels).") from None
        self.inputs.append(map_tensors(Tensor.clone, inputs))
        self.labels.append(map_tensors(Tensor.clone, labels))

    @contextlib.contextmanager
    def callers_autocast(self) -> Iterator[None]:
        """Use the program's autocast in place of that of the pipeline's `precision`, which DeepSpeed lacks."""
        with torch.autocast(self.device.type, enabled=False), self.autocast.resumed():
            yield

    def forward(self, value: Any) -> Any:
        """Run the stage on the previous stage's output. On the first stage, `value` is the microbatch's index."""
        if isinstance(self.failure, StopIteration):
            raise EOFError(EXHAUSTED)  # The driver turns this back into StopIteration, in every process.
        if self.failure:
            raise self.failure
        if self.module.stage_id == 0:
            value = map_tensors(self._prepare_input, self.inputs[value])
        return self.module(value)

    def loss(self, output: Any, microbatch: int) -> Tensor:
        """Return a microbatch's loss. In evaluation, keep the result and return zero, since it need be no scalar."""
        result = output
        if self.compute_loss and self.module.loss_fn is not None:
            labels = map_tensors(lambda tensor: tensor.to(self.device), self.labels[microbatch])
            result = self.module.loss_fn(output, labels)
        if not torch.is_grad_enabled():
            self.results.append(result)
            self.last_output = output
            return torch.zeros((), device=self.device)
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise sw.ConfigError(
                "The loss is not a tensor of one element. Give PipelineModule a loss_fn that gives one."
            )
        if additional_losses := self.module.get_additional_losses():
            for name, value in additional_losses.items():
                sw.log_metric(name, value)
        return result.reshape(()).float() if self.dtype else result.reshape(())

    def _prepare_input(self, tensor: Tensor) -> Tensor:
        """Return a copy on the device and in the model's type. A layer may change its input in place."""
        if not tensor.is_floating_point():
            return tensor.to(self.device, copy=True)
        # Reentrant recomputation gives its layers gradients only if one of its inputs requires a gradient.
        module = self.module
        may_be_reentrant = module.activation_checkpoint_interval and module.activation_checkpoint_func is not checkpoint
        return tensor.detach().requires_grad_(bool(may_be_reentrant)).to(self.device, self.dtype, copy=True)


class StageLayer(Drawing):
    """The layer that the pipeline runs for this stage. It holds the trained tensors, and calls the current batch."""

    batch: LocalBatch
    """The driver sets this while a batch runs."""

    def __init__(self, tensors: nn.Module) -> None:
        super().__init__()
        self.tensors = tensors

    def forward(self, value: Any) -> Any:
        self.vary_draws()
        with self.batch.callers_autocast():
            return self.batch.forward(value)

    def loss(self, output: Any, microbatch: int) -> Tensor:
        with self.batch.callers_autocast():
            return self.batch.loss(output, microbatch)

    def __reduce__(self) -> tuple[Any, ...]:
        return nn.ModuleDict, ({"tensors": outline(self.tensors)},)
