"""The calls with which a program starts: `add_config_arguments` and `initialize`."""

from argparse import ArgumentParser
from typing import Any

from torch.optim import Optimizer

from stagewise.compat.deepspeed.engine import PipelineEngine
from stagewise.compat.deepspeed.errors import ConfigAssertionError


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
        args: Parsed arguments, whose `deepspeed_config` is used if there is no `config`. Their `local_rank` is set.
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
    if mpu is not None or mesh_param:
        raise ConfigAssertionError("A PipelineModule's topology places the processes. Leave out mpu and mesh_param.")
    engine = PipelineEngine(
        args=args,
        model=model,
        optimizer=optimizer,
        model_parameters=model_parameters,
        training_data=training_data,
        lr_scheduler=lr_scheduler,
        collate_fn=collate_fn,
        config=config_params if config is None else config,
    )
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
