"""Parameters that several stages use.

Each stage has a replica, so that an optimizer for each stage updates it once. While a step runs, the pipeline sees
one parameter in all those places, and so gives each the sum of the gradients.
"""

import contextlib
import copy
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

import stagewise as sw
from stagewise.compat.pipelining.partition import Place

Modules = Mapping[int, nn.Module]
"""By stage."""


class Tie(NamedTuple):
    places: list[Place]
    shape: torch.Size
    dtype: torch.dtype


def replicate(places: list[Place], modules: Modules) -> Tie:
    """Give each stage but the first a copy of the parameter."""
    parameter = _get(modules, places[0])
    replicas = {stage: copy.deepcopy(parameter) for stage, _ in places if stage != places[0].stage}
    for place in places:
        _set(modules, place, replicas.get(place.stage, parameter))
    return Tie(places, parameter.shape, parameter.dtype)


class Shared:
    """The ties as one process sees them."""

    def __init__(self, ties: Sequence[Tie], modules: Modules) -> None:
        self._modules = modules
        self.parameters: list[nn.Parameter] = []
        """For each tie, the first replica here; or if there is none, something of its shape."""
        self._others: list[tuple[Place, nn.Parameter, nn.Parameter]] = []
        for tie in ties:
            own = {place: _get(modules, place) for place in tie.places if place.stage in modules}
            first = next(iter(own.values()), nn.Parameter(torch.empty((), dtype=tie.dtype).expand(tie.shape), False))
            self.parameters.append(first)
            self._others += [(place, replica, first) for place, replica in own.items() if replica is not first]

    @contextlib.contextmanager
    def as_one(self) -> Iterator[None]:
        for place, _, first in self._others:
            _set(self._modules, place, first)
        try:
            yield
        finally:
            for place, replica, _ in self._others:
                _set(self._modules, place, replica)

    def hand_round(self) -> None:
        """Give this process's other replicas the first one's value and gradient."""
        for _, replica, first in self._others:
            replica.detach().copy_(first.detach())
            replica.grad = None if first.grad is None else first.grad.clone()


def warn_of_lost_ties(pipeline: sw.Pipeline) -> None:
    """Stages that were made by hand in separate processes show a tie only by its values."""
    weights = [(rank, *weight) for rank, own in enumerate(pipeline.on_ranks(_fingerprints)) for weight in own]
    embeddings = {values: (rank, name) for rank, name, is_embedding, values in weights if is_embedding}
    for rank, name, is_embedding, values in weights:
        if not is_embedding and embeddings.get(values, (rank,))[0] != rank:
            warnings.warn(
                f"{embeddings[values][1]} and {name} have the same values, but are in separate processes. If they "
                "were tied, they will drift apart unless you sum their gradients. pipeline(model, ...) and "
                "stagewise.Pipeline(model) keep ties.",
                stacklevel=1,
            )


def _fingerprints(layers: nn.ModuleDict, _: Any) -> list[tuple[str, bool, tuple[Any, ...]]]:
    found = []
    for stage, layer in layers.items():
        for name, module in layer.get_submodule("module").named_modules():
            if isinstance(module, nn.Embedding | nn.Linear) and module.weight.requires_grad:
                values = module.weight.detach().flatten()[-16:].tolist()
                label = f"{name}.weight of stage {stage}".removeprefix(".")
                found.append((label, isinstance(module, nn.Embedding), (*module.weight.shape, *values)))
    return found


def _get(modules: Modules, place: Place) -> nn.Parameter:
    return operator.attrgetter(place.name)(modules[place.stage])


def _set(modules: Modules, place: Place, parameter: nn.Parameter) -> None:
    path, _, key = place.name.rpartition(".")
    setattr(modules[place.stage].get_submodule(path), key, parameter)
