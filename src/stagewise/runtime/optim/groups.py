"""Narrow one optimizer's parameter groups to a worker's parameters, and remember what they are in the whole model."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor


class GroupEdits(NamedTuple):
    """What the user has changed in one worker's parameter groups."""

    moved: dict[str, int | None]
    """For each parameter that has joined or left a group, the position of its group now, or None if it has none."""
    new_groups: dict[int, dict[str, Any]]
    """The settings of each added group, by its position."""


class Groups:
    """The parameter groups of an optimizer that has just been built on the whole model's `parameters`."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: dict[str, Tensor]) -> None:
        self.optimizer, self._parameters = optimizer, parameters
        self._stands_for: dict[int, Tensor] = {}
        """The parameter behind each member of the groups, by the member's id."""
        self._all_params = [list(group["params"]) for group in optimizer.param_groups]
        """Each group's parameters in the whole model."""
        self._narrowed_to = self._members()

    def are_unedited(self) -> bool:
        """Return whether the groups are as `narrow` has left them."""
        return len(self._narrowed_to) == len(self._all_params) and self._members() == self._narrowed_to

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

    def merge(self, local: GroupEdits, everyones: list[GroupEdits]) -> None:
        """Make all workers' edits part of the whole model's groups, so that they follow a parameter that moves."""
        groups, count = self.optimizer.param_groups, len(self._all_params)
        # Workers that have added a group with the same settings at the same position mean one group.
        added = {(at, _text_of(settings)): settings for edits in everyones for at, settings in edits.new_groups.items()}
        local_groups = {(at, _text_of(settings)): groups[at] for at, settings in local.new_groups.items()}
        groups[count:] = [local_groups.get(key) or settings | {"params": []} for key, settings in added.items()]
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


def _text_of(settings: dict[str, Any]) -> str:
    """Describe a group's settings alike in every process, and so without the addresses of objects."""
    return re.sub(r" at 0x\w+", "", repr(settings))
