"""`compile=True`: each unit goes through `torch.compile`, and all that is between units stays eager.

A whole stage would hold the reseeding before each unit and the journal, which the compiler cannot follow, and no
two stages would be alike. Units repeat, so a transformer's block is compiled once.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import fx, nn

from stagewise import private
from stagewise.errors import listing
from stagewise.model.front import Forward
from stagewise.model.overrides import Overrides
from stagewise.model.scope import Call, Scope, add_loss, log_metric, pop, stash
from stagewise.options import Options
from stagewise.plan.plan import Plan
from stagewise.runtime.autograd import unused
from stagewise.runtime.autograd.split_layers import KINDS
from stagewise.runtime.engine.stage import Stage, StageRun
from stagewise.transport.health.heartbeat import Activity
from stagewise.values.mutable import INTERCEPTIONS

_VARIANTS = 16
"""How often a unit may be compiled anew, for another mode or shape, before it runs eagerly."""


def compiles(layer: Any, options: Options) -> bool:
    """Whether the unit is compiled, and so computes its weight gradients in `B`."""
    lone = isinstance(layer, nn.Module) and type(layer).forward in KINDS  # one kernel, whose `W` is worth more
    return options.compile and not lone and not _obstacle(layer, options)


def remarks(plan: Plan, layer: Callable[[str], Any], options: Options) -> Iterator[str]:
    yield "compiled units compute their weight gradients in B."
    eager: dict[str, list[str]] = {}
    for unit in plan.units:
        eager.setdefault(_obstacle(layer(unit.name), options), []).append(unit.name)
    yield from (f"units that {why} run eagerly: {listing(names, 4)}." for why, names in eager.items() if why)


class Compiler:
    """One rank's compiled code, which outlasts a change of plan."""

    def __init__(self, options: Options, activity: Activity) -> None:
        self._options, self._activity = options, activity
        self._by_kind: dict[Hashable, Callable[..., Any]] = {}
        self._forwards: dict[int, dict[nn.Module, Callable[..., Any]]] = {}
        self._stages: dict[int, Stage] = {}
        self._limit = 0
        for function in (add_loss, log_metric, stash, pop):
            private.never_compile(function)

    def adopt(self, stages: list[Stage]) -> None:
        """Prepare the compiled versions of a new plan's stages. Nothing is compiled until it first runs."""
        self._forwards, self._stages = {}, {}
        for stage in stages:
            layers = [layer for layer in stage.layers if compiles(layer, self._options)]
            modules = [layer for layer in layers if isinstance(layer, nn.Module)]
            functions = {id(f): functools.partial(self._entry(f), f) for f in layers if not isinstance(f, nn.Module)}
            inside = {submodule for module in modules for submodule in module.modules()}
            self._forwards[stage.index] = {module: self._forward(module) for module in modules}
            compiled = self._stages[stage.index] = copy.copy(stage)
            compiled.modules = [module for module in stage.modules if module not in inside]
            compiled.run = functools.partial(_run_replacing, stage.run, functions) if functions else stage.run
            # Blocks that know their own index are of one kind, and yet each needs code of its own.
            self._limit = max(self._limit, _VARIANTS * len(stage.plan.units))

    def compiled(self, stage: Stage) -> Stage:
        """Return the stage with its functions compiled, and without split backward in its compiled modules."""
        return self._stages[stage.index]

    def apply(self, run: StageRun) -> None:
        """Let the stage's modules run compiled. Backward may compile too, and may run a checkpointed unit again."""
        hook = functools.partial(self._compiling, self._forwards[run.stage.index])
        run.around_units.append(hook)
        run.around_autograd.append(hook)

    @contextlib.contextmanager
    def _compiling(self, forwards: dict[nn.Module, Callable[..., Any]], microbatch: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def take_time() -> None:
                stack.enter_context(self._activity.unhurried())
                stack.callback(self._activity.end)  # or the action would be overdue as soon as the allowance ends

            stack.enter_context(private.compiler_settings(self._limit, on_start=take_time))
            with Overrides((m, "forward", forward) for m, forward in forwards.items() if "forward" not in vars(m)):
                yield

    def _forward(self, module: nn.Module) -> Callable[..., Any]:
        entry, plain, parts = self._entry(module), type(module).forward, list(module.modules())[1:]

        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if any(map(private.has_hooks, parts)):  # transformers adds some once it is asked for hidden states
                return plain(module, *args, **kwargs)
            return entry(plain, module, *args, **kwargs)

        return forward

    def _entry(self, layer: Any) -> Callable[..., Any]:
        """The compiler keeps its results, and learns which sizes change, by code object. So each kind gets its own."""
        if (kind := _kind(layer)) not in self._by_kind:
            name = f"unit_{id(self):x}_{len(self._by_kind)}"
            entry = types.FunctionType(_call.__code__.replace(co_name=name), globals())
            self._by_kind[kind] = torch.compile(entry, backend=_backend)
        return self._by_kind[kind]


def _backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    reach = unused.reach_of(graph)  # before the compiler changes the graph
    return unused.masked(private.inductor(graph, inputs), reach)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _run_replacing(run: Forward, functions: dict[int, Any], call: Any, received: Any, scope: Scope) -> Any:
    def run_unit(name: str, layer: Any, call: Call, run: Any = None) -> Any:
        return type(scope).run_unit(scope, name, layer, call, functions.get(id(layer), run))

    vars(scope)["run_unit"] = run_unit
    try:
        return run(call, received, scope)
    finally:
        del vars(scope)["run_unit"]


def _kind(layer: Any) -> Hashable:
    if not isinstance(layer, nn.Module):
        return layer.__code__
    with private.plain_tensors():
        return *map(type, layer.modules()), *(parameter.shape for parameter in layer.parameters())


def _obstacle(layer: Any, options: Options) -> str:
    if not isinstance(layer, nn.Module):
        return "" if isinstance(layer, types.FunctionType) else "are neither modules nor Python functions"
    parts = list(layer.modules())
    if any(vars(part).get(key) for part in parts for key in INTERCEPTIONS):
        return "have a replaced forward"
    if options.batch_norm == "deferred" and any(getattr(part, "track_running_stats", False) for part in parts):
        return "defer batch statistics"
    return "have hooks within them" if any(map(private.has_hooks, parts[1:])) else ""
