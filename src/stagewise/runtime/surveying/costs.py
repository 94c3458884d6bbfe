"""The costs and footprints of a survey's units."""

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
from stagewise.model import randomness
from stagewise.model.module.blocks import prepares_weight
from stagewise.model.scope import Call, Scope
from stagewise.model.state import blueprint
from stagewise.plan.units import LARGE, Cost, Footprint, Unit, total
from stagewise.runtime.autograd.split_layers import KINDS
from stagewise.runtime.surveying.measure import (
    ROUGH,
    Effort,
    Pace,
    Prepare,
    Timed,
    likeness,
    passing_memory,
    time_actions,
)
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.tracking.attributes import stores_of
from stagewise.runtime.tracking.meter import bytes_in, storages_in
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values import mutable


class Costs:
    """By timing. A subclass may find them in another way, with the same `rehearsal` and `footprints`."""

    def __init__(
        self, root: nn.Module, remote_weights: RemoteWeights, microbatches: int, effort: Effort = ROUGH
    ) -> None:
        self._root, self._remote_weights, self.microbatches, self._effort = root, remote_weights, microbatches, effort
        self._known: dict[Hashable, tuple[Timed, Footprint]] = {}
        self._charges: dict[int, list[Timed]] = defaultdict(list)
        self._outer: dict[int, float] = defaultdict(float)
        self._pace = Pace()
        self.footprints = Footprints(root)

    def charge(self, position: int, layer: Callable[..., Any], call: Call, survey: Scope) -> None:
        """Charge a unit with a call, which is rehearsed on copies of its arguments unless one like it has been."""
        with private.no_modes(), private.no_saved_tensor_hooks():  # the survey's instruments would be timed along
            if (key := likeness(layer, call) or object()) not in self._known:
                self._known[key] = Timed(Cost()), Footprint()
                with self.rehearsal(layer, call, survey) as prepare:
                    count, device = self.microbatches, survey.rng_key.device
                    timed = time_actions(prepare(), layer, device, count, self._effort, self._pace)
                    self._known[key] = timed, passing_memory(prepare(), layer, count)
        self._charges[position].append(self._known[key][0])
        self.footprints.add(position, self._known[key][1])

    def charge_outer(self, position: int, forward: float) -> None:
        self._outer[position] += forward

    def applied(self, units: Sequence[Unit]) -> list[Unit]:
        """Code between units is timed just once, with the survey's instruments on, so what all have is discounted."""
        usual = statistics.median(self._outer.values()) if self._outer else 0.0
        found, pace = [], self._pace.usual()
        for position, unit in enumerate(units):
            outer = max(0.0, self._outer[position] - 2 * usual) + usual / 2
            cost = total([*(timed.at(pace) for timed in self._charges[position]), Cost(outer, outer, 0.0, outer)])
            found.append(dataclasses.replace(unit, cost=cost, footprint=self.footprints.of(position)))
        return found

    @contextlib.contextmanager
    def rehearsal(self, layer: Callable[..., Any], call: Call, survey: Scope) -> Iterator[Callable[[], Prepare]]:
        """Within this the layer may run any number of times, and leaves no trace. If it fails, the block just ends."""
        tensors, device = self._remote_weights.tensors, survey.rng_key.device
        modules = list(layer.modules()) if isinstance(layer, nn.Module) else []
        attributes = mutable.Watch(stores_of(modules))
        for table in (table for module in modules for table in private.forward_hooks(module)):
            for handle in [handle for handle, hook in table.items() if not prepares_weight(hook)]:
                del table[handle]  # it may collect for the forward that is under way; `attributes` puts it back
        buffers = Snapshot(tensors, self._remote_weights.open)

        def preparing() -> Prepare:
            arguments = blueprint.for_arguments((call, survey.stashed), [*self._root.modules(), *tensors.values()])
            return lambda: _rehearsed(layer, survey, *arguments())

        with contextlib.ExitStack() as stack:
            stack.callback(buffers.restore)
            stack.callback(attributes.revert)
            stack.enter_context(randomness.preserved([device]))
            stack.enter_context(_own_forward(layer))
            _share_gradients([tensors[name] for name in self._remote_weights.open.keys() & tensors.parameters.keys()])
            try:
                yield preparing
            except PipelineError:
                raise
            except Exception:  # a unit that cannot run by itself is taken as cheap; a real fault shows in the real run
                pass
            finally:
                for name in self._remote_weights.open.keys() & tensors.parameters.keys():
                    tensors[name].grad = None


