"""Pick the front end for a model, and refuse what no front end could train rightly."""

from typing import Any

import torch
from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model import blueprint
from stagewise.model.front import Front
from stagewise.model.layers import Layers
from stagewise.model.tensors import Tensors


def front_for(model: Any) -> Front:
    if isinstance(model, list | tuple | nn.ModuleList) or _is_plain_sequential(model):
        front = Layers(model)
    else:
        raise ConfigError(f"The model is a {type(model).__name__}. Give a list of layers, or an nn.Sequential.")
    found = (item for layer in front.lazy().values() for item in blueprint.reachable(layer.factory))
    front.captured = list({id(item): item for item in found if isinstance(item, nn.Module | nn.Parameter)}.values())
    _check(Tensors(front.root))
    return front


def _is_plain_sequential(model: Any) -> bool:
    """Whether calling it does nothing but call its children in turn."""
    plain = isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward
    return plain and "forward" not in vars(model) and not private.has_hooks(model)


def _check(tensors: Tensors) -> None:
    if unshaped := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise ConfigError(f"These tensors have no shape yet: {listing(unshaped)}. Run the model once on a batch first.")
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ConfigError(f"These tensors are on the meta device: {listing(empty)}. Build such layers in sw.Lazy.")
    addresses: dict[tuple[torch.device, int], str] = {}
    for name, parameter in tensors.parameters.items():
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.numel():
            other = addresses.setdefault((parameter.device, parameter.data_ptr()), name)
            if other != name and (parameter.requires_grad or tensors[other].requires_grad):
                raise ConfigError(
                    f"{other} and {name} are two parameters on the same memory, which separate processes cannot keep. "
                    "To tie them, use one parameter in both places, as in b.weight = a.weight; or else clone one."
                )
