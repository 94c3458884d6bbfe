"""Run a batch through the pipeline, whole or not at all."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.model import blueprint
from stagewise.parallel import gradients, replicas, ties
from stagewise.plan.program import Program
from stagewise.runtime import buffers, slice_checks
from stagewise.runtime.attributes import Attributes
from stagewise.runtime.executor import Executor, Unplanned
from stagewise.runtime.graphs.stage import Misfit
from stagewise.runtime.lockstep import custody_for
from stagewise.runtime.losses import whole_batch
from stagewise.runtime.losses.joining import JoinObjective
from stagewise.runtime.part import Part
from stagewise.runtime.rerun import Around, Rerun, Results, Start
from stagewise.runtime.snapshot import Snapshot
from stagewise.runtime.state_checks import surrounded
from stagewise.runtime.work import Findings, Work, combined
from stagewise.values.parcel import Parcel

T = TypeVar("T")


class Outcome(NamedTuple):
    loss: float
    metrics: dict[str, float]
    outputs: dict[int, Any]
    """By microbatch, on the rank of the last stage."""
    handed: dict[tuple[int, int], Parcel]
    """By stage and microbatch, what this rank's forwards have handed over."""
    gradients: dict[str, torch.Tensor]
    """This batch's, summed over ties and replicas. The parameters' own `.grad` is as it was."""


def run(part: Part, work: Work, keep_buffers: bool = True) -> Outcome:
    """If it fails, or unless `keep_buffers`, the model is left as it was."""
    return supplying(part, lambda: _attempt(part, work, keep_buffers))


def rehearse(part: Part, work: Work) -> Outcome:
    """Run the forwards exactly as the real pass will, but keep no activations and leave the model as it was."""
    rehearsal = dataclasses.replace(work, goal="loss", rehearsal=work.goal == "gradients", spans=None, counting=True)
    return run(part, rehearsal, keep_buffers=False)


def supplying(part: Part, attempt: Callable[[], T]) -> T:
    """Try again for as long as the attempt finds something that a stage needs and can be given."""
    while True:
        try:
            return attempt()
        except Unplanned as unplanned:
            _supply(part, *unplanned.args)
        except Misfit:
            pass  # those graphs are gone


def lasting(part: Part, work: Work) -> Work:
    """For backwards in a later call. If they recompute, the caller may by then have reused the batch's memory."""
    if not {"always", "except_last"} & {*part.plan.recompute}:
        return work
    copies = [Batch(*blueprint.for_arguments(tuple(own), ())()) for own in work.microbatches]
    return dataclasses.replace(work, microbatches=copies)


