"""Pick the front end for a model, and refuse a model that no front end could train correctly."""

import logging
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.exported import ExportedFrontEnd
from stagewise.model.front import FrontEnd
from stagewise.model.graph import Graph, GraphFrontEnd
from stagewise.model.layers import ListFrontEnd
from stagewise.model.module.front import ModuleFrontEnd
from stagewise.model.state import blueprint, quantized
from stagewise.model.state.tensors import Tensors
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit

logger = logging.getLogger(__name__)


def front_for(model: Any, split: Any = "auto", copy: bool = True) -> FrontEnd:
    """Return the front end for a model. `split` is the pipeline's option of that name, or a `Plan`."""
    _refuse_scripted(model)
    named = _required_units(model, split)
    front: FrontEnd
    if isinstance(model, Graph):
        front = GraphFrontEnd(model, copy)
    elif isinstance(model, torch.export.ExportedProgram):
        front = _exported_for_plan(model, split) if isinstance(split, Plan) else ExportedFrontEnd(model, named)
    elif _is_list(model) or (_is_plain_sequential(model) and not any("." in name for name in named)):
        front = ListFrontEnd(model)
    elif isinstance(model, nn.Module):
        front = ModuleFrontEnd(model, named)
    else:
        raise ConfigError(f"The model is a {type(model).__name__}. Give a module, a list of layers or an sw.Graph.")
    logger.debug("The model, a %s, gets the front end %s.", type(model).__name__, type(front).__name__)
    reachable = (item for layer in front.lazy().values() for item in blueprint.reachable(layer.factory))
    front.captured = list({id(item): item for item in reachable if isinstance(item, nn.Module | nn.Parameter)}.values())
    return front


def _refuse_scripted(model: Any) -> None:
    layers = {f"layer {at}": layer for at, layer in enumerate(model)} if _is_list(model) else {"": model}
    for prefix, layer in layers.items():
        for name, module in layer.named_modules(prefix=prefix) if isinstance(layer, nn.Module) else ():
            if isinstance(module, torch.jit.ScriptModule):
                raise ConfigError(
                    f"{name or 'The model'} is a TorchScript module, which cannot be copied for the workers. Give the "
                    "module that it was made from."
                )


def _required_units(model: Any, split: Any) -> list[str]:
    """Return the names of the modules that must be units, because the split or the plan refers to them."""
    if not isinstance(split, Plan):
        return [name for name in split if isinstance(name, str)] if isinstance(split, list | tuple) else []
    paths = dict(model.named_modules(remove_duplicate=False)) if isinstance(model, nn.Module) else {}
    return _module_names(split.units, paths)


def _exported_for_plan(program: torch.export.ExportedProgram, plan: Plan) -> ExportedFrontEnd:
    """Return a front end whose units are those of the plan.

    Naming a module regroups the operations around it, so the modules that begin stages are named only if the default
    grouping differs from the plan's.
    """
    front = ExportedFrontEnd(program, ())
    if list(front.layers()) == [unit.name for unit in plan.units]:
        return front
    starts = [plan.units[stage.start] for stage in plan.stages[1:]]
    return ExportedFrontEnd(program, _module_names(starts, [entry.fqn for entry in program.module_call_graph]))


def _module_names(units: Iterable[Unit], paths: Container[str]) -> list[str]:
    """Return the units' modules that are among `paths`. Checking the plan against the model reports the other units."""
    names = (unit.name.partition("#")[0] for unit in units)
    return [name for name in names if name and name in paths]


def _is_list(model: Any) -> bool:
    return isinstance(model, list | tuple) or (
        isinstance(model, nn.ModuleList) and type(model).forward is nn.Module.forward
    )


def _is_plain_sequential(model: Any) -> bool:
    """Return whether calling the model does nothing but call its children in turn."""
    plain = isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward
    return plain and "forward" not in vars(model) and not private.has_hooks(model)


def check_tensors(tensors: Tensors, from_file: bool) -> None:
    """Refuse tensors that have no shape, that cannot be moved, that are aliased, or meta ones unless `from_file`."""
    if unshaped := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise ConfigError(f"These tensors have no shape yet: {listing(unshaped)}. Run the model once on a batch first.")
    for name, tensor in tensors.items():
        if fault := quantized.fault(tensor, name in tensors.parameters):
            raise ConfigError(f"A pipeline cannot hold {name}, since it {fault}.")
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta and not from_file]:
        raise ConfigError(f"These tensors are on the meta device: {listing(empty)}. Give weights=, or use sw.Lazy.")
    addresses: dict[tuple[torch.device, int], str] = {}
    for name, parameter in tensors.parameters.items():
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.data_ptr():
            first_name = addresses.setdefault((parameter.device, parameter.data_ptr()), name)
            if first_name != name and (parameter.requires_grad or tensors[first_name].requires_grad):
                raise ConfigError(
                    f"{first_name} and {name} are two parameters on the same memory, which separate processes cannot "
                    "keep. To tie them, use one parameter in both places, as in b.weight = a.weight; or else clone one."
                )
