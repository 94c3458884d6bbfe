"""Run a batch through the pipeline, whole or not at all.

Planning sees one batch, so a later one can prove an assumption wrong. The pass is then rolled back on all workers,
and `attempt` returns a `Replan` that says what to change before the next try.
"""

import copy
import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.model.state import blueprint
from stagewise.parallel import replicas
from stagewise.parallel.gradients import Presence
from stagewise.plan.programs.lowering import Program
from stagewise.runtime import features
from stagewise.runtime.cuda_graphs.replay import CudaGraphMismatch
from stagewise.runtime.engine.executor import Unplanned
from stagewise.runtime.engine.stage import within
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.losses.joining import JoinObjective, NeedsMoreResults, Unjoinable
from stagewise.runtime.losses.sums import Miscounted, UnprobedPath
from stagewise.runtime.model_state import batch_norm, tensor_parallel_checks
from stagewise.runtime.model_state.rerun import Around, Rerun, Results
from stagewise.runtime.model_state.rollback import Rollback, fresh_gradients
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import tally, whole_batch
from stagewise.runtime.tracking.attributes import Attributes
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.runtime.weights.from_host import FetchedWeights
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.runtime.weights.zero import GatheredWeights
from stagewise.values import mutable
from stagewise.values.message import Message

logger = logging.getLogger(__name__)

T = TypeVar("T")

Replan = Unplanned | CudaGraphMismatch | Miscounted | UnprobedPath | NeedsMoreResults | Unjoinable
"""The reasons for which a pass must be tried again. Of these, only `Unplanned` may change the plan.

`Miscounted` corrects the sums over rows that the loss has assumed, and `CudaGraphMismatch` drops the CUDA graphs. The
other three revise the probe's `Decision`.

Within a pass they are raised, so that they reach all workers as any error does. `attempt` returns them.
"""


class Outcome(NamedTuple):
    """The result of a pass that has succeeded."""

    loss: float
    metrics: dict[str, float]
    outputs: dict[int, Any]
    """The model's output for each microbatch, on the rank of the last stage."""
    loss_inputs: dict[tuple[int, int], Message]
    """What this rank's forwards have handed to a loss outside the stages, by stage and microbatch."""
    gradients: dict[str, torch.Tensor]
    """This batch's gradients for the `local` tensors, summed over ties and replicas. Their `.grad` is as it was."""
    paused: "Pass | None" = None
    """The pass itself, if it has paused after its forwards."""


def attempt(rank: RankState, step_inputs: StepInputs, commit_state: bool = True) -> Outcome | Replan:
    """Run one pass. If it fails or must be tried again, or without `commit_state`, the model is left as it was."""
    partition, training = rank.partition, step_inputs.goal == "gradients"
    pauses = training and step_inputs.pauses
    # A loss on the whole batch runs between `forwards_program` and `program`. Any other loss leaves the first None.
    # It is an empty list if `rehearse` has already computed the loss's inputs.
    forwards_program = None
    if pauses:
        program, _ = partition.halves(step_inputs.count)  # a later call runs the backwards
    else:
        program = partition.program(step_inputs.count, training)
    if isinstance(step_inputs.objective, JoinObjective) and not step_inputs.preliminary:
        # The loss needs all microbatches' results, so every forward runs before any backward.
        if not training:
            forwards_program, program = program, []
        elif partition.plan.holds_activations:
            forwards_program, program = partition.halves(step_inputs.count)
        else:
            first_pass = rehearse(rank, step_inputs)
            if not isinstance(first_pass, Outcome):
                return first_pass
            forwards_program, step_inputs = [], dataclasses.replace(step_inputs, loss_inputs=first_pass.loss_inputs)
    this_pass = Pass(rank, step_inputs)
    this_pass.wrap_actions(partition.state_checks.watching(this_pass.attributes))
    graphs = partition.graphs if training and not (step_inputs.no_randomness or pauses) else None
    replayers = graphs.apply(this_pass.stages, this_pass.step_inputs, this_pass.step_outputs) if graphs else {}
    try:
        outcome = this_pass.run(
            program, backward=training and not pauses, commit_state=commit_state, forwards_program=forwards_program
        )
    except PipelineError as error:
        if not isinstance(error, Replan):
            raise
        logger.info("The pass is tried again after %s.", type(error).__name__)
        return copy.copy(error)  # without the traceback, which would keep the pass's tensors
    if graphs:
        capture = functools.partial(graphs.capture, replayers, step_inputs.rng_key)
        partition.remark("cuda_graphs", graphs.remarks(after=capture))
    return outcome._replace(paused=this_pass) if pauses else outcome


