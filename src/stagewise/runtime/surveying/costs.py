"""Find the time and the memory of each unit during a survey.

Before a unit runs for real, it is *rehearsed*: its forward and backward run several times on copies of its arguments,
and all that they change is put back.
"""

import contextlib
import dataclasses
import statistics
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.model import experts, randomness
from stagewise.model.lazy_logits import behind
from stagewise.model.module.blocks import is_only_intercepted, prepares_weight
from stagewise.model.scope import Call, Scope
from stagewise.model.state import blueprint
from stagewise.plan.units import LARGE, Cost, Footprint, Unit, total
from stagewise.runtime.autograd.split_layers import kind_of
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.surveying.measure import Pace, Prepare, Timing, temporary_memory, time_actions, work_key
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.tracking.attributes import stores_of
from stagewise.runtime.tracking.meter import storages_in
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values import mutable
from stagewise.values.nested import tensors_in


class Costs:
    """Collects the units' costs by timing their rehearsals. `sw.make_plan` has a subclass that counts operations."""

    def __init__(
        self,
        root: nn.Module,
        remote_weights: RemoteWeights,
        microbatches: int,
        expert_parallel: int,
        careful: bool = False,
    ) -> None:
        self._root, self._remote_weights = root, remote_weights
        self._microbatches, self._careful = microbatches, careful
        self._rehearsed: dict[Hashable, tuple[Any, Footprint, int]] = {}
        """What `_measure` has returned for each kind of call, and the bytes that the call sends to experts."""
        self._expert_parallel = expert_parallel
        self._routed: Counter[int] = Counter()
        self._timings: dict[int, list[Timing]] = defaultdict(list)
        self._outer_seconds: dict[int, float] = defaultdict(float)
        self._pace = Pace(sum(size.bytes for size in remote_weights.tensors.sizes(remote_weights.tensors).values()))
        self.footprints = Footprints(root)

    def charge(self, position: int, layer: Callable[..., Any], call: Call, survey: Scope) -> None:
        """Add the cost of a call to the unit at `position`.

        A layer that cannot run by itself is taken as cheap. If it has a real fault, that shows in its real call.
        """
        if timing := self._rehearse(position, layer, call, survey):
            self._timings[position].append(timing)

    def charge_outer(self, position: int, forward_seconds: float) -> None:
        """Add the cost of the outer code that follows the unit at `position`."""
        self._outer_seconds[position] += forward_seconds

    def apply_to(self, units: Sequence[Unit]) -> list[Unit]:
        """Return the units with their costs and footprints filled in."""
        return [
            dataclasses.replace(
                unit,
                cost=self._cost(position),
                footprint=self.footprints.by_unit[position],
                routed=self._routed[position],
            )
            for position, unit in enumerate(units)
        ]

    def _cost(self, position: int) -> Cost:
        # Outer code is timed only once, and with the survey's overhead, so the time that is usual for it is discounted.
        usual = statistics.median(self._outer_seconds.values()) if self._outer_seconds else 0.0
        outer = max(0.0, self._outer_seconds.get(position, 0.0) - 2 * usual) + usual / 2
        pace = self._pace.usual()
        return total([*(timing.at(pace) for timing in self._timings[position]), Cost(outer, outer, 0.0, outer)])

    def _measure(self, prepare: Prepare, layer: object, device: torch.device) -> tuple[Any, Footprint]:
        timing = time_actions(prepare, layer, device, self._microbatches, self._careful, self._pace)
        return timing, temporary_memory(prepare, layer, self._microbatches)

    def _rehearse(self, position: int, layer: Callable[..., Any], call: Call, survey: Scope) -> Any:
        """Measure a call, unless one like it has been measured. Add its footprint, and return its time or None."""
        device, tensors = survey.rng_key.device, self._remote_weights.tensors
        may_fail = MayFail(f"Unit {survey.unit} cannot be rehearsed, so its cost is guessed", raises=PipelineError)
        with private.no_modes(), private.no_saved_tensor_hooks():  # or the survey's own hooks would be timed too
            key = work_key(layer, call) or object()
            if key not in self._rehearsed:
                self._rehearsed[key] = None, Footprint(), 0
                sent: list[int] = []
                with (
                    experts.as_one_share(layer, self._expert_parallel, sent),
                    self._leaving_no_trace(layer, device),
                    may_fail,
                ):
                    copy = blueprint.for_arguments((call, survey.stashed), [*self._root.modules(), *tensors.values()])

                    def prepare() -> Callable[[], Any]:
                        sent.clear()
                        return _forward_of(layer, survey, *copy())

                    self._rehearsed[key] = *self._measure(prepare, layer, device), sum(sent)
        time, footprint, routed = self._rehearsed[key]
        self._routed[position] += routed
        self.footprints.add(position, footprint)
        return time

    @contextlib.contextmanager
    def _leaving_no_trace(self, layer: Callable[..., Any], device: torch.device) -> Iterator[None]:
        """Let the layer run any number of times, and then put back its attributes, buffers and the generators."""
        tensors, borrowed = self._remote_weights.tensors, self._remote_weights.borrowed
        modules = list(layer.modules()) if isinstance(layer, nn.Module) else []
        with contextlib.ExitStack() as undo:
            undo.callback(Snapshot(tensors, borrowed).restore)
            undo.callback(mutable.Watch(stores_of(modules)).revert)
            # A hook may collect values for the forward that is under way. Reverting the stores puts it back.
            for hooks in (hooks for module in modules for hooks in private.forward_hooks(module)):
                for handle in [handle for handle, hook in hooks.items() if not prepares_weight(hook)]:
                    del hooks[handle]
            # The front end wraps a block's `forward`. `WeightGradients` would skip the block if it is a linear layer.
            if modules and is_only_intercepted(modules[0]):
                undo.callback(vars(layer).update, forward=vars(layer).pop("forward"))
            undo.enter_context(randomness.preserved([device]))
            try:
                _share_gradients([tensors[name] for name in borrowed.keys() & tensors.parameters.keys()])
                yield
            finally:
                for name in borrowed.keys() & tensors.parameters.keys():
                    tensors[name].grad = None


