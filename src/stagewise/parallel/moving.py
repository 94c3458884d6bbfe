"""Move the tensors to the workers that a new plan wants them on, with their gradients and optimizer state."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor

from stagewise.model.state.tensors import Tensors
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.group import Group
from stagewise.parallel.placement import Holders, ParameterPlacement
from stagewise.plan.plan import Plan
from stagewise.utils import heap


def move(
    placement: ParameterPlacement, context: ParallelContext, plan: Plan, state: MutableMapping[Tensor, Any]
) -> None:
    """Move each tensor to its place under the plan, with its gradient and its entry in the optimizer's `state`.

    All workers must call this, and no parameter may be divided. Tensors move between pipeline ranks first, and then,
    under ZeRO, between replicas.
    """

    def replicas_storing(name: str, owners: dict[str, int]) -> tuple[int, ...]:
        """Return the data-parallel ranks that store this tensor, owner first.

        For a buffer, or without ZeRO, each replica looks after a copy of its own, so only this one is returned.
        """
        if name not in owners:
            return (context.dp_rank,)
        dp_ranks = () if placement.shard == "parameters" else range(context.dp_size)
        return owners[name], *(dp_rank for dp_rank in dp_ranks if dp_rank != owners[name])

    holders, owners = placement.holders_under(plan), placement.owners_under(plan)
    placement.offloaded.enabled = plan.offloads_frozen
    old_replicas = {name: replicas_storing(name, placement.owners) for name in holders}
    old_holders = {name: ranks for name, ranks in placement.holders.items() if context.dp_rank in old_replicas[name]}
    _move_within(placement, context.pp_group, old_holders, holders, state, copies_keep_grad=placement.in_place)
    if placement.shard:
        # A tensor without an owner is left out, since each replica would count it as its own in choosing the order.
        before = {name: old_replicas[name] for name in owners if context.pp_rank in holders[name]}
        after = {name: replicas_storing(name, owners) for name in before}
        _move_within(placement, context.dp_group, before, after, state, copies_keep_grad=False)
    placement.assign(holders, owners)
    placement.settle_offloaded()
    context.connect_ties(placement.ties)


def _move_within(
    placement: ParameterPlacement,
    group: Group,
    before: Holders,
    after: Holders,
    state: MutableMapping[Tensor, Any],
    copies_keep_grad: bool,
) -> None:
    """Move tensors between a group's members. The gradient and the optimizer's state go to the new first member.

    With `copies_keep_grad`, the other members that store a tensor have its gradient too.
    """
    for name in _in_order(placement.tensors, group.ranks, before, after):
        tensor = placement.tensors[name]
        source, first = before[name][0], after[name][0]
        targets = [rank for rank in after[name] if rank not in before[name] or (rank == first and first != source)]
        for target in targets:
            if group.rank == source:
                grad = tensor.grad if target == first or copies_keep_grad else None
                entry = state.get(tensor) if target == first else None
                group.send_object(target, [tensor.data, tensor.requires_grad, grad, entry])
            elif group.rank == target:
                data, requires_grad, grad, entry = group.recv_object(source)
                tensor.requires_grad = requires_grad
                placement.store(name, data)
                if grad is not None:  # a frozen weight with a gradient is not offloaded
                    tensor.data = tensor.data.to(grad.device)
                tensor.grad = grad
                if entry is not None:
                    state[tensor] = entry
        if group.rank != first:
            state.pop(tensor, None)
            if not copies_keep_grad:
                tensor.grad = None
        if group.rank not in after[name]:
            placement.release(name)
            heap.return_memory()


def _in_order(tensors: Tensors, group_size: int, before: Holders, after: Holders) -> Iterator[str]:
    """Yield the names of the tensors that move, always one for the member that stores the least at the moment.

    That way, no member holds all its old and all its new tensors at once.
    """
    sizes = {name: tensors[name].numel() if name in tensors.parameters else 0 for name in before}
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
