"""Read a checkpoint's optimizer state, and arrange it by parameter name.

The adapter saves it by name already. DeepSpeed saves it in one of four forms:

fp32           torch's own state dict, which identifies parameters by position
fp16, unfused  the same, with an fp32 master for each parameter
fp16, fused    one flat fp32 tensor for each group, with state of the same length
ZeRO or bf16   each replica's shard of those flat tensors, with a map from names to ranges
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stagewise.compat.deepspeed.execution.weights import Weights
from stagewise.compat.deepspeed.saving.layout import MARK, Folder, read

_SHARDS_KEY = "single_partition_of_fp32_groups"
"""DeepSpeed's key for a replica's shard of each group's flat master weights."""

Entries = dict[str, Any]
Fragment = tuple[Tensor, Entries]
"""A range of one parameter's flattened master weight, and the optimizer's state for that range."""


class OptimizerMismatch(Exception):
    """The saved optimizer does not fit the engine's. The message is a clause that says why."""


@dataclass
class SavedOptimizer:
    """An optimizer's saved state and master weights, by parameter name."""

    groups: list[Entries] = field(default_factory=list)
    """The settings of each parameter group, with the parameters' names under "params"."""
    state: dict[str, Entries] = field(default_factory=dict)
    masters: dict[str, Tensor] = field(default_factory=dict)
    loss_scale: float | None = None

    def merge(self, other: "SavedOptimizer") -> None:
        """Add the entries of another stage or shard. Entries that are here already take precedence."""
        self.groups += other.groups
        self.state = other.state | self.state
        self.masters = other.masters | self.masters
        self.loss_scale = self.loss_scale or other.loss_scale


def read_optimizer(folder: Folder, stages: Iterable[int], weights: Weights, same_stages: bool) -> SavedOptimizer:
    """Read the saved `stages` in order, until the state of every parameter in `weights` is found.

    `same_stages` says that the checkpoint has as many stages as this job. Only then can state that was saved by
    position be matched with the parameters.
    """
    saved = SavedOptimizer()
    wanted = {name for names in weights.group_names for name in names if name}
    for stage in stages:
        content = read(folder.stage_file(stage))
        shards = _read_shards(folder, stage, content)
        if MARK in content:
            for shard in shards:
                saved.merge(SavedOptimizer(shard["param_groups"], shard["state"], shard["masters"], shard["cur_scale"]))
        elif _SHARDS_KEY in shards[0]:
            saved.merge(_from_zero_shards(shards, weights))
        elif same_stages:
            return _from_positions(shards[0], weights)
        else:
            raise OptimizerMismatch("DeepSpeed saved it by position, for another number of stages")
        if wanted <= saved.state.keys():
            break
    return saved


def _read_shards(folder: Folder, stage: int, content: Entries) -> list[Entries]:
    """Return each replica's shard of a stage's optimizer, or a list of the one state dict if it is not sharded."""
    state_dict = content.get("optimizer")
    # With bf16, DeepSpeed repeats one shard in the stage's file.
    if state_dict is not None and _SHARDS_KEY not in state_dict:
        return [state_dict]
    bf16 = content[MARK]["bf16"] if MARK in content else folder.shard_file(stage, 0, bf16=True).exists()
    if not folder.shard_file(stage, 0, bf16).exists():
        raise OptimizerMismatch("it has none")
    files = [folder.shard_file(stage, dp_rank, bf16) for dp_rank in range(content["dp_world_size"])]
    return [read(file)["optimizer_state_dict"] for file in files]


def _from_zero_shards(shards: list[Entries], weights: Weights) -> SavedOptimizer:
    """Convert DeepSpeed's form for ZeRO and bf16, in which a parameter may span the shards of several replicas."""
    if "param_slice_mappings" not in shards[0] or not isinstance(shards[0]["base_optimizer_state"], dict):
        raise OptimizerMismatch("its shards are elastic, or older than the map of their names")
    saved = SavedOptimizer(loss_scale=getattr(shards[0].get("loss_scaler"), "cur_scale", None))
    for index, group in enumerate(shards[0]["base_optimizer_state"]["param_groups"]):
        fragments: dict[str, list[Fragment]] = {}
        for shard in shards:
            flat = shard[_SHARDS_KEY][index]
            states = shard["base_optimizer_state"]["state"]
            for name, span in shard["param_slice_mappings"][index].items():
                fragments.setdefault(name, []).append(_fragment(flat, states, group, span.start, span.numel))
        saved.groups.append(group | {"params": list(fragments)})
        for name in fragments.keys() & weights.parameters.keys():
            _add_parameter(saved, name, fragments[name], weights, group)
    return saved


