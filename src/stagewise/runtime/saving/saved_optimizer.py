"""The optimizer's and the scheduler's sections of a checkpoint.

`Optimizer.state_dict` numbers the parameters, which differ with the plan, and `load_state_dict` rounds all state
to the parameter's dtype. So state is taken and put back by name, as it is when a parameter moves.
"""

import contextlib
import copy
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.errors import ConfigError, listing
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.rank import RankState
from stagewise.values.nested import leaves, map_tensors

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_ITEMS = 100
"""How many items of one setting are compared. A scheduler may hold a rate for every step."""


class ParamGroup(NamedTuple):
    """One rank's view of a parameter group."""

    parameters: list[str]
    settings: dict[str, Any]


def groups(rank: RankState) -> list[ParamGroup]:
    names = {id(parameter): name for name, parameter in rank.model.param_placement.updated.items()}
    return [
        ParamGroup(
            [names[id(p)] for p in group["params"]], {key: item for key, item in group.items() if key != "params"}
        )
        for group in (rank.training.optimization.optimizer.param_groups if rank.training.optimization else ())
    ]


def settings(rank: RankState) -> dict[str, str]:
    """Return the numbers and flags of the optimizer and the scheduler, which a load would replace."""
    if rank.training.optimization is None:
        return {}
    optimizer, scheduler = rank.training.optimization.optimizer, rank.training.optimization.scheduler
    values: dict[str, Any] = {}
    for index, group in enumerate(optimizer.param_groups):
        place = f" of parameter group {index}" if index else ""
        values |= {f"{key}{place}": value for key, value in group.items() if key not in _NOT_SETTINGS}
    if scheduler is not None:
        with contextlib.suppress(Exception):  # a pipeline that never saves needs no state_dict
            values |= {f"the scheduler's {key}": value for key, value in scheduler.state_dict().items()}
    found = {}
    for name, value in values.items():
        for path, leaf in itertools.islice(leaves(value, name), _ITEMS):
            if isinstance(leaf, Tensor) and leaf.numel() == 1:
                leaf = leaf.item()
            if isinstance(leaf, float):
                found[path] = f"{leaf:.12g}"
            elif isinstance(leaf, int | str | None):
                found[path] = str(leaf)
    return found


def sections(rank: RankState, views: list[list[ParamGroup]]) -> Sections:
    """What this rank speaks for, given every rank's groups."""
    if rank.training.optimization is None:
        return {}
    optimizer, scheduler = rank.training.optimization.optimizer, rank.training.optimization.scheduler
    state = {name: optimizer.state[p] for name, p in rank.model.param_placement.owned().items() if p in optimizer.state}
    if rank.context.global_rank:
        return {"optimizer_state": state}
    if scheduler is not None and not hasattr(scheduler, "load_state_dict"):
        raise ConfigError(f"Nothing was saved: give the scheduler {_kind(scheduler)} state_dict and load_state_dict.")
    other = {key: item for key, item in optimizer.state_dict().items() if key not in ("state", "param_groups")}
    whole = [_joined(rank, index, views) for index in range(max(map(len, views)))]
    return {
        "optimizer_state": state,
        "optimizer": {"class": _kind(optimizer), "groups": whole, "other": other},
        "scheduler": {} if scheduler is None else {"class": _kind(scheduler), "state": scheduler.state_dict()},
    }


def check(rank: RankState, checkpoint: Checkpoint) -> None:
    if rank.training.optimization is None:
        return
    if fault := _fault(rank, rank.training.optimization, checkpoint):
        raise _misfit(checkpoint, fault)
    checkpoint.check("optimizer", ["other"])
    checkpoint.check("optimizer_state", rank.model.param_placement.updated)
    if (scheduler := rank.training.optimization.scheduler) is not None:
        _rehearse(scheduler, checkpoint)


