"""Keep the workers' optimizers in step with the loop's, which holds the settings and takes no step itself.

The loop's schedulers, callbacks and loggers go on working with its optimizer's `param_groups`.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.errors import ConfigError

_GROUP = "stagewise_group"
_METHODS = ("step", "zero_grad", "state_dict", "load_state_dict", "train", "eval")
"""The methods that the loop's optimizer gets in place of its own."""


class MirroredOptimizer:
    """Builds the workers' copies of `optimizer`, which updates parameters of `model`, and sends them its changes."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS needs all parameters in one process. Use an optimizer that treats each by itself.")
        self.optimizer, self._model = optimizer, model
        self._members = self._member_ids()
        self._sent: list[dict[str, Any]] = []
        """Each group's settings as the workers were last told."""
        self._has_loaded = False
        """Whether the loop's optimizer has a state, perhaps an empty one, that is to replace the workers'."""

    def options(self) -> dict[str, Any]:
        """Return the options with which a new pipeline has this optimizer."""
        self._members, self._sent = self._member_ids(), copy.deepcopy(self._settings())
        groups = self._group_numbers()
        own = vars(Optimizer([torch.empty(0, device="cpu")], {})).keys() | set(_METHODS)
        attributes = {name: value for name, value in vars(self.optimizer).items() if name not in own}
        # A warm-up may begin at a rate of 0, at which the pipeline's trial of the optimizer would see nothing.
        for settings in self._sent:
            settings.update({"lr": settings["initial_lr"]} if "initial_lr" in settings else {})
        build = functools.partial(_build, type(self.optimizer), self.optimizer.defaults, attributes, self._sent)
        return {"optimizer": copy.deepcopy(build), "param_groups": functools.partial(_group_of, groups)}

    def take_over(self, methods: dict[str, Callable[..., Any]]) -> None:
        """Replace the optimizer's methods. The pipeline itself switches an optimizer that has `train` and `eval`."""
        for name, method in methods.items():
            # A scheduler of torch's wraps a bound `step` and marks it, and warns if the mark is gone.
            function = functools.wraps(getattr(type(self.optimizer), name))(_without_self(method))
            vars(function).update(vars(getattr(self.optimizer, name)))
            vars(self.optimizer)[name] = types.MethodType(function, self.optimizer)
        for name in ("train", "eval"):
            if hasattr(self.optimizer, name):
                vars(self.optimizer)[name] = _nothing

    def send(self, pipe: sw.Pipeline) -> None:
        """Give the workers any new groups, and any state that has been loaded into the loop's optimizer."""
        if self._members != self._member_ids():
            self._members = self._member_ids()
            self._sent += copy.deepcopy(self._settings()[len(self._sent) :])
            pipe.on_ranks(functools.partial(_regroup, self._group_numbers(), self._sent))
        if (state := self.optimizer.state) or self._has_loaded:
            by_name = {name: state[parameter] for name, parameter in _named(self._model) if parameter in state}
            pipe.on_ranks(functools.partial(_load_state, by_name), masters=True)  # it may step in host memory
            state.clear()
            self._has_loaded = False
            self.resend_settings()

    def load_settings(self, saved: dict[str, Any]) -> None:
        """Load the groups' settings of a state dict, and leave the workers' state alone."""
        type(self.optimizer).load_state_dict(self.optimizer, saved | {"state": {}})
        self.resend_settings()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load the unsplit optimizer's state dict. The optimizer's own method would cast it to the meta device."""
        state = saved["state"]
        self.load_settings(saved)
        members = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        self.optimizer.state.update(
            {p: state[index] for p, index in zip(members, indices, strict=True) if index in state}
        )
        self._has_loaded = True

    def new_settings(self) -> list[dict[str, Any]]:
        """Return each group's settings that have changed since the last call.

        The others are not sent, since some optimizers keep counts of their own in their groups.
        """
        changes = [
            {key: value for key, value in settings.items() if key not in sent or not _equal(sent[key], value)}
            for settings, sent in zip(self._settings(), self._sent, strict=True)
        ]
        for sent, changed in zip(self._sent, changes, strict=True):
            sent.update(copy.deepcopy(changed))
        return changes

    def resend_settings(self) -> None:
        """Make the next step send all settings, since either side has loaded others."""
        self._sent = [{} for _ in self._sent]

    def state_dict(self, pipe: sw.Pipeline, with_state: bool = True) -> dict[str, Any]:
        """Return what the unsplit optimizer's `state_dict` would. Without the state, it has no key for that."""
        shares = pipe.on_ranks(functools.partial(_share, with_state))
        for group, sent, theirs in zip(self.optimizer.param_groups, self._sent, shares[0][0], strict=True):
            for key, value in theirs.items():
                if key in sent and _equal(sent[key], group.get(key)):
                    group[key], sent[key] = value, copy.deepcopy(value)
        parameters = dict(_named(self._model))
        self.optimizer.state.update({parameters[name]: state for _, share in shares for name, state in share.items()})
        try:
            state_dict = type(self.optimizer).state_dict(self.optimizer)
        finally:
            self.optimizer.state.clear()
        return state_dict if with_state else {"param_groups": state_dict["param_groups"]}

    def _settings(self) -> list[dict[str, Any]]:
        return list(map(_settings_of, self.optimizer.param_groups))

    def _member_ids(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def _group_numbers(self) -> dict[str, int]:
        """Return the number of each parameter's group, under all the parameter's names."""
        numbers = {member: number for number, members in enumerate(self._members) for member in members}
        if strangers := numbers.keys() - set(map(id, self._model.parameters())):
            raise ConfigError(
                f"The optimizer has {len(strangers)} parameters that are not the model's, which the pipeline cannot "
                "train. Make them part of the model."
            )
        return {name: numbers[id(parameter)] for name, parameter in _named(self._model) if id(parameter) in numbers}


def _named(model: nn.Module) -> list[tuple[str, Tensor]]:
    return list(model.named_parameters(remove_duplicate=False))


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return type(first) is type(second) and torch.equal(first.cpu(), second.cpu())
    return bool(first == second)


def _without_self(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, /, *args, **kwargs: method(*args, **kwargs)


def _nothing() -> None:
    pass


# The functions below run in the workers.


def _group_of(numbers: dict[str, int], name: str, _: nn.Parameter) -> dict[str, Any]:
    return {_GROUP: numbers.get(name)}


def _build(
    cls: Any, defaults: dict[str, Any], attributes: dict[str, Any], settings: list[dict[str, Any]], given: list[Any]
) -> Optimizer:
    """Build an optimizer like the loop's. Planning times one on plain tensors, which go into the first group."""
    groups: list[dict[str, Any]] = [copy.deepcopy(group) | {"params": []} for group in settings]
    for item in given:
        if isinstance(item, Tensor):
            groups[0]["params"].append(item)
        elif item[_GROUP] is not None:
            groups[item[_GROUP]]["params"] += item["params"]
    accepted = inspect.signature(cls).parameters
    optimizer = cls(groups, **{key: value for key, value in defaults.items() if key in accepted})
    vars(optimizer).update(copy.deepcopy(attributes))
    return optimizer


def _regroup(numbers: dict[str, int], settings: list[dict[str, Any]], modules: nn.Module, optimizer: Optimizer) -> None:
    for new in settings[len(optimizer.param_groups) :]:
        optimizer.add_param_group(new | {"params": []})
    members = {parameter: numbers[name] for name, parameter in _named(modules) if name in numbers}
    for number, group in enumerate(optimizer.param_groups):
        group["params"][:] = [parameter for parameter in members if members[parameter] == number]


def _load_state(by_name: dict[str, Any], modules: nn.Module, optimizer: Optimizer) -> None:
    names = {parameter: name for name, parameter in _named(modules)}
    members = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    state = {index: copy.deepcopy(by_name[name]) for index, name in enumerate(members) if name in by_name}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _share(with_state: bool, modules: nn.Module, optimizer: Optimizer) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the groups' settings, and this worker's state on the CPU by the parameters' names."""
    names = {parameter: name for name, parameter in _named(modules)}
    state = {
        names[parameter]: {k: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in values.items()}
        for parameter, values in (optimizer.state.items() if with_state else ())
        if values
    }
    return list(map(_settings_of, optimizer.param_groups)), state
