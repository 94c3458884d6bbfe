"""A checkpoint's optimizer state by parameter name, from the adapter's form or any of DeepSpeed's four."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stagewise.compat.deepspeed.execution.weights import Weights
from stagewise.compat.deepspeed.saving.layout import MARK, Folder, read

_FLAT = "single_partition_of_fp32_groups"

Entries = dict[str, Any]


class Misfit(Exception):
    """The saved optimizer is not this one."""


@dataclass
class SavedOptimizer:
    groups: list[Entries] = field(default_factory=list)
    """Their settings, with names as their "params"."""
    state: dict[str, Entries] = field(default_factory=dict)
    masters: dict[str, Tensor] = field(default_factory=dict)
    loss_scale: float | None = None

    def add(self, other: "SavedOptimizer") -> None:
        self.groups += other.groups
        self.state, self.masters = other.state | self.state, other.masters | self.masters
        self.loss_scale = self.loss_scale or other.loss_scale


def of_stages(folder: Folder, stages: Iterable[int], weights: Weights, same_stages: bool) -> SavedOptimizer:
    """Looks through `stages` until every parameter is found. Only with `same_stages` do positions mean anything."""
    saved, wanted = SavedOptimizer(), {name for names in weights.groups for name in names if name}
    for stage in stages:
        content = read(folder.stage(stage))
        parts = _parts(folder, stage, content)
        if MARK in content:
            for part in parts:
                saved.add(SavedOptimizer(part["param_groups"], part["state"], part["masters"], part["cur_scale"]))
        elif _FLAT in parts[0]:
            saved.add(_partitioned(parts, weights))
        elif same_stages:
            return _by_position(parts[0], weights)
        else:
            raise Misfit("DeepSpeed saved it by position, for another number of stages")
        if wanted <= saved.state.keys():
            break
    return saved


def _parts(folder: Folder, stage: int, content: Entries) -> list[Entries]:
    """The optimizer's state dict, or each replica's share of it."""
    if (whole := content.get("optimizer")) is not None and _FLAT not in whole:  # bf16 repeats a share here
        return [whole]
    bf16 = content[MARK]["bf16"] if MARK in content else folder.share(stage, 0, bf16=True).exists()
    if not folder.share(stage, 0, bf16).exists():
        raise Misfit("it has none")
    return [read(folder.share(stage, at, bf16))["optimizer_state_dict"] for at in range(content["dp_world_size"])]


def _partitioned(parts: list[Entries], weights: Weights) -> SavedOptimizer:
    """ZeRO and bf16: each group is one flat tensor, of which each replica has a stretch, with a map of names."""
    if "param_slice_mappings" not in parts[0] or not isinstance(parts[0]["base_optimizer_state"], dict):
        raise Misfit("its shares are elastic, or older than the map of their names")
    saved = SavedOptimizer(loss_scale=getattr(parts[0].get("loss_scaler"), "cur_scale", None))
    for index, group in enumerate(parts[0]["base_optimizer_state"]["param_groups"]):
        pieces: dict[str, list[tuple[Tensor, Entries]]] = {}
        for part in parts:
            flat, state = part[_FLAT][index], part["base_optimizer_state"]["state"]
            for name, at in part["param_slice_mappings"][index].items():
                pieces.setdefault(name, []).append(
                    _stretch(flat, state.get(group["params"][0], {}), at.start, at.numel)
                )
        saved.groups.append(group | {"params": list(pieces)})
        for name in pieces.keys() & weights.trained.keys():
            _join(saved, name, pieces[name], weights, group)
    return saved


def _by_position(content: Entries, weights: Weights) -> SavedOptimizer:
    """fp32 has torch's own state dict. fp16 adds a master for each parameter, or a flat one for each group."""
    inner, saved = content.get("optimizer_state_dict", content), SavedOptimizer(loss_scale=content.get("cur_scale"))
    own = [names for names in weights.groups if names]
    if len(own) != len(groups := [group for group in inner["param_groups"] if group["params"]]):
        raise Misfit(f"it has {len(groups)} parameter groups, and this stage {len(own)}")
    for index, (group, names) in enumerate(zip(groups, own, strict=True)):
        saved.groups.append(group | {"params": names})
        if "fp32_groups_flat" in content:
            _unflatten(saved, content["fp32_groups_flat"][index], inner["state"], group, names, weights)
            continue
        if len(names) != len(group["params"]):
            raise Misfit(f"its group {index} has {len(group['params'])} parameters, and this stage's {len(names)}")
        for at, (name, key) in enumerate(zip(names, group["params"], strict=True)):
            if name and key in inner["state"]:
                saved.state[name] = inner["state"][key] | _steps(group, inner["state"])
            if name and "fp32_groups" in content:
                saved.masters[name] = content["fp32_groups"][index][at]
    return saved


def _unflatten(
    saved: SavedOptimizer, flat: Tensor, states: Entries, group: Entries, names: list[str | None], weights: Weights
) -> None:
    sizes = {name: weights.trained[name].numel() for name in names if name and weights.trained[name].requires_grad}
    if sum(sizes.values()) != len(flat):
        raise Misfit(f"it has a group of {len(flat)} elements, and this stage one of {sum(sizes.values())}")
    start = 0
    for name, size in sizes.items():
        _join(saved, name, [_stretch(flat, states.get(group["params"][0], {}), start, size)], weights, group)
        start += size


def _stretch(flat: Tensor, state: Entries, start: int, size: int) -> tuple[Tensor, Entries]:
    own = {key: value[start : start + size] if _is_elementwise(value) else value for key, value in state.items()}
    return flat[start : start + size], own


def _join(
    saved: SavedOptimizer, name: str, pieces: list[tuple[Tensor, Entries]], weights: Weights, group: Entries
) -> None:
    like, (masters, states) = weights.trained[name], zip(*pieces, strict=True)
    if (size := sum(map(len, masters))) != like.numel():
        raise Misfit(f"it has {size} elements of {name}, which has {like.numel()}")
    saved.masters[name] = torch.cat(masters).view(like.shape)
    joined = {
        key: torch.cat([state[key] for state in states]).view(like.shape) if _is_elementwise(value) else value
        for key, value in states[0].items()
    }
    if joined:
        saved.state[name] = _steps(group, {}) | joined


def _steps(group: Entries, states: dict[Any, Entries]) -> Entries:
    """DeepSpeed's fused optimizers count steps in the state of a group's last parameter only, or once in the group."""
    counts = [
        entries["step"] for entries in (group, *(states.get(key, {}) for key in group["params"])) if "step" in entries
    ]
    return {"step": max(counts)} if counts and "bias_correction" in group else {}


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
