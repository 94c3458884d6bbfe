"""Save and load the optimizer's and the scheduler's sections of a checkpoint.

`Optimizer.state_dict` numbers the parameters, and the numbers change with the plan. `load_state_dict` also rounds all
state to the parameter's dtype. So the state is read and written directly, by parameter name.

Several optimizers are stored like one that has all their groups. Their other keys, and their schedulers' states, are
lists.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.errors import ConfigError, listing
from stagewise.model.state.gradients import is_narrow, laid_out_like
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.optim.masters import convert_state, move_state
from stagewise.runtime.optim.optimizer import Optimization, kind_of
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying.failures import MayFail
from stagewise.values.nested import leaves, map_tensors

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
"""The keys of a parameter group that are not hyperparameters."""
_MAX_ITEMS = 100
"""How many items of one setting are compared. A scheduler may hold a rate for every step."""


class ParamGroup(NamedTuple):
    """One worker's view of a parameter group: the names of the members that it updates, and the group's settings."""

    parameters: list[str]
    settings: dict[str, Any]


def groups(model: LocalModel, optimization: Optimization) -> list[ParamGroup]:
    """Return this worker's view of each parameter group."""
    names = {id(parameter): name for name, parameter in model.param_placement.updated.items()}
    return [
        ParamGroup(
            [names[id(parameter)] for parameter in group["params"]],
            {key: value for key, value in group.items() if key != "params"},
        )
        for group in optimization.param_groups
    ]


def settings(rank: RankState) -> dict[str, str]:
    """Return the numbers and flags of the optimizer and the scheduler, which a load would replace, as text."""
    optimization = rank.training.optimization
    if optimization is None:
        return {}
    values: dict[str, Any] = {}
    for index, group in enumerate(optimization.param_groups):
        place = f" of parameter group {index}" if index else ""
        values |= {f"{key}{place}": value for key, value in group.items() if key not in _NOT_SETTINGS}
    for index, scheduler in enumerate(optimization.schedulers):
        owner = f"scheduler {index}" if index else "the scheduler"
        # A pipeline that never saves needs no `state_dict`.
        with MayFail("The scheduler's settings are not recorded, since its state_dict fails"):
            values |= {f"{owner}'s {key}": value for key, value in scheduler.state_dict().items()}
    texts = {}
    for name, value in values.items():
        for path, leaf in itertools.islice(leaves(value, name), _MAX_ITEMS):
            if isinstance(leaf, Tensor) and leaf.numel() == 1:
                leaf = leaf.item()
            if isinstance(leaf, float | int | str | None):
                texts[path] = f"{leaf:.12g}" if isinstance(leaf, float) else str(leaf)
    return texts


def sections(model: LocalModel, optimization: Optimization, views: Sequence[list[ParamGroup]]) -> Sections:
    """Return the entries that this worker writes, given every worker's `groups`.

    Each worker writes the state of the parameters that it owns, and global rank 0 writes everything else.
    """
    optimizers, schedulers, owned = optimization.optimizers, optimization.schedulers, model.param_placement.owned()
    state = {name: item.state[tensor] for name, tensor in owned.items() for item in optimizers if tensor in item.state}
    if model.context.global_rank > 0:
        return {"optimizer_state": state}
    if kind := kind_of(scheduler for scheduler in schedulers if not hasattr(scheduler, "load_state_dict")):
        raise ConfigError(f"Nothing was saved: give the scheduler {kind} state_dict and load_state_dict.")
    extras = [
        {key: value for key, value in optimizer.state_dict().items() if key not in ("state", "param_groups")}
        for optimizer in optimizers
    ]
    scheduler_states = [scheduler.state_dict() for scheduler in schedulers]
    counts = [len(view) for view in views]
    if len(set(counts)) > 1:
        raise ConfigError(f"Nothing was saved: the ranks have {listing(counts)} parameter groups. Give each the same.")
    merged = [_merged_group(model, index, [view[index] for view in views]) for index in range(counts[0])]
    return {
        "optimizer_state": state,
        "optimizer": {"class": kind_of(optimizers), "groups": merged, "other": _stored(extras)},
        "scheduler": {"class": kind_of(schedulers), "state": _stored(scheduler_states)} if schedulers else {},
    }


