"""DeepSpeed's pipeline engine, which `initialize` returns."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import get_local_rank, local_device
from stagewise.compat.deepspeed.config.settings import Config, configure
from stagewise.compat.deepspeed.data import RepeatingLoader, replica_loader
from stagewise.compat.deepspeed.distributed.grid import GRID_GUARD
from stagewise.compat.deepspeed.distributed.job import in_any_process, run_on_all
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError, NotCoveredError
from stagewise.compat.deepspeed.execution.driver import Driver
from stagewise.compat.deepspeed.execution.stage import LocalBatch
from stagewise.compat.deepspeed.execution.wrapper import check_optimizer, publish
from stagewise.compat.deepspeed.guards import ENGINE_FIXED, ENGINE_UNUSED
from stagewise.compat.deepspeed.logs import Progress
from stagewise.compat.deepspeed.model.checkpointing import checkpoint
from stagewise.compat.deepspeed.model.dualpipev import last_rank
from stagewise.compat.deepspeed.model.module import MODULE_GUARD, PipelineModule
from stagewise.compat.deepspeed.optim.factories import make_optimizer, make_scheduler
from stagewise.compat.deepspeed.saving.layout import Folder, Location
from stagewise.compat.deepspeed.saving.load import find_folder, load
from stagewise.compat.deepspeed.saving.save import save
from stagewise.compat.overrides import Guard

logger = logging.getLogger(__name__)

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class PipelineEngine(nn.Module):
    """Trains and evaluates a `PipelineModule`, one whole batch at a time.

    Each process has an engine, and all must make the same calls to run a batch, to save and to load. The public names
    are DeepSpeed's, and so are those with one underscore. The engine supplies the data and keeps the counters, and
    leaves the running of batches to a `Driver`.

    The arguments are those of `initialize`. `config_class` is a configuration that has been read already, and `mpu`
    may only be the model's own grid. The others change nothing.
    """

    def __init__(
        self,
        has_bool_tensors: bool = False,
        args: Any = None,
        model: Any = None,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
        dist_init_required: bool | None = None,
        collate_fn: Any = None,
        config: Any = None,
        config_class: Config | None = None,
    ) -> None:
        super().__init__()
        _check_model(model, mpu)
        source = getattr(args, "deepspeed_config", None) if config is None else config
        if source is None and config_class is None:
            raise ConfigAssertionError("There is no configuration. Pass config=, or args with --deepspeed_config.")
        if hasattr(args, "local_rank"):
            args.local_rank = get_local_rank()
        self.module: PipelineModule = model
        self.device = local_device()
        self.client_optimizer = optimizer
        self.client_lr_scheduler = lr_scheduler
        self.optimizer: Optimizer | None = None
        self.basic_optimizer: Optimizer | None = None
        self.lr_scheduler: Any = None

        self.grid = self.mpu = grid = self.module.mpu()
        self.local_rank = get_local_rank()
        self.global_rank = grid.global_rank
        self.stage_id = grid.stage_id
        self.num_stages = grid.pp.size
        self.world_size = grid.world_size
        self.dp_world_size = grid.dp.size
        self.mp_world_size = grid.mp.size
        self.is_pipe_parallel = grid.pp.size > 1
        self.is_data_parallel = grid.dp.size > 1

        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader: Iterable[Any] | None = None
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self.agg_additional_losses: dict[str, Tensor] | None = None
        self.is_compiled = False
        self.__progress = Progress()
        self.__last_step: Any = None

        def set_up() -> Config:
            self.__settings = settings = config_class or configure(source, grid.dp.size)
            self.config = settings.raw
            self.micro_batch_size = settings.micro_batch_size
            self.micro_batches = settings.microbatches
            _GUARD.fix(self)
            MODULE_GUARD.fix(model)
            model.to(self.device)
            if optimizer is not None or settings.optimizer.values:
                parameters = model.parameters() if model_parameters is None else model_parameters
                self._configure_optimizer(optimizer, list(parameters))
                self._configure_lr_scheduler()
            return settings

        settings = run_on_all(set_up)
        if settings.checkpoint_interval:
            model.activation_checkpoint_interval = settings.checkpoint_interval
        if not settings.reentrant:
            model.activation_checkpoint_func = checkpoint
        self.__driver: Driver = Driver(model, self.optimizer, settings, torch.initial_seed())
        if training_data is not None:
            self.training_dataloader = replica_loader(training_data, settings, grid.dp, collate_fn, self.device)
            if self.__reads_data():
                self.set_dataloader(RepeatingLoader(self.training_dataloader))

    def __getattr__(self, name: str) -> Any:
        """Look up other attributes on the module, since programs read those from the engine."""
        if name == "module":
            return super().__getattr__(name)
        if hasattr(self.module, name):
            return getattr(self.module, name)
        remedy = _GUARD.unused.get(name, "See stagewise.Pipeline.")
        raise AttributeError(f"engine.{name} is not covered by Stagewise's adapter. {remedy}")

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
        start = time.perf_counter()
        driver = self.__checked_driver(training=True)
        self.module.train()
        batch = LocalBatch(self.module, self.__settings, self._next_batch, self.micro_batches, compute_loss=True)
        self.__last_step = step = driver.train(batch)
        if step.skipped:
            self.skipped_steps += 1
        else:
            self.__advance_scheduler()
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.agg_train_loss = self.__scalar(step.loss)
        self.agg_additional_losses = {name: self.__scalar(value) for name, value in step.metrics.items()} or None
        seconds = time.perf_counter() - start
        self.__progress.report(self.global_steps, self.steps_per_print(), step.loss, self.train_batch_size(), seconds)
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
        driver = self.__checked_driver()
        self.module.eval()
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        batch = LocalBatch(self.module, self.__settings, self._next_batch, count, compute_loss)
        training_data = self.data_iterator, self.training_dataloader
        self.set_dataiterator(data_iter)
        try:
            result = driver.evaluate(batch, average=reduce_output is not None, broadcast=compute_loss and bcast_loss)
        finally:
            self.data_iterator, self.training_dataloader = training_data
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
        entries.update(client_state or {})
        save(self.__checked_driver(), folder, entries, save_latest, exclude_frozen_parameters)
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
        path, entries = load(self.__checked_driver(), folder, load_module_strict, with_optimizer, scheduler)
        if not load_module_only:
            self.global_steps = entries.pop("global_steps")
            self.skipped_steps = entries.pop("skipped_steps")
            self.global_samples = entries.get("global_samples", self.global_steps * self.train_batch_size())
        return str(path), entries

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        schedule: None = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile this process's layers, with `compile_kwargs` for `torch.compile`. A second call changes nothing."""
        if schedule is not None or compiled_autograd_enabled:
            raise NotCoveredError("engine.compile has no schedule and no compiled autograd. Leave those arguments out.")
        if not self.is_compiled:
            self.module.compile(**{**(compile_kwargs or {}), "backend": backend})
            self.is_compiled = True

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise sw.PipelineError("A pipeline runs whole batches only. Call train_batch or eval_batch.")

    backward = step = forward

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        if self.__reads_data():
            self.data_iterator = iter(loader)
            self.training_dataloader = loader

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        if self.__reads_data():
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

    def set_has_attention_mask(self, value: bool) -> None:
        """Do nothing, since boolean tensors may always pass between stages."""

    def is_gradient_accumulation_boundary(self) -> bool:
        """Return False, as DeepSpeed does between batches and within forward and backward."""
        return False

    def wall_clock_breakdown(self) -> bool:
        return False

    def is_first_stage(self) -> bool:
        return self.grid.is_first_stage

    def is_last_stage(self) -> bool:
        return self.stage_id == last_rank(self.module)

    def train_batch_size(self) -> int:
        return self.micro_batch_size * self.micro_batches * self.dp_world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self.micro_batches

    def gradient_clipping(self) -> float:
        return self.__settings.clip_norm

    def steps_per_print(self) -> int | None:
        return self.__settings.steps_per_print or None

    def zero_optimization_stage(self) -> int:
        return self.__settings.zero_stage

    def fp16_enabled(self) -> bool:
        return self.__settings.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self.__settings.dtype == torch.bfloat16

    def get_lr(self) -> list[float]:
        """Return the learning rate of each group that was given parameters, or of every group if none was."""
        groups = self.optimizer.param_groups if self.optimizer else []
        # A group that the program has added since `initialize` has no names, and counts as having parameters.
        is_current = self.optimizer is self.__driver.optimizer
        members = self.__driver.weights.group_names if is_current else [group["params"] for group in groups]
        has_parameters = itertools.chain(members, itertools.repeat(True))
        filled_groups = list(itertools.compress(groups, has_parameters))
        return [group["lr"] for group in filled_groups or groups]

    def get_global_grad_norm(self) -> float | None:
        """Return the whole model's gradient norm in the last step, before clipping."""
        return None if self.__last_step is None else self.__last_step.grad_norm

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """Return the last batch's means of the values that the module's method of this name has returned."""
        return self.agg_additional_losses

    def was_step_applied(self) -> bool:
        """Return whether the last `train_batch` updated the weights, which it does not after an overflow."""
        return self.__last_step is not None and not self.__last_step.skipped

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        """Make the optimizer as `initialize` does. It takes the place of an earlier one from the next call on."""
        settings = self.__settings
        self.optimizer = self.basic_optimizer = make_optimizer(
            client_optimizer, settings, self.module, model_parameters
        )
        if self.optimizer is not None:
            publish(self.optimizer, settings, settings.loss_scale.initial if settings.loss_scale else 1.0)

    def _configure_lr_scheduler(self) -> None:
        self.lr_scheduler = make_scheduler(self.client_lr_scheduler, self.__settings, self.basic_optimizer)

    def _next_batch(self) -> Any:
        if self.data_iterator is None and self.batch_fn is None:
            raise sw.ConfigError("There is no data. Pass an iterator, or give initialize training_data.")
        item = None if self.data_iterator is None else next(self.data_iterator)
        return self.batch_fn(item) if self.batch_fn else item

    def __checked_driver(self, training: bool = False) -> Driver:
        """Follow or refuse what the program has changed since the last call, in all processes alike."""
        has_news = self.optimizer is not self.__driver.given_optimizer
        try:
            self.__check(training)
        except sw.ConfigError:
            has_news = True
        if in_any_process(has_news):  # This is cheaper than `run_on_all`, and mostly false.
            run_on_all(lambda: self.__check(training))
            self.__driver = self.__driver.with_optimizer(self.optimizer, torch.initial_seed() + self.global_steps)
        return self.__driver

    def __check(self, training: bool) -> None:
        """Refuse what the program has changed in this process, unless the adapter can follow it."""
        _GUARD.check(self)
        MODULE_GUARD.check(self.module)
        GRID_GUARD.check(self.grid)
        if self.optimizer is not None:
            check_optimizer(self.optimizer, self.__settings)
        if training:
            self.__driver.check_trainable(self.optimizer, getattr(self, "communication_data_type", None))

    def __reads_data(self) -> bool:
        return self.is_first_stage() or self.is_last_stage()

    def __advance_scheduler(self) -> None:
        if self.lr_scheduler is None:
            return
        try:
            self.lr_scheduler.step()
        except TypeError as error:  # Megatron's schedulers take the number of samples.
            logger.debug("Passing the batch size to the scheduler, whose step() without it raised: %s", error)
            self.lr_scheduler.step(self.train_batch_size())

    def __scalar(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float32, device=self.device)


_GUARD = Guard(PipelineEngine, ENGINE_UNUSED, ENGINE_FIXED)


def _check_model(model: Any, mpu: Any) -> None:
    if model is None:
        raise ConfigAssertionError("initialize got no model. Pass a PipelineModule as model=.")
    if not isinstance(model, PipelineModule):
        raise NotCoveredError(
            f"The model is a {type(model).__name__}, and Stagewise's adapter covers DeepSpeed's pipelines only. "
            "Give a PipelineModule, or use stagewise.Pipeline, which takes any model, with replicas= and shard=."
        )
    if mpu is not None and mpu is not model.mpu():
        raise ConfigAssertionError("A PipelineModule's topology places the processes. Give mpu=model.mpu().")
