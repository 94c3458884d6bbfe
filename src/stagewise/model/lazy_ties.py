"""Make one parameter of the copies that lazy layers have built for a tied weight.

A factory runs on one rank only, so each rank has built its own copy, and has absent stand-ins for the others' copies.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.model.front import Lazy
from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors

Ties = Mapping[Hashable, Tensor]
"""One layer's copies of tied weights, by their keys."""


def declared(name: str, lazy: Lazy, layer: Any, eager: Iterable[Tensor]) -> Ties:
    """Return the ties of the layer that `lazy` has built. `eager` are the tensors that the model had before."""
    if lazy.ties is None:
        return {}
    ties = dict(lazy.ties(layer))
    built = set(map(id, layer.parameters() if isinstance(layer, nn.Module) else ())) - set(map(id, eager))
    for key, parameter in ties.items():
        if id(parameter) not in built:
            raise ConfigError(
                f"The tie {key!r} of layer {name} is not a parameter that its factory has built. Give one of those. "
                "To share a parameter that exists already, let the factory refer to it."
            )
    return ties


def unite(root: nn.Module, ties_by_layer: Iterable[Ties]) -> None:
    """Put one copy of each tied weight in the place of all others: the first that has data on this rank, if any."""
    tensors = Tensors(root)
    names = {id(parameter): name for name, parameter in tensors.parameters.items()}
    keys: dict[str, Hashable] = {}
    copies: dict[Hashable, list[str]] = {}
    for ties in ties_by_layer:
        for key, parameter in ties.items():
            name = names[id(parameter)]
            if keys.setdefault(name, key) != key:
                raise ConfigError(f"{name} is tied under both {keys[name]!r} and {key!r}. Give it one key.")
            copies.setdefault(key, []).append(name)
    for tied_names in copies.values():
        parameters = {name: tensors.parameters[name] for name in tied_names}
        _check_alike(parameters)
        kept = min(parameters.values(), key=absent.is_absent)
        for name in parameters:
            for table, attribute in tensors.places[name]:
                table[attribute] = kept


def _check_alike(parameters: Mapping[str, Tensor]) -> None:
    forms = {name: f"{list(p.shape)} {p.dtype} with requires_grad={p.requires_grad}" for name, p in parameters.items()}
    if len(set(forms.values())) > 1:
        listed = ", and ".join(f"{name} is {form}" for name, form in forms.items())
        raise ConfigError(f"The copies of a tied weight differ: {listed}. Make them alike, or do not tie them.")