def rehearse(rank: RankState, step_inputs: StepInputs) -> Outcome | Replan:
    """Run the forwards exactly as the real pass will, but keep no activations and leave the model as it was."""
    training = step_inputs.goal == "gradients"
    forwards = dataclasses.replace(step_inputs, goal="loss", as_in_training=training, spans=None, preliminary=True)
    return attempt(rank, forwards, commit_state=False)


def run(rank: RankState, step_inputs: StepInputs, commit_state: bool = True) -> Outcome:
    """Run a pass that assumes nothing about its loss, and give its stages whatever they turn out to need."""
    return until_supplied(rank, lambda: attempt(rank, step_inputs, commit_state))


def until_supplied(rank: RankState, attempt: Callable[[], T | Replan]) -> T:
    """Call `attempt` until no stage lacks a tensor, and return its result."""
    while isinstance(result := attempt(), Unplanned):
        supply(rank, result)
    if isinstance(result, Replan):
        raise result
    return result


def supply(rank: RankState, unplanned: Unplanned) -> None:
    """Give a stage what it was missing. A stored tensor is sent to it from now on, and a weight is tied to it."""
    name, stored, stage, unit = unplanned.args
    front, plan = rank.model.front, rank.plan
    if stored:
        if not any(rank.context.all_gather_pp("sending more", lambda: name not in front.wanted)):
            raise ConfigError(
                f"Stage {stage} uses what an earlier forward of another stage left in {name}. Return it instead."
            )
        front.wanted |= {name}
        return
    if stage in plan.users.get(rank.model.tensors.names.get(name, name), ()):
        if name in rank.model.param_placement.experts.cuts:
            raise ConfigError(
                f"The model reads {name} other than by calling its layer, but under expert_parallel no worker has all "
                "of it. Use it only within that call, or leave the option out."
            )
        if rank.model.give_up_shortcut(name):
            logger.info("Stage %d needs %s, or that layer's output, whole and in full precision.", stage, name)
            return
        raise PipelineError(f"Stage {stage} is planned to use {name}, and yet found it absent.")
    # The rest of the unit's weights would be missed next.
    names = list(dict.fromkeys([name, *rank.model.tensors.within(front.layer(unit) if unit else None)]))
    if rank.context.global_rank == 0:
        warnings.warn(
            f"Stage {stage} uses {listing(names, 3)} on a branch that planning did not see, so it now holds a copy. "
            "An example= that takes this branch would be planned better.",
            stacklevel=1,
        )
    units, first = list(plan.units), plan.stages[stage].start
    units[first] = dataclasses.replace(units[first], tensors=units[first].tensors | rank.model.whole_sizes(names))
    with rank.context.activity.long_timeout():
        rank.adopt(dataclasses.replace(rank.partition.chosen, units=tuple(units)), rank.partition.seeds_python_rng)


def with_lasting_batch(rank: RankState, step_inputs: StepInputs) -> StepInputs:
    """Copy the microbatches if a later call will recompute from them, since the caller may reuse their memory."""
    if not _recomputes(rank):
        return step_inputs
    copies = [Batch(*blueprint.for_arguments(tuple(microbatch), ())()) for microbatch in step_inputs.microbatches]
    return dataclasses.replace(step_inputs, microbatches=copies)


