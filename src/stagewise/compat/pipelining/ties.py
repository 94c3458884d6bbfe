"""Handle tied parameters, which several traced stages use.

Each stage has a separate copy, so that a program with one optimizer for each stage does not update a tensor twice.
The pipeline ties the copies of different processes. Those of one process are one parameter only while a step runs.
"""

import contextlib
import copy
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

import stagewise as sw
from stagewise.compat.pipelining.partition import Place, Tie

Modules = Mapping[int, nn.Module]
"""This maps a stage's index to its module."""


def replicate(tie: Tie, modules: Modules) -> None:
    """Give each stage but the first a separate copy of a tied parameter."""
    parameter = _get(modules, tie[0])
    copies = {stage: copy.deepcopy(parameter) for stage, _ in tie if stage != tie[0].stage}
    for place in tie:
        _set(modules, place, copies.get(place.stage, parameter))


class LocalCopies:
    """Manages the tied parameters of which this process has several copies, since it has several stages."""

    def __init__(self, ties: Sequence[Tie], modules: Modules) -> None:
        self._modules = modules
        self._later_copies: list[tuple[Place, nn.Parameter, nn.Parameter]] = []
        """Each entry is a place, the copy that belongs there, and the first local copy of the same tie."""
        for tie in ties:
            local = {place: _get(modules, place) for place in tie if place.stage in modules}
            first: Any = next(iter(local.values()), None)
            self._later_copies += [(place, later, first) for place, later in local.items() if later is not first]

    @contextlib.contextmanager
    def retied(self) -> Iterator[None]:
        """Make all local stages use each tie's first local copy, for the length of this context."""
        for place, _, first in self._later_copies:
            _set(self._modules, place, first)
        try:
            yield
        finally:
            for place, later, _ in self._later_copies:
                _set(self._modules, place, later)

    def sync_copies(self) -> None:
        """Give each tie's later local copies the value and the gradient of its first local copy."""
        for _, later, first in self._later_copies:
            later.detach().copy_(first.detach())
            later.grad = None if first.grad is None else first.grad.clone()


class _Fingerprint(NamedTuple):
    """Describes one embedding's or linear layer's weight. `values` is its shape followed by its last elements."""

    label: str
    is_embedding: bool
    values: tuple[Any, ...]


def warn_of_lost_ties(pipeline: sw.Pipeline) -> None:
    """Warn if an embedding equals the weight of a linear layer in another process.

    When a program builds its stages by hand in separate processes, equal values are the only sign of a tie.
    """
    by_rank = pipeline.on_ranks(_fingerprints)
    weights = [(rank, weight) for rank, fingerprints in enumerate(by_rank) for weight in fingerprints]
    embeddings = {weight.values: (rank, weight.label) for rank, weight in weights if weight.is_embedding}
    for rank, weight in weights:
        if weight.is_embedding or weight.values not in embeddings:
            continue
        embedding_rank, embedding_label = embeddings[weight.values]
        if embedding_rank != rank:
            warnings.warn(
                f"{embedding_label} and {weight.label} have the same values, but are in separate processes. If they "
                "were tied, they will drift apart unless you sum their gradients. pipeline(model, ...) and "
                "stagewise.Pipeline(model) keep ties.",
                stacklevel=1,
            )


def _fingerprints(layers: nn.ModuleDict, _: Any) -> list[_Fingerprint]:
    fingerprints = []
    for stage, layer in layers.items():
        for name, module in layer.get_submodule("module").named_modules():
            if isinstance(module, nn.Embedding | nn.Linear) and module.weight.requires_grad:
                values = (*module.weight.shape, *module.weight.detach().flatten()[-16:].tolist())
                label = f"{name}.weight of stage {stage}".removeprefix(".")
                fingerprints.append(_Fingerprint(label, isinstance(module, nn.Embedding), values))
    return fingerprints


def _get(modules: Modules, place: Place) -> nn.Parameter:
    return operator.attrgetter(place.name)(modules[place.stage])


def _set(modules: Modules, place: Place, parameter: nn.Parameter) -> None:
    path, _, key = place.name.rpartition(".")
    setattr(modules[place.stage].get_submodule(path), key, parameter)
