"""The costs of a survey's units."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.model import blueprint, randomness
from stagewise.model.module.blocks import prepares_weight
from stagewise.model.scope import Call, Scope
from stagewise.plan.units import Cost, total
from stagewise.runtime.attributes import stores_of
from stagewise.runtime.loans import Loans
from stagewise.runtime.measure import likeness, measure
from stagewise.runtime.snapshot import Snapshot
from stagewise.values import mutable

_ALIKE = 3  # how many of a set of like units are timed; they all get the best time, so that noise cannot part them


class Costs:
    def __init__(self, root: nn.Module, loans: Loans, microbatches: int) -> None:
        self._root, self._loans, self._microbatches = root, loans, microbatches
        self._timings: dict[Hashable, list[Cost]] = {}
        self._charges: dict[int, list[list[Cost]]] = {}

    def time(self, position: int, layer: Callable[..., Any], call: Call, survey: Scope) -> None:
        """Charge a unit with a call, which is rehearsed on copies of its arguments."""
        with private.no_modes(), private.no_saved_tensor_hooks():  # the survey's instruments would be timed along
            timings = self._timings.setdefault(likeness(layer, call) or object(), [])
            if len(timings) < _ALIKE:
                timings.append(self._rehearse(layer, call, survey))
        self._charges.setdefault(position, []).append(timings)

    def add_outer(self, position: int, forward: float) -> None:
        """Code between units is timed just once, and its backward is taken to last twice as long."""
        self._charges.setdefault(position, []).append([Cost(forward, 2 * forward, 0.0, 2 * forward)])

    def of(self, position: int) -> Cost:
        return total(Cost(*map(min, zip(*timings, strict=True))) for timings in self._charges[position])

    def _rehearse(self, layer: Callable[..., Any], call: Call, survey: Scope) -> Cost:
        tensors, device = self._loans.tensors, survey.draws.device
        modules = list(layer.modules()) if isinstance(layer, nn.Module) else []
        attributes = mutable.Watch(stores_of(modules))
        for table in (table for module in modules for table in private.forward_hooks(module)):
            for handle in [handle for handle, hook in table.items() if not prepares_weight(hook)]:
                del table[handle]  # it may collect for the forward that is under way; `attributes` puts it back
        buffers = Snapshot(tensors, self._loans.open)

        def prepare() -> Callable[[], Any]:
            rehearsal = Scope(survey.draws)  # it borrows through the survey, and what it reports is dropped
            rehearsal.supply = survey.supply  # type: ignore[method-assign]
            fresh, rehearsal.stashed = arguments()
            stashed = set(rehearsal.stashed)

            def run() -> Any:
                with rehearsal:
                    result = rehearsal.run_unit("", layer, fresh)
                return result, rehearsal.losses, [v for name, v in rehearsal.stashed.items() if name not in stashed]

            return run

        with contextlib.ExitStack() as stack:
            stack.callback(buffers.restore)
            stack.callback(attributes.revert)
            stack.enter_context(randomness.preserved([device]))
            _share_gradients([tensors[name] for name in self._loans.open.keys() & tensors.parameters.keys()])
            try:
                arguments = blueprint.for_arguments((call, survey.stashed), [*self._root.modules(), *tensors.values()])
                return measure(prepare, layer, device, self._microbatches)
            except PipelineError:
                raise
            except Exception:  # a unit that cannot run by itself is taken as cheap; a real fault shows in the real run
                return Cost()
            finally:
                for name in self._loans.open.keys() & tensors.parameters.keys():
                    tensors[name].grad = None


def _share_gradients(parameters: list[Tensor]) -> None:
    """Rehearsed gradients are thrown away, so they may all be added into the same memory."""
    trained = [parameter for parameter in parameters if parameter.requires_grad and parameter.is_contiguous()]
    scratch: dict[torch.dtype, Tensor] = {}
    for parameter in sorted(trained, key=Tensor.numel, reverse=True):
        if parameter.dtype not in scratch:
            scratch[parameter.dtype] = torch.zeros_like(parameter).flatten()
        parameter.grad = scratch[parameter.dtype][: parameter.numel()].view(parameter.shape)
