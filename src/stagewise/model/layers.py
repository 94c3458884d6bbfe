"""The front end for a list of layers or an `nn.Sequential`: each layer is a unit."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.front import STASH, Forward, FrontEnd, Lazy, check_layer
from stagewise.model.scope import Call, Scope
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value


class ListFrontEnd(FrontEnd):
    """Runs the layers in order. The first gets the batch's arguments, and each later one the previous result."""

    def __init__(self, layers: nn.Sequential | Sequence[Any] | nn.ModuleList) -> None:
        self.root = layers if isinstance(layers, nn.Sequential) else nn.Module()
        self._layers = dict(private.child_table(self.root))
        if self.root is not layers:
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
        chained = [dataclasses.replace(unit, reads=(Value(i - 1), *unit.reads)) for i, unit in enumerate(units) if i]
        return [units[0], *chained]

    def run_whole(self, call: Call, scope: Scope) -> Any:
        for name, layer in self._layers.items():
            scope.rng_key.reseed(name)
            call = Call((scope.run_unit(name, layer, call),), {})
        return call.args[0]

    def stage(self, plan: Plan, stage: int) -> Forward:
        layers = [(unit.name, self._layers[unit.name]) for unit in map(plan.units.__getitem__, plan.stages[stage])]
        last = stage == len(plan.stages) - 1
        # Without `sw.stash`, one value crosses each cut, and the general packing can be skipped.
        stashes = any(value.name.startswith(STASH) for values in plan.crossings.values() for value in values)

        def forward(get_call: Callable[[], Call], received: dict[int, Any], scope: Scope) -> tuple[dict[int, Any], Any]:
            if stage == 0:
                call = get_call()
            elif stashes:
                call = Call(tuple(self.unpack_received(plan, stage, received, scope).values()), {})
            else:
                call = Call(received[stage - 1], {})
            for name, layer in layers:  # the loop of `run_whole`, repeated to keep a frame off the hot path
                scope.rng_key.reseed(name)
                call = Call((scope.run_unit(name, layer, call),), {})
            if stashes:
                return self.pack_outgoing(plan, stage, lambda value: call.args[0], scope), call.args[0]
            return {} if last else {stage + 1: call.args}, call.args[0]

        return forward
