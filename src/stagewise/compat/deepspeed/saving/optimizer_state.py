"""Read a checkpoint's optimizer state, and arrange it by parameter name.

The adapter saves it by name already. DeepSpeed saves it in one of four forms:

fp32           torch's own state dict, which identifies parameters by position
fp16, unfused  the same, with an fp32 master for each parameter
fp16, fused    one flat fp32 tensor for each group, with state of the same length
ZeRO or bf16   each replica's shard of those flat tensors, with a map from names to ranges
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import stagewise as sw
from stagewise.compat.deepspeed.execution.weights import Weights
from stagewise.compat.deepspeed.saving.layout import MARK, Folder, read

_SHARDS_KEY = "single_partition_of_fp32_groups"
"""DeepSpeed's key for a replica's shard of each group's flat master weights."""

Entries = dict[str, Any]


class _Fragment(NamedTuple):
    """The range of a group's flat master weights, and of their state, that belongs to one parameter."""

    masters: Tensor
    state: Entries
    span: slice


class SavedOptimizer:
    """An optimizer's saved state and master weights, by parameter name.

    Constructing it reads the saved `stages` in order, until the state of every parameter in `weights` is found. The
    first stage that has a name counts. `same_stages` says that the checkpoint has as many stages as this job. Only
    then can state that was saved by position be matched with the parameters.

    Raises:
        sw.ConfigError: The saved optimizer does not fit `weights`.
    """

    def __init__(self, folder: Folder, stages: Sequence[int], weights: Weights, same_stages: bool) -> None:
        self._folder = folder
        self._weights = weights
        self.groups: list[Entries] = []
        """The settings of each parameter group, with the parameters' names under "params"."""
        self.state: dict[str, Entries] = {}
        self.masters: dict[str, Tensor] = {}
        self.loss_scale: float | None = None
        wanted = {name for names in weights.group_names for name in names if name}
        for stage in stages:
            content = read(folder.stage_file(stage))
            shards = self._read_shards(stage, content)
            if MARK in content:
                self._add_by_name(shards)
            elif _SHARDS_KEY in shards[0]:
                self._add_zero_shards(shards)
            elif same_stages:
                self._add_by_position(shards[0])
                break
            else:
                self._refuse("DeepSpeed saved it by position, for another number of stages")
            if wanted <= self.state.keys():
                break
        for name, weight in weights.parameters.items():
            values = [*self.state.get(name, {}).values(), self.masters.get(name)]
            if not all(_shape_fits(value, weight) for value in values if isinstance(value, Tensor)):
                self._refuse(f"its state for {name} has another shape")

    def _refuse(self, reason: str) -> NoReturn:
        raise sw.ConfigError(
            f"Nothing was loaded: the optimizer does not fit {self._folder.path}, since {reason}. Set the program up "
            "as it was, or give load_optimizer_states=False."
        )

    def _read_shards(self, stage: int, content: Entries) -> list[Entries]:
        """Return each replica's shard of a stage's optimizer, or a list of the one state dict if it is not sharded."""
        state_dict = content.get("optimizer")
        # With bf16, DeepSpeed repeats one shard in the stage's file.
        if state_dict is not None and _SHARDS_KEY not in state_dict:
            return [state_dict]
        bf16 = content[MARK]["bf16"] if MARK in content else self._folder.shard_file(stage, 0, bf16=True).exists()
        files = [self._folder.shard_file(stage, dp_rank, bf16) for dp_rank in range(content["dp_world_size"])]
        if not files[0].exists():
            self._refuse("it has none")
        return [read(file)["optimizer_state_dict"] for file in files]

    def _add_by_name(self, shards: list[Entries]) -> None:
        """Add the adapter's own form."""
        for shard in shards:
            self.groups += shard["param_groups"]
            self.state = shard["state"] | self.state
            self.masters = shard["masters"] | self.masters
            self.loss_scale = shard["cur_scale"]

    def _add_zero_shards(self, shards: list[Entries]) -> None:
        """Add DeepSpeed's form for ZeRO and bf16, in which a parameter may span the shards of several replicas."""
        if "param_slice_mappings" not in shards[0] or not isinstance(shards[0]["base_optimizer_state"], dict):
            self._refuse("its shards are elastic, or older than the map of their names")
        self.loss_scale = self.loss_scale or getattr(shards[0].get("loss_scaler"), "cur_scale", None)
        for index, group in enumerate(shards[0]["base_optimizer_state"]["param_groups"]):
            fragments: dict[str, list[_Fragment]] = {}
            for shard in shards:
                for name, place in shard["param_slice_mappings"][index].items():
                    state = shard["base_optimizer_state"]["state"].get(group["params"][0], {})
                    span = slice(place.start, place.start + place.numel)
                    fragments.setdefault(name, []).append(_Fragment(shard[_SHARDS_KEY][index], state, span))
            self.groups.append(group | {"params": list(fragments)})
            for name in fragments.keys() & self._weights.parameters.keys():
                self._add_fragments(name, fragments[name], group)

    def _add_by_position(self, content: Entries) -> None:
        """Add one of DeepSpeed's forms for fp32 and fp16, which list the parameters in the optimizer's order."""
        state_dict = content.get("optimizer_state_dict", content)
        states = state_dict["state"]
        self.loss_scale = content.get("cur_scale")
        groups = [group for group in state_dict["param_groups"] if group["params"]]
        group_names = [names for names in self._weights.group_names if names]
        if len(groups) != len(group_names):
            self._refuse(f"it has {len(groups)} parameter groups, and this stage {len(group_names)}")
        for index, (group, names) in enumerate(zip(groups, group_names, strict=True)):
            self.groups.append(group | {"params": names})
            keys = group["params"]
            if "fp32_groups_flat" in content:
                self._add_flat_group(content["fp32_groups_flat"][index], states.get(keys[0], {}), group, names)
                continue
            if len(names) != len(keys):
                self._refuse(f"its group {index} has {len(keys)} parameters, and this stage's {len(names)}")
            for position, (name, key) in enumerate(zip(names, keys, strict=True)):
                if name and key in states:
                    self.state[name] = states[key] | _step_entry(group, states)
                if name and "fp32_groups" in content:
                    self.masters[name] = content["fp32_groups"][index][position]

    def _add_flat_group(self, masters: Tensor, state: Entries, group: Entries, names: list[str | None]) -> None:
        """Divide a group's flat master weights and state among its trainable parameters."""
        parameters = self._weights.parameters
        sizes = {name: parameters[name].numel() for name in names if name and parameters[name].requires_grad}
        if sum(sizes.values()) != len(masters):
            self._refuse(f"it has a group of {len(masters)} elements, and this stage one of {sum(sizes.values())}")
        start = 0
        for name, size in sizes.items():
            self._add_fragments(name, [_Fragment(masters, state, slice(start, start + size))], group)
            start += size

    def _add_fragments(self, name: str, fragments: list[_Fragment], group: Entries) -> None:
        """Join a parameter's fragments into tensors of its shape."""
        weight = self._weights.parameters[name]
        master = torch.cat([fragment.masters[fragment.span] for fragment in fragments])
        if len(master) != weight.numel():
            self._refuse(f"it has {len(master)} elements of {name}, which has {weight.numel()}")
        self.masters.setdefault(name, master.view(weight.shape))
        state = dict(fragments[0].state)
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim > 0:
                state[key] = torch.cat([part.state[key][part.span] for part in fragments]).view(weight.shape)
        if state:
            self.state.setdefault(name, _step_entry(group, {}) | state)


def _step_entry(group: Entries, states: dict[Any, Entries]) -> Entries:
    """Return `{"step": count}` for a group of one of DeepSpeed's fused optimizers, and otherwise an empty dict.

    Those count steps once in the group, or only in the state of its last parameter. They are recognized by the
    setting "bias_correction".
    """
    candidates = [group, *(states.get(key, {}) for key in group["params"])]
    counts = [entries["step"] for entries in candidates if "step" in entries]
    return {"step": max(counts)} if counts and "bias_correction" in group else {}


def _shape_fits(state: Tensor, weight: Tensor) -> bool:
    """Accept a scalar, and the weight's shape with any sizes replaced by 1, as for a statistic of each row."""
    if state.ndim != weight.ndim:
        return state.ndim == 0
    return all(size in (1, full) for size, full in zip(state.shape, weight.shape, strict=True))
