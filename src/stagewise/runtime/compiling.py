"""`compile=True`: each unit goes through `torch.compile`, and the code between units stays eager.

Compiling a whole stage would not work well. It would include the reseeding before each unit and the journal, which the
compiler cannot trace, and no two stages would be alike. Units do repeat, so a transformer's block is compiled once.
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
from stagewise.model.scope import Call, Scope, add_loss, log_metric, pop, stash
from stagewise.options import Options
from stagewise.plan.plan import Plan
from stagewise.runtime.autograd import unused
from stagewise.runtime.autograd.split_layers import kind_of
from stagewise.runtime.engine.stage import Stage, StageRun, within
from stagewise.transport.health.heartbeat import Activity
from stagewise.utils.overrides import Overrides
from stagewise.values.mutable import INTERCEPTIONS

_RECOMPILES_PER_UNIT = 16
"""How often a unit may be compiled again, for another mode or shape, before it runs eagerly."""


def compiles(layer: Any, options: Options) -> bool:
    """Return whether a unit is compiled, and so computes its weight gradients in `B`."""
    # A bare linear layer, convolution or embedding is one kernel, and gains more from keeping its `W`.
    is_one_kernel = isinstance(layer, nn.Module) and kind_of(layer) is not None
    return options.compile and not is_one_kernel and not _obstacle(layer, options)


def remarks(plan: Plan, layer_of: Callable[[str], Any], options: Options) -> Iterator[str]:
    """Yield the plan's remarks on compiling, which name the units that run eagerly and say why."""
    yield "compiled units compute their weight gradients in B."
    eager: dict[str, list[str]] = {}
    for unit in plan.units:
        eager.setdefault(_obstacle(layer_of(unit.name), options), []).append(unit.name)
    yield from (f"units that {why} run eagerly: {listing(names, 4)}." for why, names in eager.items() if why)


class Compiler:
    """Keeps one rank's compiled code, which outlasts a change of plan."""

    def __init__(self, options: Options, activity: Activity) -> None:
        self._options, self._activity = options, activity
        self._callers: dict[Hashable, Callable[..., Any]] = {}
        """The compiled copy of `_call` for each `_kind` of unit."""
        self._forwards: dict[int, dict[nn.Module, Callable[..., Any]]] = {}
        """By stage, the compiled `forward` of each unit that is a module."""
        self._stages: dict[int, Stage] = {}
        self._recompile_limit = 0
        for function in (add_loss, log_metric, stash, pop):
            private.never_compile(function)

    def adopt(self, stages: list[Stage]) -> None:
        """Prepare the compiled versions of a new plan's stages. Nothing is compiled until it first runs."""
        self._forwards, self._stages = {}, {}
        for stage in stages:
            layers = [layer for layer in stage.layers if compiles(layer, self._options)]
            modules = [layer for layer in layers if isinstance(layer, nn.Module)]
            functions = {id(f): functools.partial(self._caller(f), f) for f in layers if not isinstance(f, nn.Module)}
            inside = {submodule for module in modules for submodule in module.modules()}
            self._forwards[stage.index] = {module: self._compiled_forward(module) for module in modules}
            compiled = self._stages[stage.index] = copy.copy(stage)
            compiled.modules = [module for module in stage.modules if module not in inside]
            compiled.run = functools.partial(_run_replacing, stage.run, functions) if functions else stage.run
            # Blocks that know their own index are of one kind, and yet each is compiled separately.
            self._recompile_limit = max(self._recompile_limit, _RECOMPILES_PER_UNIT * len(stage.plan.units))

    def compiled(self, stage: Stage) -> Stage:
        """Return the stage with its functions compiled, and without split backward in its compiled modules."""
        return self._stages[stage.index]

    def apply(self, run: StageRun) -> None:
        """Let the stage's modules run compiled. Backward may compile too, and may run a checkpointed unit again."""
        wrapper = within(functools.partial(self._compiling, self._forwards[run.stage.index]))
        run.around_units.append(wrapper)
        run.around_autograd.append(wrapper)

    @contextlib.contextmanager
    def _compiling(self, forwards: dict[nn.Module, Callable[..., Any]], microbatch: int) -> Iterator[None]:
        """Put the compiled forwards in place. If the compiler starts, the rest of the block has no timeout."""

        def suspend_timeout() -> None:
            stack.enter_context(self._activity.long_timeout())
            stack.callback(self._activity.end)  # or the action would be overdue as soon as the timeout applies again

        with contextlib.ExitStack() as stack:
            stack.enter_context(private.compiler_settings(self._recompile_limit, on_start=suspend_timeout))
            with Overrides((m, "forward", forward) for m, forward in forwards.items() if "forward" not in vars(m)):
                yield

    def _compiled_forward(self, module: nn.Module) -> Callable[..., Any]:
        """Return a `forward` for the module that runs compiled, unless a submodule has gained hooks since."""
        caller = self._caller(module)
        submodules = list(module.modules())[1:]
        eager = type(module).forward

        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if any(map(private.has_hooks, submodules)):  # transformers adds some once it is asked for hidden states
                return eager(module, *args, **kwargs)
            return caller(eager, module, *args, **kwargs)

        return forward

    def _caller(self, layer: Any) -> Callable[..., Any]:
        """Return the compiled copy of `_call` for this kind of unit.

        Dynamo caches its graphs, and learns which sizes vary, by code object. So each kind gets a code object.
        """
        kind = _kind(layer)
        if kind not in self._callers:
            code = _call.__code__.replace(co_name=f"unit_{id(self):x}_{len(self._callers)}")
            self._callers[kind] = torch.compile(types.FunctionType(code, globals()), backend=_backend)
        return self._callers[kind]


def _backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile with Inductor, but keep a gradient None where eager code would leave it so."""
    reach = unused.reach_of(graph)  # this must come first, since Inductor changes the graph
    return unused.masked(private.inductor(graph, inputs), reach)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _run_replacing(run: Forward, compiled: dict[int, Any], call: Any, received: Any, scope: Scope) -> Any:
    """Run a stage, but call `compiled[id(layer)]` in place of each unit that has an entry there."""

    def run_unit(name: str, layer: Any, call: Call, run: Any = None) -> Any:
        return type(scope).run_unit(scope, name, layer, call, compiled.get(id(layer), run))

    vars(scope)["run_unit"] = run_unit
    try:
        return run(call, received, scope)
    finally:
        del vars(scope)["run_unit"]


def _kind(layer: Any) -> Hashable:
    """Return a key that is equal for units which can share compiled code."""
    if not isinstance(layer, nn.Module):
        return layer.__code__
    with private.plain_tensors():
        return *map(type, layer.modules()), *(parameter.shape for parameter in layer.parameters())


def _obstacle(layer: Any, options: Options) -> str:
    """Return why a unit cannot be compiled, as words that follow "units that", or "" if it can."""
    if not isinstance(layer, nn.Module):
        return "" if isinstance(layer, types.FunctionType) else "are neither modules nor Python functions"
    modules = list(layer.modules())
    if any(vars(module).get(key) for module in modules for key in INTERCEPTIONS):
        return "have a replaced forward"
    if options.batch_norm == "deferred" and any(getattr(module, "track_running_stats", False) for module in modules):
        return "defer batch statistics"
    return "have hooks within them" if any(map(private.has_hooks, modules[1:])) else ""
