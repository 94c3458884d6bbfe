"""The optimizer and the scheduler: what the program passes, or else what the configuration names."""

import contextlib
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
from stagewise.compat.deepspeed.optim import schedulers
from stagewise.compat.deepspeed.optim.optimizers import DeepSpeedCPUAdam, FusedAdam, FusedLamb, FusedLion, Muon

SCHEDULERS = [
    schedulers.WarmupLR,
    schedulers.WarmupDecayLR,
    schedulers.WarmupCosineLR,
    schedulers.OneCycle,
    schedulers.LRRangeTest,
]
_OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "lamb": FusedLamb, "lion": FusedLion}
_SHARDABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, FusedAdam, DeepSpeedCPUAdam, FusedLion, Muon)
_MUON_HALVES: dict[str, dict[str, Any]] = {
    "muon": {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0},
    "adam": {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0},
}

Groups = list[dict[str, Any]]


def optimizer_for(given: Any, config: Config, module: nn.Module, parameters: Any) -> Optimizer | None:
    parameters = list(module.parameters() if parameters is None else parameters) or [{"params": []}]
    if given is not None:
        optimizer = given if isinstance(given, Optimizer) else given(parameters)
    elif config.optimizer.values:
        groups = parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
        with _choice(config.optimizer) as (name, arguments):
            optimizer = _optimizer(name, arguments, groups, module)
    else:
        return None
    if config.zero_stage and type(optimizer) not in _SHARDABLE and not config.any_optimizer:
        raise ConfigAssertionError(
            f'DeepSpeed does not shard {type(optimizer).__name__} unasked. Add "zero_allow_untested_optimizer": true.'
        )
    return optimizer


def scheduler_for(given: Any, config: Config, optimizer: Optimizer | None) -> Any:
    if given is not None:
        return given(optimizer) if callable(given) else given
    if not config.scheduler.values or optimizer is None:
        return None
    own = {kind.__name__: kind for kind in SCHEDULERS}
    with _choice(config.scheduler) as (name, arguments):
        if (kind := own.get(name) or getattr(torch.optim.lr_scheduler, name, None)) is None:
            raise ConfigAssertionError(
                f"There is no scheduler {name!r}. Give {', '.join(own)}, or a name from torch.optim.lr_scheduler."
            )
        return kind(optimizer, **arguments)


@contextlib.contextmanager
def _choice(section: Section) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the arguments, which get the blame if the constructor fails."""
    name, arguments = section.text("type"), section.section("params").arguments()
    try:
        yield name, dict(arguments)
    except sw.ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise sw.ConfigError(f"{name} refuses {arguments}: {error}. Correct {section.path}params.") from error


def _optimizer(spelling: str, arguments: dict[str, Any], groups: Groups, module: nn.Module) -> Optimizer:
    name = spelling.lower()
    if "max_grad_norm" in arguments:
        raise sw.ConfigError("The optimizer takes no max_grad_norm. Give gradient_clipping in the configuration.")
    if "betas" in arguments:  # Hjson reads 0.0 as a whole number, which torch refuses
        arguments["betas"] = tuple(map(float, arguments["betas"]))
    if name in ("adam", "adamw", "muon"):
        decoupled = arguments.pop("adam_w_mode", True) or name == "adamw"
        torchs = arguments.pop("torch_adam", False)
        arguments.pop("fp32_optimizer_states", None)
        if name == "muon":
            return Muon(list(_halves(groups, arguments, module)), decoupled)
        if torchs:
            return (torch.optim.AdamW if decoupled else torch.optim.Adam)(groups, **arguments)
        return FusedAdam(groups, adam_w_mode=decoupled, **arguments)
    kind = _OPTIMIZERS.get(name) or getattr(torch.optim, spelling, None)
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise sw.ConfigError(
            f"The optimizer {spelling!r} is not supported. Give Adam, AdamW, Adagrad, Lamb, Lion, Muon, or an exact "
            "name from torch.optim, such as SGD."
        )
    return kind(groups, **arguments)


def _halves(groups: Groups, arguments: dict[str, Any], module: nn.Module) -> Iterator[dict[str, Any]]:
    """Muon takes each group's matrices, largest first, except for embeddings and the head. Adam takes the rest."""
    if unknown := arguments.keys() - {*_MUON_HALVES["muon"], *_MUON_HALVES["adam"], "muon_lr", "adam_lr", "ns_method"}:
        raise TypeError(f"it does not support {', '.join(sorted(unknown))}")
    matrices = {p for name, p in module.named_parameters() if p.ndim > 1 and not re.search("(?i)embed|lm_head", name)}
    for group in groups:
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        members = {
            "muon": sorted((p for p in trained if p in matrices), key=Tensor.size, reverse=True),
            "adam": [p for p in trained if p not in matrices],
        }
        for half, defaults in _MUON_HALVES.items():
            rate = {"lr": arguments[f"{half}_lr"]} if f"{half}_lr" in arguments else {}
            settings = {key: (arguments | rate | group).get(key, default) for key, default in defaults.items()}
            if members[half] or not trained:
                yield settings | {"params": members[half], "use_muon": half == "muon"}
