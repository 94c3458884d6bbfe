"""Bring the microbatches' results to the last stage's worker, run the loss there, and send its gradients back."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError
from stagewise.model.scope import Missing
from stagewise.parallel.slices import Deserted
from stagewise.runtime.custody import Custody
from stagewise.runtime.executor import Unplanned
from stagewise.runtime.losses.joining import JoinObjective, Result, Unjoinable, UsesMore, WholeRun
from stagewise.runtime.part import Part
from stagewise.runtime.snapshot import Snapshot
from stagewise.runtime.work import Findings, Work
from stagewise.values.parcel import Parcel, unpack


class _Delivery(NamedTuple):
    """What one worker gives to the one that computes the loss."""

    handed: dict[tuple[int, int], Parcel]
    """By stage and microbatch."""
    microbatches: list[Batch]
    """Empty unless the whole batch must be put together from them."""


def run(part: Part, work: Work, handed: dict[tuple[int, int], Parcel], findings: Findings, scale: float) -> None:
    """Add the loss to `findings`, and the gradients of what the stages have `handed` over to `work.answers`.

    Every worker must call it. Each slice computes the loss for itself, in the first replica.
    """
    team, objective, job = part.team, work.objective, part.team.job
    assert isinstance(objective, JoinObjective)
    head = team.number(part.plan.placement[-1], 0, team.slice)
    members = [worker for worker in range(team.workers) if team.place(worker)[2] == team.slice]
    own = _Delivery(handed, work.microbatches if objective.whole is None and team.rank == 0 else [])
    deliveries: dict[int, _Delivery] = {}
    if team.worker == head:
        deliveries = {worker: own if worker == head else job.take(worker) for worker in members}
    else:
        job.give(head, own)
    custody, answers = work.custody or Custody(), dict[tuple[int, int, int], Parcel]()

    def compute() -> None:
        try:
            if deliveries:
                answers.update(_compute(part, work, deliveries, findings, scale))
        except Missing as missing:
            raise Unplanned(missing.args[0], False, len(part.plan.stages) - 1, "") from None
        except Deserted:
            pass  # the other slice says why
        finally:
            custody.settle()

    team.agree("the whole batch's loss", compute)
    if work.goal != "gradients":
        return
    if team.worker != head:
        work.answers.update(job.take(head))
        return
    for worker in members:
        rank, replica, _ = team.place(worker)
        # Any rank that has the stage may run this microbatch's backward.
        theirs = {
            key[1:]: own for key, own in answers.items() if key[0] == replica and rank in part.plan.stage_ranks[key[1]]
        }
        if worker == head:
            work.answers.update(theirs)
        else:
            job.give(worker, theirs)


def _compute(
    part: Part, work: Work, deliveries: dict[int, _Delivery], findings: Findings, scale: float
) -> dict[tuple[int, int, int], Parcel]:
    """Return the gradients by replica, stage and microbatch."""
    objective, device, training = work.objective, part.team.device, work.goal == "gradients"
    assert isinstance(objective, JoinObjective)
    leaves: dict[tuple[int, int, int], list[Tensor]] = {}
    results: dict[tuple[int, int], dict[str, Result]] = {}
    for worker, delivery in deliveries.items():
        replica = part.team.place(worker)[1]
        for (stage, microbatch), parcel in delivery.handed.items():
            note: Any = parcel.note
            tensors = [t.detach().to(device).requires_grad_(on) for t, on in zip(parcel.tensors, note[0], strict=True)]
            leaves[replica, stage, microbatch] = [tensor for tensor in tensors if tensor.requires_grad]
            results.setdefault((replica, microbatch), {}).update(unpack(parcel._replace(tensors=tensors)))
    batch = objective.whole
    if batch is None:
        try:
            batch = objective.rejoin([own for delivery in deliveries.values() for own in delivery.microbatches])
        except ConfigError as error:
            raise Unjoinable(str(error)) from None
    custody, draws = work.custody or Custody(), work.draws_of("whole")
    available = {name for name, stages in part.plan.users.items() if len(part.plan.stages) - 1 in stages}
    scope = custody.scope(draws, False)
    whole = WholeRun(part.front, scope, objective.join, [results[key] for key in sorted(results)], available)
    with contextlib.ExitStack() as stack:
        # A unit that also runs by microbatch, for the sake of later units, must not change its buffers twice.
        stack.callback(Snapshot(part.tensors, _also_by_microbatch(part, objective)).restore)
        with custody.saving(None), part.options.autocast(device, work.mixed):
            whole.run(batch, work.rows, part.options.loss_fn)
        if more := whole.used - objective.join.used:
            raise UsesMore(more)
        if lacking := whole.weights - available:
            raise Missing(min(lacking))
        loss = functools.reduce(torch.add, scope.losses)
        if training and loss.requires_grad:
            with custody.in_backward(draws):
                (loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale).backward()
    findings.losses.append((scale, loss.detach()))
    findings.metrics += [(scale, name, value) for name, value in scope.metrics]
    return {key: _answer(tensors) for key, tensors in leaves.items()}


def _also_by_microbatch(part: Part, objective: JoinObjective) -> set[str]:
    units = part.plan.units
    last = next((at for at, unit in enumerate(units) if unit.name == objective.last_unit), 0)
    return {name for unit in units[:last] for name in unit.tensors if name in part.holdings.held}


def _answer(leaves: list[Tensor]) -> Parcel:
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return Parcel(b"", gradients, tuple(leaf.grad is not None for leaf in leaves))
