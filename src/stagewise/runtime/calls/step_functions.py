"""A rank's side of `Pipeline.run`: a step function on some batches, whose losses add up."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from stagewise.batch.arguments import Batch, Microbatches
from stagewise.errors import ConfigError
from stagewise.model.module.step import Step, StepFunction
from stagewise.parallel.exchange import ReplicaExchange
from stagewise.runtime.calls.decisions import CallSpec
from stagewise.runtime.calls.runner import BatchRunner
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.joining import JoinObjective
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.steps.passes import Outcome, Replan


class Request(NamedTuple):
    """The arguments of `Pipeline.run`."""

    function: StepFunction
    batches: list[Any]
    backward: bool
    key: Hashable
    in_eval: Collection[str]
    """The names of the modules that are in eval mode in the caller's model."""


class Values(NamedTuple):
    """What one worker returns."""

    dp_rank: int
    by_index: dict[int, Any]
    microbatches: int


def run(rank: RankState, runner: BatchRunner, request: Request) -> tuple[Outcome, Values]:
    """Run one pass over the batches. All workers must call this."""
    context, options = rank.context, rank.options
    if not rank.model.front.has_outer_code:
        raise ConfigError("run needs a module with a forward of its own. Wrap the layers in one.")
    if options.loss_fn or options.loss_weight or options.cuda_graphs:
        raise ConfigError(
            "With run, the step function computes the loss, in Python. Leave out loss_fn, loss_weight and cuda_graphs."
        )
    step, count = Step(request.function, context.dp_size), len(request.batches)
    # Between replicas, a cut would turn the mean of their losses into the loss of all their rows.
    if count == 1 and context.dp_size == 1 and options.survey and request.key is not None:
        batch = Batch((step, 0, request.batches[0]), {})
    else:
        batch = Batch((step, Microbatches(range(count)), Microbatches(request.batches)), {})

    def attempt(local_batch: LocalBatch, step_inputs: StepInputs) -> tuple[Outcome, Values] | Replan:
        if not isinstance(step_inputs.objective, JoinObjective):
            step_inputs = dataclasses.replace(
                step_inputs, loss_weights=[1 / context.dp_size] * len(local_batch.microbatches)
            )
        if context.dp_size > 1:
            step_inputs.exchange = ReplicaExchange(context.dp_group, rank.model.experts.serve)
        outcome = passes.attempt(rank, step_inputs)
        if not isinstance(outcome, Outcome):
            return outcome
        values = outcome.outputs if context.tp_rank == 0 else {}
        by_index = {local_batch.microbatches[at].args[1]: value for at, value in values.items()}
        return outcome, Values(context.dp_rank, by_index, step_inputs.count)

    spec = CallSpec("run", "gradients" if request.backward else "loss", step=(request.key,))
    with rank.model.modes.fixed(request.in_eval):
        return runner.run(spec, batch, attempt)
