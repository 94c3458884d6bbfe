"""A worker's optimizers and learning-rate schedulers.

On every worker, the user's factory gets the whole model's parameters, as it would without a pipeline. Each parameter
group is then narrowed to the parameters that the worker updates. So all workers have the same groups and the same
schedule, and a parameter can move between workers without anything being built again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stagewise import private
from stagewise.errors import ConfigError, RankError, listing
from stagewise.model.state import absent, blueprint, gradients
from stagewise.options import Options
from stagewise.runtime.optim.average import Average
from stagewise.runtime.optim.groups import Groups
from stagewise.runtime.optim.masters import Masters, move_state
from stagewise.runtime.optim.stores import Stores

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")


def is_elementwise(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is known to treat each element by itself, and so can update a shard.

    A trial could not show that. Some optimizers factor or quantize their state only above a certain size.
    """
    is_known = type(optimizer) in (getattr(torch.optim, name) for name in _ELEMENTWISE)
    return is_known and not private.has_step_hooks(optimizer)


def listed(built: Any) -> list[Optimizer]:
    """Return the optimizers in a factory's result, which is one optimizer or a list or tuple of them."""
    return list(built) if isinstance(built, list | tuple) else [built]


def all_groups(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    """Return the parameter groups of all optimizers, in order."""
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def kind_of(objects: Iterable[object]) -> str | None:
    """Name some optimizers or schedulers by their classes, as in "Muon + AdamW". Return None if there are none."""
    return " + ".join(type(item).__name__ for item in objects) or None


def has_modes(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has `train()` and `eval()`, as a schedule-free one does."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def set_mode(optimizers: Iterable[Any], training: bool) -> None:
    """Switch those of the optimizers that have modes. They then rewrite their weights."""
    for optimizer in filter(has_modes, optimizers):
        if training:
            optimizer.train()
        else:
            optimizer.eval()


class Optimization:
    """Builds the optimizers and their schedulers from the user's factories, and records what is known about them."""

    def __init__(self, options: Options, parameters: dict[str, Tensor], device: torch.device) -> None:
        assert options.optimizer is not None
        groups = groups_of(options.param_groups, parameters)
        elsewhere = {name: parameter for name, parameter in parameters.items() if absent.is_absent(parameter)}
        for parameter in elsewhere.values():  # some optimizers read each parameter to make their state at once
            absent.unguard(parameter)
        self.optimizer = options.optimizer(groups)
        """What the factory has returned, which `on_ranks` hands to the user."""
        for name, parameter in elsewhere.items():
            absent.guard(parameter, name)
        self.optimizers = listed(self.optimizer)
        _check(self.optimizers, parameters)
        self.masters = Masters(options.precision, self.optimizers, device)
        self._device, self._is_offloaded = device, False
        self.is_stock = all(map(_is_stock, self.optimizers))
        """Whether all are unpatched optimizers of torch's, without hooks. Those treat each parameter by itself."""
        identities = set(map(id, self.optimizers))
        self.is_prebuilt = any(id(item) in identities for item in blueprint.reachable(options.optimizer))
        """Whether the factory returns an optimizer that it already held, as `lambda _: optimizer` does."""
        self.coupled = False
        """Whether a trial has shown that the update of one parameter depends on others."""
        self.has_stepped = False
        """Whether an optimizer step has ever succeeded."""
        self.torn: RankError | None = None
        """The error of a failed optimizer step that some workers may have taken, leaving the weights inconsistent."""
        self.in_train_mode: bool | None = None
        """The mode of the optimizers that have modes, or None if it is not known."""
        self.average = None if options.ema is None else Average(options.ema, parameters)
        self._updated: dict[Tensor, Tensor] = {}
        self.groups = [Groups(optimizer, parameters) for optimizer in self.optimizers]
        rates: list[Any] = [group.get("lr") for group in self.optimizers[0].param_groups]
        default = self.optimizers[0].defaults.get("lr")
        self._main_group = rates.index(default) if default in rates else 0
        self._lr_ratios = [_lr_ratios(optimizer, rates[self._main_group]) for optimizer in self.optimizers]
        schedulers = map(options.lr_scheduler, self.optimizers) if options.lr_scheduler else ()
        self.schedulers = [scheduler for scheduler in schedulers if scheduler is not None]
        self.on_plateau = [scheduler for scheduler in self.schedulers if isinstance(scheduler, ReduceLROnPlateau)]
        """Those of the schedulers that step on a metric, and not with the optimizer."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all optimizers, in order."""
        return all_groups(self.optimizers)

    def stores(self) -> list[dict[Tensor, Any]]:
        """Return the dicts with an entry for each parameter or shard that this worker updates."""
        stores: list[dict[Tensor, Any]] = [*(optimizer.state for optimizer in self.optimizers), self.masters.values]
        if self.average:
            stores += [self.average.values, self.average.live]
        return stores

    def state(self) -> Stores:
        """Return the `stores` as one mapping."""
        return Stores(self.stores())

    def narrow(self, updated: dict[Tensor, Tensor]) -> None:
        """Update only some parameters from now on; see `Groups.narrow`."""
        self._updated = updated
        for groups in self.groups:
            groups.narrow(updated)

    def set_offloaded(self, offloaded: bool) -> None:
        """Keep the state, the masters and the average in host memory and step there, or do so on the device again."""
        if offloaded != self._is_offloaded:
            self._is_offloaded = offloaded
            self.masters.device = torch.device("cpu") if offloaded else self._device
            self._move_stores()

    def can_update_shards(self) -> bool:
        """Return whether all optimizers are elementwise, and the user has changed neither a step nor a group."""
        are_plain = all(_is_unpatched(optimizer) and is_elementwise(optimizer) for optimizer in self.optimizers)
        return self.is_stock and are_plain and all(groups.are_unedited() for groups in self.groups)

    def check_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        """Raise a `ConfigError` unless there is a dict of settings, without parameters, for each group."""
        count = len(self.param_groups)
        if len(settings) != count or not all(isinstance(new, Mapping) and "params" not in new for new in settings):
            raise ConfigError(
                f'settings= takes a dict without "params" for each of the optimizer\'s {count} groups, '
                'such as [{"lr": 0.01}].'
            )

    def apply_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        """Give each group its new settings, which `check_settings` has accepted."""
        groups = [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]
        for (optimizer, group), new in zip(groups, settings, strict=True):
            # This key says where the weights are. The caller's copy of the optimizer may be in the other mode.
            ignored = "train_mode" if has_modes(optimizer) else None
            group.update({key: value for key, value in new.items() if key != ignored})

    def step(self) -> None:
        """Update the weights and their average, which for a weight with a master is that of the master."""
        with self.on_masters():
            if self.average:
                self.average.begin(self._trained())
            for optimizer in self.optimizers:
                optimizer.step()
            if self.average:
                self.average.update()
            if self._is_offloaded:  # or they would be copied back to the device
                for weight in self._updated.values():
                    weight.grad = None

    @contextlib.contextmanager
    def on_masters(self) -> Iterator[None]:
        """For the block, let each weight with a master be that master, and give each gradient its weight's dtype.

        This is the one place where a master gets its gradient, and where it is written back to its weight.
        """
        if self._is_offloaded:
            self._move_stores()  # an optimizer's own `load_state_dict` puts the state on its weights' device
        self.masters.begin(self._trained())
        weights = [*self._trained(), *(self.average.values if self.average else ())]
        with self.masters.in_place(weights), gradients.like_their_weights(self._updated.values()):
            yield

    def switch(self, training: bool) -> list[Tensor]:
        """Give the optimizers that have modes this one, and return the weights that they may have rewritten."""
        # A parameter that has been frozen since its last step still has state, and so is switched too.
        weights = [
            weight
            for weight in self._updated.values()
            if weight.requires_grad or any(optimizer.state.get(weight) for optimizer in self.optimizers)
        ]
        if self._is_offloaded:
            self._move_stores()
        with self.masters.in_place(weights):
            set_mode(self.optimizers, training)
        return weights

    def _move_stores(self) -> None:
        """Bring the optimizers' state, the masters and the average to the device on which the optimizers work."""
        device, updated = self.masters.device, set(self._updated.values())
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for weight in updated.intersection(group["params"]):
                    move_state(optimizer.state.get(weight, {}), group, device)
        for store in (self.masters.values, self.average.values if self.average else {}):
            for weight in store:
                store[weight] = store[weight].to(device)

    def _trained(self) -> Iterator[Tensor]:
        """Yield the parameters or shards that the next step would update on this worker."""
        return (part for parameter, part in self._updated.items() if parameter.requires_grad or part.grad is not None)

    def step_schedulers(self) -> None:
        """Advance the learning rates by one step."""
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    @property
    def lr(self) -> float:
        """The learning rate of the group that uses the first optimizer's default. Setting it scales all alike."""
        return float(self.optimizers[0].param_groups[self._main_group]["lr"])

    @lr.setter
    def lr(self, rate: float) -> None:
        for optimizer, ratios in zip(self.optimizers, self._lr_ratios, strict=True):
            for group, ratio in zip(optimizer.param_groups, ratios, strict=False):
                if ratio is not None:
                    group["lr"] = rate * ratio


def _is_stock(optimizer: Optimizer) -> bool:
    """Return whether this is an optimizer of torch's, with its class's own `step` and no hooks."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and "step" not in vars(optimizer) and not private.has_step_hooks(optimizer)


def _is_unpatched(optimizer: Optimizer) -> bool:
    step = vars(optimizer).get("step")  # a scheduler of torch's wraps the class's own
    return step is None or getattr(step, "__wrapped__", None) is type(optimizer).step


def _lr_ratios(optimizer: Optimizer, main_rate: Any) -> list[float | None]:
    """Return each group's learning rate as a multiple of `main_rate`, or None for a group that has no rate."""
    if not main_rate:
        return [1.0] * len(optimizer.param_groups)
    return [None if group.get("lr") is None else float(group["lr"] / main_rate) for group in optimizer.param_groups]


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


def _check(optimizers: list[Any], parameters: dict[str, Tensor]) -> None:
    """Raise a `ConfigError` if the factory's result cannot be used in a pipeline."""
    if not optimizers:
        raise ConfigError("optimizer= returned no optimizers. Return one, or a list of them.")
    names = {id(parameter): name for name, parameter in parameters.items()}
    taken: set[int] = set()
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"optimizer= must return a torch.optim.Optimizer, or a list of them, but returned a "
                f"{type(optimizer).__name__}."
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS needs all parameters in one process. Use an optimizer that treats each by itself.")
        members = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not members <= names.keys():
            raise ConfigError(
                "The optimizer holds parameters that are not the pipeline's. "
                "Build it from its argument: optimizer=lambda parameters: torch.optim.AdamW(parameters)."
            )
        if shared := [name for member, name in names.items() if member in members and member in taken]:
            raise ConfigError(
                f"Both {type(optimizer).__name__} and an earlier optimizer hold {listing(shared, 3)}, which would be "
                "updated twice. Give each parameter to one optimizer."
            )
        taken |= members
