"""Divide a `LightningModule` into its layers, which the pipeline trains, and the rest, which hosts the steps.

Its metrics and its plain attributes stay with the module, where Lightning's hooks use them between the steps.
"""

import functools
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations.host import Host
from stagewise.integrations.stand_in import Deferred, Invocation

_TABLES = frozenset(vars(nn.Module()))
_PROVIDED = _TABLES | {"log", "log_dict", "print", "all_gather", "optimizers", *private.lightning.placement(None, None)}
_TRAINER_PROPERTIES = (
    *("global_step", "current_epoch", "max_epochs", "max_steps", "accumulate_grad_batches", "num_training_batches"),
    *("global_rank", "local_rank", "world_size", "is_global_zero", "precision", "is_last_batch", "log_every_n_steps"),
    *("training", "validating", "sanity_checking", "testing", "predicting", "evaluating", "default_root_dir"),
)


def layers_of(module: LightningModule) -> nn.Module:
    """Return a module that shares this one's parameters, buffers, hooks and children, except those with metrics."""
    layers, metrics = nn.Module(), _metrics_of(module)
    vars(layers).update({name: table for name, table in vars(module).items() if name in _TABLES})
    children = private.child_table(module)
    private.set_child_table(layers, {name: child for name, child in children.items() if name not in metrics})
    return layers


def host_of(module: LightningModule, layers: nn.Module) -> Host:
    """Return the module as the host of its steps. A child that `layers` lacks, such as a new one, is an attribute."""

    def attributes() -> dict[str, Any]:
        plain = {name: value for name, value in vars(module).items() if name not in _PROVIDED}
        children, pipelined = private.child_table(module), private.child_table(layers)
        return plain | {name: child for name, child in children.items() if child is not pipelined.get(name)}

    return Host(module, type(module), attributes, _PROVIDED, torch.device("cpu"))


def _metrics_of(module: LightningModule) -> list[str]:
    """Return the names of the children that are metrics, or containers of them."""
    names = []
    for name, child in module.named_children():
        metrics = [part for part in child.modules() if isinstance(part, Metric)]
        in_metrics = {id(parameter) for metric in metrics for parameter in metric.parameters()}
        if metrics and not in_metrics.issuperset(map(id, child.parameters())):
            raise ConfigError(
                f"{name} holds both weights and a metric, whose state would stay on the pipeline's ranks. Make the "
                "metric an attribute of the LightningModule itself."
            )
        if metrics:
            names.append(name)
    return names


class Given(NamedTuple):
    """What a step may read of the trainer."""

    properties: dict[str, Any]
    settings: list[dict[str, Any]]
    """The optimizer's groups, without their parameters."""
    loggers: int

    @classmethod
    def of(cls, trainer: Trainer) -> "Given":
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        return cls({name: getattr(trainer, name) for name in _TRAINER_PROPERTIES}, settings, len(trainer.loggers))


class _Trainer(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ConfigError(
            f"trainer.{name} cannot be used within a pipelined step. Copy what you need to an attribute of the module, "
            "in a hook such as on_train_start."
        )


def step(name: str, call: Invocation) -> tuple[Tensor | None, Any]:
    """In the workers, call the step of that name, and return any loss, and the step's result."""
    given, context = call.given, call.context
    optimizer = types.SimpleNamespace(param_groups=given.settings)
    logger = Deferred(call.calls, "logger") if given.loggers else None
    trainer = _Trainer(**given.properties, optimizers=[optimizer], logger=logger)
    call.provide(**{table: vars(call.model)[table] for table in _TABLES})
    call.provide(**private.lightning.placement(trainer, context.device))
    call.provide(**{method: Deferred(call.calls, method) for method in ("log", "log_dict", "print")})
    call.provide(optimizers=lambda *_, **__: optimizer, all_gather=functools.partial(_all_gather, call))
    result = getattr(call.host, name)(*move_data_to_device(call.arguments, context.device))
    return loss_in(result) if name == "training_step" else None, result


def loss_in(result: Any) -> Tensor | None:
    """Return the loss in the result of a `training_step`."""
    if isinstance(result, Mapping) and not isinstance(result.get("loss"), Tensor):
        raise ConfigError('training_step returned a dict without a tensor under "loss". Add that.')
    return result["loss"] if isinstance(result, Mapping) else result


def _all_gather(call: Invocation, data: Any, group: Any = None, sync_grads: bool = False) -> Tensor:
    if group is not None or not isinstance(data, Tensor) or (sync_grads and call.given.properties["world_size"] > 1):
        raise ConfigError("Within a pipelined step, all_gather takes one tensor, with neither group nor sync_grads.")
    return torch.stack(call.context.all_gather(data)) if call.given.properties["world_size"] > 1 else data