def load(rank: RankState, checkpoint: Checkpoint) -> None:
    if rank.training.optimization is None:
        return
    optimizer, scheduler = rank.training.optimization.optimizer, rank.training.optimization.scheduler
    if other := checkpoint.read("optimizer", "other"):
        optimizer.load_state_dict(optimizer.state_dict() | other)
    optimizer.state.clear()
    if scheduler is not None:
        scheduler.load_state_dict(checkpoint.read("scheduler", "state"))
    for group, own, saved in zip(
        optimizer.param_groups, groups(rank), checkpoint.read("optimizer", "groups"), strict=True
    ):
        group.update({key: _beside(group.get(key), item) for key, item in saved["settings"].items()})
        for name, parameter in zip(own.parameters, group["params"], strict=True):
            if (state := checkpoint.read("optimizer_state", name)) is not None:
                optimizer.state[parameter] = _placed(
                    rank.model.param_placement.tensor_parallel.own(name, state), parameter, group
                )


def _joined(rank: RankState, index: int, views: list[list[ParamGroup]]) -> dict[str, Any]:
    if len(set(counts := [len(view) for view in views])) > 1:
        raise ConfigError(f"Nothing was saved: the ranks have {listing(counts)} parameter groups. Give each the same.")
    holding = [view[index] for view in views if view[index].parameters] or [views[0][index]]
    for key in holding[0].settings:
        if len(found := {repr(map_tensors(Tensor.tolist, group.settings.get(key))) for group in holding}) > 1:
            raise ConfigError(
                f"Nothing was saved: {key} of parameter group {index} differs between ranks ({listing(sorted(found))})"
                ", so no other split could go on from it. Give such parameters groups of their own, with param_groups=."
            )
    members = {name for group in holding for name in group.parameters}
    return {"parameters": [name for name in rank.model.tensors if name in members], "settings": holding[0].settings}


def _fault(rank: RankState, optimization: Optimization, checkpoint: Checkpoint) -> str:
    for section, live in (("optimizer", optimization.optimizer), ("scheduler", optimization.scheduler)):
        if (kind := checkpoint.read(section, "class")) != _kind(live):
            return f"its {section} is {kind}, but the pipeline's is {_kind(live)}"
    saved, own = checkpoint.read("optimizer", "groups"), groups(rank)
    if len(saved) != len(own):
        return f"it has {len(saved)} parameter groups, but the pipeline has {len(own)}"
    for index, (group, view) in enumerate(zip(saved, own, strict=True)):
        if wrong := (rank.model.param_placement.updated.keys() & group["parameters"]) ^ set(view.parameters):
            return f"parameter group {index} differs in {listing(sorted(wrong))}"
    return ""


def _rehearse(scheduler: Any, checkpoint: Checkpoint) -> None:
    """Only the scheduler knows whether a state fits it, so it takes the state and then its own again."""
    before, state = copy.deepcopy(scheduler.state_dict()), checkpoint.read("scheduler", "state")
    try:
        scheduler.load_state_dict(state)
    except Exception as error:
        raise _misfit(checkpoint, f"the scheduler refuses its state with {type(error).__name__}: {error}") from None
    finally:
        scheduler.load_state_dict(before)


def _placed(state: dict[Any, Any], parameter: Tensor, group: dict[str, Any]) -> dict[Any, Any]:
    """On the parameter's device, but for the count of steps, which torch's optimizers mostly keep on the CPU."""
    on_cpu = () if group.get("fused") or group.get("capturable") else ("step",)
    for key in state.keys() - on_cpu:
        state[key] = map_tensors(lambda tensor: tensor.to(parameter.device), state[key])
    return state


def _beside(old: Any, new: Any) -> Any:
    return new.to(old.device) if isinstance(old, Tensor) and isinstance(new, Tensor) else new


def _kind(value: object) -> str | None:
    return None if value is None else type(value).__name__


def _misfit(checkpoint: Checkpoint, fault: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint {checkpoint.folder} does not fit, so nothing was loaded: {fault}. "
        "Give the pipeline the options that it had, or load with model_only=True."
    )
