"""Bring the microbatches' results to the last stage's worker, run the loss there, and send its gradients back."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError
from stagewise.model.scope import Missing
from stagewise.parallel.tensor_parallel import Deserted
from stagewise.plan.plan import Plan
from stagewise.runtime.engine.executor import Unplanned
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.losses.joining import JoinObjective, Result, Unjoinable, UsesMore, WholeRun
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import Message, unpack


class _Delivery(NamedTuple):
    """What one worker gives to the one that computes the loss."""

    handed: dict[tuple[int, int], Message]
    """By stage and microbatch."""
    microbatches: list[Batch]
    """Empty unless the whole batch must be put together from them."""


def run(
    model: LocalModel,
    plan: Plan,
    step_inputs: StepInputs,
    step_outputs: StepOutputs,
    scale: float,
) -> None:
    """Add the loss to `step_outputs`, and the gradients of what the stages have handed over to `step_inputs.answers`.

    Every worker must call it. Each slice computes the loss for itself, in the first replica.
    """
    context, objective, job = model.context, step_inputs.objective, model.context.world_group
    assert isinstance(objective, JoinObjective)
    head = context.global_rank_of(plan.placement[-1], 0, context.tp_rank)
    members = [worker for worker in range(context.world_size) if context.coordinates_of(worker)[2] == context.tp_rank]
    own = _Delivery(
        step_inputs.handed or step_outputs.handed,
        step_inputs.microbatches if objective.whole is None and context.pp_rank == 0 else [],
    )
    deliveries: dict[int, _Delivery] = {}
    if context.global_rank == head:
        deliveries = {worker: own if worker == head else job.take(worker) for worker in members}
    else:
        job.give(head, own)
    weight_provider, answers = step_inputs.weight_provider or WeightProvider(), dict[tuple[int, int, int], Message]()

    def compute() -> None:
        try:
            if deliveries:
                answers.update(_compute(model, plan, step_inputs, deliveries, step_outputs, scale))
        except Missing as missing:
            raise Unplanned(missing.args[0], False, len(plan.stages) - 1, "") from None
        except Deserted:
            pass  # the other slice says why
        finally:
            weight_provider.settle()

    context.run_on_all("the whole batch's loss", compute)
    if step_inputs.goal != "gradients":
        return
    if context.global_rank != head:
        step_inputs.answers.update(job.take(head))
        return
    for worker in members:
        rank, replica, _ = context.coordinates_of(worker)
        # Any rank that has the stage may run this microbatch's backward.
        theirs = {
            key[1:]: own for key, own in answers.items() if key[0] == replica and rank in plan.stage_ranks[key[1]]
        }
        if worker == head:
            step_inputs.answers.update(theirs)
        else:
            job.give(worker, theirs)


def _compute(
    model: LocalModel,
    plan: Plan,
    step_inputs: StepInputs,
    deliveries: dict[int, _Delivery],
    step_outputs: StepOutputs,
    scale: float,
) -> dict[tuple[int, int, int], Message]:
    """Return the gradients by replica, stage and microbatch."""
    objective, device, training = step_inputs.objective, model.context.device, step_inputs.goal == "gradients"
    assert isinstance(objective, JoinObjective)
    leaves: dict[tuple[int, int, int], list[Tensor]] = {}
    results: dict[tuple[int, int], dict[str, Result]] = {}
    for worker, delivery in deliveries.items():
        replica = model.context.coordinates_of(worker)[1]
        for (stage, microbatch), message in delivery.handed.items():
            note: Any = message.note
            tensors = [t.detach().to(device).requires_grad_(on) for t, on in zip(message.tensors, note[0], strict=True)]
            leaves[replica, stage, microbatch] = [tensor for tensor in tensors if tensor.requires_grad]
            results.setdefault((replica, microbatch), {}).update(unpack(message._replace(tensors=tensors)))
    batch = objective.whole
    if batch is None:
        try:
            batch = objective.rejoin([own for delivery in deliveries.values() for own in delivery.microbatches])
        except ConfigError as error:
            raise Unjoinable(str(error)) from None
    weight_provider, rng_key = step_inputs.weight_provider or WeightProvider(), step_inputs.rng_key_of("whole")
    available = {name for name, stages in plan.users.items() if len(plan.stages) - 1 in stages}
    scope = weight_provider.scope(rng_key, False)
    whole = WholeRun(model.front, scope, objective.join, [results[key] for key in sorted(results)], available)
    with contextlib.ExitStack() as stack:
        # A unit that also runs by microbatch, for the sake of later units, must not change its buffers twice.
        stack.callback(Snapshot(model.tensors, _also_by_microbatch(model, plan, objective)).restore)
        with weight_provider.saving(None), model.options.autocast(device, step_inputs.mixed):
            whole.run(batch, step_inputs.rows, model.options.loss_fn)
        if more := whole.used - objective.join.used:
            raise UsesMore(more)
        if lacking := whole.weights - available:
            raise Missing(min(lacking))
        loss = functools.reduce(torch.add, scope.losses)
        if training and loss.requires_grad:
            with weight_provider.in_backward(rng_key):
                (loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale).backward()
    step_outputs.losses.append((scale, loss.detach()))
    step_outputs.metrics += [(scale, name, value) for name, value in scope.metrics]
    return {key: _answer(tensors) for key, tensors in leaves.items()}


def _also_by_microbatch(model: LocalModel, plan: Plan, objective: JoinObjective) -> set[str]:
    units = plan.units
    last = next((at for at, unit in enumerate(units) if unit.name == objective.last_unit), 0)
    return {name for unit in units[:last] for name in unit.tensors if name in model.param_placement.held}


def _answer(leaves: list[Tensor]) -> Message:
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return Message(b"", gradients, tuple(leaf.grad is not None for leaf in leaves))
