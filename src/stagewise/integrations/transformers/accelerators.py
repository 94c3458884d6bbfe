"""The `Accelerator` as the trainer has it, and as its stand-ins in the workers have it."""

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState, is_initialized
from accelerate.utils import concatenate, recursively_apply
from torch import Tensor, nn

import stagewise as sw
from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations.job import Job


@contextlib.contextmanager
def as_replica(job: Job) -> Iterator[None]:
    """Within the context, accelerate and torch.distributed see one process for each replica."""
    state = PartialState()
    earlier = state.num_processes, state.process_index

    def show(count: int, index: int) -> None:
        for state in [PartialState(), *([AcceleratorState()] if is_initialized() else [])]:
            state.num_processes, state.process_index = count, index

    show(job.replicas, job.replica)
    try:
        with job.as_replica():
            yield
    finally:
        show(*earlier)


class CallersAccelerator(Accelerator):  # type: ignore[misc]
    """Leaves the trainer's models to their pipelines. The trainer's accelerator is given this class."""

    trainer: Any

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if model is self.trainer.model or model is getattr(self.trainer, "ref_model", None):
            private.transformers.note_prepared(self, model)
            return model
        return super().prepare_model(model, *args, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        trained = {id(parameter) for parameter in self.trainer.model.parameters() if parameter.requires_grad}
        if norm_type != 2 or not trained <= set(map(id, parameters)):
            raise ConfigError("A pipeline clips by the L2 norm of all gradients. Give all parameters, and norm_type=2.")
        return torch.tensor(self.trainer.pipeline_window.clip_by_norm(max_norm), device="cpu")

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.trainer.pipeline_window.skipped


class WorkersAccelerator:
    """What a step may ask of the accelerator. Its collectives join the replicas of the stage that runs the step."""

    parallelism_config = None
    context: sw.StepContext
    """The worker sets this."""

    def __init__(self, accelerator: Accelerator) -> None:
        for name in ("num_processes", "process_index", "distributed_type", "mixed_precision", "native_amp"):
            setattr(self, name, getattr(accelerator, name))
        self.sync_gradients, self.is_main_process = accelerator.sync_gradients, accelerator.is_main_process
        self.state = types.SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=None)
        gradient_state = accelerator.gradient_state
        self._real_rows = gradient_state.remainder if gradient_state.end_of_dataloader else 0
        """The number of rows that are not repeats, if the replicas' last batches have been filled up."""
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision_of(accelerator) or "")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Accelerator, name):
            raise ConfigError(f"accelerator.{name} cannot be used within a pipelined step. Use it in a callback.")
        raise AttributeError(name)

    @property
    def device(self) -> torch.device:
        return self.context.device

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def unwrap_model(self, model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        return model

    def gather(self, tensors: Any) -> Any:
        if str(self.distributed_type.value) == "NO":
            return tensors
        return concatenate(self.context.all_gather(recursively_apply(torch.atleast_1d, tensors)))

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        if use_gather_object or (isinstance(data, list) and not all(isinstance(item, Tensor) for item in data)):
            items = [item for part in self.context.all_gather(data) for item in part]
            return items[: self._real_rows] if self._real_rows > 0 else items
        gathered = self.gather(data)
        if self._real_rows <= 0:
            return gathered
        return recursively_apply(lambda tensor: tensor[: self._real_rows] if tensor.ndim else tensor, gathered)

    def reduce(self, tensors: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduce_one(tensor: Tensor) -> Tensor:
            parts = torch.stack(self.context.all_gather(tensor))
            return parts.sum(0) / len(parts) if reduction == "mean" else parts.sum(0)

        return recursively_apply(reduce_one, tensors)

    def pad_across_processes(self, tensors: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad(tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            shape[dim] = max(self.context.all_gather(shape[dim])) - shape[dim]
            padding = tensor.new_full(shape, pad_index)
            return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)

        return recursively_apply(lambda tensor: pad(tensor) if dim < tensor.ndim else tensor, tensors)


def precision_of(accelerator: Accelerator) -> str | None:
    """Return the pipeline's `precision` for the accelerator's mixed precision."""
    return accelerator.mixed_precision if accelerator.native_amp else None
