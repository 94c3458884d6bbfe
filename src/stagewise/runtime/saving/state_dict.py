"""Divide the unsplit model's state dict among the workers, and put it together again from their shares.

`Contents` does the dividing and joining in the caller's process. The functions are the workers' side. A tied tensor has
several keys, and travels once, under its first name.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise.errors import refuse_faults
from stagewise.model.state import absent, quantized
from stagewise.model.state.tensors import Tensors
from stagewise.parallel import ties
from stagewise.runtime.rank import RankState


class Contents(NamedTuple):
    """Describes the model's state dict, and says which workers need each tensor."""

    names: dict[str, str | None]
    """For each key, its tensor's first name. It is None for extra state, and for a buffer that was made later."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each whole tensor, by its first name."""
    recipients: dict[str, list[int]]
    """The global ranks to give each tensor to. They pass it on to the other replicas."""
    aliases: dict[str, str]
    """Maps every name of a parameter or buffer to its first name."""
    forms: dict[str, quantized.Form]
    """The form of each quantised weight, by its key. It travels packed, and not in its library's entries."""

    def joined(self, shares: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the state dict, given every worker's `share`. Keys that `names` lacks come last."""
        merged = {key: value for share in shares for key, value in share.items()}
        listed = {key: merged[name or key] for key, name in self.names.items() if (name or key) in merged}
        state = listed | {key: value for key, value in merged.items() if key not in self.aliases}
        return quantized.unpacked_state(state, self.forms)

    def divided(self, state: Mapping[str, Any], workers: int) -> list[dict[str, Any]]:
        """Return each worker's share of a state dict, or raise a `ConfigError` if any of it does not fit the model."""
        state = quantized.packed_state(state, self.forms)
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
        refuse_faults("The state dict does not fit the model, so nothing was loaded.", faults)
        return self.split({name or key: state[key] for key, name in self.names.items()}, workers)

    def split(self, values: Mapping[str, Any], workers: int) -> list[dict[str, Any]]:
        """Return each worker's share of the values, which go by first names. One without `recipients` goes to all."""
        shares: list[dict[str, Any]] = [{} for _ in range(workers)]
        for name, value in values.items():
            for worker in self.recipients.get(name, range(workers)):
                shares[worker][name] = value
        return shares


def contents(rank: RankState) -> Contents:
    """Describe the whole model's state dict. This needs no communication."""
    context, tensors, placement = rank.context, rank.model.tensors, rank.model.param_placement
    first_names = {id(tensor): name for name, tensor in tensors.items() if tensor is not None}
    names = {key: first_names.get(id(value)) for key, value in rank.model.front.root.state_dict(keep_vars=True).items()}
    shapes = {name: tuple(placement.whole_shapes.get(name, tensors[name].shape)) for name in first_names.values()}
    recipients = {
        name: [
            context.global_rank_of(pp_rank, dp_rank, tp_rank)
            for pp_rank in holders
            for dp_rank in placement.sources(name)
            for tp_rank in range(context.tp_size)
        ]
        for name, holders in placement.holders.items()
    }
    forms = tensors.forms()
    forms = {key: forms[name] for key, name in names.items() if name in forms}
    return Contents(names, shapes, recipients, tensors.names, forms)


def share(rank: RankState) -> dict[str, Any]:
    """Return copies, on the CPU, of the entries that this worker contributes. All workers must call this."""
    context, placement = rank.context, rank.model.param_placement
    owned = placement.gather(placement.owned())
    state = rank.model.front.root.state_dict(keep_vars=True)
    entries = {}
    for key, name in contents(rank).names.items():
        if name in owned:
            entries[name] = on_cpu(owned[name])
        elif name is None:  # it has no holder, so it comes from the rank that runs its module
            pp_rank = next((pp_rank for unit, pp_rank in rank.plan.unit_ranks.items() if key.startswith(f"{unit}.")), 0)
            if context.global_rank == context.global_rank_of(pp_rank, 0, 0):
                entries[key] = on_cpu(state[key]) if isinstance(state[key], Tensor) else copy.deepcopy(state[key])
    return entries


def load(rank: RankState, values: dict[str, Any]) -> None:
    """Load this worker's share, and copy its tensors to the other workers that hold them. All must call this."""
    root, tensors, placement = rank.model.front.root, rank.model.tensors, rank.model.param_placement

    def store() -> None:
        for name, value in values.items():
            path, _, key = name.rpartition(".")
            if name in tensors:  # an absent tensor would keep the caller's memory
                placement.store(name, value.detach().clone() if absent.is_absent(tensors[name]) else value.detach())
            elif key == "_extra_state":
                root.get_submodule(path).set_extra_state(copy.deepcopy(value))
            else:  # a buffer that its module made later
                setattr(root.get_submodule(path), key, value.to(rank.context.device, copy=True))

    rank.context.all_gather_pp("loading weights", store)
    ties.align(placement, rank.context, placement.holders)


def copy_into(root: nn.Module, state: Mapping[str, Any]) -> None:
    """Load a state dict into a plain model. Its own `load_state_dict` refuses or drops quantised weights' scales."""
    tensors = Tensors(root)
    forms = tensors.forms()
    forms = {key: forms[name] for key, name in tensors.names.items() if name in forms}
    rest = quantized.packed_state(state, forms)
    packed = {tensors.names[key]: rest.pop(key) for key in forms}
    root.load_state_dict(rest, strict=not forms)
    for name, data in packed.items():
        quantized.overwrite(tensors[name], tensors.layers[name], data)


def on_cpu(tensor: Tensor) -> Tensor:
    """Return a detached copy on the CPU, even of a tensor that is there already."""
    return tensor.detach().to("cpu", copy=True)