def _from_positions(content: Entries, weights: Weights) -> SavedOptimizer:
    """Convert DeepSpeed's forms for fp32 and fp16, which list the parameters in the optimizer's order."""
    state_dict = content.get("optimizer_state_dict", content)
    states = state_dict["state"]
    saved = SavedOptimizer(loss_scale=content.get("cur_scale"))
    groups = [group for group in state_dict["param_groups"] if group["params"]]
    group_names = [names for names in weights.group_names if names]
    if len(groups) != len(group_names):
        raise OptimizerMismatch(f"it has {len(groups)} parameter groups, and this stage {len(group_names)}")
    for index, (group, names) in enumerate(zip(groups, group_names, strict=True)):
        saved.groups.append(group | {"params": names})
        if "fp32_groups_flat" in content:
            _add_flat_group(saved, content["fp32_groups_flat"][index], states, group, names, weights)
            continue
        keys = group["params"]
        if len(names) != len(keys):
            raise OptimizerMismatch(f"its group {index} has {len(keys)} parameters, and this stage's {len(names)}")
        for position, (name, key) in enumerate(zip(names, keys, strict=True)):
            if name and key in states:
                saved.state[name] = states[key] | _step_entry(group, states)
            if name and "fp32_groups" in content:
                saved.masters[name] = content["fp32_groups"][index][position]
    return saved


def _add_flat_group(
    saved: SavedOptimizer, flat: Tensor, states: Entries, group: Entries, names: list[str | None], weights: Weights
) -> None:
    """Divide a group's flat master weights and state among its trainable parameters, and add those to `saved`."""
    parameters = weights.parameters
    sizes = {name: parameters[name].numel() for name in names if name and parameters[name].requires_grad}
    if sum(sizes.values()) != len(flat):
        raise OptimizerMismatch(f"it has a group of {len(flat)} elements, and this stage one of {sum(sizes.values())}")
    start = 0
    for name, size in sizes.items():
        _add_parameter(saved, name, [_fragment(flat, states, group, start, size)], weights, group)
        start += size


def _fragment(flat: Tensor, states: Entries, group: Entries, start: int, size: int) -> Fragment:
    """Cut a range out of a group's flat master weights, and out of the state of that one flat parameter."""
    span = slice(start, start + size)
    state = states.get(group["params"][0], {})
    return flat[span], {key: value[span] if _is_elementwise(value) else value for key, value in state.items()}


def _add_parameter(
    saved: SavedOptimizer, name: str, fragments: list[Fragment], weights: Weights, group: Entries
) -> None:
    """Join a parameter's fragments into tensors of its shape, and add them to `saved`."""
    weight = weights.parameters[name]
    masters, states = zip(*fragments, strict=True)
    size = sum(map(len, masters))
    if size != weight.numel():
        raise OptimizerMismatch(f"it has {size} elements of {name}, which has {weight.numel()}")
    saved.masters[name] = torch.cat(masters).view(weight.shape)
    joined = {
        key: torch.cat([state[key] for state in states]).view(weight.shape) if _is_elementwise(value) else value
        for key, value in states[0].items()
    }
    if joined:
        saved.state[name] = _step_entry(group, {}) | joined


def _step_entry(group: Entries, states: dict[Any, Entries]) -> Entries:
    """Return `{"step": count}` for a group of one of DeepSpeed's fused optimizers, and otherwise an empty dict.

    Those count steps once in the group, or only in the state of its last parameter. They are recognized by the
    setting "bias_correction".
    """
    candidates = [group, *(states.get(key, {}) for key in group["params"])]
    counts = [entries["step"] for entries in candidates if "step" in entries]
    return {"step": max(counts)} if counts and "bias_correction" in group else {}


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
