"""Which workers store each parameter and buffer, and how the tensors move when the plan changes.

A tensor's place has two parts. Its *holders* are the pipeline ranks whose stages use it. A parameter also has an
*owner*, the data-parallel rank that sums its gradients and, under ZeRO, alone updates it (see `replicas`).
"""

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
"""The pipeline ranks that hold each tensor. The first updates and saves it. A weight with several holders is tied."""


class ParameterPlacement:
    """One worker's record of where every tensor of the model is.

    `shard` is the ZeRO stage: "optimizer" (1), "gradients" (2), "parameters" (3) or None. With `in_place`, the tensors
    are the caller's own (`copy=False`), so none is ever emptied. With `one_model`, all ranks moreover share the same
    tensor objects, as inline ranks then do.
    """

    def __init__(
        self,
        tensors: Tensors,
        context: ParallelContext,
        tensor_parallel: TensorParallel,
        shard: str | None,
        in_place: bool,
        one_model: bool,
    ) -> None:
        self.tensors, self._context, self.tensor_parallel = tensors, context, tensor_parallel
        self.shard = shard if context.dp_size > 1 else None
        self.in_place, self.one_model = in_place, one_model
        self.holders: Holders = {}
        self.owners: dict[str, int] = {}
        """The data-parallel rank that owns each parameter."""
        self.held: list[str] = []
        """The names of the parameters and buffers whose data this worker stores."""
        self.parameters: dict[str, Tensor] = {}
        """The parameters of this pipeline rank. Under ZeRO-3, those that other replicas own have no data here."""
        self.updated: dict[str, Tensor] = {}
        """The parameters that this worker's optimizer updates."""
        self.ties: list[tuple[Tensor, int, tuple[int, ...]]] = []
        """This worker's tied weights that its replica updates, each with its first holder and its other holders."""

    def holders_under(self, plan: Plan) -> Holders:
        """Return the holders that the plan calls for. A tensor that no stage uses stays with its first holder."""
        limit = 1 if self.one_model else None
        return {name: plan.holders.get(name, ())[:limit] or self.holders.get(name, (0,))[:1] for name in self.tensors}

    def owners_under(self, plan: Plan) -> dict[str, int]:
        """Return the data-parallel rank that owns each parameter under the plan."""
        planned = plan.owners if self._context.dp_size > 1 else {}
        return {name: planned.get(name, 0) for name in self.tensors.parameters}

    def assign(self, holders: Holders, owners: dict[str, int]) -> None:
        """Record a new placement, and free the tensors that this worker no longer stores. Nothing is transferred."""
        pp_rank, dp_rank = self._context.pp_rank, self._context.dp_rank
        self.holders, self.owners = holders, owners
        replicas = {name: self._replicas_storing(name, owners) for name, ranks in holders.items() if pp_rank in ranks}
        self.held = [name for name in replicas if dp_rank in replicas[name]]
        self.parameters = {name: self.tensors[name] for name in replicas if name in self.tensors.parameters}
        of_replica = [name for name in self.parameters if replicas[name][0] == dp_rank]
        self.updated = {name: self.parameters[name] for name in of_replica if holders[name][0] == pp_rank}
        self.ties = [(self.parameters[n], holders[n][0], holders[n][1:]) for n in of_replica if len(holders[n]) > 1]
        for name in holders.keys() - self.held:
            self._release(name)

    def source(self, name: str) -> int:
        """Return the data-parallel rank whose copy of a tensor counts: the owner under ZeRO, and otherwise 0."""
        return self.owners.get(name, 0) if self.shard else 0

    def is_zero3_sharded(self, name: str) -> bool:
        """Return whether only the owner stores this tensor, as for every parameter under ZeRO-3."""
        return self.shard == "parameters" and name in self.owners

    def owned(self) -> dict[str, Tensor]:
        """Return the tensors for which this worker is both the first holder and the `source`.

        All tensor-parallel ranks get the same names. `TensorParallel.gather` then leaves each tensor with one of them.
        """
        here = self._context.pp_rank, self._context.dp_rank
        return {name: self.tensors[name] for name in self.held if (self.holders[name][0], self.source(name)) == here}

    def counted(self) -> list[Tensor]:
        """Return this worker's part of the gradient norm: over all workers, each parameter element occurs once."""
        if self._context.world_size == self._context.pp_size:
            return list(self.updated.values())
        # A parameter that tensor parallelism does not split is counted by tensor-parallel rank 0 alone.
        names = self.owned().keys() & (self.tensor_parallel.cuts if self._context.tp_rank else self.updated)
        return [parameter for name, parameter in self.updated.items() if name in names]

    def present(self, names: Iterable[str]) -> list[tuple[str, Tensor]]:
        """Return the name and data of each named tensor that has data on this worker."""
        named = ((name, self.tensors[name]) for name in names)
        return [(name, tensor.data) for name, tensor in named if tensor is not None and not absent.is_absent(tensor)]

    def store(self, name: str, data: Tensor) -> None:
        """Give a tensor new data, which it may keep without a copy. Whole data is cut to this `tp_rank`'s shard."""
        tensor = self.tensors[name]
        data = self.tensor_parallel.shard_of(name, data)
        if (
            absent.is_absent(tensor)
            or (tensor.device, tensor.shape) != (self._context.device, data.shape)
            or data.is_sparse
        ):
            absent.fill(tensor, data.to(self._context.device, tensor.dtype))
        else:
            tensor.data.copy_(data)

    def move(self, plan: Plan, state: MutableMapping[Tensor, Any]) -> None:
        """Move each tensor to its place under the plan, with its gradient and its entry in the optimizer's `state`.

        All workers must call this. Tensors move between pipeline ranks first, and then, under ZeRO, between replicas.
        """
        holders, owners = self.holders_under(plan), self.owners_under(plan)
        old_replicas = {name: self._replicas_storing(name, self.owners) for name in holders}
        old_holders = {name: self.holders[name] for name in self.holders if self._context.dp_rank in old_replicas[name]}
        self._move_within(self._context.pp_group, old_holders, holders, state)
        if self.shard:
            before = {name: old_replicas[name] for name, ranks in holders.items() if self._context.pp_rank in ranks}
            after = {name: self._replicas_storing(name, owners) for name in before}
            self._move_within(self._context.dp_group, before, after, state)
        self.assign(holders, owners)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Make any use of another rank's tensor raise within the block, as it does for an emptied tensor.

        This matters only with `in_place`: there the tensors that other ranks train keep their data, which is stale.
        """
        stale = self.holders.keys() - self.held if self.in_place and not self.one_model else ()
        for name in stale:
            absent.guard(self.tensors[name], name)
        try:
            yield
        finally:
            for name in stale:
                absent.unguard(self.tensors[name])

    def _replicas_storing(self, name: str, owners: dict[str, int]) -> tuple[int, ...]:
        """Return the data-parallel ranks that store this tensor, owner first.

        For a buffer, or without ZeRO, each replica looks after a copy of its own, so only this one is returned.
        """
        if not self.shard or name not in owners:
            return (self._context.dp_rank,)
        dp_ranks = () if self.shard == "parameters" else range(self._context.dp_size)
        return owners[name], *(dp_rank for dp_rank in dp_ranks if dp_rank != owners[name])

    def _move_within(self, group: Group, before: Holders, after: Holders, state: MutableMapping[Tensor, Any]) -> None:
        """Move tensors between a group's members. The gradient and the optimizer's state go to the new first member."""
        for name in self._move_order(group.ranks, before, after):
            tensor = self.tensors[name]
            source, first = before[name][0], after[name][0]
            targets = [rank for rank in after[name] if rank not in before[name] or (rank == first and first != source)]
            for target in targets:
                if group.rank == source:
                    grad = tensor.grad if target == first or self.in_place else None
                    entry = state.get(tensor) if target == first else None
                    group.send_object(target, [tensor.data, tensor.requires_grad, grad, entry])
                elif group.rank == target:
                    data, requires_grad, grad, entry = group.recv_object(source)
                    self.store(name, data)
                    tensor.requires_grad, tensor.grad = requires_grad, grad
                    if entry is not None:
                        state[tensor] = entry
            if group.rank != first:
                state.pop(tensor, None)
                if not (self.in_place and group is self._context.pp_group):
                    tensor.grad = None
            if group.rank not in after[name]:
                self._release(name)
                absent.return_memory()

    def _release(self, name: str) -> None:
        if not self.in_place:
            absent.empty(self.tensors[name], name, self._context.device)
        elif not self.one_model:
            self.tensors[name].grad = None

    def _move_order(self, group_size: int, before: Holders, after: Holders) -> Iterator[str]:
        """Yield the names of the tensors that move, always one for the member that stores the least at the moment.

        That way, no member holds all its old and all its new tensors at once.
        """
        sizes = {name: self.tensors[name].numel() if name in self.tensors.parameters else 0 for name in before}
        loads = [0] * group_size
        queues: dict[int, list[str]] = {}
        for name in before:
            for member in before[name]:
                loads[member] += sizes[name]
            if before[name] != after[name]:
                queues.setdefault(after[name][0], []).append(name)
        while waiting := [member for member in queues if queues[member]]:
            name = queues[min(waiting, key=loads.__getitem__)].pop()
            yield name
            for member in range(group_size):
                loads[member] += sizes[name] * ((member in after[name]) - (member in before[name]))
