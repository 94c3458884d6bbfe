"""The front end for a list of layers or an `nn.Sequential`: each layer is a unit."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.front import Forward, Front, Lazy, check_layer
from stagewise.model.scope import Call, Scope
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value


class Layers(Front):
    def __init__(self, layers: nn.Sequential | Sequence[Any] | nn.ModuleList) -> None:
        if isinstance(layers, nn.Sequential):
            self.root, self._layers = layers, dict(private.child_table(layers))
        else:
            self.root, self._layers = nn.Module(), {}
            for position, layer in enumerate(layers):
                self.built(str(position), layer)
        if not self._layers:
            raise ConfigError("The model has no layers. Give at least one for each rank.")
        for name, layer in self._layers.items():
            check_layer(name, layer)

    def built(self, name: str, layer: Any) -> None:
        self._layers[name] = layer
        if isinstance(layer, nn.Module | Lazy):  # a Lazy reserves its place in the order of parameters
            self.root.add_module(name, layer if isinstance(layer, nn.Module) else None)

    def layers(self) -> dict[str, Any]:
        return self._layers

    def entry(self) -> Callable[..., Any]:
        return next(iter(self._layers.values()))

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        chained = [dataclasses.replace(unit, reads=(Value(i), *unit.reads)) for i, unit in enumerate(units[1:])]
        return [units[0], *chained]

    def run_whole(self, call: Call, scope: Scope) -> Any:
        return _run(self._layers.items(), call, scope)

    def stage(self, plan: Plan, stage: int) -> Forward:
        layers = [(unit.name, self._layers[unit.name]) for unit in map(plan.units.__getitem__, plan.stages[stage])]
        last = stage == len(plan.stages) - 1

        def chained(call: Callable[[], Call], received: dict[int, Any], scope: Scope) -> tuple[dict[int, Any], Any]:
            result = _run(layers, Call(received[stage - 1], {}) if stage else call(), scope)
            return {} if last else {stage + 1: (result,)}, result

        def stashing(call: Callable[[], Call], received: dict[int, Any], scope: Scope) -> tuple[dict[int, Any], Any]:
            values = self.arrived(plan, stage, received, scope)
            result = _run(layers, Call(tuple(values.values()), {}) if stage else call(), scope)
            return self.leaving(plan, stage, lambda value: result, scope), result

        return stashing if any(value.name for values in plan.crossings.values() for value in values) else chained


def _run(layers: Iterable[tuple[str, Any]], call: Call, scope: Scope) -> Any:
    args, kwargs = call
    for name, layer in layers:
        scope.rng_key.reseed(name)
        args, kwargs = (scope.run_unit(name, layer, Call(args, kwargs)),), {}
    return args[0]
