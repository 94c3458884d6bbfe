"""The front end for any module that has its own `forward`. A unit is one call of one of the module's blocks."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import nn

from stagewise.errors import ConfigError
from stagewise.model import huggingface
from stagewise.model.front import Forward, FrontEnd
from stagewise.model.module.blocks import Block, Interceptors
from stagewise.model.module.journal import SharedObjects
from stagewise.model.module.replay import Handover
from stagewise.model.module.run import JournalledForward
from stagewise.model.module.step import Step
from stagewise.model.module.units import find_units
from stagewise.model.module.watching import BlockWatches
from stagewise.model.scope import Call, Scope
from stagewise.model.state.tensors import Tensors
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value


class _StageEnd(BaseException):
    """Leaves the model's forward at the first unit of a later stage. Its argument is the `Handover`."""


class ModuleFrontEnd(FrontEnd):
    """Runs the model's own `forward` on every stage, replaying the earlier stages' units from a journal.

    `named` lists the modules that must be units, whatever their depth.
    """

    has_outer_code = True

    def __init__(self, root: nn.Module, named: Collection[str]) -> None:
        self.root = root
        self._layers = find_units(root, named)
        if not self._layers:
            raise ConfigError(f"The model, a {type(root).__name__}, has no submodules to cut between. Give it some.")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which refer to objects by their ids."""
        cached = "blocks", "_interceptors", "_watches", "_tensors", "_buffers", "_shared"
        return {key: value for key, value in vars(self).items() if key not in cached}

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """One block for each distinct module among the layers."""
        blocks: dict[int, Block] = {}
        for name, module in self._layers.items():
            blocks.setdefault(id(module), Block.of(module)).names.append(name)
        return list(blocks.values())

    @functools.cached_property
    def _interceptors(self) -> Interceptors:
        return Interceptors(self.blocks)

    @functools.cached_property
    def _watches(self) -> BlockWatches:
        return BlockWatches()

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.root)

    @functools.cached_property
    def _buffers(self) -> list[str]:
        return [name for name in self._tensors if name not in self._tensors.parameters]

    @functools.cached_property
    def _shared(self) -> SharedObjects:
        tensors = [(name, tensor) for name, tensor in self._tensors.items() if tensor is not None]
        return SharedObjects(dict([*enumerate(self.root.modules()), *tensors]))

    def layers(self) -> dict[str, Any]:
        return self._layers

    def layer(self, unit: str) -> Any:
        return self._layers[unit.partition("#")[0]]

    def entry(self) -> Callable[..., Any]:
        return self.root

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        """Chain the units. A block that was skipped, as under layer drop, is put beside its neighbours in its list."""
        units = list(units)
        called = {id(self.layer(unit.name)) for unit in units}
        for name, module in self._layers.items():
            parent, _, index = name.rpartition(".")
            siblings = [(i, unit.name.rpartition(".")) for i, unit in enumerate(units)]
            numbered = [(int(key), i) for i, (prefix, _, key) in siblings if prefix == parent and key.isdigit()]
            if id(module) not in called and index.isdigit() and numbered:
                before = [pair for pair in numbered if pair[0] < int(index)]
                neighbour = max(before)[1] if before else min(numbered)[1]
                # The outer code that followed the neighbour may now follow this block.
                outer = units[neighbour].tensors.keys() - self._tensors.within(self.layer(units[neighbour].name))
                sizes = self._tensors.sizes([*self._tensors.within(module), *sorted(outer)])
                skipped = dataclasses.replace(units[neighbour], name=name, tensors=sizes, marked=False)
                units.insert(neighbour + bool(before), skipped)
        return [dataclasses.replace(unit, reads=(Value(i - 1),) if i else ()) for i, unit in enumerate(units)]

    def intercepting(self) -> Interceptors:
        """Return a context that keeps the blocks' calls intercepted, so that several forwards can be under way."""
        return self._interceptors

    def start(self, scope: Scope, before_new_unit: Callable[[str], None], caching: bool = False) -> JournalledForward:
        """Return a `JournalledForward` for one forward. The caller must close it."""
        if any(self._tensors[name] is not self._shared.by_key.get(name) for name in self._buffers):
            del self._shared  # a module has replaced a buffer
        return JournalledForward(scope, self._interceptors, self._watches, self._shared, before_new_unit, caching)

    def run_whole(self, call: Call, scope: Scope) -> Any:
        scope.rng_key._replace(seeds_python_rng=True).reseed("forward")  # all stages' outer code must draw alike
        if not scope.watches:
            return self._forward(*call.args, **call.kwargs)

        def before_new_unit(unit: str) -> None:
            if why := run.cut_obstacle():
                scope.keep_together(None, why)
            scope.note_crossing(functools.partial(run.crossing, self.wanted))

        run = self.start(scope, before_new_unit)
        try:
            return run.call(self._forward, call)
        finally:
            run.close()

    def stage(self, plan: Plan, stage: int) -> Forward:
        return functools.partial(self._run_stage, plan, stage)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Step):
            return args[0](self.root, *args[1:])
        return self.root(*args, **kwargs)

    def _run_stage(
        self, plan: Plan, stage: int, get_call: Callable[[], Call], received: dict[int, Any], scope: Scope
    ) -> tuple[dict[int, Any], Any]:
        earlier = Handover(*received.pop(stage - 1)) if stage else None
        wanted = None if scope.returns_output else self.wanted  # None sends all, as the output may hold any

        def before_new_unit(unit: str) -> None:
            if plan.unit_stages.get(unit, stage) > stage:
                raise _StageEnd(run.make_handover(unit, wanted))

        scope.rng_key._replace(seeds_python_rng=True).reseed("forward")  # all stages' outer code must draw alike
        run = self.start(scope, before_new_unit)
        if earlier:
            run.replay.start(earlier)
        try:
            output = run.call(self._forward, get_call())
            if stage == len(plan.stages) - 1:
                return {}, output
            handover = run.make_handover("", wanted)  # every later unit was skipped
        except _StageEnd as end:
            handover = end.args[0]
            if huggingface.is_peft(self.root):
                huggingface.remove_call_hooks(table for block in self.blocks for table in block.hook_tables)
        finally:
            run.close()
        journal = earlier.journal + handover.journal if earlier else handover.journal
        return {stage + 1: (journal, handover.tensors, handover.resume)}, None
