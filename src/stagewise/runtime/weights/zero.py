"""ZeRO-2 and ZeRO-3 within an action, and the barrier of the tensor-parallel ranks at its end.

Under ZeRO-2 (`shard="gradients"`), gradients are reduced to the replica that owns their parameter while backward still
runs. Under ZeRO-3 (`shard="parameters"`), a unit's weights are also all-gathered from their owners before each use, and
freed afterwards. `parallel.replicas` has ZeRO-1, and the collectives between passes.

FSDP2 all-gathers in a fixed order, and so hangs when a replica takes another branch, has no rows, or fails. Here the
replicas communicate in rounds that need no common order. In a round, each says which weights it wants, and then all
send what they own of those, and the gradients that they have for other owners. A replica that has finished its action
goes on serving rounds until all have finished:

    round        1          2          3          4
    replica 0    wants A    wants B    wants C    done
    replica 1    wants A    wants C    done       done      takes another branch
    replica 2    done       done       done       done      has no rows, or has failed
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
from stagewise.model.scope import AbsentTensorUsed, Call, Scope
from stagewise.model.state import absent
from stagewise.parallel import buckets, replicas
from stagewise.plan.costs.replicas import GRADIENT_BUCKETS
from stagewise.plan.plan import Plan
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import pack
from stagewise.values.nested import map_tensors

_TOPIC = "ZeRO's all-gather and reduce"


def provider_for(model: LocalModel, plan: Plan, training: bool) -> WeightProvider | None:
    """Return the provider for one pass, or None if its actions need no collectives."""
    shard = model.param_placement.shard
    if shard == "parameters" or (shard == "gradients" and training):
        return _Zero(model, plan, training)
    return _TensorParallelBarrier(model) if model.context.tp_size > 1 else None


class _TensorParallelBarrier(WeightProvider):
    """Ends each action with a barrier, at which a tensor-parallel rank that has failed tells the others."""

    def __init__(self, model: LocalModel) -> None:
        super().__init__()
        self._placement, self._context = model.param_placement, model.context

    def in_backward(self, rng_key: RngKey) -> contextlib.AbstractContextManager[Any]:
        # Autograd has one thread for each GPU, which an inline rank would block while it waits in a collective.
        return torch.autograd.set_multithreading_enabled(False)

    def end_action(self) -> None:
        self._placement.tensor_parallel.end_action()


class _Zero(_TensorParallelBarrier):
    """Reduces gradients to their owners during one pass, and under ZeRO-3 all-gathers and frees weights."""

    def __init__(self, model: LocalModel, plan: Plan, training: bool) -> None:
        super().__init__(model)
        placement, parameters = self._placement, self._placement.parameters
        self.moves_weights = placement.shard == "parameters"
        not_owned = {name: p for name, p in parameters.items() if placement.owners[name] != model.context.dp_rank}
        self._remote = not_owned if self.moves_weights else {}
        """The parameters that have data on this replica only while they are gathered."""
        self._by_unit = {unit.name: tuple(n for n in unit.tensors if n in self._remote) for unit in plan.units}
        """The remote parameters that each unit uses."""
        largest_first = sorted(self._by_unit.values(), key=len)[::-1]
        self._gathered_with = {name: names for names in largest_first for name in names}
        """For each remote parameter, the remote parameters of the smallest unit that uses it."""
        self._gathered: list[tuple[str, ...]] = []
        """The names that each all-gather has filled and that have not been freed since, oldest first."""
        self._frozen = [name for name, parameter in self._remote.items() if not parameter.requires_grad]
        self._refcounts: dict[str, int] = {}
        """During a backward, the reference count that each frozen parameter had at its start."""
        self._sizes = {id(p): p.numel() * p.dtype.itemsize for p in not_owned.values()}
        self._unreduced: dict[int, int] = {}
        """The bytes of each gradient that waits to be sent to its owner, by the parameter's id."""
        self._bucket_size = (
            sum(p.numel() * p.dtype.itemsize for p in parameters.values() if p.requires_grad) / GRADIENT_BUCKETS
        )
        with private.plain_tensors():
            # Hooks go on these nodes, since one on a parameter would count as the user's, and be copied with the model.
            self._accumulators = [
                (get_gradient_edge(p).node, p) for p in not_owned.values() if training and p.requires_grad
            ]

    def scope(self, rng_key: RngKey, returns_output: bool) -> Scope:
        return _GatheringScope(rng_key, returns_output, self)

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        return self._saving_by_name(offload) if self._remote else super().saving(offload)

    @contextlib.contextmanager
    def in_backward(self, rng_key: RngKey) -> Iterator[None]:
        scope = self.scope(rng_key, False)  # the model's own checkpoints run forwards again, which need weights too
        scope.muted = True
        with super().in_backward(rng_key), scope, self.saving(None), contextlib.ExitStack() as stack:
            self._refcounts = {name: sys.getrefcount(self._remote[name]) for name in self._frozen}
            stack.callback(self._refcounts.clear)
            for node, parameter in self._accumulators:
                stack.callback(node.register_hook(functools.partial(self._after_accumulate, parameter)).remove)
            yield

    def leaving(self, value: Any) -> Any:
        """Replace each gathered parameter among the results by a view, which keeps its data after it is freed."""
        remote = set(map(id, self._remote.values()))
        return map_tensors(lambda tensor: tensor.view_as(tensor) if id(tensor) in remote else tensor, value)

    def added(self, parameter: Tensor) -> None:
        """Free the weights that backward has passed, and reduce the gradients once they fill a bucket."""
        self._free(keep=1)
        self._unreduced[id(parameter)] = self._sizes.get(id(parameter), 0)
        if sum(self._unreduced.values()) >= self._bucket_size:
            self._round((), done=False)

    def end_action(self) -> None:
        """Serve rounds until all replicas have finished the action."""
        super().end_action()
        self._free()
        while not self._round((), done=True):
            pass

    def gather_unit(self, unit: str) -> None:
        """Free the weights that have been gathered so far, and all-gather the unit's."""
        self._free()
        self._all_gather(self._by_unit.get(unit, ()))

    def gather_parameter(self, name: str) -> None:
        """All-gather a parameter that is needed outside its unit's forward, and the rest of that unit's with it."""
        if name not in self._remote:
            raise AbsentTensorUsed(name)
        self._all_gather(self._gathered_with.get(name, (name,)))

    def _after_accumulate(self, parameter: Tensor, *_: object) -> None:
        if parameter.grad is not None:
            self.added(parameter)

    def _data(self, name: str) -> Tensor:
        if absent.is_absent(self._remote[name]):
            self._free()
            self.gather_parameter(name)
        return self._remote[name].data

    def _all_gather(self, names: Iterable[str]) -> None:
        if wanted := tuple(name for name in names if absent.is_absent(self._remote[name])):
            self._gathered.append(wanted)
            self._round(wanted, done=False)

    def _free(self, keep: int = 0) -> None:
        """Free the gathered weights, except for those of the latest `keep` all-gathers and those still in use."""
        older = self._gathered[: len(self._gathered) - keep]
        for names in [names for names in older if not any(map(self._is_in_use, names))]:
            self._gathered.remove(names)
            for name in names:
                with private.plain_tensors():
                    parameter, gradient = self._remote[name], self._remote[name].grad
                    self._moving.pop(storage_of(parameter), None)
                    absent.empty(parameter, name, self._context.device)
                    parameter.grad = gradient

    def _is_in_use(self, name: str) -> bool:
        """Return whether a checkpoint's recomputation has saved a frozen parameter for its backward.

        It saves the parameter itself and not its data, which shows only in the parameter's reference count.
        """
        return name in self._refcounts and sys.getrefcount(self._remote[name]) > self._refcounts[name]

    def _round(self, wanted: tuple[str, ...], done: bool) -> bool:
        """Take part in one round, and return whether all replicas have finished the action."""
        context, placement = self._context, self._placement
        if not done:
            # Find out first whether a tensor-parallel rank has failed. It would wait for this worker, while this worker
            # waited for replicas that in turn wait for the failed one.
            placement.tensor_parallel.barrier()
        with context.collective_in_action(), private.plain_tensors(), torch.no_grad():
            gradients = replicas.pop_foreign_gradients(placement, context)
            self._unreduced = {}
            requests = context.dp_group.all_gather_object(_TOPIC, pack([done, wanted, bool(gradients)]))
            if any(names or has_gradients for _, names, has_gradients in requests):
                outgoing: dict[int, list[buckets.Item]] = {}
                for peer, (_, names, _) in enumerate(requests):
                    outgoing[peer] = [((name, "gradient"), gradient) for name, gradient in gradients.pop(peer, ())]
                    outgoing[peer] += [
                        ((name, "weight"), placement.tensors[name].data)
                        for name in names
                        if placement.owners[name] == context.dp_rank
                    ]
                buckets.deliver(context.dp_group, _TOPIC, outgoing, self._receive)
        return all(peer_done for peer_done, _, _ in requests)

    def _receive(self, key: tuple[str, str], tensor: Tensor) -> None:
        name, kind = key
        parameter = self._placement.parameters[name]
        if kind == "weight":
            absent.fill(parameter, tensor)
            if tensor.numel():
                self._moving[storage_of(tensor)] = name
        elif parameter.grad is None:
            parameter.grad = tensor
        else:  # the old `.grad` may share its memory with a gradient that backward still needs, so it is not added to
            parameter.grad = parameter.grad + tensor if tensor.is_sparse else tensor.add_(parameter.grad)


class _GatheringScope(Scope):
    """A scope that all-gathers weights before each unit, and whenever the model touches one that is absent."""

    def __init__(self, rng_key: RngKey, returns_output: bool, zero: _Zero) -> None:
        super().__init__(rng_key, returns_output)
        self._zero = zero

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        self._zero.gather_unit(name)
        return super().run_unit(name, layer, call, run)

    def supply(self, name: str) -> None:
        self._zero.gather_parameter(name)