def check(model: LocalModel, optimization: Optimization, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint of another optimizer or scheduler, and verify the checksums of what this worker will load."""
    for section, live in (("optimizer", optimization.optimizers), ("scheduler", optimization.schedulers)):
        kind = checkpoint.read(section, "class")
        if kind != kind_of(live):
            raise _misfit(checkpoint, f"its {section} is {kind}, but the pipeline's is {kind_of(live)}")
    saved, views = checkpoint.read("optimizer", "groups"), groups(model, optimization)
    if len(saved) != len(views):
        raise _misfit(checkpoint, f"it has {len(saved)} parameter groups, but the pipeline has {len(views)}")
    for index, (group, view) in enumerate(zip(saved, views, strict=True)):
        if differing := (model.param_placement.updated.keys() & group["parameters"]) ^ set(view.parameters):
            raise _misfit(checkpoint, f"parameter group {index} differs in {listing(sorted(differing))}")
    checkpoint.check("optimizer", ["other"])
    checkpoint.check("optimizer_state", model.param_placement.updated, model.param_placement.region)
    for scheduler, state in _paired(optimization.schedulers, checkpoint.read("scheduler", "state")):
        _check_scheduler(scheduler, state, checkpoint)


def load(model: LocalModel, optimization: Optimization, checkpoint: Checkpoint) -> None:
    """Load the schedulers, the groups' settings, and the state of the parameters that this worker updates."""
    for optimizer, extras in _paired(optimization.optimizers, checkpoint.read("optimizer", "other")):
        if extras:
            optimizer.load_state_dict(optimizer.state_dict() | extras)
        optimizer.state.clear()
    for scheduler, state in _paired(optimization.schedulers, checkpoint.read("scheduler", "state")):
        scheduler.load_state_dict(state)
    live = [(optimizer, group) for optimizer in optimization.optimizers for group in optimizer.param_groups]
    optimization.in_train_mode = None  # the groups' settings have the mode that was saved
    saved_groups = checkpoint.read("optimizer", "groups")
    has_lost_masters = bool(checkpoint.names("masters")) and not model.options.precision
    for (optimizer, group), view, saved in zip(live, groups(model, optimization), saved_groups, strict=True):
        group.update({key: _on_device_of(group.get(key), value) for key, value in saved["settings"].items()})
        for name, parameter in zip(view.parameters, group["params"], strict=True):
            state = checkpoint.read("optimizer_state", name, model.param_placement.region(name))
            if state is not None:
                if has_lost_masters and is_narrow(parameter):
                    convert_state(state, parameter, torch.float32, parameter.dtype)
                move_state(state, group, optimization.masters.device)
                optimizer.state[parameter] = laid_out_like(parameter, state)


def _stored(values: list[Any]) -> Any:
    """Return the entry that holds a value for each optimizer or scheduler. A single value is stored as it is."""
    return values[0] if len(values) == 1 else values


def _paired(owners: list[Any], entry: Any) -> list[tuple[Any, Any]]:
    """Undo `_stored`: return each optimizer or scheduler with its value."""
    if len(owners) > 1:
        return list(zip(owners, entry, strict=True))
    return [(owner, entry) for owner in owners]


def _merged_group(model: LocalModel, index: int, views: list[ParamGroup]) -> dict[str, Any]:
    """Merge all workers' views of one parameter group. The workers that update its members must agree on settings."""
    views = list({id(view): view for view in views if view.parameters}.values()) or views[:1]
    for key in views[0].settings:
        values = sorted({repr(map_tensors(Tensor.tolist, view.settings.get(key))) for view in views})
        if len(values) > 1:
            raise ConfigError(
                f"Nothing was saved: {key} of parameter group {index} differs between ranks ({listing(values)}), so no "
                "other split could go on from it. Give such parameters groups of their own, with param_groups=."
            )
    members = {name for view in views for name in view.parameters}
    return {"parameters": [name for name in model.tensors if name in members], "settings": views[0].settings}


def _check_scheduler(scheduler: Any, saved: Any, checkpoint: Checkpoint) -> None:
    """Let the scheduler load the saved state and then its own again, since only it knows whether a state fits."""
    current = copy.deepcopy(scheduler.state_dict())
    try:
        scheduler.load_state_dict(saved)
    except Exception as error:
        raise _misfit(checkpoint, f"the scheduler refuses its state with {type(error).__name__}: {error}") from None
    finally:
        scheduler.load_state_dict(current)


def _on_device_of(old: Any, new: Any) -> Any:
    """Return the new value of a setting, on the old value's device if both are tensors."""
    return new.to(old.device) if isinstance(old, Tensor) and isinstance(new, Tensor) else new


def _misfit(checkpoint: Checkpoint, fault: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint {checkpoint.folder} does not fit, so nothing was loaded: {fault}. "
        "Give the pipeline the options that it had, or load with model_only=True."
    )
