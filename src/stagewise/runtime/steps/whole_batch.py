"""Run a loss that needs the whole batch: gather the microbatches' results, compute it, and scatter its gradients.

This happens between the forwards and the backwards of a pass with a `JoinObjective`. The loss runs in replica 0, on the
last stage's rank. Each tensor-parallel rank there computes it, from the results of the workers with the same `tp_rank`.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError
from stagewise.model.scope import AbsentTensorUsed, Scope
from stagewise.plan.plan import Plan
from stagewise.runtime.engine.executor import Unplanned
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.losses.joining import JoinObjective, NeedsMoreResults, Result, Unjoinable, WholeRun
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import Message, unpack


class _Delivery(NamedTuple):
    """What a worker sends to the one that computes the loss."""

    pp_rank: int
    dp_rank: int
    loss_inputs: dict[tuple[int, int], Message]
    """The results that the loss uses, by stage and microbatch. Each note starts with the tensors' `requires_grad`."""
    microbatches: list[Batch]
    """The replica's microbatches, if the whole batch must be joined from them."""


def run(model: LocalModel, plan: Plan, step_inputs: StepInputs, step_outputs: StepOutputs, scale: float) -> None:
    """Add the loss to `step_outputs`, and its inputs' gradients to `step_inputs.loss_input_gradients`.

    `scale` is the loss scale. All workers must call this.
    """
    context, objective = model.context, step_inputs.objective
    assert isinstance(objective, JoinObjective)
    members = range(context.tp_rank, context.world_size, context.tp_size)
    group = context.world_group.subgroup(members)
    root = members.index(context.global_rank_of(plan.placement[-1], 0, context.tp_rank))
    # They come with the inputs if a preliminary pass has run the forwards.
    loss_inputs = step_inputs.loss_inputs or step_outputs.loss_inputs
    microbatches = step_inputs.microbatches if objective.whole is None and context.pp_rank == 0 else []
    deliveries = group.gather_object(_Delivery(context.pp_rank, context.dp_rank, loss_inputs, microbatches), root)

    def compute() -> dict[tuple[int, int, int], Message]:
        try:
            with model.param_placement.tensor_parallel.abandoned_on_failure(), model.experts.serving():
                return _compute(model, plan, step_inputs, deliveries, step_outputs, scale) if deliveries else {}
        except AbsentTensorUsed as missing:
            raise Unplanned(missing.args[0], False, len(plan.stages) - 1, "") from None

    provider = step_inputs.weight_provider if context.pp_rank == plan.placement[-1] else None
    with (provider or WeightProvider()).gathered(len(plan.stages) - 1):
        gradients = context.run_on_all("the whole batch's loss", compute)
    if step_inputs.goal != "gradients":
        return
    if group.rank != root:
        step_inputs.loss_input_gradients.update(group.recv_object(root))
    for peer, delivery in enumerate(deliveries):
        # The results may come from a preliminary pass, whose program may have given the microbatch to another of the
        # stage's ranks. So every rank that has the stage gets the gradients.
        loss_input_gradients = {
            (stage, microbatch): message
            for (dp_rank, stage, microbatch), message in gradients.items()
            if dp_rank == delivery.dp_rank and delivery.pp_rank in plan.stage_ranks[stage]
        }
        if peer == root:
            step_inputs.loss_input_gradients.update(loss_input_gradients)
        else:
            group.send_object(peer, loss_input_gradients)


def _compute(
    model: LocalModel,
    plan: Plan,
    step_inputs: StepInputs,
    deliveries: list[_Delivery],
    step_outputs: StepOutputs,
    scale: float,
) -> dict[tuple[int, int, int], Message]:
    """Run the loss on the joined results, and return the results' gradients by replica, stage and microbatch."""
    objective, device = step_inputs.objective, model.context.device
    assert isinstance(objective, JoinObjective)
    leaves: dict[tuple[int, int, int], list[Tensor]] = {}
    results: dict[tuple[int, int], dict[str, Result]] = {}
    for delivery in deliveries:
        for (stage, microbatch), message in delivery.loss_inputs.items():
            note: Any = message.note
            tensors = [
                tensor.detach().to(device).requires_grad_(requires_grad)
                for tensor, requires_grad in zip(message.tensors, note[0], strict=True)
            ]
            leaves[delivery.dp_rank, stage, microbatch] = [tensor for tensor in tensors if tensor.requires_grad]
            results.setdefault((delivery.dp_rank, microbatch), {}).update(unpack(message._replace(tensors=tensors)))
    try:
        batch = objective.whole or objective.rejoin([part for delivery in deliveries for part in delivery.microbatches])
    except ConfigError as error:
        raise Unjoinable(str(error)) from None
    provider = step_inputs.weight_provider or WeightProvider()
    rng_key = step_inputs.rng_key_of("whole")
    scope = Scope(rng_key)
    available = {name for name, stages in plan.users.items() if len(plan.stages) - 1 in stages}
    whole_run = WholeRun(model.front, scope, objective.join, [results[key] for key in sorted(results)], available)
    with contextlib.ExitStack() as stack:
        # A unit of the loss may also run by microbatch, for the sake of later units. Its buffers must change only once.
        stack.callback(Snapshot(model.tensors, _used_by_microbatches(model, plan, objective)).restore)
        with provider.saving(None), model.options.autocast(device, step_inputs.mixed):
            whole_run.run(batch, step_inputs.rows, model.options.loss_fn)
        if not_handed := whole_run.used - objective.join.used:
            raise NeedsMoreResults(not_handed)
        if not_available := whole_run.weights - available:
            raise AbsentTensorUsed(min(not_available))
        loss = functools.reduce(torch.add, scope.losses)
        if step_inputs.goal == "gradients" and loss.requires_grad:
            with torch.autograd.set_multithreading_enabled(False):  # as for a stage with collectives in its backward
                (loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale).backward()
    step_outputs.losses.append((scale, loss.detach()))
    if scope.value:
        step_outputs.outputs[0] = scope.value.pop()
    step_outputs.metrics += [(scale, name, value) for name, value in scope.metrics]
    return {key: _gradients_of(tensors) for key, tensors in leaves.items()}


def _used_by_microbatches(model: LocalModel, plan: Plan, objective: JoinObjective) -> set[str]:
    """Return the names of this worker's tensors in the units before the one at which a microbatch's forward stops."""
    last = next((position for position, unit in enumerate(plan.units) if unit.name == objective.last_unit), 0)
    names = {name for unit in plan.units[:last] for name in unit.tensors if name in model.param_placement.held}
    # A plan lists what only the loss's outer code uses under some unit too.
    in_layers = {name for unit in plan.units[:last] for name in model.tensors.within(model.front.layer(unit.name))}
    return names - (set(objective.join.weights) - in_layers)


def _gradients_of(leaves: list[Tensor]) -> Message:
    """Return the leaves' gradients as a stage's backward expects them, with a note of which leaves have one."""
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return Message(b"", gradients, tuple(leaf.grad is not None for leaf in leaves))
