"""The strategy, through which Lightning's own loops run their steps on a pipeline."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

import stagewise as sw
from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations.host import RemoteMethod, Result, warn_of_order
from stagewise.integrations.job import Job
from stagewise.integrations.lightning import hooks
from stagewise.integrations.lightning import module as modules
from stagewise.integrations.lightning.precision import PipelinePrecision
from stagewise.integrations.model import PipelinedModel, check_options
from stagewise.integrations.window import Window


class PipelineStrategy(ParallelStrategy):  # type: ignore[misc]
    """Train, validate, test and predict with a `LightningModule` on a pipeline.

    The result is that of the unmodified trainer, under DDP if there are replicas. The batches of
    `accumulate_grad_batches` are the microbatches. The trainer's `devices` are the pipeline's workers, and on a CPU
    there are two by default. Checkpoints are Lightning's usual ones.

    Example:
        trainer = L.Trainer(strategy=PipelineStrategy(), devices=4, accumulate_grad_batches=16)
        trainer.fit(module, loader)

    Args:
        **options: Options of `sw.Pipeline`, such as `replicas`, `schedule` or `weights`. The module and the trainer
            decide the optimizer, the clipping and the precision.

    Raises:
        ConfigError: An option is unknown or is the trainer's to decide. The trainer raises it, before any step, for
            what cannot work on a pipeline, such as manual optimization.
    """

    strategy_name = "pipeline"
    precision_plugin: Any

    def __init__(self, **options: Any) -> None:
        check_options(options)
        for option in ("tensor_parallel", "expert_parallel"):
            if options.get(option, 1) != 1:
                raise ConfigError(f"Lightning's checkpoints need whole weights on each rank. Leave out {option}=.")
        super().__init__()
        self.num_nodes, self._options, self._replicas = 1, options, options.get("replicas", 1)
        self._job: Job | None = None
        self._pipelined: PipelinedModel | None = None
        self._host: LightningModule | None = None
        """The module that `_pipelined` has the layers of."""
        self._methods: dict[str, RemoteMethod] = {}
        self._loaded: Mapping[str, Any] | None = None
        """A checkpoint's weights for a module on the meta device, until its pipeline has started."""
        self._running = contextlib.ExitStack()

    @property
    def pipe(self) -> sw.Pipeline | None:
        """The module's pipeline, once the first batch has started it."""
        return self._pipelined.pipe if self._pipelined else None

    def gather_weights(self) -> None:
        """Give the module the pipeline's weights, for a hook that uses them. Every process must call this."""
        if self._pipelined:
            self._pipelined.gather()

    def close_pipeline(self) -> None:
        """End the workers. The optimizer's state goes with them, as do the weights of a module on the meta device."""
        if self._pipelined:
            self._pipelined.close()

    # Processes

    @property
    def root_device(self) -> torch.device:
        """The CPU, where the module and the batches stay. The workers have the devices."""
        return torch.device("cpu")

    @property
    def world_size(self) -> int:
        return self._replicas

    @property
    def global_rank(self) -> int:
        return self._process % self._replicas

    @property
    def is_global_zero(self) -> bool:
        return self._process == 0

    @property
    def is_distributed(self) -> bool:
        return self._replicas > 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._replicas, "rank": self.global_rank}

    @property
    def _process(self) -> int:
        return self.cluster_environment.global_rank() if self.cluster_environment else 0

    @property
    def _workers_per_node(self) -> int:
        """The trainer's devices, unless that is a CPU's default of one."""
        if len(self.parallel_devices) > 1 or self.parallel_devices[0].type != "cpu" or self.num_nodes > 1:
            return len(self.parallel_devices)
        return self._options.get("ranks", 2) * self._replicas

    def set_world_ranks(self) -> None:
        environment = self.cluster_environment
        process = environment.node_rank() * self._workers_per_node + environment.local_rank()
        environment.set_global_rank(int(os.environ.get("RANK", process)))
        needs_job = self._replicas > 1 or self.num_nodes > 1
        size = self.num_nodes * self._workers_per_node if needs_job else 1
        environment.set_world_size(int(os.environ.get("WORLD_SIZE", size)))
        rank_zero_only.rank = self._process

    def _configure_launcher(self) -> None:
        """Start more processes for replicas or nodes. Otherwise the pipeline starts workers of its own."""
        self.precision_plugin = PipelinePrecision(self.precision_plugin)
        if self._layer_sync:
            raise ConfigError("sync_batchnorm cannot be used with a pipeline. Leave it out.")
        if self.cluster_environment.world_size() > 1 and not self.cluster_environment.creates_processes_externally:
            self._launcher = private.lightning.subprocess_launcher(
                self.cluster_environment, self._workers_per_node, self.num_nodes
            )

    def setup_environment(self) -> None:
        environment = self.cluster_environment
        if environment.world_size() > 1 and not dist.is_initialized():
            if self._replicas > 1:
                reset_seed()  # as DDP does
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = environment.main_address, str(environment.main_port)
            dist.init_process_group("gloo", rank=self._process, world_size=environment.world_size())
        self._job = self._job or Job(self._options)
        self._running.enter_context(self._job.as_replica())

    def barrier(self, name: str | None = None) -> None:
        if self._job:
            self._job.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._job is None or self._job.size == 1:
            return obj
        objects = [obj]
        with self._job.as_process():
            dist.broadcast_object_list(objects, src)
        return objects[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (self._job and self._replicas > 1 and isinstance(tensor, Tensor)):
            return tensor
        with self._job.as_replica():
            return private.lightning.all_reduce(tensor, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not (self._job and self._replicas > 1):
            return tensor
        with self._job.as_replica():
            return super().all_gather(tensor, sync_grads=sync_grads)

    # Setting up

    def connect(self, model: LightningModule) -> None:
        if not model.automatic_optimization:
            raise ConfigError(
                "A pipeline runs the backwards and the step itself, so manual optimization cannot work. Use automatic "
                "optimization, or write the loop with sw.Pipeline."
            )
        for name in ("training_step", "validation_step", "test_step", "predict_step"):
            if is_param_in_hook_signature(getattr(model, name), "dataloader_iter", explicit=True):
                raise ConfigError(f"A pipeline cannot give {name} a dataloader_iter. Let it take the batch.")
        super().connect(model)

    def model_to_device(self) -> None:
        """Leave the module where it is, since it need not fit on one device."""

    def setup(self, trainer: Trainer) -> None:
        self.gather_weights()
        super().setup(trainer)
        module: LightningModule = self.lightning_module
        assert self._job is not None
        if module is not self._host:
            self.close_pipeline()
            self._pipelined = PipelinedModel(modules.layers_of(module), self._pipeline_options(), self._job)
            self._host, self._methods = module, {}
        assert self._pipelined is not None
        vars(module)["gather_weights"] = _Gather(self._pipelined.gather)
        self._running.callback(vars(module).pop, "gather_weights")
        if trainer.state.fn == TrainerFn.FITTING:
            self._window = self.precision_plugin.window = Window(self._pipelined, self.optimizers[0])
            self._batches: list[Any] = []
            """The batches whose results have yet to come."""
        # These callbacks read the weights in every process.
        averages = any(isinstance(one, WeightAveraging | StochasticWeightAveraging) for one in trainer.callbacks)
        self._pipelined.is_read_together = self._job.size == 1 or averages
        if self._loaded is not None:
            with self._pipelined.calling(changes_weights=True) as pipe:
                pipe.load_state_dict(self._loaded)
            self._loaded = None

    def _pipeline_options(self) -> dict[str, Any]:
        assert self._job is not None
        options: dict[str, Any] = {"precision": self.precision_plugin.pipeline_precision, "device": "cpu"}
        if self.parallel_devices[0].type != "cpu":
            options["device"] = self.parallel_devices * self.num_nodes
        if self._job.size == 1:
            options["ranks"] = self._workers_per_node
        return options | self._options

    def teardown(self) -> None:
        with self._running:
            if self._pipelined:
                self._pipelined.has_gradients = False  # those of an unfinished window will never be used
            if not self.lightning_module.trainer.interrupted:  # after a failure, the other processes may not come here
                self.gather_weights()
        self.cluster_environment.teardown()
        self.checkpoint_io.teardown()

    # Steps

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx % self.lightning_module.trainer.accumulate_grad_batches == 0:
            self._window.reset()  # Lightning clears the gradients only after the step, which would be too late
            self._batches = []

    def training_step(self, *args: Any) -> Any:
        trainer, method = self.lightning_module.trainer, self._method("training_step")
        is_last = not private.lightning.is_accumulating(trainer)
        if not is_last and (hook := hooks.between_batches(trainer)):
            warn_of_order(f"{hook} runs between them")
            is_last = True
        call = method.prepare(args, modules.Given.of(trainer), [trainer.global_step, trainer.current_epoch])
        assert self._pipelined is not None
        self._modes = {module: module.training for module in self._pipelined.model.modules()}
        self._batches.append(args[0])
        with _untrained_as_frozen(self.lightning_module, self.optimizers[0]):
            results = self._window.add(method, call, is_last)
        for result in results:
            _make_calls(result, self.lightning_module, self._batches.pop(0))
        losses = [loss for result in results if (loss := modules.loss_in(result.value)) is not None]
        if results and not losses:
            return None
        loss = self._window.loss(losses, self.root_device)
        return {**results[-1].value, "loss": loss} if results and isinstance(results[-1].value, Mapping) else loss

    def on_validation_start(self) -> None:
        if self.lightning_module.trainer.state.fn == TrainerFn.FITTING and self._window.queue:
            with _as_in_training(self._modes), _untrained_as_frozen(self.lightning_module, self.optimizers[0]):
                self._window.catch_up()

    def validation_step(self, *args: Any) -> Any:
        return self._evaluate("validation_step", args)

    def test_step(self, *args: Any) -> Any:
        return self._evaluate("test_step", args)

    def predict_step(self, *args: Any) -> Any:
        return self._evaluate("predict_step", args)

    def _evaluate(self, name: str, args: tuple[Any, ...]) -> Any:
        result = self._method(name)(args, modules.Given.of(self.lightning_module.trainer))
        result.make_calls(self.lightning_module)
        return result.value

    def _method(self, name: str) -> RemoteMethod:
        assert self._pipelined is not None
        self._pipelined.model.training = self.lightning_module.training
        if name not in self._methods:
            host, invoke = (
                modules.host_of(self.lightning_module, self._pipelined.model),
                functools.partial(modules.step, name),
            )
            self._methods[name] = RemoteMethod(host, self._pipelined, invoke, name, "forward")
        return self._methods[name]

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._pipelined and self._pipelined.is_hollow:
            with self._pipelined.calling() as pipe:
                return pipe.state_dict()
        self.gather_weights()
        return super().lightning_module_state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if any(parameter.is_meta for parameter in self.lightning_module.parameters()):
            self._loaded = checkpoint["state_dict"]
        else:
            self.gather_weights()
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.optimizers[0].load_state_dict(checkpoint["optimizer_states"][0])


class _Gather:
    """The module's `gather_weights`. A copy of the module has its own weights, and so has nothing to gather."""

    def __init__(self, gather: Callable[[], None] = lambda: None) -> None:
        self._gather = gather

    def __call__(self) -> None:
        self._gather()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Gather, ()


def _make_calls(result: Result, module: LightningModule, batch: Any) -> None:
    """Make a step's calls. Lightning would weight a logged value by the size of the batch that it is at now."""
    for path, _, kwargs in result.deferred:
        if path[0] in ("log", "log_dict") and kwargs.get("on_epoch") and kwargs.get("batch_size") is None:
            kwargs["batch_size"] = extract_batch_size(batch)
    result.make_calls(module)


@contextlib.contextmanager
def _as_in_training(modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Within the context, the modules have these modes again."""
    present = {module: module.training for module in modes}
    for module, mode in modes.items():
        module.training = mode
    try:
        yield
    finally:
        for module, mode in present.items():
            module.training = mode


def _untrained_as_frozen(module: LightningModule, optimizer: torch.optim.Optimizer) -> contextlib.ExitStack:
    """Return a context that freezes the parameters which the optimizer lacks, so that clipping leaves them out."""
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    stack = contextlib.ExitStack()
    for parameter in module.parameters():
        if id(parameter) not in trained and parameter.requires_grad:
            stack.callback(parameter.requires_grad_(False).requires_grad_, True)
    return stack
