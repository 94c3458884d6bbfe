"""The calls with which a program starts: `add_config_arguments` and `initialize`."""

from argparse import ArgumentParser
from typing import Any

from torch.optim import Optimizer

from stagewise.compat.deepspeed.accelerator import local_device
from stagewise.compat.deepspeed.config.settings import Config, configure
from stagewise.compat.deepspeed.data import RepeatingLoader, replica_loader
from stagewise.compat.deepspeed.distributed.job import run_on_all
from stagewise.compat.deepspeed.engine import PipelineEngine
from stagewise.compat.deepspeed.errors import ConfigAssertionError, NotCoveredError
from stagewise.compat.deepspeed.model.module import PipelineModule, checkpoint
from stagewise.compat.deepspeed.optim.factories import make_optimizer, make_scheduler


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add `--deepspeed` and `--deepspeed_config` to `parser`, and return it."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the program's own use")
    group.add_argument("--deepspeed_config", help="the configuration file")
    return parser


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[PipelineEngine, Optimizer | None, Any, Any]:
    """Make the engine that trains `model`. Every process must call this.

    Args:
        args: Parsed arguments, whose `deepspeed_config` is used if there is no `config`.
        model: A `PipelineModule`.
        optimizer: An optimizer, or a function from parameters to one. It overrides the configuration's.
        model_parameters: The parameters or parameter groups to train. The default is all of the model's.
        training_data: A dataset for `train_batch()` to read, which is batched with `collate_fn`.
        lr_scheduler: A scheduler, or a function from the optimizer to one. It overrides the configuration's.
        config: A dict, the path of a JSON or Hjson file, or such a file's text in base64. `config_params` is
            DeepSpeed's older name for it.
        mpu, mesh_param: These are refused, since the model's topology places the processes.
        distributed_port, dist_init_required: These are ignored, since the model already needed a process group.

    Returns:
        The engine, the optimizer, the data loader and the scheduler. Each of the last three may be None.

    Raises:
        sw.ConfigError: An argument or a setting is wrong, or is not covered by the adapter.
        sw.RankError: Another process failed to read the configuration, or to make its optimizer or scheduler.
    """
    _check_arguments(model, mpu, mesh_param)
    sources = config, config_params, getattr(args, "deepspeed_config", None)
    source = next((candidate for candidate in sources if candidate is not None), None)
    if source is None:
        raise ConfigAssertionError("There is no configuration. Pass config=, or args with --deepspeed_config.")

    def set_up() -> tuple[Config, Optimizer | None, Any]:
        settings = configure(source, model.mpu().dp.size)
        model.to(local_device())
        local_optimizer = make_optimizer(optimizer, settings, model, model_parameters)
        return settings, local_optimizer, make_scheduler(lr_scheduler, settings, local_optimizer)

    settings, optimizer, lr_scheduler = run_on_all(set_up)
    if settings.checkpoint_interval:
        model.activation_checkpoint_interval = settings.checkpoint_interval
    if not settings.reentrant:
        model.activation_checkpoint_func = checkpoint
    engine = PipelineEngine(model, settings, optimizer, lr_scheduler)
    if training_data is not None:
        loader = replica_loader(training_data, settings, engine.grid.dp, collate_fn, engine.device)
        engine.training_dataloader = loader
        if engine.is_first_stage() or engine.is_last_stage():
            engine.set_dataloader(RepeatingLoader(loader))
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def _check_arguments(model: Any, mpu: Any, mesh_param: Any) -> None:
    if model is None:
        raise ConfigAssertionError("initialize got no model. Pass a PipelineModule as model=.")
    if not isinstance(model, PipelineModule):
        raise NotCoveredError(
            f"The model is a {type(model).__name__}, and Stagewise's adapter covers DeepSpeed's pipelines only. "
            "Give a PipelineModule, or use stagewise.Pipeline, which takes any model, with replicas= and shard=."
        )
    if mpu is not None or mesh_param:
        raise ConfigAssertionError("A PipelineModule's topology places the processes. Leave out mpu and mesh_param.")
