"""Run a batch through the pipeline, whole or not at all."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.model.state import blueprint
from stagewise.parallel import gradients, replicas, ties
from stagewise.plan.programs.lowering import Program
from stagewise.runtime.cuda_graphs.stage import Misfit
from stagewise.runtime.engine.executor import Executor, Unplanned
from stagewise.runtime.engine.step import StepInputs, StepOutputs, combined
from stagewise.runtime.losses.joining import JoinObjective
from stagewise.runtime.model_state import buffers
from stagewise.runtime.model_state.checks import surrounded
from stagewise.runtime.model_state.rerun import Around, Rerun, Results, Start
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import tensor_parallel_checks, whole_batch
from stagewise.runtime.tracking.attributes import Attributes
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.runtime.weights.zero import provider_for
from stagewise.values.message import Message

T = TypeVar("T")


class Outcome(NamedTuple):
    loss: float
    metrics: dict[str, float]
    outputs: dict[int, Any]
    """By microbatch, on the rank of the last stage."""
    handed: dict[tuple[int, int], Message]
    """By stage and microbatch, what this rank's forwards have handed over."""
    gradients: dict[str, torch.Tensor]
    """This batch's, summed over ties and replicas. The parameters' own `.grad` is as it was."""


def run(part: RankState, step_inputs: StepInputs, keep_buffers: bool = True) -> Outcome:
    """If it fails, or unless `keep_buffers`, the model is left as it was."""
    return supplying(part, lambda: _attempt(part, step_inputs, keep_buffers))


def rehearse(part: RankState, step_inputs: StepInputs) -> Outcome:
    """Run the forwards exactly as the real pass will, but keep no activations and leave the model as it was."""
    rehearsal = dataclasses.replace(
        step_inputs, goal="loss", rehearsal=step_inputs.goal == "gradients", spans=None, counting=True
    )
    return run(part, rehearsal, keep_buffers=False)


def supplying(part: RankState, attempt: Callable[[], T]) -> T:
    """Try again for as long as the attempt finds something that a stage needs and can be given."""
    while True:
        try:
            return attempt()
        except Unplanned as unplanned:
            _supply(part, *unplanned.args)
        except Misfit:
            pass  # those graphs are gone


def lasting(part: RankState, step_inputs: StepInputs) -> StepInputs:
    """For backwards in a later call. If they recompute, the caller may by then have reused the batch's memory."""
    if not {"always", "except_last"} & {*part.plan.recompute}:
        return step_inputs
    copies = [Batch(*blueprint.for_arguments(tuple(own), ())()) for own in step_inputs.microbatches]
    return dataclasses.replace(step_inputs, microbatches=copies)


