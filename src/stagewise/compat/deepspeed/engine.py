"""DeepSpeed's pipeline engine, which `initialize` returns."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import local_device
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.data import map_tensors
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.execution.driver import Driver, StepSummary
from stagewise.compat.deepspeed.execution.stage import LocalBatch
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.saving.layout import Folder, Location
from stagewise.compat.deepspeed.saving.load import find_folder, load
from stagewise.compat.deepspeed.saving.save import save

logger = logging.getLogger(__name__)

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class PipelineEngine(nn.Module):
    """Trains and evaluates a `PipelineModule`, one whole batch at a time.

    Each process has an engine, and all must make the same calls to run a batch, to save and to load. The public names
    are DeepSpeed's. The engine reads the data and keeps the counters, and leaves the running of batches to a `Driver`.
    """

    def __init__(self, module: PipelineModule, config: Config, optimizer: Optimizer | None, scheduler: Any) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = scheduler
        self.config = config.raw
        self.device = local_device()

        self.grid = self.mpu = grid = module.mpu()
        self.local_rank = module.local_rank
        self.global_rank = grid.global_rank
        self.stage_id = grid.stage_id
        self.num_stages = grid.pp.size
        self.world_size = grid.world_size
        self.dp_world_size = grid.dp.size
        self.mp_world_size = grid.mp.size
        self.is_pipe_parallel = grid.pp.size > 1
        self.is_data_parallel = grid.dp.size > 1

        self.micro_batch_size = config.micro_batch_size
        self.micro_batches = config.microbatches
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader: Iterable[Any] | None = None
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None

        self._settings = config
        self._seconds_since_report = 0.0
        self._last_step: StepSummary | None = None
        # An engine without an optimizer can still evaluate, so its driver gets one that updates nothing.
        self._driver = Driver(module, optimizer or torch.optim.SGD([{"params": []}]), config, self.device)

    def __getattr__(self, name: str) -> Any:
        """Look up other attributes on the module, since programs read those from the engine."""
        if name == "module":
            return super().__getattr__(name)
        if hasattr(self.module, name):
            return getattr(self.module, name)
        raise AttributeError(f"engine.{name} is not covered by Stagewise's adapter. See stagewise.Pipeline.")

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Make one update from `gradient_accumulation_steps()` microbatches.

        Args:
            data_iter: An iterator of `(inputs, labels)`, which only the first and last stages read. Later calls
                without one continue with the same iterator.

        Returns:
            The mean loss of all replicas' microbatches, in every process.

        Raises:
            StopIteration: The iterator ended within the batch. Every process raises it, and no weight has changed.
            sw.RankError: A layer or the loss failed in some process.
        """
        if not torch.is_grad_enabled():
            raise ConfigRuntimeError("train_batch needs gradients, but they are disabled. Use eval_batch.")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        self.module.train()
        start = time.perf_counter()
        batch = self._read_batch(self.data_iterator, self.micro_batches)
        if self.optimizer is None and any(parameter.requires_grad for parameter in self.module.parameters()):
            batch.failure = ConfigAssertionError("There is no optimizer. Name one in the configuration, or pass one.")
        self._last_step = step = self._driver.train(batch, self.micro_batches)
        if step.skipped:
            self.skipped_steps += 1
        else:
            self._advance_scheduler()
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.agg_train_loss = self._scalar(step.loss)
        self.agg_additional_losses = {name: self._scalar(value) for name, value in step.metrics.items()} or None
        self._report(step.loss, time.perf_counter() - start)
        return self.agg_train_loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Run one batch in eval mode, without gradients.

        Args:
            data_iter: An iterator of `(inputs, labels)`, which only the first and last stages read.
            return_logits: Whether to return the pair of the result and the last microbatch's output. Only the last
                stage has that output.
            compute_loss: Whether a microbatch's result is its loss. Otherwise it is the model's output.
            reduce_output: "avg" averages over microbatches and replicas, and None gives a list by microbatch.
            bcast_loss: Whether to send a loss to the other stages. Outputs are never sent.
            num_micro_batches: How many microbatches to run. The default is `gradient_accumulation_steps()`.

        Returns:
            The result on the last stage and wherever it is sent, and None elsewhere.
        """
        if reduce_output is not None and reduce_output.lower() != "avg":
            raise NotCoveredError(f'There is no reduce_output={reduce_output!r}. Give "avg" or None.')
        self.module.eval()
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        batch = self._read_batch(data_iter, count, compute_loss)
        self._driver.evaluate(batch, count)
        result = None
        if self.is_last_stage():
            result = self._mean(batch.results) if reduce_output else batch.results
        if compute_loss and bcast_loss:
            result = self._broadcast_from_last_stage(result)
        return (result, batch.last_output) if return_logits else result

    def save_checkpoint(
        self,
        save_dir: Location,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write a checkpoint to `save_dir/tag`, and return True. Every process must call this, with the same tag.

        Args:
            save_dir: A folder that all processes see.
            tag: The checkpoint's name. The default is `global_step<N>`.
            client_state: Further entries for this stage's file, which `load_checkpoint` returns.
            save_latest: Whether to write the tag to the file `save_dir/latest`.
            exclude_frozen_parameters: Whether to leave out the parameters that need no gradient.
        """
        folder = Folder(save_dir, f"global_step{self.global_steps}" if tag is None else tag, self.grid)
        entries = {name: getattr(self, name) for name in _COUNTERS}
        entries["lr_scheduler"] = None if self.lr_scheduler is None else self.lr_scheduler.state_dict()
        save(self._driver, folder, {**entries, **(client_state or {})}, save_latest, exclude_frozen_parameters)
        return True

    def load_checkpoint(
        self,
        load_dir: Location,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Load a checkpoint that DeepSpeed or the adapter wrote. Every process must call this.

        If the load fails in any process, all raise, and nothing has changed.

        Args:
            load_dir: The folder that was saved to.
            tag: The checkpoint's name. The default is the tag in the file `load_dir/latest`.
            load_module_strict: Whether each layer's keys must match its file's.
            load_optimizer_states: Whether to load the optimizer's state, with the master weights and the loss scale.
            load_lr_scheduler_states: Whether to load the scheduler's state.
            load_module_only: Whether to load only the model, and no optimizer, scheduler or counters.
            custom_load_fn: This is refused, as in DeepSpeed's pipelines.

        Returns:
            The path of this stage's file and the client state in it. Without a tag and a file `latest`, the call
            warns and returns `(None, None)`.
        """
        if custom_load_fn is not None:
            raise ConfigAssertionError("DeepSpeed's pipelines take no custom_load_fn. Leave it out.")
        folder = find_folder(load_dir, tag, self.grid)
        if folder is None:
            return None, None
        scheduler = self.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
        with_optimizer = load_optimizer_states and not load_module_only and self.optimizer is not None
        path, entries = load(self._driver, folder, load_module_strict, with_optimizer, scheduler)
        if not load_module_only:
            self.global_steps = entries.pop("global_steps")
            self.skipped_steps = entries.pop("skipped_steps")
            self.global_samples = entries.get("global_samples", self.global_steps * self.train_batch_size())
        return str(path), entries

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise sw.PipelineError("A pipeline runs whole batches only. Call train_batch or eval_batch.")

    backward = step = forward

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        if self._reads_data():
            self.data_iterator = iter(loader)
            self.training_dataloader = loader

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        if self._reads_data():
            self.data_iterator = iterator
            self.training_dataloader = None

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Have `fn` turn each item of the data into `(inputs, labels)`. Without an iterator, `fn` gets None."""
        self.batch_fn = fn

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of microbatches, so that all replicas' rows add up to `train_batch_size`."""
        rows = self.micro_batch_size * self.dp_world_size
        count, rest = divmod(train_batch_size, rows)
        if rest or count < 1:
            raise sw.ConfigError(f"{train_batch_size} rows are not whole microbatches. Give a multiple of {rows}.")
        self.micro_batches = count

    def reset_activation_shape(self) -> None:
        """Do nothing, since shapes may change with every microbatch."""

    def is_first_stage(self) -> bool:
        return self.grid.is_first_stage

    def is_last_stage(self) -> bool:
        return self.grid.is_last_stage

    def train_batch_size(self) -> int:
        return self.micro_batch_size * self.micro_batches * self.dp_world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self.micro_batches

    def gradient_clipping(self) -> float:
        return self._settings.clip_norm

    def steps_per_print(self) -> int | None:
        return self._settings.steps_per_print or None

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_stage

    def fp16_enabled(self) -> bool:
        return self._settings.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._settings.dtype == torch.bfloat16

    def get_lr(self) -> list[float]:
        """Return the learning rate of each group that was given parameters, or of every group if none was."""
        groups = self.optimizer.param_groups if self.optimizer else []
        # A group that the program has added since `initialize` has no names, and counts as having parameters.
        has_parameters = itertools.chain(self._driver.weights.group_names, itertools.repeat(True))
        filled_groups = list(itertools.compress(groups, has_parameters))
        return [group["lr"] for group in filled_groups or groups]

    def get_global_grad_norm(self) -> float | None:
        """Return the whole model's gradient norm in the last step, before clipping."""
        return None if self._last_step is None else self._last_step.grad_norm

    def was_step_applied(self) -> bool:
        """Return whether the last `train_batch` updated the weights, which it does not after an overflow."""
        return self._last_step is not None and not self._last_step.skipped

    def _reads_data(self) -> bool:
        return self.is_first_stage() or self.is_last_stage()

    def _read_batch(self, iterator: Iterator[Any] | None, count: int, compute_loss: bool = True) -> LocalBatch:
        """Read `count` microbatches, on the first and last stages. An error is kept in the result's `failure`."""
        batch = LocalBatch(self.module, self.device, self._settings.dtype, compute_loss)
        if not self._reads_data():
            return batch
        try:
            for _ in range(count):
                if iterator is None and self.batch_fn is None:
                    raise sw.ConfigError("There is no data. Pass an iterator, or give initialize training_data.")
                item = None if iterator is None else next(iterator)
                batch.add(self.batch_fn(item) if self.batch_fn else item)
        except Exception as error:
            batch.failure = error
        return batch

    def _advance_scheduler(self) -> None:
        if self.lr_scheduler is None:
            return
        try:
            self.lr_scheduler.step()
        except TypeError as error:  # Megatron's schedulers take the number of samples.
            logger.debug("Passing the batch size to the scheduler, whose step() without it raised: %s", error)
            self.lr_scheduler.step(self.train_batch_size())

    def _scalar(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float32, device=self.device)

    def _mean(self, results: list[Any]) -> Any:
        """Average over microbatches and replicas. Results that are tuples give a list of means."""
        if not isinstance(results[0], Tensor):
            return [self._mean(list(column)) for column in zip(*results, strict=True)]
        mean = (sum(results[1:], results[0]) / (len(results) * self.dp_world_size)).contiguous()
        if self.is_data_parallel:
            dist.all_reduce(mean, group=self.grid.dp.process_group)
        return mean

    def _broadcast_from_last_stage(self, result: Any) -> Any:
        """Return the last stage's `result` in fp32. As in DeepSpeed, a scalar has the shape [1] on other stages."""
        message = [map_tensors(Tensor.cpu, result)]
        dist.broadcast_object_list(message, self.grid.pp.global_ranks[-1], self.grid.pp.process_group)
        prepare = Tensor.detach if self.is_last_stage() else torch.atleast_1d
        received = map_tensors(lambda tensor: prepare(tensor).to(self.device, torch.float32), message[0])
        return list(received) if isinstance(received, tuple) else received

    def _report(self, loss: float, seconds: float) -> None:
        """Print DeepSpeed's progress line on rank 0, every `steps_per_print` steps."""
        self._seconds_since_report += seconds
        interval = self._settings.steps_per_print
        if not interval or self.global_steps % interval:
            return
        step_time = self._seconds_since_report / interval
        self._seconds_since_report = 0.0
        if self.global_rank == 0:
            speed = f"iter time (s): {step_time:.3f} samples/sec: {self.train_batch_size() / step_time:.3f}"
            print(f"steps: {self.global_steps} loss: {loss:.4f} {speed}", flush=True)
