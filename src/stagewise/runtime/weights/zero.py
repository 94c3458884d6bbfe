"""Workers that must meet within actions: slices, and replicas that shard gradients or parameters.

FSDP2 gathers in a fixed order, and hangs when a replica takes another branch, has no rows, or fails. Here
replicas *trade*: each says which weights it wants, and all give what they own of those, and the gradients that
have gathered. One that has finished its action goes on trading until all have, so any of that is safe.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from stagewise import private
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Call, Missing, Scope
from stagewise.model.state import absent
from stagewise.parallel import replicas
from stagewise.parallel.buckets import deliver
from stagewise.plan.costs.replicas import GATHERED
from stagewise.plan.plan import Plan
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import pack
from stagewise.values.nested import map_tensors

_TOPIC = "trading shards"


def provider_for(model: LocalModel, plan: Plan, training: bool) -> WeightProvider | None:
    trades = model.param_placement.shard == "parameters" or (model.param_placement.shard == "gradients" and training)
    return _Trading(model, plan, training) if trades else _Sliced(model) if model.context.tp_size > 1 else None


class _Sliced(WeightProvider):
    def __init__(self, model: LocalModel) -> None:
        super().__init__()
        self._slices = model.param_placement.tensor_parallel

    @contextlib.contextmanager
    def in_backward(self, rng_key: RngKey) -> Iterator[None]:
        with torch.autograd.set_multithreading_enabled(False):  # inline ranks would block a GPU's one thread
            yield

    def settle(self) -> None:
        self._slices.settle()


class _Trading(_Sliced):
    def __init__(self, model: LocalModel, plan: Plan, training: bool) -> None:
        super().__init__(model)
        self._context, self._param_placement = context, param_placement = model.context, model.param_placement
        others = {
            name: p for name, p in param_placement.parameters.items() if param_placement.owners[name] != context.dp_rank
        }
        self._absent = {name: parameter for name, parameter in others.items() if param_placement.is_lent(name)}
        self.moves_weights = param_placement.shard == "parameters"
        self._units = {unit.name: tuple(name for name in unit.tensors if name in self._absent) for unit in plan.units}
        self._loan_of = {name: loan for loan in sorted(self._units.values(), key=len)[::-1] for name in loan}
        self._loans: list[tuple[str, ...]] = []
        self._frozen = [name for name, parameter in self._absent.items() if not parameter.requires_grad]
        self._references: dict[str, int] = {}
        self._sizes = {id(p): p.numel() * p.dtype.itemsize for p in others.values()}
        self._limit = (
            sum(p.numel() * p.dtype.itemsize for p in param_placement.parameters.values() if p.requires_grad) / GATHERED
        )
        self._grown: dict[int, int] = {}
        with private.plain_tensors():
            trained = [parameter for parameter in others.values() if parameter.requires_grad and training]
            # On the node, since a hook on a parameter is taken for the user's, and is copied with the model.
            self._nodes = [(get_gradient_edge(parameter).node, parameter) for parameter in trained]

    def scope(self, rng_key: RngKey, returns_output: bool) -> Scope:
        return _Borrowing(rng_key, returns_output, self)

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        return self._saving_views(offload) if self._absent else super().saving(offload)

    @contextlib.contextmanager
    def in_backward(self, rng_key: RngKey) -> Iterator[None]:
        scope = self.scope(rng_key, False)  # the model's own checkpoints run forwards again
        scope.muted = True
        with super().in_backward(rng_key), scope, self.saving(None), contextlib.ExitStack() as stack:
            self._references = {name: sys.getrefcount(self._absent[name]) for name in self._frozen}
            stack.callback(self._references.clear)
            for node, parameter in self._nodes:
                stack.callback(node.register_hook(functools.partial(self._accumulated, parameter)).remove)
            yield

    def leaving(self, value: Any) -> Any:
        """A borrowed weight may be among it."""
        lent = {id(parameter) for parameter in self._absent.values()}
        return map_tensors(lambda tensor: tensor.view_as(tensor) if id(tensor) in lent else tensor, value)

    def added(self, parameter: Tensor) -> None:
        self._give_back(keep=1)
        self._grown[id(parameter)] = self._sizes.get(id(parameter), 0)
        if sum(self._grown.values()) >= self._limit:
            self._trade((), done=False)

    def settle(self) -> None:
        super().settle()
        self._give_back()
        while not self._trade((), done=True):
            pass

    def begin(self, unit: str) -> None:
        self._give_back()
        self._borrow(self._units.get(unit, ()))

    def supply(self, name: str) -> None:
        if name not in self._absent:
            raise Missing(name)
        self._borrow(self._loan_of.get(name, (name,)))

    def _accumulated(self, parameter: Tensor, *_: object) -> None:
        if parameter.grad is not None:
            self.added(parameter)

    def _data(self, name: str) -> Tensor:
        if absent.is_absent(self._absent[name]):
            self._give_back()
            self.supply(name)
        return self._absent[name].data

    def _borrow(self, names: Iterable[str]) -> None:
        if wanted := tuple(name for name in names if absent.is_absent(self._absent[name])):
            self._loans.append(wanted)
            self._trade(wanted, done=False)

    def _give_back(self, keep: int = 0) -> None:
        for loan in [loan for loan in self._loans[: len(self._loans) - keep] if not any(map(self._is_kept, loan))]:
            self._loans.remove(loan)
            for name in loan:
                with private.plain_tensors():
                    parameter, gradient = self._absent[name], self._absent[name].grad
                    self._changing.pop(storage_of(parameter), None)
                    absent.empty(parameter, name, self._context.device)
                    parameter.grad = gradient

    def _is_kept(self, name: str) -> bool:
        """A checkpoint's recomputation keeps a frozen parameter itself for its backward, and not its data."""
        return name in self._references and sys.getrefcount(self._absent[name]) > self._references[name]

    def _trade(self, wanted: tuple[str, ...], done: bool) -> bool:
        """Whether all replicas are done."""
        context, param_placement, group = self._context, self._param_placement, self._context.dp_group
        if not done:  # or a slice that has failed would wait for this one, which waits for replicas that wait for it
            self._slices.meet()
        with context.within_action(), private.plain_tensors(), torch.no_grad():
            given, self._grown = replicas.give_up_gradients(param_placement, context), {}
            wishes = group.exchange(_TOPIC, pack([done, wanted, bool(given)]))
            outgoing = {
                peer: [
                    *(((name, False), gradient) for name, gradient in given.pop(peer, ())),
                    *(
                        ((n, True), param_placement.tensors[n].data)
                        for n in names
                        if param_placement.owners[n] == context.dp_rank
                    ),
                ]
                for peer, (_, names, _) in enumerate(wishes)
            }
            if any(names or giving for _, names, giving in wishes):
                deliver(group, _TOPIC, outgoing, self._take)
        return all(finished for finished, _, _ in wishes)

    def _take(self, key: tuple[str, bool], tensor: Tensor) -> None:
        name, is_weight = key
        parameter = self._param_placement.parameters[name]
        if is_weight:
            absent.fill(parameter, tensor)
            self._changing |= {storage_of(tensor): name} if tensor.numel() else {}
        elif parameter.grad is None:
            parameter.grad = tensor
        else:  # not into the old one, which may share its memory with a gradient that backward still needs
            parameter.grad = parameter.grad + tensor if tensor.is_sparse else tensor.add_(parameter.grad)


class _Borrowing(Scope):
    def __init__(self, rng_key: RngKey, returns_output: bool, trading: _Trading) -> None:
        super().__init__(rng_key, returns_output)
        self._trading = trading

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        self._trading.begin(name)
        return super().run_unit(name, layer, call, run)

    def supply(self, name: str) -> None:
        self._trading.supply(name)
