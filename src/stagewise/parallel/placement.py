"""Which workers hold each parameter and buffer, and how they move when the plan changes."""

import contextlib
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor

from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.group import Group
from stagewise.parallel.tensor_parallel import TensorParallel
from stagewise.plan.plan import Plan

Holders = dict[str, tuple[int, ...]]
"""The ranks that hold each tensor. The first speaks for it and updates it; more than one makes it a tie."""


class ParameterPlacement:
    """`in_place`: the tensors are the caller's, so none is ever emptied. `one_model`: all ranks have the same ones."""

    def __init__(
        self,
        tensors: Tensors,
        context: ParallelContext,
        slices: TensorParallel,
        shard: str | None,
        in_place: bool,
        one_model: bool,
    ) -> None:
        self.tensors, self._context, self.tensor_parallel = tensors, context, slices
        self.shard = shard if context.dp_size > 1 else None
        self.in_place, self.one_model = in_place, one_model
        self.holders: Holders = {}
        self.owners: dict[str, int] = {}
        """The replica that owns each parameter."""
        self.held: list[str] = []
        """The tensors whose data this worker keeps."""
        self.parameters: dict[str, Tensor] = {}
        """The parameters of this rank, though it may have to borrow them from another replica."""
        self.updated: dict[str, Tensor] = {}
        """Those that this worker's optimizer has."""
        self.ties: list[tuple[Tensor, int, tuple[int, ...]]] = []
        """Those that this replica updates and other ranks hold too, each with its first holder and the rest."""

    def under(self, plan: Plan) -> Holders:
        """The holders that the plan calls for. What no stage uses stays where it is."""
        limit = 1 if self.one_model else None
        return {name: plan.holders.get(name, ())[:limit] or self.holders.get(name, (0,))[:1] for name in self.tensors}

    def owners_under(self, plan: Plan) -> dict[str, int]:
        chosen = plan.owners if self._context.dp_size > 1 else {}
        return {name: chosen.get(name, 0) for name in self.tensors.parameters}

    def settle(self, holders: Holders, owners: dict[str, int]) -> None:
        """Record who has what, and let go of what this worker is no longer to hold."""
        context, self.holders, self.owners = self._context, holders, owners
        ours = {name: self._keepers(name, owners) for name, ranks in holders.items() if context.pp_rank in ranks}
        self.held = [name for name, keepers in ours.items() if context.dp_rank in keepers]
        self.parameters = {name: self.tensors[name] for name in ours if name in self.tensors.parameters}
        own = {name: parameter for name, parameter in self.parameters.items() if ours[name][0] == context.dp_rank}
        self.updated = {name: parameter for name, parameter in own.items() if holders[name][0] == context.pp_rank}
        self.ties = [(parameter, holders[n][0], holders[n][1:]) for n, parameter in own.items() if holders[n][1:]]
        for name in holders.keys() - self.held:
            self._release(name)

    def source(self, name: str) -> int:
        """The replica that speaks for a tensor."""
        return self.owners.get(name, 0) if self.shard else 0

    def is_lent(self, name: str) -> bool:
        """Whether only the owner keeps it."""
        return self.shard == "parameters" and name in self.owners

    def owned(self) -> dict[str, Tensor]:
        """The tensors that this rank and replica speak for. `TensorParallel.whole` gives each to one slice."""
        here = self._context.pp_rank, self._context.dp_rank
        return {name: self.tensors[name] for name in self.held if (self.holders[name][0], self.source(name)) == here}

    def counted(self) -> list[Tensor]:
        """This worker's part of the model, in which each element of each parameter is counted once."""
        if self._context.world_size == self._context.pp_size:
            return list(self.updated.values())
        own = self.owned().keys() & (self.tensor_parallel.cuts if self._context.tp_rank else self.updated)
        return [parameter for name, parameter in self.updated.items() if name in own]

    def present(self, names: Iterable[str]) -> list[tuple[str, Tensor]]:
        """The data of those that have any here."""
        found = ((name, self.tensors[name]) for name in names)
        return [(name, tensor.data) for name, tensor in found if tensor is not None and not absent.is_absent(tensor)]

    def store(self, name: str, data: Tensor) -> None:
        """Give a tensor new data, which becomes this worker's own. Of a whole one, it takes its slice."""
        tensor, data = self.tensors[name], self.tensor_parallel.own(name, data)
        if (
            absent.is_absent(tensor)
            or (tensor.device, tensor.shape) != (self._context.device, data.shape)
            or data.is_sparse
        ):
            absent.fill(tensor, data.to(self._context.device, tensor.dtype))
        else:
            tensor.data.copy_(data)

    def move(self, plan: Plan, state: MutableMapping[Tensor, Any]) -> None:
        """Bring each tensor to its new holders, with its gradient and its entry in the optimizer's `state`."""
        context, holders, owners = self._context, self.under(plan), self.owners_under(plan)
        before = {name: self._keepers(name, self.owners) for name in holders}
        kept = {name: ranks for name, ranks in self.holders.items() if context.dp_rank in before[name]}
        self._move(context.pp_group, kept, holders, state)
        ours = {name: before[name] for name, ranks in holders.items() if context.pp_rank in ranks}
        after = {name: self._keepers(name, owners) for name in ours}
        self._move(context.dp_group, ours if self.shard else {}, after, state)
        self.settle(holders, owners)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """While the model runs in place, the caller's tensors that other ranks train are stale and must not be used."""
        stale = self.holders.keys() - self.held if self.in_place and not self.one_model else ()
        for name in stale:
            absent.guard(self.tensors[name], name)
        try:
            yield
        finally:
            for name in stale:
                absent.unguard(self.tensors[name])

    def _keepers(self, name: str, owners: dict[str, int]) -> tuple[int, ...]:
        """Among the replicas, what holders are among the ranks. Unless it is sharded, each keeps one of its own."""
        if not self.shard or name not in owners:
            return (self._context.dp_rank,)
        others = () if self.shard == "parameters" else range(self._context.dp_size)
        return owners[name], *(other for other in others if other != owners[name])

    def _move(self, group: Group, before: Holders, after: Holders, state: MutableMapping[Tensor, Any]) -> None:
        for name in self._balanced(group.ranks, before, after):
            tensor, source = self.tensors[name], before[name][0]
            first, newcomers = after[name][0], [member for member in after[name] if member not in before[name]]
            for target in dict.fromkeys([*newcomers, first] if first != source else newcomers):
                if group.rank == source:
                    grad = tensor.grad if target == first or self.in_place else None
                    entry = state.get(tensor) if target == first else None
                    group.give(target, [tensor.data, tensor.requires_grad, grad, entry])
                elif group.rank == target:
                    data, requires_grad, grad, entry = group.take(source)
                    self.store(name, data)
                    tensor.requires_grad_(requires_grad).grad = grad
                    state.update({} if entry is None else {tensor: entry})
            if group.rank != first:
                state.pop(tensor, None)
                tensor.grad = tensor.grad if self.in_place and group is self._context.pp_group else None
            if group.rank not in after[name]:
                self._release(name)
                absent.return_memory()

    def _release(self, name: str) -> None:
        if not self.in_place:
            absent.empty(self.tensors[name], name, self._context.device)
        elif not self.one_model:
            self.tensors[name].grad = None

    def _balanced(self, members: int, before: Holders, after: Holders) -> Iterator[str]:
        """The tensors that move, always for the emptiest member next, so that none holds old and new at once."""
        loads = [0] * members
        sizes = {name: self.tensors[name].numel() if name in self.tensors.parameters else 0 for name in before}
        queues: dict[int, list[str]] = {}
        for name in before:
            for member in before[name]:
                loads[member] += sizes[name]
        for name in (name for name in before if before[name] != after[name]):
            queues.setdefault(after[name][0], []).append(name)
        while waiting := [member for member in queues if queues[member]]:
            yield (name := queues[min(waiting, key=loads.__getitem__)].pop())
            for member in range(members):
                loads[member] += sizes[name] * ((member in after[name]) - (member in before[name]))