class Footprints:
    """Put together from what rehearsals find, and from what the units save in one pass through them all."""

    def __init__(self, root: nn.Module) -> None:
        layers = (m for m in root.modules() if type(m).forward in KINDS and not isinstance(m, nn.Embedding))
        self._casting = {id(private.parameter_table(layer).get("weight")) for layer in layers}
        self._found: dict[int, Footprint] = defaultdict(Footprint)
        self._counted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def of(self, position: int) -> Footprint:
        return self._found[position]

    def add(self, position: int, new: Footprint) -> None:
        old = self._found[position]
        scratch = max(old.scratch, new.scratch)
        self._found[position] = Footprint(*map(sum, zip(old, new, strict=True)))._replace(scratch=scratch)

    def gave(self, position: int, result: Any) -> None:
        self.add(position, Footprint(result=bytes_in(result)))

    def saved(self, position: int, tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        known = storages_in([*weights, *self._casts(tensors, weights)]).keys() | self._counted.keys()
        fresh = {key: storage for key, storage in storages_in(tensors).items() if key not in known}
        self._counted.update(fresh)
        sizes = [storage.nbytes() for storage in fresh.values()]
        # Outer code is not rehearsed. Its largest tensor has a gradient coming in and one going out.
        self.add(position, Footprint(saved=sum(sizes), scratch=2 * max(sizes, default=0)))

    def _casts(self, tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Autocast's copies of those weights of which a stage keeps one for all microbatches, and not one for each."""
        with private.plain_tensors():
            shared = (w for w in weights if id(w) in self._casting and w.requires_grad and w.dtype == torch.float32)
            wanted = Counter(tuple(sorted(weight.shape)) for weight in shared if weight.nbytes >= LARGE)
            found: dict[int, Tensor] = {}
            for tensor in (t for t in tensors if wanted and t.itemsize == 2 and storages_in(t)):
                # An activation of the same shape may be taken in the copy's place, and has as many bytes.
                if wanted[shape := tuple(sorted(tensor.shape))] and (key := id(tensor.untyped_storage())) not in found:
                    wanted[shape] -= 1
                    found[key] = tensor
        return list(found.values())


@contextlib.contextmanager
def _own_forward(layer: Any) -> Iterator[None]:
    """The survey steps into a block's `forward`, which would hide a block that is a linear layer from the deferral."""
    inner = getattr(vars(layer).get("forward"), "__wrapped__", None) if isinstance(layer, nn.Module) else None
    interception = vars(layer).pop("forward") if inner and inner == type(layer).forward.__get__(layer) else None
    try:
        yield
    finally:
        if interception:
            vars(layer)["forward"] = interception


def _rehearsed(layer: Callable[..., Any], survey: Scope, call: Call, stashed: dict[str, Any]) -> Callable[[], Any]:
    rehearsal, before = Scope(survey.rng_key), set(stashed)  # it borrows through the survey; what it reports is dropped
    rehearsal.supply, rehearsal.stashed = survey.supply, stashed  # type: ignore[method-assign]

    def run() -> Any:
        with rehearsal:
            result = rehearsal.run_unit(survey.unit, layer, call)
        return result, rehearsal.losses, [value for name, value in stashed.items() if name not in before]

    return run


def _share_gradients(parameters: list[Tensor]) -> None:
    """Rehearsed gradients are thrown away, so they may all be added into the same memory."""
    trained = [parameter for parameter in parameters if parameter.requires_grad and parameter.is_contiguous()]
    scratch: dict[torch.dtype, Tensor] = {}
    for parameter in sorted(trained, key=Tensor.numel, reverse=True):
        if parameter.dtype not in scratch:
            scratch[parameter.dtype] = torch.zeros_like(parameter).flatten()
        parameter.grad = scratch[parameter.dtype][: parameter.numel()].view(parameter.shape)
