"""Make the optimizer and the scheduler from what the program passes, or else from what the configuration names."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.config.sections import Section
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.errors import ConfigAssertionError
from stagewise.compat.deepspeed.optim.optimizers import DeepSpeedCPUAdam, FusedAdam, FusedLamb, FusedLion, Muon
from stagewise.compat.deepspeed.optim.schedulers import SCHEDULERS

logger = logging.getLogger(__name__)

_OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "lamb": FusedLamb, "lion": FusedLion}
_SHARDABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, FusedAdam, DeepSpeedCPUAdam, FusedLion, Muon)
_MUON_DEFAULTS: dict[str, dict[str, Any]] = {
    "muon": {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0},
    "adam": {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0},
}

Groups = list[dict[str, Any]]


def make_optimizer(client_optimizer: Any, config: Config, module: nn.Module, parameters: Any) -> Optimizer | None:
    """Return the program's optimizer, or else the configuration's, or else None.

    `client_optimizer` may also be a function of the parameters. `parameters` defaults to those of `module`.
    """
    parameters = list(module.parameters() if parameters is None else parameters)
    if not parameters:  # A stage may have none, but torch refuses an empty list.
        parameters = [{"params": []}]
    if client_optimizer is not None:
        if config.optimizer.values:
            logger.info("Using the program's optimizer in place of the configuration's.")
        optimizer = client_optimizer if isinstance(client_optimizer, Optimizer) else client_optimizer(parameters)
    elif config.optimizer.values:
        groups = parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
        with _constructing(config.optimizer) as (name, arguments):
            optimizer = _named_optimizer(name, arguments, groups, module)
    else:
        return None
    if config.zero_stage and type(optimizer) not in _SHARDABLE and not config.allow_untested_optimizer:
        raise ConfigAssertionError(
            f'DeepSpeed does not shard {type(optimizer).__name__} unasked. Add "zero_allow_untested_optimizer": true.'
        )
    return optimizer


def make_scheduler(client_scheduler: Any, config: Config, optimizer: Optimizer | None) -> Any:
    """Return the program's scheduler, or else the configuration's, or else None.

    `client_scheduler` may also be a function of the optimizer.
    """
    if client_scheduler is not None:
        if config.scheduler.values:
            logger.info("Using the program's scheduler in place of the configuration's.")
        return client_scheduler(optimizer) if callable(client_scheduler) else client_scheduler
    if not config.scheduler.values or optimizer is None:
        return None
    with _constructing(config.scheduler) as (name, arguments):
        scheduler_class = SCHEDULERS.get(name) or getattr(torch.optim.lr_scheduler, name, None)
        if scheduler_class is None:
            known = f"{', '.join(SCHEDULERS)}, or a name from torch.optim.lr_scheduler"
            raise ConfigAssertionError(f"There is no scheduler {name!r}. Give {known}.")
        return scheduler_class(optimizer, **arguments)


@contextlib.contextmanager
def _constructing(section: Section) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the section's "type" and "params", and report a constructor's failure as a mistake in those."""
    name = section.text("type")
    arguments = section.section("params").arguments()
    try:
        yield name, dict(arguments)
    except sw.ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise sw.ConfigError(f"{name} refuses {arguments}: {error}. Correct {section.path}params.") from error


def _named_optimizer(spelling: str, arguments: dict[str, Any], groups: Groups, module: nn.Module) -> Optimizer:
    """Make the optimizer of that name. DeepSpeed's own names ignore case, and those of torch.optim do not."""
    name = spelling.lower()
    if "max_grad_norm" in arguments:
        raise sw.ConfigError("The optimizer takes no max_grad_norm. Give gradient_clipping in the configuration.")
    if "betas" in arguments:  # Hjson reads 0.0 as an int, which torch refuses.
        arguments["betas"] = tuple(map(float, arguments["betas"]))
    if name in ("adam", "adamw", "muon"):
        decoupled = arguments.pop("adam_w_mode", True) or name == "adamw"
        use_torch = arguments.pop("torch_adam", False)
        arguments.pop("fp32_optimizer_states", None)
        if name == "muon":
            return Muon(list(_muon_groups(groups, arguments, module)), decoupled)
        if not use_torch:
            return FusedAdam(groups, adam_w_mode=decoupled, **arguments)
        if decoupled:
            return torch.optim.AdamW(groups, **arguments)
        return torch.optim.Adam(groups, **arguments)
    optimizer_class = _OPTIMIZERS.get(name) or getattr(torch.optim, spelling, None)
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
        raise sw.ConfigError(
            f"The optimizer {spelling!r} is not supported. Give Adam, AdamW, Adagrad, Lamb, Lion, Muon, or an exact "
            "name from torch.optim, such as SGD."
        )
    return optimizer_class(groups, **arguments)


def _muon_groups(groups: Groups, arguments: dict[str, Any], module: nn.Module) -> Iterator[dict[str, Any]]:
    """Split each parameter group into one for Muon and one for Adam.

    Muon takes the matrices, largest first, except for embeddings and the language-model head. Adam takes the rest.
    """
    known = {*_MUON_DEFAULTS["muon"], *_MUON_DEFAULTS["adam"], "muon_lr", "adam_lr", "ns_method"}
    if unknown := arguments.keys() - known:
        raise TypeError(f"it does not support {', '.join(sorted(unknown))}")
    matrices = {p for name, p in module.named_parameters() if p.ndim > 1 and not re.search("(?i)embed|lm_head", name)}
    for group in groups:
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        members = {
            "muon": sorted((p for p in trained if p in matrices), key=Tensor.size, reverse=True),
            "adam": [p for p in trained if p not in matrices],
        }
        for method, defaults in _MUON_DEFAULTS.items():
            overrides = dict(arguments)
            if f"{method}_lr" in arguments:
                overrides["lr"] = arguments[f"{method}_lr"]
            overrides |= group
            settings = {key: overrides.get(key, default) for key, default in defaults.items()}
            if members[method] or not trained:  # A stage that trains nothing still needs a group.
                yield settings | {"params": members[method], "use_muon": method == "muon"}
