"""From a model whose tensors are all absent to a part under a first plan, made without a batch."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from stagewise.errors import ConfigError, unknown
from stagewise.model import huggingface, slicing
from stagewise.model.exported import Exported
from stagewise.model.front import Front, Lazy
from stagewise.model.randomness import RngKey
from stagewise.model.scope import describe
from stagewise.model.state import absent, blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.placement import Holders
from stagewise.plan.given import check_outline
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import cuts_are_free, layouts
from stagewise.plan.units import Unit, parameters
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.rank import RankState


def start(front: Front, options: Options, context: ParallelContext) -> RankState:
    huggingface.register(front.root)
    _warm_up()
    _move_loss(options.loss_fn, context.device)
    summary = options.summary() | {"units": ", ".join(front.layers())} | _shapes(Tensors(front.root))
    summaries, seeds = zip(*context.all_gather("start-up", lambda: (summary, options.seed)), strict=True)
    context.check_same("the options or the model", list(summaries), "Give each the same.")
    options = dataclasses.replace(options, seed=seeds[0])
    plan, origins = first_plan(front, options), {}
    if front.lazy():
        origins = _build_lazy(front, plan, options.seed, context)
        if options.split == "parameters" or options.plan:
            plan = first_plan(front, options)
        else:
            plan = dataclasses.replace(plan, units=tuple(_outline(front)))
    _check_names(front, options)
    options = dataclasses.replace(options, sliced=_sliced(front, options))
    return RankState(LocalModel(front, options, context, plan, origins), plan)


def check(front: Front, options: Options) -> None:
    """Raise what `start` would, as far as that needs no rank."""
    first_plan(front, options)
    if not front.lazy():
        _check_names(front, options)
        _sliced(front, options)


def first_plan(front: Front, options: Options) -> Plan:
    units = _outline(front)
    if front.has_outer_code and not options.survey:
        raise ConfigError("Only the survey shows the units of a model with its own forward. Leave out survey=False.")
    if options.plan:
        sizes = None if front.lazy() else (tensors := Tensors(front.root)).sizes(tensors)
        check_outline(options.plan, [unit.name for unit in units], sizes, ordered=not front.has_outer_code)
        return options.plan
    if not front.has_outer_code:
        return unmeasured_plan(units, options, "uniform" if front.lazy() else "parameters")
    # Only a batch shows the units' order and number, so a split that does not fit them yet may do so then.
    with contextlib.suppress(ConfigError):
        return unmeasured_plan(units, options, "parameters")
    return unmeasured_plan(units, dataclasses.replace(options, split="auto", schedule="auto"), "parameters")


def unmeasured_plan(units: list[Unit], options: Options, stopgap: str) -> Plan:
    if not cuts_are_free(units, options.request()):
        return layouts(units, options.request())[0]
    # Where no process can hold the model, rank 0 needs room for the unit that it borrows to plan.
    reserve = max(parameters([unit]) for unit in units) if options.from_files else 0
    plan = layouts(units, dataclasses.replace(options.request(), split=stopgap, reserve=reserve))[0]
    if not options.survey:
        return plan
    return dataclasses.replace(plan, reason="For the time being: the first training batch will be planned with.")


def _check_names(front: Front, options: Options) -> None:
    names = [name for name, _ in front.root.named_modules(remove_duplicate=False)]
    if wrong := [name for name in options.keep_eval if name not in names]:
        raise ConfigError("\n".join(unknown("module in keep_eval:", name, filter(None, names)) for name in wrong))


def _sliced(front: Front, options: Options) -> frozenset[str]:
    if options.tensor_parallel > 1 and isinstance(front, Exported):
        raise ConfigError("tensor_parallel slices modules, which export removes. Give the model itself.")
    return frozenset(slicing.cuts(front.root, options.tensor_plan, options.tensor_parallel))


def _warm_up() -> None:
    """The first backward imports much of torch, which must not count against an action's timeout."""
    result = torch.ones((), device="cpu", requires_grad=True).sin()
    torch.autograd.backward([get_gradient_edge(result)], [torch.ones_like(result)])


def _move_loss(loss_fn: object, device: torch.device) -> None:
    """A loss module's own tensors, such as class weights, go where the model's do."""
    for tensor in Tensors(loss_fn).values() if isinstance(loss_fn, torch.nn.Module) else ():
        if not absent.is_absent(tensor):
            tensor.data = tensor.data.to(device)


def _outline(front: Front) -> list[Unit]:
    tensors = Tensors(front.root)
    return front.link([Unit(name, tensors.sizes(tensors.within(layer))) for name, layer in front.layers().items()])


def _shapes(tensors: Tensors) -> dict[str, str]:
    return {name: f"{list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()}


def _build_lazy(front: Front, plan: Plan, seed: int, context: ParallelContext) -> Holders:
    """Each rank builds its lazy layers, and shows the others their modules, without the weights."""
    lazy, eager = front.lazy(), Tensors(front.root)
    ranks = plan.unit_ranks
    first: dict[Lazy, str] = {}
    for name, layer in lazy.items():
        first.setdefault(layer, name)
    # What a layer takes over from the rest of the model or from its factory's closure, every rank has already.
    common = [*front.root.modules(), *eager.values(), *front.captured]
    built: dict[str, Any] = {}

    def build() -> Any:
        for layer, name in first.items():
            if ranks[name] == context.pp_rank:
                RngKey((seed, "lazy"), context.device).reseed(name)
                built[name] = layer.factory()
                if not callable(built[name]):
                    raise ConfigError(f"The factory of layer {name} returned {describe(built[name])}, not a layer.")
                front.built(name, built[name])
        return blueprint.for_peers(built, Tensors(front.root), common).message

    layers: dict[str, Any] = {}
    for rank, message in enumerate(context.all_gather_pp("the building of lazy layers", build)):
        copy = functools.partial(blueprint.Blueprint(message, common).build, blueprint.copier(context.device))
        layers |= built if rank == context.pp_rank else copy()
    for name, layer in lazy.items():
        front.built(name, layers[first[layer]])
    tensors, given = Tensors(front.root), {id(tensor) for tensor in eager.values()}
    origins: Holders = {}
    for name in first.values():
        for own in (own for own in tensors.within(layers[name]) if id(tensors[own]) not in given):
            if origins.setdefault(own, (ranks[name],)) == (context.pp_rank,):
                tensors[own].data = tensors[own].data.to(context.device)
    return origins
