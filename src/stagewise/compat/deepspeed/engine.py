"""What `initialize` returns: DeepSpeed's pipeline engine, as programs see it."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import own_device
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.data import mapped
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.execution.driver import Driver
from stagewise.compat.deepspeed.execution.stage import Run
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.saving.layout import Folder, Location
from stagewise.compat.deepspeed.saving.load import find, load
from stagewise.compat.deepspeed.saving.save import save

_COUNTS = ("global_steps", "global_samples", "skipped_steps")


class PipelineEngine(nn.Module):
    def __init__(self, module: PipelineModule, config: Config, optimizer: Optimizer | None, scheduler: Any) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler, self.config = module, optimizer, scheduler, config.given
        self.grid = self.mpu = grid = module.mpu()
        self.device, self.local_rank, self.global_rank = own_device(), module.local_rank, grid.global_rank
        self.num_stages, self.stage_id = grid.stages.size, grid.stage_id
        self.world_size, self.dp_world_size, self.mp_world_size = grid.world_size, grid.replicas.size, grid.whole.size
        self.is_pipe_parallel, self.is_data_parallel = grid.stages.size > 1, grid.replicas.size > 1
        self.micro_batch_size, self.micro_batches = config.rows, config.microbatches
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader: Iterable[Any] | None = None
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self._settings, self._seconds = config, 0.0
        self._last: Any = None
        self._driver = Driver(module, optimizer or torch.optim.SGD([{"params": []}]), config, self.device)

    def __getattr__(self, name: str) -> Any:
        """Programs read their module's attributes from the engine."""
        if name == "module":
            return super().__getattr__(name)
        if hasattr(self.module, name):
            return getattr(self.module, name)
        raise AttributeError(f"engine.{name} is not covered by Stagewise's adapter. See stagewise.Pipeline.")

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """One update from `gradient_accumulation_steps()` microbatches. Every process gets their mean loss."""
        if not torch.is_grad_enabled():
            raise ConfigRuntimeError("train_batch needs gradients, but they are disabled. Use eval_batch.")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        self.module.train()
        start, run = time.perf_counter(), self._pull(self.data_iterator, self.micro_batches)
        if self.optimizer is None and any(parameter.requires_grad for parameter in self.module.parameters()):
            run.failure = ConfigAssertionError("There is no optimizer. Name one in the configuration, or pass one.")
        self._last = result = self._driver.train(run, self.micro_batches)
        if not result.skipped:
            self._advance_scheduler()
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.skipped_steps += result.skipped
        self.agg_train_loss = self._scalar(result.loss)
        self.agg_additional_losses = {name: self._scalar(value) for name, value in result.metrics.items()} or None
        self._report(time.perf_counter() - start)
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
        """The microbatches' losses or outputs, or their mean. Only a loss is sent to the stages before the last."""
        if reduce_output is not None and reduce_output.lower() != "avg":
            raise NotCoveredError(f'There is no reduce_output={reduce_output!r}. Give "avg" or None.')
        self.module.eval()
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        run = self._pull(data_iter, count, compute_loss)
        self._driver.evaluate(run, count)
        result = None if not self.is_last_stage() else self._mean(run.results) if reduce_output else run.results
        if compute_loss and bcast_loss:
            result = self._from_last_stage(result)
        return (result, run.output) if return_logits else result

    def save_checkpoint(
        self,
        save_dir: Location,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Every process calls it."""
        folder = Folder(save_dir, f"global_step{self.global_steps}" if tag is None else tag, self.grid)
        entries = {name: getattr(self, name) for name in _COUNTS}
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
        """Every process calls it, and gets its stage's file and client state. All of it is loaded, or nothing."""
        if custom_load_fn is not None:
            raise ConfigAssertionError("DeepSpeed's pipelines take no custom_load_fn. Leave it out.")
        if (folder := find(load_dir, tag, self.grid)) is None:
            return None, None
        scheduler = self.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
        optimizer_too = load_optimizer_states and not load_module_only and self.optimizer is not None
        path, entries = load(self._driver, folder, load_module_strict, optimizer_too, scheduler)
        if not load_module_only:
            self.global_steps, self.skipped_steps = entries.pop("global_steps"), entries.pop("skipped_steps")
            self.global_samples = entries.get("global_samples", self.global_steps * self.train_batch_size())
        return str(path), entries

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise sw.PipelineError("A pipeline runs whole batches only. Call train_batch or eval_batch.")

    backward = step = forward

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        if self._takes_data():
            self.training_dataloader, self.data_iterator = loader, iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        if self._takes_data():
            self.training_dataloader, self.data_iterator = None, iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        self.batch_fn = fn

    def set_train_batch_size(self, train_batch_size: int) -> None:
        count, rest = divmod(train_batch_size, rows := self.micro_batch_size * self.dp_world_size)
        if rest or count < 1:
            raise sw.ConfigError(f"{train_batch_size} rows are not whole microbatches. Give a multiple of {rows}.")
        self.micro_batches = count

    def reset_activation_shape(self) -> None:
        """Nothing is needed, since shapes may change with every microbatch."""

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
        """Of the groups that were given parameters, or of all in a stage that has none."""
        groups = self.optimizer.param_groups if self.optimizer else []
        given = itertools.chain(self._driver.weights.groups, itertools.repeat(True))  # groups may be added later
        return [group["lr"] for group in [*itertools.compress(groups, given)] or groups]

    def get_global_grad_norm(self) -> float | None:
        return self._last and self._last.grad_norm

    def was_step_applied(self) -> bool:
        return bool(self._last and not self._last.skipped)

    def _takes_data(self) -> bool:
        return self.is_first_stage() or self.is_last_stage()

    def _pull(self, iterator: Iterator[Any] | None, count: int, compute_loss: bool = True) -> Run:
        run = Run(self.module, self.device, self._settings.dtype, compute_loss)
        try:
            for _ in range(count if self._takes_data() else 0):
                if iterator is None and self.batch_fn is None:
                    raise sw.ConfigError("There is no data. Pass an iterator, or give initialize training_data.")
                item = None if iterator is None else next(iterator)
                run.keep(self.batch_fn(item) if self.batch_fn else item)
        except Exception as error:
            run.failure = error
        return run

    def _advance_scheduler(self) -> None:
        if self.lr_scheduler is not None:
            try:
                self.lr_scheduler.step()
            except TypeError:  # Megatron's schedulers count samples
                self.lr_scheduler.step(self.train_batch_size())

    def _scalar(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float32, device=self.device)

    def _mean(self, results: list[Any]) -> Any:
        if not isinstance(results[0], Tensor):
            return [self._mean(list(column)) for column in zip(*results, strict=True)]
        mean = (sum(results[1:], results[0]) / (len(results) * self.dp_world_size)).contiguous()
        if self.is_data_parallel:
            dist.all_reduce(mean, group=self.grid.replicas.group)
        return mean

    def _from_last_stage(self, result: Any) -> Any:
        box = [mapped(Tensor.cpu, result)]
        dist.broadcast_object_list(box, self.grid.stages.ranks[-1], self.grid.stages.group)
        shaped = Tensor.detach if self.is_last_stage() else torch.atleast_1d
        found = mapped(lambda tensor: shaped(tensor).to(self.device, torch.float32), box[0])
        return list(found) if isinstance(found, tuple) else found

    def _report(self, seconds: float) -> None:
        self._seconds += seconds
        if (every := self._settings.steps_per_print) and self.global_steps % every == 0:
            each, self._seconds = self._seconds / every, 0.0
            if self.global_rank == 0:
                speed = f"iter time (s): {each:.3f} samples/sec: {self.train_batch_size() / each:.3f}"
                print(f"steps: {self.global_steps} loss: {self._last.loss:.4f} {speed}", flush=True)
