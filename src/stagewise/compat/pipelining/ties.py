"""Find and handle tied parameters, which several stages use.

Each traced stage has a separate copy, so that a program with one optimizer for each stage does not update a tensor
twice. The pipeline ties the copies of different processes. Those of one process are one only while a step runs.
"""

import contextlib
import copy
import itertools
import operator
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

import stagewise as sw

Ties = dict[str, str]
"""This maps the names of one stage's tied parameters to their keys, which are the same in all stages."""


def find_ties(modules: Sequence[nn.Module]) -> list[Ties]:
    """Return the ties of each stage's module. A key is the index of the first such stage, and the name there."""
    users = Counter(parameter for module in modules for parameter in module.parameters())
    keys: dict[nn.Parameter, str] = {}
    ties: list[Ties] = [{} for _ in modules]
    for stage, module in enumerate(modules):
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if users[parameter] > 1:
                ties[stage][name] = keys.setdefault(parameter, f"{stage}.{name}")
    return ties


def tied_parameters(ties: Ties, module: nn.Module) -> dict[Hashable, nn.Parameter]:
    """Return the copies of tied parameters that a stage's module has, each under its key."""
    return {key: operator.attrgetter(name)(module) for name, key in ties.items()}


def replicate(ties: Sequence[Ties], modules: Sequence[nn.Module]) -> None:
    """Give each stage a separate copy of each tied parameter that an earlier stage has too."""
    seen: set[str] = set()
    for stage_ties, module in zip(ties, modules, strict=True):
        earlier = {name: key for name, key in stage_ties.items() if key in seen}
        copies = copy.deepcopy(tied_parameters(earlier, module))
        for name, key in earlier.items():
            _set(module, name, copies[key])
        seen.update(stage_ties.values())


class LocalCopies:
    """Manages the tied parameters of which this process has several copies. `modules` has its stages by their index."""

    def __init__(self, ties: Sequence[Ties], modules: Mapping[int, nn.Module]) -> None:
        self._later_copies: list[tuple[nn.Module, str, nn.Parameter, nn.Parameter]] = []
        """Each entry is a module, a name in it, the copy that belongs there, and the tie's first local copy."""
        firsts: dict[str, nn.Parameter] = {}
        for stage, module in modules.items():
            for name, key in ties[stage].items():
                parameter = operator.attrgetter(name)(module)
                if firsts.setdefault(key, parameter) is not parameter:
                    self._later_copies.append((module, name, parameter, firsts[key]))

    @contextlib.contextmanager
    def retied(self) -> Iterator[None]:
        """Make all local stages use each tie's first local copy, for the length of this context."""
        for module, name, _, first in self._later_copies:
            _set(module, name, first)
        try:
            yield
        finally:
            for module, name, later, _ in self._later_copies:
                _set(module, name, later)

    def sync_copies(self) -> None:
        """Give each tie's later local copies the value and the gradient of its first local copy."""
        for _, _, later, first in self._later_copies:
            later.detach().copy_(first.detach())
            later.grad = None if first.grad is None else first.grad.clone()


def warn_of_lost_ties(pipeline: sw.Pipeline) -> None:
    """Warn if an embedding equals the weight of a linear layer in another process.

    When a program builds its stages by hand in separate processes, equal values are the only sign of a tie.
    """
    by_rank = pipeline.on_ranks(lambda nodes, _: (_labels(nodes, nn.Embedding), _labels(nodes, nn.Linear)))
    for (embeddings, _), (_, linears) in itertools.permutations(by_rank, 2):
        for values in embeddings.keys() & linears.keys():
            warnings.warn(
                f"{embeddings[values]} and {linears[values]} have the same values, but are in separate processes. If "
                "they were tied, they will drift apart unless you sum their gradients. pipeline(model, ...) and "
                "stagewise.Pipeline(model) keep ties.",
                stacklevel=1,
            )


def _labels(nodes: nn.ModuleDict, kind: type[nn.Embedding | nn.Linear]) -> dict[tuple[Any, ...], str]:
    """Name the trained weight of each layer of this kind, under the weight's shape followed by its last elements."""
    labels = {}
    for stage, node in nodes.items():
        for name, module in node.get_submodule("module").named_modules():
            if isinstance(module, kind) and module.weight.requires_grad:
                values = (*module.weight.shape, *module.weight.detach().flatten()[-16:].tolist())
                labels[values] = f"{name}.weight of stage {stage}".removeprefix(".")
    return labels


def _set(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, parameter)