class Pass:
    """A rank's stages, set up for one batch. One program may run all their actions, or several may share them.

    A `repeated` pass is run by the checks of another, and is not checked itself.
    """

    def __init__(self, rank: RankState, step_inputs: StepInputs, repeated: bool = False) -> None:
        model, scaler, training = rank.model, rank.training.scaler, step_inputs.goal == "gradients"
        self._rank, self._unscaled_inputs, self._repeated = rank, step_inputs, repeated
        self._needs_audit = False
        self.scale = scaler.scale if scaler and training else 1.0
        self.step_inputs = dataclasses.replace(
            step_inputs,
            loss_weights=[weight * self.scale for weight in step_inputs.loss_weights],
            loss_input_gradients={},
            weight_provider=step_inputs.weight_provider or _provider_for(rank, step_inputs),
        )
        self.step_outputs = StepOutputs()
        # A list's stages share no modules, so their writes to attributes are kept apart only for a recomputation.
        isolates_writes = model.front.has_outer_code or (training and _recomputes(rank))
        generators = model.tensors.generators().values() if model.front.has_outer_code else ()
        watch = rank.partition.state_checks.watch_attributes() if isolates_writes else mutable.Watch(())
        self.attributes = Attributes(watch, generators)
        self.stages = {
            stage.index: rank.partition.stage_run(stage, self.step_inputs, self.step_outputs, self.attributes)
            for stage in rank.partition.stages
        }
        deferred = training and model.options.batch_norm == "deferred"
        self._statistics = batch_norm.DeferredStatistics(model.front.root.modules() if deferred else ())
        if deferred:
            for stage_run in self.stages.values():
                stage_run.around_forward.append(within(self._statistics.gathering))

    def wrap_actions(self, around: Around | None) -> None:
        """Run each forward and backward within `around`, outside all other features."""
        if around is not None:
            for index, stage_run in self.stages.items():
                stage_run.around_forward.insert(0, within(functools.partial(around, index, False)))
                stage_run.around_backward.insert(0, within(functools.partial(around, index, True)))

    def run(
        self, program: Program, backward: bool, commit_state: bool = True, forwards_program: Program | None = None
    ) -> Outcome:
        """Run a program, and agree with all other workers on its outcome.

        `backward` says that the program has the pass's backwards. If `forwards_program` is given, that program runs
        first, and then the loss runs once on the whole batch.
        """
        model, context, partition = self._rank.model, self._rank.context, self._rank.partition
        placement, step_inputs = model.param_placement, self.step_inputs
        start = partition.state_checks.begin(self.attributes, not commit_state, self._repeated)
        reducer = self._rank.gradient_reducer()
        executor = features.executor(model, step_inputs, reducer)
        executor.batches[0] = self.stages

        def finish() -> Presence:
            if executor.finish() and backward:
                assert all(stage.is_finished for stage in self.stages.values()), "Every forward has a backward."
            check_weights()
            placement.offloaded.check_writes()
            return reducer.presence() if backward else Presence()

        succeeded = False
        try:
            with fresh_gradients(placement.parameters), partition.grad_pool.using_buckets(reducer.memory_for):
                # No rank may add to a gradient before its holder has set the old one aside, nor change a global that
                # the others have yet to note.
                if model.options.launch == "inline":
                    context.all_gather_pp("the step", lambda: None)
                check_weights = replicas.weight_change_check(placement, context)
                model.sliced_layers.gradients = None if partition.tp_verified else {}
                with_graph = step_inputs.goal == "gradients" or step_inputs.as_in_training
                with (
                    torch.set_grad_enabled(with_graph),
                    placement.guarded(),
                    model.experts.overlapping(self._work_ahead),
                ):
                    if forwards_program is not None:
                        executor.run(forwards_program)
                        context.all_gather_pp("the forwards", executor.finish)
                        whole_batch.run(model, partition.plan, step_inputs, self.step_outputs, self.scale)
                        self.step_outputs.loss_inputs = {}
                    executor.run(program)
                loss, metrics, presence = self.conclude(finish, start.snapshot, commit_state)
                gradients = reducer.finish(presence) if backward else {}
                if backward and commit_state:
                    unsharded = (name for name in placement.parameters if not placement.is_zero3_sharded(name))
                    replicas.catch_up(placement, context, unsharded, step_inputs.counts)
                if backward:
                    partition.tp_verified = tensor_parallel_checks.finish_gradients(model, gradients)
            succeeded = True
        finally:
            if not (succeeded and commit_state):
                start.restore()
        if self.scale != 1.0:
            for gradient in gradients.values():
                gradient.div_(self.scale)
        outcome = Outcome(loss, metrics, self.step_outputs.outputs, self.step_outputs.loss_inputs, gradients)
        if not self._repeated:
            rerun = self._rerun(program, backward, forwards_program, start, outcome)
            partition.state_checks.end(rerun, start, step_inputs.counts, self._needs_audit, commit_state)
        return outcome

    def _work_ahead(self) -> bool:
        """Compute a queued weight gradient, if there is one. Under resharding, the plan has no room for it yet."""
        return not self._rank.plan.reshards and any(stage.work_ahead() for stage in self.stages.values())

    def conclude(
        self, finish: Callable[[], Presence], before: Snapshot, keep: bool
    ) -> tuple[float, dict[str, float], Presence]:
        """Raise any worker's failure on all of them, or else return the batch's loss, metrics and gradients' presence.

        `finish` raises this worker's failure. With `keep`, what the forwards have changed in the model stays for good.
        """
        model, context, partition = self._rank.model, self._rank.context, self._rank.partition

        def local() -> tally.Tally:
            presence = finish()
            return tally.Tally(self.step_outputs.report(self.scale), presence, partition.state_checks.needs_audit())

        total = tally.total(model, local)
        self._needs_audit = total.needs_audit
        if total.report.records:
            self.step_inputs.objective.check(total.report.records, len(partition.plan.stages))
        if keep:
            self.attributes.commit({stage.index: stage.modules for stage in partition.stages})
        partition.state_checks.check_shared_buffers(before)
        self._statistics.commit(before, model.tensors, context.dp_group)
        if keep and context.dp_size > 1 and self.step_inputs.goal == "gradients":
            batch_norm.reconcile(model, before, self._statistics.pooled)
        return total.report.loss / self.scale, total.report.mean_metrics(), total.presence

    def _rerun(
        self, program: Program, backward: bool, forwards_program: Program | None, start: Rollback, outcome: Outcome
    ) -> Rerun | None:
        """Return a way to run the pass again. A paused step's backwards have none, as they have used their graphs."""

        def results(outcome: Outcome) -> Results:
            return Results(outcome.loss, (outcome.outputs, outcome.loss_inputs, outcome.gradients))

        def run_again(around: Around | None) -> Results:
            repeat = Pass(self._rank, dataclasses.replace(self._unscaled_inputs, spans=None), repeated=True)
            repeat.wrap_actions(around)
            return results(repeat.run(program, backward, forwards_program=forwards_program))

        if backward and self.step_inputs.pauses:
            return None
        return Rerun(self._rank.model, start, lambda: results(outcome), run_again)


def _provider_for(rank: RankState, step_inputs: StepInputs) -> WeightProvider | None:
    """Return the provider for one pass, or None if its weights stay in place and whole."""
    model, plan = rank.model, rank.plan
    if plan.offloads_frozen:
        model.param_placement.settle_offloaded()
        return FetchedWeights(model, plan)
    if model.param_placement.shard == "parameters":
        in_halves = step_inputs.pauses or isinstance(step_inputs.objective, JoinObjective)
        counts = step_inputs.counts if step_inputs.goal == "gradients" else ()
        return GatheredWeights(model, plan, step_inputs.mixed, counts, moves_weights=plan.reshards or in_halves)
    return None


def _recomputes(rank: RankState) -> bool:
    return "always" in rank.plan.recompute or "except_last" in rank.plan.recompute
