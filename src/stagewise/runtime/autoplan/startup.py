"""Start a worker: check the model and the options, build the lazy layers, and make a first plan without a batch."""

import dataclasses
import operator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from stagewise.errors import ConfigError, unknown
from stagewise.model import experts, huggingface, lazy_ties, slicing
from stagewise.model.exported import ExportedFrontEnd
from stagewise.model.front import FrontEnd, Lazy
from stagewise.model.graph import GraphFrontEnd
from stagewise.model.randomness import RngKey
from stagewise.model.scope import describe
from stagewise.model.state import absent, blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.placement import Holders
from stagewise.plan.costs.machine import Machine, Update
from stagewise.plan.given import check_outline
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import MOST_PARTS, cuts_are_free, layouts
from stagewise.plan.units import Unit, parameters
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying import calibration
from stagewise.runtime.surveying.failures import MayFail

_BUILDING = "the building of lazy layers"
_EARLY_SHARE = 0.9  # of a device's memory; the rest is for the unit that planning borrows and runs


def start(front: FrontEnd, options: Options, context: ParallelContext) -> RankState:
    """Return a worker's state under the first plan. All workers must call this together.

    The model's tensors are absent, and stay so until the caller loads them. Only lazy layers get their weights here.
    """
    huggingface.register(front.root)
    if context.device.type != "cpu":
        huggingface.avoid_waits()
    # The first backward imports much of torch, which must not count against an action's timeout. On a GPU it also
    # gives autograd's thread a CUDA context, without which cuBLAS would warn.
    result = torch.ones((), device=context.device, requires_grad=True).sin()
    torch.autograd.backward([get_gradient_edge(result)], [torch.ones_like(result)])
    if isinstance(options.loss_fn, torch.nn.Module):  # its tensors, such as class weights, go where the model's do
        for tensor in Tensors(options.loss_fn).values():
            if not absent.is_absent(tensor):
                tensor.data = tensor.data.to(context.device)

    shapes = {name: f"{list(tensor.shape)} {tensor.dtype}" for name, tensor in Tensors(front.root).items()}
    summary = options.summary() | {"units": ", ".join(front.layers())} | shapes
    description = summary, options.seed, context.device.type != "cpu"
    summaries, seeds, on_gpu = zip(*context.all_gather("start-up", lambda: description), strict=True)
    context.check_same("the options or the model", list(summaries), "Give each the same.")
    options = dataclasses.replace(options, seed=seeds[0])
    context.connect()

    plan = _first_plan(front, options)
    if options.offload == "auto" and not options.plan and any(on_gpu):
        options = dataclasses.replace(options, early_offload=_early_offload(plan, options, context))
        plan = _first_plan(front, options)
    origins: Holders = {}
    if front.lazy():
        origins = _build_lazy(front, plan, options, context)
        if options.split == "parameters" or options.plan:  # these depend on the sizes, which are known only now
            plan = _first_plan(front, options)
        else:
            plan = dataclasses.replace(plan, units=tuple(_outline(front)))
    return RankState(LocalModel(front, options_for_built(front, options), context, plan, origins), plan)


def check(front: FrontEnd, options: Options) -> None:
    """Raise the errors of `start` that can be found before any worker exists."""
    lazy = front.lazy().values()
    if lazy and not options.copy and (isinstance(front, GraphFrontEnd) or any(layer.ties for layer in lazy)):
        raise ConfigError("Lazy layers in a graph, or with ties, train in place only in a job. Leave copy=False out.")
    _first_plan(front, options)
    if not front.lazy():
        options_for_built(front, options)


def options_for_built(front: FrontEnd, options: Options) -> Options:
    """Check the options that name modules, and return the options with `sliced` and `experts` set.

    No layer may be lazy any more.
    """
    names = [name for name, _ in front.root.named_modules(remove_duplicate=False)]
    if wrong := [name for name in options.keep_eval if name not in names]:
        raise ConfigError("\n".join(unknown("module in keep_eval:", name, filter(None, names)) for name in wrong))
    if options.tensor_parallel > 1 and isinstance(front, ExportedFrontEnd):
        raise ConfigError("tensor_parallel slices modules, which export removes. Give the model itself.")
    sliced = slicing.cuts(front.root, options.tensor_plan, options.tensor_parallel)
    divided = experts.divided_names(front.root, options.expert_parallel)
    return dataclasses.replace(options, sliced=frozenset(sliced), experts=frozenset(divided))


def unmeasured_plan(units: list[Unit], options: Options, fallback_split: str) -> Plan:
    """Plan without costs. If the planner was to choose the split, `fallback_split` is used in its place."""
    request = options.request()
    if options.offload == "auto":
        request = dataclasses.replace(request, offloads=(options.early_offload,))
    if not cuts_are_free(units, request):
        return layouts(units, request)[0]
    # If no process can hold the model, rank 0 needs room for the unit that it borrows during a survey.
    reserve = max(parameters([unit]) for unit in units) if options.from_files else 0
    plan = layouts(units, dataclasses.replace(request, split=fallback_split, reserve=reserve))[0]
    if not options.survey:
        return plan
    return dataclasses.replace(plan, reason="For the time being: the first training batch will be planned with.")