class Pass:
    """A rank's stages for one batch. Their forwards and backwards may be run by one program, or by several."""

    def __init__(
        self, part: RankState, step_inputs: StepInputs, repeated: bool = False, around: Around | None = None
    ) -> None:
        """A `repeated` pass is run by the checks of another, with its actions in the context `around`."""
        self._given, self._repeated, self._around, self._needs_audit = step_inputs, repeated, around, False
        self._part, self.step_outputs, training = part, StepOutputs(), step_inputs.goal == "gradients"
        self.scale = part.scaler.scale if part.scaler and training else 1.0
        step_inputs = dataclasses.replace(
            step_inputs, weights=[weight * self.scale for weight in step_inputs.weights], answers={}
        )
        self.step_inputs = dataclasses.replace(
            step_inputs, weight_provider=step_inputs.weight_provider or provider_for(part, training)
        )
        # A list's stages have their own modules, and so need no views of their own unless they recompute.
        apart = part.front.has_outer_code or (training and bool({"always", "except_last"} & {*part.plan.recompute}))
        generators = part.tensors.generators().values() if part.front.has_outer_code else ()
        self.attributes = Attributes(part.front.root.modules() if apart else (), generators)
        self.stages = {
            p.index: part.stage(p, self.step_inputs, self.step_outputs, self.attributes) for p in part.pieces
        }

    def run(
        self, program: Program, backward: bool, keep_buffers: bool = True, forwards: Program | None = None
    ) -> Outcome:
        """With `backward`, it is the program that finishes the pass.

        With `forwards`, that program runs first, and then the loss runs on the whole batch.
        """
        context, param_placement = self._part.context, self._part.param_placement
        checks = self._part.state_checks
        start = checks.begin(self.attributes, not keep_buffers, self._repeated)
        before, pending = start.snapshot, gradients.take(param_placement.parameters)
        around = self._around if self._repeated else checks.watching(self.attributes)
        executor = Executor(context, surrounded(self.stages, around), self.step_inputs)
        # No rank may add to a gradient before its holder has set the old one aside, nor change a global that the
        # others have yet to note.
        if self._part.options.launch == "inline":
            context.all_gather_pp("the step", lambda: None)
        check_weights = replicas.watch(param_placement, context)
        self._part.sliced_layers.gradients = None if self._part.slices_agree else {}

        def finish() -> bool:
            check_weights()
            return executor.finish(complete=backward)

        succeeded = False
        try:
            with (
                torch.set_grad_enabled(self.step_inputs.goal == "gradients" or self.step_inputs.rehearsal),
                param_placement.guarded(),
            ):
                if forwards is not None:
                    executor.run(forwards)
                    context.all_gather_pp("the forwards", lambda: executor.finish(complete=False))
                    handed = self.step_inputs.handed or self.step_outputs.handed
                    whole_batch.run(self._part, self.step_inputs, handed, self.step_outputs, self.scale)
                    self.step_outputs.handed = {}
                executor.run(program)
            if backward:  # most ranks get here while earlier stages still work
                replicas.sum_gradients(param_placement, context)
            loss, metrics = self.conclude(finish, before, keep_buffers)
            if backward:
                ties.sum_gradients(param_placement, context)
                tensor_parallel_checks.finish_gradients(self._part)
            succeeded = True
        finally:
            found = gradients.take(param_placement.parameters)
            for name, gradient in pending.items():
                param_placement.parameters[name].grad = gradient
            if not (succeeded and keep_buffers):
                start.restore()
        for gradient in found.values() if self.scale != 1.0 else ():
            gradient.div_(self.scale)
        outcome = Outcome(loss, metrics, self.step_outputs.outputs, self.step_outputs.handed, found)
        if not self._repeated:
            rerun = self._rerun(program, backward, forwards, start, outcome)
            checks.end(rerun, start, self.step_inputs.counts, self._needs_audit, keep_buffers)
        return outcome

    def _rerun(
        self, program: Program, backward: bool, forwards: Program | None, start: Start, outcome: Outcome
    ) -> Rerun | None:
        """The backwards of a step that has paused cannot be run again, since they have used up their graphs."""

        def results(own: Outcome) -> Results:
            return Results(own.loss, (own.outputs, own.handed, own.gradients))

        def run(around: Around | None) -> Results:
            step_inputs = dataclasses.replace(self._given, spans=None)
            return results(Pass(self._part, step_inputs, True, around).run(program, backward, forwards=forwards))

        if backward and self.step_inputs.pauses:
            return None
        return Rerun(self._part, start, lambda: results(outcome), run)

    def conclude(self, finish: Callable[[], bool], before: Snapshot, keep: bool) -> tuple[float, dict[str, float]]:
        """Raise any worker's failure, or else keep what the forwards have changed, and give the batch's figures."""
        part, context = self._part, self._part.context
        found = context.all_gather(
            "the step",
            lambda: (self.step_outputs.report(self.scale) if finish() else None, part.state_checks.has_news()),
        )
        reports, self._needs_audit = [report for report, _ in found], any(news for _, news in found)
        if None in reports:
            raise PipelineError("The slices did not all call the same sliced layers. Let them take the same branches.")
        tensor_parallel_checks.check_reports(part, reports)  # type: ignore[arg-type]
        firsts = [report for report in reports[:: context.tp_size] if report]
        if records := {key: record for report in firsts for key, record in report.records.items()}:
            self.step_inputs.objective.check(records, len(part.plan.stages))
        loss, metrics = combined(firsts)
        if keep:
            self.attributes.commit({piece.index: piece.modules for piece in part.pieces})
        buffers.check_shared(part, before)
        for stage in self.stages.values():
            stage.statistics.commit(before, part.tensors, context.dp_group)
        if keep and context.dp_size > 1 and self.step_inputs.goal == "gradients":
            buffers.reconcile(part, before, {name for own in self.stages.values() for name in own.statistics.pooled})
        return loss / self.scale, metrics


def _attempt(part: RankState, step_inputs: StepInputs, keep_buffers: bool) -> Outcome:
    training = step_inputs.goal == "gradients"
    program, forwards = part.program(step_inputs.count, training), None
    if isinstance(step_inputs.objective, JoinObjective) and not step_inputs.counting:
        if not training:
            forwards, program = program, []
        elif part.plan.holds_activations:
            forwards, program = part.halves(step_inputs.count)
        else:
            forwards, step_inputs = [], dataclasses.replace(step_inputs, handed=rehearse(part, step_inputs).handed)
            program = part.program(step_inputs.count, training)  # the rehearsal may have changed the plan
    own = Pass(part, step_inputs)
    if graphs := training and not step_inputs.still and part.graphs:
        own.stages = graphs.wrap(own.stages, own.step_inputs, own.step_outputs)
    outcome = own.run(program, training, keep_buffers, forwards)
    if graphs:
        part.remark("cuda_graphs", graphs.remarks(after=lambda: graphs.capture(own.stages, step_inputs.rng_key)))
    return outcome


def _supply(part: RankState, name: str, stored: bool, stage: int, unit: str) -> None:
    """A stored tensor is sent from now on. A weight is tied to the stage, with the rest of its unit."""
    if stored:
        if not any(part.context.all_gather_pp("sending more", lambda: name not in part.front.wanted)):
            raise ConfigError(
                f"Stage {stage} uses what an earlier forward of another stage left in {name}. Return it instead."
            )
        part.front.wanted |= {name}
        return
    if stage in part.plan.users.get(name, ()):
        raise PipelineError(f"Stage {stage} is planned to use {name}, and yet found it absent.")
    names = list(dict.fromkeys([name, *part.tensors.within(part.front.layer(unit) if unit else None)]))
    if part.context.global_rank == 0:
        warnings.warn(
            f"Stage {stage} uses {listing(names, 3)} on a branch that planning did not see, so it now holds a copy. "
            "An example= that takes this branch would be planned better.",
            stacklevel=1,
        )
    with part.context.activity.unhurried():
        part.tie(names, stage)
