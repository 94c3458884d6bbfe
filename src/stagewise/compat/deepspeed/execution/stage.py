"""Present a `PipelineModule`'s stage as one layer of a `sw.Pipeline`.

DeepSpeed gives each process only its own layers and its own data, and does not require either to be picklable. So the
pipeline's batch consists only of the microbatches' indices, and the first and last stages read each microbatch just
before its forward.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.ambient import Autocast, Generators
from stagewise.compat.deepspeed.accelerator import local_device
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.data import map_tensors
from stagewise.compat.deepspeed.model.checkpointing import checkpoint
from stagewise.compat.deepspeed.model.dualpipev import DualPipeVModule, last_rank
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.resident import Resident

EXHAUSTED = "The data iterator has ended within a batch."


class LocalBatch:
    """This process's data and results for one batch, with the forward and the loss that use them."""

    def __init__(
        self, module: PipelineModule, config: Config, next_item: Callable[[], Any], count: int, compute_loss: bool
    ) -> None:
        """Prepare for `count` microbatches, of which `next_item` returns the next one's `(inputs, labels)`."""
        self.module = module
        self.next_item = next_item
        self.count = count
        self.has_first_stage = module.mpu().stage_id == 0
        self.has_last_stage = module.mpu().stage_id == last_rank(module)
        self.compute_loss = compute_loss
        self.device = local_device()
        self.dtype = config.dtype
        self.generators = Generators(self.device)
        self.autocast = Autocast()
        self.inputs: list[Any] = []
        """The inputs of each microbatch that has been read, on the first stage."""
        self.labels: list[Any] = []
        """The labels of each microbatch that has been read, on the last stage if it computes a loss."""
        self.failure: Exception | None = None
        """The error with which reading has failed, which the program is to get in place of the pipeline's."""
        self.results: list[Any] = []
        """In evaluation, each microbatch's loss or output."""
        self.last_output: Any = None
        """In evaluation, the last microbatch's output."""

    def read(self, up_to: int) -> None:
        """Read until there are `up_to` microbatches, if this process reads any. An error is kept in `failure`."""
        reads_data = self.has_first_stage or self.has_last_stage
        while reads_data and self.failure is None and len(self.inputs) < min(up_to, self.count):
            try:
                self._add(self.next_item())
            except Exception as error:
                self.failure = error

    @contextlib.contextmanager
    def as_in_the_program(self) -> Iterator[None]:
        """Use the program's autocast in place of that of `precision`, and in evaluation also its random numbers."""
        generators = contextlib.nullcontext() if torch.is_grad_enabled() else self.generators.resumed()
        with torch.autocast(self.device.type, enabled=False), self.autocast.resumed(), generators:
            yield

    def forward(self, value: Any, phase: int) -> Any:
        """Run a stage on the previous stage's output. On the first stage, `value` is the microbatch's index."""
        if phase == 0 and self.has_first_stage:
            self._read_for_forward(value + 1)
            value = map_tensors(self._prepare_input, self.inputs[value])
        elif phase == 0 and self.has_last_stage:
            self._read_for_forward(len(self.inputs) + 1)
        if isinstance(self.module, DualPipeVModule):
            self.module.activate_phase(phase)
        with self.as_in_the_program():
            return self.module(value)

    def loss(self, output: Any, microbatch: int) -> Tensor:
        """Return a microbatch's loss. In evaluation, keep the result and return zero, since it need be no scalar."""
        result = output
        if self.compute_loss and self.module.loss_fn is not None:
            labels = map_tensors(lambda tensor: tensor.to(self.device), self.labels[microbatch])
            with self.as_in_the_program():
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

    def _read_for_forward(self, up_to: int) -> None:
        """Read within the pipeline's call, and raise a failure there, so that no process is left waiting."""
        # A loader that shuffles with the global generator must do so alike on the first stage and the last.
        with torch.autocast(self.device.type, enabled=False), self.autocast.resumed(), self.generators.resumed():
            self.read(up_to)
        if isinstance(self.failure, StopIteration):
            raise EOFError(EXHAUSTED)  # The driver turns this back into StopIteration, in every process.
        if self.failure:
            raise self.failure

    def _add(self, item: Any) -> None:
        """Keep what this process needs of `(inputs, labels)`, as copies, since an iterator may reuse its tensors."""
        has_loss = self.has_last_stage and self.compute_loss and self.module.loss_fn is not None
        try:
            inputs = item[0] if self.has_first_stage else None
            labels = item[1] if has_loss else None
        except (TypeError, LookupError):
            raise sw.ConfigError(f"The data gave a {type(item).__name__}. Let it give (inputs, labels).") from None
        self.inputs.append(inputs)  # Their forward begins at once, and `_prepare_input` copies them.
        self.labels.append(map_tensors(Tensor.clone, labels))

    def _prepare_input(self, tensor: Tensor) -> Tensor:
        """Return a copy on the device and in the model's type. A layer may change its input in place."""
        if not tensor.is_floating_point():
            return tensor.to(self.device, copy=True)
        # Reentrant recomputation gives its layers gradients only if one of its inputs requires a gradient.
        module = self.module
        may_be_reentrant = module.activation_checkpoint_interval and module.activation_checkpoint_func is not checkpoint
        return tensor.detach().requires_grad_(bool(may_be_reentrant)).to(self.device, self.dtype, copy=True)


class StageLayer(Resident):
    """The layer that the pipeline runs for a stage. It holds the trained tensors, and calls the current batch."""

    batch: LocalBatch
    """The driver sets this while a batch runs."""

    def __init__(self, tensors: nn.Module, phase: int, tied: Mapping[Hashable, Tensor]) -> None:
        super().__init__(tensors)
        self._phase = phase
        self._tied = tied

    def ties(self) -> Mapping[Hashable, Tensor]:
        return self._tied

    def forward(self, value: Any) -> Any:
        return self.batch.forward(value, self._phase)

    def loss(self, output: Any, microbatch: int) -> Tensor:
        return self.batch.loss(output, microbatch)
