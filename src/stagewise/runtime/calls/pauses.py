"""A rank's side of a step that pauses between its forwards and its backwards."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from stagewise.errors import ConfigError
from stagewise.plan.programs.lowering import Program
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.tracing.samples import Layout
from stagewise.values.message import Message


class Output(NamedTuple):
    """One microbatch's."""

    replica: int
    rows: int
    message: Message
    """Its note begins with which of the tensors need gradients."""
    layouts: tuple[Layout | None, ...]


class Pauses:
    def __init__(self, part: RankState) -> None:
        self._part = part
        self._open: dict[int, tuple[passes.Pass, list[Any], int, Program]] = {}

    def forward(
        self, key: int, step_inputs: StepInputs, layouts: tuple[Layout | None, ...], dropped: Iterable[int]
    ) -> list[Output]:
        part, step_inputs = self._part, passes.lasting(self._part, step_inputs)
        for old in dropped:
            self._open.pop(old, None)

        def attempt() -> dict[tuple[int, int], Message]:
            own, (forwards, backwards) = passes.Pass(part, step_inputs), part.halves(step_inputs.count)
            found = own.run(forwards, backward=False).handed
            self._open[key] = own, part.pieces, part.changes, backwards
            return found

        found = passes.supplying(part, attempt)
        made = [
            Output(step_inputs.replica, step_inputs.microbatches[key[1]].rows, found.pop(key), layouts)
            for key in sorted(found)
        ]
        return [] if part.context.tp_rank else made

    def backward(self, key: int, answers: dict[int, list[Message]]) -> passes.Outcome:
        """`answers` are the gradients of the outputs, by replica."""
        part = self._part
        keys = part.context.all_gather("backward", lambda: {"step": f"number {key}"})
        part.context.check_same("whose backward this is", keys, "Call the open steps' backward in the same order.")
        own, pieces, changes, program = self._open.pop(key)

        def check() -> None:
            if pieces is not part.pieces or changes != part.changes:
                what = "an update, a load or on_ranks" if pieces is part.pieces else "planning"
                raise ConfigError(f"Since this step's forward, {what} may have changed the weights. Call it again.")
            part.set_mode(True)  # for recomputation

        part.context.all_gather_pp("backward", check)
        for microbatch, answer in enumerate(answers.get(part.context.dp_rank, ())):
            own.step_inputs.answers[len(part.plan.stages) - 1, microbatch] = answer
        own.step_outputs.records.clear()  # they have been checked
        own.attributes.renew()
        return own.run(program, backward=True)
