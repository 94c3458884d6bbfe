"""A rank's side of `pipe.forward`, a step that pauses after its forwards until the caller gives their gradients."""

from typing import NamedTuple

from stagewise.errors import ConfigError
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.partition import Partition
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.tracing.samples import Layout
from stagewise.values.message import Message


class Output(NamedTuple):
    """The model's output for one microbatch, on its way to the caller."""

    replica: int
    rows: int
    message: Message
    """The first item of its note says which of the tensors need gradients."""
    layouts: tuple[Layout | None, ...]
    """Where each tensor has its rows."""


class Pauses:
    """Keeps the passes that have paused, each under the key that the caller has given it."""

    def __init__(self, rank: RankState) -> None:
        self._rank = rank
        self._open: dict[int, tuple[passes.Pass, Partition, int]] = {}
        """Each pass, with the partition and the version of the weights that its forwards ran on."""

    def forward(
        self, key: int, dropped: list[int], local_batch: LocalBatch, step_inputs: StepInputs
    ) -> tuple[float, list[Output]] | passes.Replan:
        """Run the forwards, and return this replica's share of all rows and the outputs that this worker has.

        `dropped` are the keys of earlier passes whose backward the caller no longer wants.
        """
        rank, microbatches = self._rank, step_inputs.microbatches
        for old_key in dropped:
            self._open.pop(old_key, None)
        outcome = passes.attempt(rank, passes.with_lasting_batch(rank, step_inputs))
        if not isinstance(outcome, passes.Outcome):
            return outcome
        assert outcome.paused is not None
        self._open[key] = outcome.paused, rank.partition, rank.training.weights_version
        outputs = []
        for stage, microbatch in sorted(outcome.loss_inputs):
            message, rows = outcome.loss_inputs.pop((stage, microbatch)), microbatches[microbatch].rows
            if rank.context.tp_rank == 0:
                outputs.append(Output(step_inputs.dp_rank, rows, message, local_batch.decision.outputs))
        return sum(microbatch.rows for microbatch in microbatches) / step_inputs.rows, outputs

    def backward(self, key: int, output_gradients: dict[int, list[Message]]) -> passes.Outcome:
        """Run a paused pass's backwards. `output_gradients` are by replica and microbatch."""
        rank, context = self._rank, self._rank.context
        keys = context.all_gather("backward", lambda: {"step": f"number {key}"})
        context.check_same("whose backward this is", keys, "Call the open steps' backward in the same order.")
        paused, partition, weights_version = self._open.pop(key)

        def check() -> None:
            if partition is not rank.partition or weights_version != rank.training.weights_version:
                cause = "planning"
                if partition is rank.partition:
                    cause = "an update, a load, a schedule-free optimizer's eval() or on_ranks"
                raise ConfigError(f"Since this step's forward, {cause} may have changed the weights. Call it again.")
            rank.model.set_mode(True)  # for recomputation

        context.all_gather_pp("backward", check)
        for microbatch, message in enumerate(output_gradients.get(context.dp_rank, ())):
            paused.step_inputs.loss_input_gradients[len(rank.plan.stages) - 1, microbatch] = message
        paused.step_outputs.records.clear()  # they were checked after the forwards
        paused.attributes.renew()
        return paused.run(partition.halves(paused.step_inputs.count)[1], backward=True)
