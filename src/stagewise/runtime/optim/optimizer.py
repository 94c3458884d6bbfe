"""A rank's optimizer and scheduler.

The user's factory sees the whole model's parameters on every rank, as it would without a pipeline, and
each group is then narrowed to what the rank holds. So all ranks have the same groups and the same
schedule, and a parameter can move between them without anything being built again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, RankError
from stagewise.model.state import absent, blueprint
from stagewise.options import Options


class Optimization:
    def __init__(self, options: Options, parameters: dict[str, Tensor]) -> None:
        assert options.optimizer is not None
        groups = groups_of(options.param_groups, parameters)
        away = {name: parameter for name, parameter in parameters.items() if absent.is_absent(parameter)}
        for parameter in away.values():  # some optimizers make their state at once
            absent.unguard(parameter)
        self.optimizer = options.optimizer(groups)
        for name, parameter in away.items():
            absent.guard(parameter, name)
        _check(self.optimizer, parameters)
        self.is_stock = _is_stock(self.optimizer)
        """Whether it is one of torch's own with nothing added, all of which treat each parameter by itself."""
        self.is_prebuilt = any(item is self.optimizer for item in blueprint.reachable(options.optimizer))
        """Whether the factory holds the optimizer, as `lambda _: optimizer` does."""
        self.coupled = False
        """Whether a trial has shown that the update of one parameter depends on others."""
        self.proven = False
        """Whether a step has succeeded."""
        self.torn: RankError | None = None
        """The failure of a step that some ranks may have taken."""
        self._members = [list(group["params"]) for group in self.optimizer.param_groups]
        rates: list[Any] = [group.get("lr") for group in self.optimizer.param_groups]
        default = self.optimizer.defaults.get("lr")
        self._main = rates.index(default) if default in rates else 0
        self._ratios = [float(rate / rates[self._main]) if rates[self._main] else 1.0 for rate in rates]
        self.scheduler = options.lr_scheduler(self.optimizer) if options.lr_scheduler else None
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError(
                "ReduceLROnPlateau steps on a metric, not with every batch. Set pipe.lr yourself instead."
            )

    def narrow(self, held: dict[str, Tensor]) -> None:
        own = {id(parameter) for parameter in held.values()}
        for group, members in zip(self.optimizer.param_groups, self._members, strict=False):
            group["params"][:] = [parameter for parameter in members if id(parameter) in own]
            for parameter in members:
                if id(parameter) not in own:
                    self.optimizer.state.pop(parameter, None)

    def step(self) -> None:
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    @property
    def lr(self) -> float:
        """The rate of the parameters that have none of their own. Setting it keeps the others in proportion."""
        return float(self.optimizer.param_groups[self._main]["lr"])

    @lr.setter
    def lr(self, rate: float) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self._ratios, strict=False):
            group["lr"] = rate * ratio


def groups_of(param_groups: Callable[[str, Any], Any] | None, parameters: dict[str, Tensor]) -> list[Any]:
    """Return the argument for the user's factory."""
    if param_groups is None:
        return list(parameters.values())
    groups: list[tuple[dict[str, Any], list[Tensor]]] = []
    for name, parameter in parameters.items():
        settings = param_groups(name, parameter) or {}
        if not isinstance(settings, dict):
            raise ConfigError(f"param_groups returned {settings!r} for {name}. Return a dict of optimizer settings.")
        if all(known != settings for known, _ in groups):
            groups.append((settings, []))
        next(members for known, members in groups if known == settings).append(parameter)
    return [{**settings, "params": members} for settings, members in groups]


def _is_stock(optimizer: torch.optim.Optimizer) -> bool:
    if not type(optimizer).__module__.startswith("torch.optim."):
        return False
    return "step" not in vars(optimizer) and not private.has_step_hooks(optimizer)


def _check(optimizer: Any, parameters: dict[str, Tensor]) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"optimizer= must return a torch.optim.Optimizer, but returned a {type(optimizer).__name__}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError("LBFGS needs all parameters in one process. Use an optimizer that treats each by itself.")
    known = {id(parameter) for parameter in parameters.values()}
    if any(id(parameter) not in known for group in optimizer.param_groups for parameter in group["params"]):
        raise ConfigError(
            "The optimizer holds parameters that are not the pipeline's. "
            "Build it from its argument: optimizer=lambda parameters: torch.optim.AdamW(parameters)."
        )
