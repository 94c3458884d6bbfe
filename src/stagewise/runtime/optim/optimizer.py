"""A worker's optimizer and learning-rate scheduler.

On every worker, the user's factory gets the whole model's parameters, as it would without a pipeline. Each parameter
group is then narrowed to the parameters that the worker updates. So all workers have the same groups and the same
schedule, and a parameter can move between workers without anything being built again.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, RankError
from stagewise.model.state import absent, blueprint
from stagewise.options import Options

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer is known to treat each element by itself, and so can update a shard.

    A trial could not show that. Some optimizers factor or quantize their state only above a certain size.
    """
    is_known = type(optimizer) in (getattr(torch.optim, name) for name in _ELEMENTWISE)
    return is_known and not private.has_step_hooks(optimizer)


class GroupEdits(NamedTuple):
    """What the user has changed in one worker's parameter groups."""

    moved: dict[str, int | None]
    """For each parameter that has joined or left a group, the position of its group now, or None if it has none."""
    new_groups: dict[int, dict[str, Any]]
    """The settings of each added group, by its position."""


class Optimization:
    """Builds the optimizer and the scheduler from the user's factories, and records what is known about them."""

    def __init__(self, options: Options, parameters: dict[str, Tensor]) -> None:
        assert options.optimizer is not None
        groups = groups_of(options.param_groups, parameters)
        elsewhere = {name: parameter for name, parameter in parameters.items() if absent.is_absent(parameter)}
        for parameter in elsewhere.values():  # some optimizers read each parameter to make their state at once
            absent.unguard(parameter)
        self.optimizer = options.optimizer(groups)
        for name, parameter in elsewhere.items():
            absent.guard(parameter, name)
        _check(self.optimizer, parameters)
        self.is_stock = (
            type(self.optimizer).__module__.startswith("torch.optim.")
            and "step" not in vars(self.optimizer)
            and not private.has_step_hooks(self.optimizer)
        )
        """Whether this is an unpatched optimizer of torch's, without hooks. Those treat each parameter by itself."""
        self.is_prebuilt = any(item is self.optimizer for item in blueprint.reachable(options.optimizer))
        """Whether the factory returns an optimizer that it already held, as `lambda _: optimizer` does."""
        self.coupled = False
        """Whether a trial has shown that the update of one parameter depends on others."""
        self.has_stepped = False
        """Whether an optimizer step has ever succeeded."""
        self.torn: RankError | None = None
        """The error of a failed optimizer step that some workers may have taken, leaving the weights inconsistent."""
        self._parameters = parameters
        self._stands_for: dict[int, Tensor] = {}
        """The parameter behind each member of the groups, by the member's id."""
        self._all_params = [list(group["params"]) for group in self.optimizer.param_groups]
        """Each group's parameters in the whole model."""
        rates: list[Any] = [group.get("lr") for group in self.optimizer.param_groups]
        default = self.optimizer.defaults.get("lr")
        self._main_group = rates.index(default) if default in rates else 0
        self._lr_ratios = [float(rate / rates[self._main_group]) if rates[self._main_group] else 1.0 for rate in rates]
        self.scheduler = options.lr_scheduler(self.optimizer) if options.lr_scheduler else None
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError(
                "ReduceLROnPlateau steps on a metric, not with every batch. Set pipe.lr yourself instead."
            )
        self._narrowed_to = self._members()

    def can_update_shards(self) -> bool:
        """Return whether the optimizer is elementwise, and the user has changed neither its step nor its groups."""
        step = vars(self.optimizer).get("step")  # a scheduler of torch's wraps the class's own
        is_unpatched = step is None or getattr(step, "__wrapped__", None) is type(self.optimizer).step
        has_same_groups = len(self._narrowed_to) == len(self._all_params) and self._members() == self._narrowed_to
        return self.is_stock and is_unpatched and has_same_groups and is_elementwise(self.optimizer)

    def edits(self) -> GroupEdits:
        """Return how this worker's groups differ from what `narrow` made them."""
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        names |= {member: names[id(parameter)] for member, parameter in self._stands_for.items()}

        def positions(groups: list[list[int]]) -> dict[str, int]:
            return {names[member]: at for at, members in enumerate(groups) for member in members if member in names}

        old, new = positions(self._narrowed_to), positions(self._members())
        moved = {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}
        added = list(enumerate(self.optimizer.param_groups))[len(self._all_params) :]
        return GroupEdits(moved, {at: group | {"params": None} for at, group in added})

    def merge(self, own: GroupEdits, everyones: list[GroupEdits]) -> None:
        """Make all workers' edits part of the whole model's groups, so that they follow a parameter that moves."""
        groups, count = self.optimizer.param_groups, len(self._all_params)
        # Workers that have added a group with the same settings at the same position mean one group.
        added = {(at, _text_of(settings)): settings for edits in everyones for at, settings in edits.new_groups.items()}
        own_added = {(at, _text_of(settings)): groups[at] for at, settings in own.new_groups.items()}
        groups[count:] = [own_added.get(key) or settings | {"params": []} for key, settings in added.items()]
        self._all_params += [[] for _ in added]
        destinations: dict[Tensor, int | None] = {}
        for edits in everyones:
            for name, at in edits.moved.items():
                if at is not None and at in edits.new_groups:
                    at = count + list(added).index((at, _text_of(edits.new_groups[at])))
                destinations[self._parameters[name]] = at
        for at, members in enumerate(self._all_params):
            members[:] = [parameter for parameter in members if parameter not in destinations]
            members += [parameter for parameter, destination in destinations.items() if destination == at]

    def narrow(self, updated: dict[Tensor, Tensor]) -> None:
        """Keep only some parameters in the optimizer's groups, and drop the state of all others.

        `updated` maps each of them to what stands in its place, which is the parameter itself or a shard of it.
        """
        known = self._stands_for.keys() | map(id, self._parameters.values())
        for group, members in zip(self.optimizer.param_groups, self._all_params, strict=False):
            foreign = [member for member in group["params"] if id(member) not in known]  # `on_ranks` may have made some
            group["params"][:] = [updated[parameter] for parameter in members if parameter in updated] + foreign
            for parameter in members:
                if parameter not in updated:
                    self.optimizer.state.pop(parameter, None)
        self._stands_for = {id(member): parameter for parameter, member in updated.items()}
        self._narrowed_to = self._members()

    def _members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def check_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        """Raise a `ConfigError` unless there is a dict of settings, without parameters, for each group."""
        count = len(self.optimizer.param_groups)
        if len(settings) != count or not all(isinstance(new, Mapping) and "params" not in new for new in settings):
            raise ConfigError(
                f'settings= takes a dict without "params" for each of the optimizer\'s {count} groups, '
                'such as [{"lr": 0.01}].'
            )

    def step(self) -> None:
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    @property
    def lr(self) -> float:
        """The learning rate of the group that uses the optimizer's default. Setting it scales all groups alike."""
        return float(self.optimizer.param_groups[self._main_group]["lr"])

    @lr.setter
    def lr(self, rate: float) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self._lr_ratios, strict=False):
            group["lr"] = rate * ratio


def _text_of(settings: dict[str, Any]) -> str:
    """Describe a group's settings alike in every process, and so without the addresses of objects."""
    return re.sub(r" at 0x\w+", "", repr(settings))


def groups_of(param_groups: Callable[[str, Any], Any] | None, parameters: dict[str, Tensor]) -> list[Any]:
    """Return the argument for the user's optimizer factory: the parameters, grouped by their settings, if any."""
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


def _check(optimizer: Any, parameters: dict[str, Tensor]) -> None:
    """Raise a `ConfigError` if the factory's result cannot be used in a pipeline."""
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