class Pass:
    """A rank's stages for one batch. Their forwards and backwards may be run by one program, or by several."""

    def __init__(self, part: Part, work: Work, repeated: bool = False, around: Around | None = None) -> None:
        """A `repeated` pass is run by the checks of another, with its actions in the context `around`."""
        self._given, self._repeated, self._around, self._needs_audit = work, repeated, around, False
        self._part, self.findings, training = part, Findings(), work.goal == "gradients"
        self.scale = part.scaler.scale if part.scaler and training else 1.0
        work = dataclasses.replace(work, weights=[weight * self.scale for weight in work.weights], answers={})
        self.work = dataclasses.replace(work, custody=work.custody or custody_for(part, training))
        # A list's stages have their own modules, and so need no views of their own unless they recompute.
        apart = part.front.has_outer_code or (training and bool({"always", "except_last"} & {*part.plan.recompute}))
        generators = part.tensors.generators().values() if part.front.has_outer_code else ()
        self.attributes = Attributes(part.front.root.modules() if apart else (), generators)
        self.stages = {p.index: part.stage(p, self.work, self.findings, self.attributes) for p in part.pieces}

    def run(
        self, program: Program, backward: bool, keep_buffers: bool = True, forwards: Program | None = None
    ) -> Outcome:
        """With `backward`, it is the program that finishes the pass.

        With `forwards`, that program runs first, and then the loss runs on the whole batch.
        """
        team, holdings = self._part.team, self._part.holdings
        checks = self._part.state_checks
        start = checks.begin(self.attributes, not keep_buffers, self._repeated)
        before, pending = start.snapshot, gradients.take(holdings.parameters)
        around = self._around if self._repeated else checks.watching(self.attributes)
        executor = Executor(team, surrounded(self.stages, around), self.work)
        # No rank may add to a gradient before its holder has set the old one aside, nor change a global that the
        # others have yet to note.
        if self._part.options.launch == "inline":
            team.share("the step", lambda: None)
        check_weights = replicas.watch(holdings, team)
        self._part.sliced_layers.gradients = None if self._part.slices_agree else {}

        def finish() -> bool:
            check_weights()
            return executor.finish(complete=backward)

        succeeded = False
        try:
            with torch.set_grad_enabled(self.work.goal == "gradients" or self.work.rehearsal), holdings.guarded():
                if forwards is not None:
                    executor.run(forwards)
                    team.share("the forwards", lambda: executor.finish(complete=False))
                    handed = self.work.handed or self.findings.handed
                    whole_batch.run(self._part, self.work, handed, self.findings, self.scale)
                    self.findings.handed = {}
                executor.run(program)
            if backward:  # most ranks get here while earlier stages still work
                replicas.sum_gradients(holdings, team)
            loss, metrics = self.conclude(finish, before, keep_buffers)
            if backward:
                ties.sum_gradients(holdings, team)
                slice_checks.finish_gradients(self._part)
            succeeded = True
        finally:
            found = gradients.take(holdings.parameters)
            for name, gradient in pending.items():
                holdings.parameters[name].grad = gradient
            if not (succeeded and keep_buffers):
                start.restore()
        for gradient in found.values() if self.scale != 1.0 else ():
            gradient.div_(self.scale)
        outcome = Outcome(loss, metrics, self.findings.outputs, self.findings.handed, found)
        if not self._repeated:
            rerun = self._rerun(program, backward, forwards, start, outcome)
            checks.end(rerun, start, self.work.counts, self._needs_audit, keep_buffers)
        return outcome

    def _rerun(
        self, program: Program, backward: bool, forwards: Program | None, start: Start, outcome: Outcome
    ) -> Rerun | None:
        """The backwards of a step that has paused cannot be run again, since they have used up their graphs."""

        def results(own: Outcome) -> Results:
            return Results(own.loss, (own.outputs, own.handed, own.gradients))

        def run(around: Around | None) -> Results:
            work = dataclasses.replace(self._given, spans=None)
            return results(Pass(self._part, work, True, around).run(program, backward, forwards=forwards))

        if backward and self.work.pauses:
            return None
        return Rerun(self._part, start, lambda: results(outcome), run)

    def conclude(self, finish: Callable[[], bool], before: Snapshot, keep: bool) -> tuple[float, dict[str, float]]:
        """Raise any worker's failure, or else keep what the forwards have changed, and give the batch's figures."""
        part, team = self._part, self._part.team
        found = team.everyone(
            "the step", lambda: (self.findings.report(self.scale) if finish() else None, part.state_checks.has_news())
        )
        reports, self._needs_audit = [report for report, _ in found], any(news for _, news in found)
        if None in reports:
            raise PipelineError("The slices did not all call the same sliced layers. Let them take the same branches.")
        slice_checks.check_reports(part, reports)  # type: ignore[arg-type]
        firsts = [report for report in reports[:: team.slices] if report]
        if records := {key: record for report in firsts for key, record in report.records.items()}:
            self.work.objective.check(records, len(part.plan.stages))
        loss, metrics = combined(firsts)
        if keep:
            self.attributes.commit({piece.index: piece.modules for piece in part.pieces})
        buffers.check_shared(part, before)
        for stage in self.stages.values():
            stage.statistics.commit(before, part.tensors, team.across_replicas)
        if keep and team.replicas > 1 and self.work.goal == "gradients":
            buffers.reconcile(part, before, {name for own in self.stages.values() for name in own.statistics.pooled})
        return loss / self.scale, metrics


def _attempt(part: Part, work: Work, keep_buffers: bool) -> Outcome:
    training = work.goal == "gradients"
    program, forwards = part.program(work.count, training), None
    if isinstance(work.objective, JoinObjective) and not work.counting:
        if not training:
            forwards, program = program, []
        elif part.plan.holds_activations:
            forwards, program = part.halves(work.count)
        else:
            forwards, work = [], dataclasses.replace(work, handed=rehearse(part, work).handed)
            program = part.program(work.count, training)  # the rehearsal may have changed the plan
    own = Pass(part, work)
    if graphs := training and not work.still and part.graphs:
        own.stages = graphs.wrap(own.stages, own.work, own.findings)
    outcome = own.run(program, training, keep_buffers, forwards)
    if graphs:
        part.remark("cuda_graphs", graphs.remarks(after=lambda: graphs.capture(own.stages, work.draws)))
    return outcome


def _supply(part: Part, name: str, stored: bool, stage: int, unit: str) -> None:
    """A stored tensor is sent from now on. A weight is tied to the stage, with the rest of its unit."""
    if stored:
        if not any(part.team.share("sending more", lambda: name not in part.front.wanted)):
            raise ConfigError(
                f"Stage {stage} uses what an earlier forward of another stage left in {name}. Return it instead."
            )
        part.front.wanted |= {name}
        return
    if stage in part.plan.users.get(name, ()):
        raise PipelineError(f"Stage {stage} is planned to use {name}, and yet found it absent.")
    names = list(dict.fromkeys([name, *part.tensors.within(part.front.layer(unit) if unit else None)]))
    if part.team.worker == 0:
        warnings.warn(
            f"Stage {stage} uses {listing(names, 3)} on a branch that planning did not see, so it now holds a copy. "
            "An example= that takes this branch would be planned better.",
            stacklevel=1,
        )
    with part.team.activity.unhurried():
        part.tie(names, stage)