class Footprints:
    """Adds up each unit's memory, from its rehearsal and from what autograd saves in the survey's real pass."""

    def __init__(self, root: nn.Module) -> None:
        layers = (m for m in root.modules() if kind_of(m) and not isinstance(m, nn.Embedding))
        self._cast_once = {id(private.parameter_table(layer).get("weight")) for layer in layers}
        """The ids of the weights of which a stage keeps one 16-bit copy for all microbatches under autocast."""
        self._counted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.by_unit: dict[int, Footprint] = defaultdict(Footprint)

    def add(self, position: int, new: Footprint) -> None:
        """Add to a unit's footprint. Temporary memory is not needed all at once, so only its maximum counts."""
        old = self.by_unit[position]
        summed = Footprint(*map(sum, zip(old, new, strict=True)))
        self.by_unit[position] = summed._replace(scratch=max(old.scratch, new.scratch))

    def add_saved(self, position: int, saved: Sequence[Tensor], weights: Sequence[Tensor], outer: bool = True) -> None:
        """Add the tensors that autograd has saved, except for the weights and for what an earlier unit has saved.

        With `outer=False`, all the code that saved them is known to have been rehearsed.
        """
        known = storages_in([*weights, *self._casts_among(saved, weights)]).keys() | self._counted.keys()
        new = {key: storage for key, storage in storages_in(saved).items() if key not in known}
        self._counted.update(new)
        sizes = [storage.nbytes() for storage in new.values()]
        # Outer code is not rehearsed, so assume that its largest tensor has a gradient coming in and one going out.
        self.add(position, Footprint(saved=sum(sizes), scratch=2 * max(sizes, default=0) if outer else 0))

    def _casts_among(self, saved: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the saved tensors that are 16-bit copies of weights, and that all microbatches would share."""
        with private.plain_tensors():
            shared = (w for w in weights if id(w) in self._cast_once and w.requires_grad and w.dtype == torch.float32)
            wanted = Counter(tuple(sorted(weight.shape)) for weight in shared if weight.nbytes >= LARGE)
            casts: dict[int, Tensor] = {}
            for tensor in (t for t in saved if wanted and t.itemsize == 2 and storages_in(t)):
                # An activation of the same shape may be taken for the copy. That is harmless, as it has as many bytes.
                shape, key = tuple(sorted(tensor.shape)), id(tensor.untyped_storage())
                if wanted[shape] and key not in casts:
                    wanted[shape] -= 1
                    casts[key] = tensor
        return list(casts.values())


def _forward_of(layer: Callable[..., Any], survey: Scope, call: Call, stashed: dict[str, Any]) -> Callable[[], Any]:
    """Return a function that runs the layer, and returns its result, its loss terms and what it has stashed.

    The layer borrows weights through the survey, but runs in a new scope, so that the survey sees nothing else of it.
    """
    scope = Scope(survey.rng_key)
    scope.supply, scope.stashed = survey.supply, stashed  # type: ignore[method-assign]
    stashed_before = set(stashed)

    def forward() -> Any:
        with scope:
            result = scope.run_unit(survey.unit, layer, call)
        results = list(map(behind, tensors_in(result)))  # what lazy logits cost depends on the code after the unit
        return results, scope.losses, [value for name, value in stashed.items() if name not in stashed_before]

    return forward


def _share_gradients(parameters: list[Tensor]) -> None:
    """Give the parameters gradients that overlap in memory. A rehearsal's gradients are thrown away anyway."""
    trained = [parameter for parameter in parameters if parameter.requires_grad and parameter.is_contiguous()]
    scratch: dict[torch.dtype, Tensor] = {}
    for parameter in sorted(trained, key=Tensor.numel, reverse=True):
        if parameter.dtype not in scratch:
            scratch[parameter.dtype] = torch.zeros_like(parameter).flatten()
        parameter.grad = scratch[parameter.dtype][: parameter.numel()].view(parameter.shape)
