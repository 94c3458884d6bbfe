"""The whole model's state, under the unsplit model's keys: each rank's share of it, and putting the shares together."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent
from stagewise.parallel import ties
from stagewise.runtime.rank import RankState

_EXTRA = "_extra_state"


class Contents(NamedTuple):
    """What a state dict of the model holds, and where that lives."""

    names: dict[str, str | None]
    """For each key, its tensor's first name; None for other state."""
    shapes: dict[str, tuple[int, ...]]
    takers: dict[str, list[int]]
    """The workers to give each tensor to. They pass it on to other replicas."""
    aliases: dict[str, str]
    """Every name of each parameter and buffer, to its first."""

    def joined(self, shares: list[dict[str, Any]]) -> dict[str, Any]:
        merged = {key: value for share in shares for key, value in share.items()}
        listed = {key: merged[name or key] for key, name in self.names.items() if (name or key) in merged}
        return listed | {key: value for key, value in merged.items() if key not in self.aliases}

    def divided(self, state: Mapping[str, Any], workers: int) -> list[dict[str, Any]]:
        """Each rank's share of a state dict, once all of it has been found to fit."""
        shapes = {key: self.shapes[name] for key, name in self.names.items() if name and key in state}
        faults = {
            "missing": [key for key in self.names if key not in state],
            "not in the model": [key for key in state if key not in self.names],
            "of another shape": [
                f"{key} ({list(getattr(state[key], 'shape', ())) or repr(state[key])} for {list(shape)})"
                for key, shape in shapes.items()
                if not isinstance(state[key], Tensor) or state[key].shape != shape
            ],
        }
        if found := [f"{what}: {listing(keys)}" for what, keys in faults.items() if keys]:
            raise ConfigError("\n  ".join(["The state dict does not fit the model, so nothing was loaded.", *found]))
        return self.shared_out({name or key: state[key] for key, name in self.names.items()}, workers)

    def shared_out(self, values: Mapping[str, Any], workers: int) -> list[dict[str, Any]]:
        shares: list[dict[str, Any]] = [{} for _ in range(workers)]
        for name, value in values.items():
            for worker in self.takers.get(name, range(workers)):
                shares[worker][name] = value
        return shares


def contents(rank: RankState) -> Contents:
    first = {id(tensor): name for name, tensor in rank.model.tensors.items() if tensor is not None}
    names = {key: first.get(id(value)) for key, value in rank.model.front.root.state_dict(keep_vars=True).items()}
    context, param_placement = rank.context, rank.model.param_placement
    shapes = {
        name: tuple(param_placement.tensor_parallel.shapes.get(name, rank.model.tensors[name].shape))
        for name in first.values()
    }
    takers = {
        name: [
            context.global_rank_of(pp_rank, param_placement.source(name), slice_)
            for pp_rank in ranks
            for slice_ in range(context.tp_size)
        ]
        for name, ranks in param_placement.holders.items()
    }
    return Contents(names, shapes, takers, rank.model.tensors.names)


def share(rank: RankState) -> dict[str, Any]:
    """Copies, on the CPU, of what this worker speaks for."""
    owned, found, context = (
        rank.model.param_placement.tensor_parallel.whole(rank.model.param_placement.owned()),
        {},
        rank.context,
    )
    state = rank.model.front.root.state_dict(keep_vars=True)
    ranks = rank.plan.unit_ranks
    for key, name in contents(rank).names.items():
        if name in owned:
            found[name] = on_cpu(owned[name])
        elif name is None:
            pp_rank = next((pp_rank for unit, pp_rank in ranks.items() if key.startswith(f"{unit}.")), 0)
            if context.global_rank == context.global_rank_of(pp_rank, 0, 0):
                found[key] = on_cpu(state[key]) if isinstance(state[key], Tensor) else copy.deepcopy(state[key])
    return found


def load(rank: RankState, values: dict[str, Any]) -> None:
    rank.context.all_gather_pp("loading weights", lambda: _take(rank, values))
    ties.align(rank.model.param_placement, rank.context, rank.model.param_placement.held)


def _take(rank: RankState, values: dict[str, Any]) -> None:
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        if name in rank.model.tensors:
            tensor = rank.model.tensors[name]
            rank.model.param_placement.store(
                name, value.detach().clone() if absent.is_absent(tensor) else value.detach()
            )
        elif key == _EXTRA:
            rank.model.front.root.get_submodule(path).set_extra_state(copy.deepcopy(value))
        else:  # a buffer that its module made later
            setattr(rank.model.front.root.get_submodule(path), key, value.to(rank.context.device, copy=True))


def on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
