"""Take a call's batch through probing and planning to a pass that gives the whole batch's result."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from stagewise.batch.arguments import Batch
from stagewise.runtime.autoplan.planning import Planning
from stagewise.runtime.calls.decisions import CallSpec, Decisions
from stagewise.runtime.cuda_graphs.replay import CudaGraphMismatch
from stagewise.runtime.engine.executor import Unplanned
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.sums import Miscounted, UnprobedPath
from stagewise.runtime.probing.probe import Decision
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.steps.passes import Replan
from stagewise.runtime.steps.weighing import Weighing

T = TypeVar("T")

_RECOUNTS = 3
"""How often a pass is repeated with the totals that the last one found. Each nested total takes a pass."""


class BatchRunner:
    """Runs the batches of `train_step`, `eval_step` and the like. All workers call its methods together."""

    def __init__(self, rank: RankState) -> None:
        self._rank, self._decisions = rank, Decisions(rank)
        self.planning, self.weighing = Planning(rank), Weighing(rank)

    def local_batch(
        self, spec: CallSpec, batch: Batch, temporary: dict[Hashable, Decision] | None = None
    ) -> LocalBatch:
        """Return this replica's microbatches, after probing the batch and planning with it if that is still to do.

        `temporary` collects the probe's decisions that hold for this call only.
        """
        if temporary is None:
            temporary = {}
        local_batch = self._decisions.take(spec, batch, temporary)
        microbatches = self._rank.microbatches
        self.planning.prepare(local_batch, spec.goal, spec.may_lack_target)
        if microbatches != self._rank.microbatches:  # planning has just chosen their number
            local_batch = self._decisions.take(spec, batch, temporary)
        if spec.goal == "gradients" and spec.purpose == "loss":
            self.planning.explain(local_batch.decision)
        return local_batch

    def run(self, spec: CallSpec, batch: Batch, attempt: Callable[[LocalBatch, StepInputs], T | Replan]) -> T:
        """Call `attempt`, which runs a pass, and change what a `Replan` asks for until it returns a result.

        Only a batch that is unlike all before it needs more than one attempt.
        """
        temporary: dict[Hashable, Decision] = {}
        tried: list[Decision] = []
        pauses, recounts = spec.purpose == "pause", 0
        local_batch = self.local_batch(spec, batch, temporary)
        weighed = self.weighing.step_inputs(local_batch, spec.goal, pauses)
        while True:
            # Weighing may need a pass of its own, to count, and so may give a `Replan` in place of the inputs.
            result = attempt(local_batch, weighed) if isinstance(weighed, StepInputs) else weighed
            if not isinstance(result, Replan):
                return result
            if isinstance(result, Miscounted) and isinstance(weighed, StepInputs) and recounts < _RECOUNTS:
                weighed = self.weighing.corrected(local_batch, weighed, result)
                recounts += 1
                continue
            if isinstance(result, Unplanned):
                passes.supply(self._rank, result)
            elif not isinstance(result, CudaGraphMismatch):  # for that, the graphs have been dropped already
                tried.append(local_batch.decision)
                # If the totals have not settled, the batch is probed again from its first microbatch.
                surprise = UnprobedPath(0) if isinstance(result, Miscounted) else result
                self._decisions.revise(spec, local_batch, surprise, tried, temporary)
                local_batch, recounts = self.local_batch(spec, batch, temporary), 0
            weighed = self.weighing.step_inputs(local_batch, spec.goal, pauses)
