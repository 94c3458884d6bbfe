"""The calls with which a program starts."""

from argparse import ArgumentParser
from typing import Any

from torch.optim import Optimizer

from stagewise.compat.deepspeed.accelerator import own_device
from stagewise.compat.deepspeed.config.settings import Config, configure
from stagewise.compat.deepspeed.data import RepeatingLoader, replica_loader
from stagewise.compat.deepspeed.distributed.job import agreed
from stagewise.compat.deepspeed.engine import PipelineEngine
from stagewise.compat.deepspeed.errors import ConfigAssertionError, NotCoveredError
from stagewise.compat.deepspeed.model.module import PipelineModule, checkpoint
from stagewise.compat.deepspeed.optim.factories import optimizer_for, scheduler_for


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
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
    """The engine, the optimizer, the loader and the scheduler. `config` wins over `args.deepspeed_config`."""
    _check(model, mpu, mesh_param)
    source = next((given for given in (config, config_params) if given is not None), None)
    if source is None and (source := getattr(args, "deepspeed_config", None)) is None:
        raise ConfigAssertionError("There is no configuration. Pass config=, or args with --deepspeed_config.")

    def choose() -> tuple[Config, Optimizer | None, Any]:
        settings = configure(source, model.mpu().replicas.size)
        model.to(own_device())
        chosen = optimizer_for(optimizer, settings, model, model_parameters)
        return settings, chosen, scheduler_for(lr_scheduler, settings, chosen)

    settings, optimizer, lr_scheduler = agreed(choose)
    model.activation_checkpoint_interval = settings.checkpoint_interval or model.activation_checkpoint_interval
    if not settings.reentrant:
        model.activation_checkpoint_func = checkpoint
    engine = PipelineEngine(model, settings, optimizer, lr_scheduler)
    if training_data is not None:
        loader = replica_loader(training_data, settings, engine.grid.replicas, collate_fn, engine.device)
        engine.training_dataloader = loader
        if engine.is_first_stage() or engine.is_last_stage():
            engine.set_dataloader(RepeatingLoader(loader))
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def _check(model: Any, mpu: Any, mesh_param: Any) -> None:
    if model is None:
        raise ConfigAssertionError("initialize got no model. Pass a PipelineModule as model=.")
    if not isinstance(model, PipelineModule):
        raise NotCoveredError(
            f"The model is a {type(model).__name__}, and Stagewise's adapter covers DeepSpeed's pipelines only. "
            "Give a PipelineModule, or use stagewise.Pipeline, which takes any model, with replicas= and shard=."
        )
    if mpu is not None or mesh_param:
        raise ConfigAssertionError("A PipelineModule's topology places the processes. Leave out mpu and mesh_param.")
