"""Any module, with its own forward. A unit is one call of one of its blocks."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from stagewise.errors import ConfigError
from stagewise.model import huggingface
from stagewise.model.front import Forward, Front
from stagewise.model.module.blocks import Block
from stagewise.model.module.journal import Common
from stagewise.model.module.run import Handover, Run
from stagewise.model.module.units import find_units
from stagewise.model.scope import Call, Scope
from stagewise.model.state.tensors import Tensors
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value


class _Leave(BaseException):
    """The forward has come to a later stage's unit."""


class AnyModule(Front):
    has_outer_code = True

    def __init__(self, root: nn.Module, named: Iterable[str]) -> None:
        self.root, self._layers = root, find_units(root, named)
        if not self._layers:
            raise ConfigError(f"The model, a {type(root).__name__}, has no submodules to cut between. Give it some.")

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("blocks", "_tensors", "_buffers", "_common")
        }

    @functools.cached_property
    def blocks(self) -> list[Block]:
        found: dict[int, Block] = {}
        for name, module in self._layers.items():
            found.setdefault(id(module), Block.of(module)).names.append(name)
        return list(found.values())

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.root)

    @functools.cached_property
    def _buffers(self) -> list[str]:
        return [name for name in self._tensors if name not in self._tensors.parameters]

    @functools.cached_property
    def _common(self) -> Common:
        tensors = [(name, tensor) for name, tensor in self._tensors.items() if tensor is not None]
        return Common(dict([*enumerate(self.root.modules()), *tensors]))

    def layers(self) -> dict[str, Any]:
        return self._layers

    def layer(self, unit: str) -> Any:
        return self._layers[unit.partition("#")[0]]

    def entry(self) -> Callable[..., Any]:
        return self.root

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        """A block that was skipped, as under layer drop, gets its place beside its neighbours in the list."""
        units = list(units)
        called = {id(self.layer(unit.name)) for unit in units}
        for name, module in self._layers.items():
            parent, _, index = name.rpartition(".")
            siblings = [(i, unit.name.rpartition(".")) for i, unit in enumerate(units)]
            near = [(int(key), i) for i, (prefix, _, key) in siblings if prefix == parent and key.isdigit()]
            if id(module) not in called and index.isdigit() and near:
                before = [pair for pair in near if pair[0] < int(index)]
                neighbour = max(before)[1] if before else min(near)[1]
                # The outer code that followed the neighbour may now follow this block.
                outer = units[neighbour].tensors.keys() - self._tensors.within(self.layer(units[neighbour].name))
                sizes = self._tensors.sizes([*self._tensors.within(module), *sorted(outer)])
                skipped = dataclasses.replace(units[neighbour], name=name, tensors=sizes, marked=False)
                units.insert(neighbour + bool(before), skipped)
        return [dataclasses.replace(unit, reads=(Value(i - 1),) if i else ()) for i, unit in enumerate(units)]

    def start(self, scope: Scope, arrive: Callable[[str], None], caching: bool = False) -> Run:
        if any(self._tensors[name] is not self._common.items.get(name) for name in self._buffers):
            del self._common  # a module has replaced a buffer
        return Run(scope, self._common, arrive, caching)

    def run_whole(self, call: Call, scope: Scope) -> Any:
        scope.rng_key._replace(beyond_torch=True).reseed("forward")  # every stage must draw alike in outer code
        if not scope.watches:
            return self.root(*call.args, **call.kwargs)

        def arrive(unit: str) -> None:
            if why := run.obstacle():
                scope.keep_together(None, why)

        run = self.start(scope, arrive)
        try:
            return run.call(self.blocks, self.root, call)
        finally:
            run.close()

    def stage(self, plan: Plan, stage: int) -> Forward:
        return functools.partial(self._run_stage, plan, stage)

    def _run_stage(
        self, plan: Plan, stage: int, call: Callable[[], Call], received: dict[int, Any], scope: Scope
    ) -> tuple[dict[int, Any], Any]:
        earlier = Handover(*received.pop(stage - 1)) if stage else None
        wanted = None if scope.returns_output else self.wanted

        def arrive(unit: str) -> None:
            if plan.unit_stages.get(unit, stage) > stage:
                raise _Leave(run.give(unit, wanted))

        scope.rng_key._replace(beyond_torch=True).reseed("forward")  # every stage must draw alike in outer code
        run = self.start(scope, arrive)
        if earlier:
            run.take(earlier)
        try:
            output = run.call(self.blocks, self.root, call())
            if stage == len(plan.stages) - 1:
                return {}, output
            handover = run.give("", wanted)  # every later unit was skipped
        except _Leave as leave:
            handover = leave.args[0]
            if huggingface.is_peft(self.root):
                huggingface.remove_call_hooks(table for block in self.blocks for table in block.tables)
        finally:
            run.close()
        return {stage + 1: ((earlier.journal if earlier else []) + handover.journal, *handover[1:])}, None