def _early_offload(plan: Plan, options: Options, context: ParallelContext) -> str:
    """Return what must wait in host memory for the weights, or a checkpoint, to be loaded before planning.

    Until the optimizer has been measured, it is taken to have Adam's state. All workers must call this together.
    """
    limits, rank = options.limits(), context.pp_rank
    limit = limits[rank] if limits else calibration.memory_share(context, held=0)
    machine = Machine((1.0,) * plan.ranks, (limit,) * plan.ranks, host_link=1.0)
    if options.optimizer is not None and options.survey:
        machine = dataclasses.replace(machine, update=Update(state=2.0))
    plan = dataclasses.replace(plan, machine=machine)

    def fits(offload: str) -> bool:
        memory = dataclasses.replace(plan, offload=offload, reshard=MOST_PARTS).forecast.lasting[rank]
        return memory.weights + memory.optimizer <= _EARLY_SHARE * limit

    allowed = [offload for offload in options.offloads() if any(machine.update) or offload in ("never", "frozen")]
    fitting = context.all_reduce("start-up", lambda: set(filter(fits, allowed)), operator.and_)
    return next((offload for offload in allowed if offload in fitting), allowed[-1])


def _first_plan(front: FrontEnd, options: Options) -> Plan:
    units = _outline(front)
    if front.has_outer_code and not options.survey:
        raise ConfigError("Only the survey shows the units of a model with its own forward. Leave out survey=False.")
    if options.plan:
        tensors = Tensors(front.root)
        sizes = None if front.lazy() else tensors.sizes(tensors)
        check_outline(options.plan, [unit.name for unit in units], sizes, ordered=not front.has_outer_code)
        return options.plan
    if not front.has_outer_code:
        return unmeasured_plan(units, options, "uniform" if front.lazy() else "parameters")
    # Only a batch shows the units' order and number, so a split that does not fit them yet may do so then.
    with MayFail("The split or the schedule does not fit yet, so the first plan ignores both", ConfigError):
        return unmeasured_plan(units, options, "parameters")
    return unmeasured_plan(units, dataclasses.replace(options, split="auto", schedule="auto"), "parameters")


def _outline(front: FrontEnd) -> list[Unit]:
    """Return the units as far as they are known without a batch."""
    tensors = Tensors(front.root)
    return front.link([Unit(name, tensors.sizes(tensors.within(layer))) for name, layer in front.layers().items()])


def _build_lazy(front: FrontEnd, plan: Plan, options: Options, context: ParallelContext) -> Holders:
    """Build each lazy layer on its rank, and send the other ranks its modules without the weights.

    Return the rank that has built each new tensor.
    """
    lazy = front.lazy()
    eager_tensors = Tensors(front.root)
    first_names: dict[Lazy, str] = {}  # a `Lazy` that appears several times is built once, for its first unit
    for name, layer in lazy.items():
        first_names.setdefault(layer, name)
    # A layer may refer to the rest of the model or to its factory's closure. Every rank has those objects already.
    common = [*front.root.modules(), *eager_tensors.values(), *front.captured]
    built: dict[str, Any] = {}
    ties: dict[str, lazy_ties.Ties] = {}

    def build() -> Any:
        for layer, name in first_names.items():
            if plan.unit_ranks[name] == context.pp_rank:
                RngKey((options.seed, "lazy"), context.device).reseed(name)
                built[name] = layer.factory()
                if not callable(built[name]):
                    raise ConfigError(f"The factory of layer {name} returned {describe(built[name])}, not a layer.")
                front.built(name, built[name])
                ties[name] = lazy_ties.declared(name, layer, built[name], eager_tensors.values())
        return blueprint.for_peers((built, ties), Tensors(front.root), common).message

    if options.shares_model:  # no rank may build into it before all have seen what was there
        context.all_gather_pp(_BUILDING, lambda: None)
    for pp_rank, message in enumerate(context.all_gather_pp(_BUILDING, build)):
        if pp_rank != context.pp_rank and not options.shares_model:
            peers_layers, peers_ties = blueprint.Blueprint(message, common).build(blueprint.copier(context.device))
            built |= peers_layers
            ties |= peers_ties
    for name, layer in lazy.items():
        first = first_names[layer]
        front.built(name, built.setdefault(first, front.layer(first)))
    lazy_ties.unite(front.root, [ties.get(name, {}) for name in first_names.values()])

    tensors = Tensors(front.root)
    eager_ids = set(map(id, eager_tensors.values()))
    origins: Holders = {}
    for unit in first_names.values():
        for name in tensors.within(built[unit]):
            if id(tensors[name]) not in eager_ids and name not in origins:
                origins[name] = (plan.unit_ranks[unit],)
                is_offloaded = plan.offloads_frozen and name in tensors.parameters and not tensors[name].requires_grad
                if plan.unit_ranks[unit] == context.pp_rank and not is_offloaded:
                    tensors[name].data = tensors[name].data.to(context.device)
    return origins
