"""The one instruction loop, for every schedule, transport and launch.

A rank that fails does not stop. It computes no more, but makes its remaining transfers, sending a mark
in place of each value, and a rank that receives the mark does the same. So every program runs to its
end, nobody waits for a message that never comes, and none is left over for the next step. The ranks
upstream, which no mark would reach for a while, stop when they hear the alarm.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from stagewise.errors import PipelineError, RankLost
from stagewise.model.scope import Missing, Scope, Withheld
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.tensor_parallel import Deserted
from stagewise.plan.actions import Action, Weights
from stagewise.plan.programs.lowering import Change, Compute, Instruction, Receive, Send, Transfer
from stagewise.plan.step import Span
from stagewise.runtime.engine.stage import Messages
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.surveying.measure import clock
from stagewise.transport.base import Pending
from stagewise.values.message import Message

_MARK = "a failed step"
_FAILED = Message(b"", (), _MARK)
_NOTHING = Message(b"", ())


class Unplanned(PipelineError):
    """A stage used a tensor that planning did not see it use.

    The arguments are its name, or the place where a unit stored it; whether it was stored; the stage; and the unit.
    """

    @classmethod
    def of(cls, missing: Missing, stage: int, scope: Scope | None) -> "Unplanned":
        return cls(missing.args[0], isinstance(missing, Withheld), stage, scope.unit if scope else "")


class Acting(Protocol):
    """What the executor asks of a stage; see `StageRun`."""

    @property
    def scope(self) -> Scope | None: ...
    def has(self, microbatch: int) -> bool: ...
    def forward(self, microbatch: int, inputs: Messages) -> Messages: ...
    def expect_backward(self, microbatch: int) -> None: ...
    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages: ...
    def weight_gradients(self, microbatch: int, last: bool) -> None: ...
    def flush(self) -> None: ...
    def finish(self) -> None: ...


class Changing(Protocol):
    """What carries out an asynchronous program's changes to the weights; see `Flow`."""

    def use(self, weights: Weights) -> None: ...
    def gather(self, healthy: bool) -> bool: ...
    def change(self, action: Action) -> None: ...


class Executor:
    """Runs a rank's program. It keeps its state between calls of `run`, so a program may be run in pieces.

    If the work has `spans`, it adds each action to them, and waits for the device to time it.
    """

    def __init__(
        self,
        context: ParallelContext,
        stages: Mapping[int, Acting],
        step_inputs: StepInputs | None = None,
        changes: Changing | None = None,
    ) -> None:
        self._context, self._stages, self._changes, self._activity = context, stages, changes, context.activity
        self._spans, self._weight_provider = (
            (step_inputs.spans, step_inputs.weight_provider) if step_inputs else (None, None)
        )
        self._made: dict[Transfer, Message] = {}
        self._posted: dict[Transfer, Pending] = {}
        self._abandoned = False
        self._failure: PipelineError | None = None

    def run(self, instructions: Sequence[Instruction]) -> None:
        transport = self._context.pp_group
        for instruction in instructions:
            if isinstance(instruction, Compute):
                self._compute(instruction)
            elif isinstance(instruction, Send):
                transport.send(instruction.peer, self._made.pop(instruction.transfer))
            elif isinstance(instruction, Receive):
                self._posted[instruction.transfer] = transport.receive(instruction.peer)
            else:
                self._change(instruction)
        while self._posted:  # for the next piece
            transfer, pending = self._posted.popitem()
            self._made[transfer] = pending()
        transport.flush()

    def finish(self, complete: bool) -> bool:
        """Raise this rank's own failure, if it had one. False if it gave up for another's."""
        if self._failure:
            try:
                raise self._failure
            finally:  # its traceback leads back to this executor, and the cycle would keep the stages' tensors
                self._failure = None
        for stage in self._stages.values() if complete and not self._abandoned else ():
            stage.finish()
        return not self._abandoned

    def _compute(self, instruction: Compute) -> None:
        inputs, made = {}, self._made
        for transfer in instruction.takes:
            inputs[transfer.source] = message = made.pop(transfer) if transfer in made else self._posted.pop(transfer)()
            if message.note == _MARK:
                self._abandoned = True
        if self._activity.alarm == self._activity.round:
            self._abandoned = True
        outputs = None if self._abandoned else self._attempt(instruction, inputs)
        if self._weight_provider:
            self._weight_provider.settle()
        for transfer in instruction.gives:
            made[transfer] = _FAILED if outputs is None else outputs[transfer.target]

    def _change(self, instruction: Change) -> None:
        assert self._changes is not None
        if instruction.action.kind == "U":
            self._abandoned = not self._changes.gather(healthy=not self._abandoned)
        try:
            self._activity.begin(instruction)
            if not self._abandoned:
                self._changes.change(instruction.action)
        except Exception as error:
            self._failure, self._abandoned = self._context.report_failure(error, instruction), True
        finally:
            self._activity.end()

    def _attempt(self, instruction: Compute, inputs: Messages) -> Messages | None:
        stage = self._stages[instruction.action.stage]
        self._activity.begin(instruction)
        try:
            if self._spans is None:
                return self._act(stage, instruction, inputs)
            start, outputs = clock(self._context.device), self._act(stage, instruction, inputs)
            self._spans.append(Span(instruction.action, start, clock(self._context.device)))
            return outputs
        except RankLost:
            raise
        except Deserted:
            pass  # the other slice says why
        except Missing as missing:
            self._failure = Unplanned.of(missing, instruction.action.stage, stage.scope)
        except Exception as error:
            unit = f", unit {stage.scope.unit}" if stage.scope and stage.scope.unit else ""
            shapes = [list(tensor.shape) for message in inputs.values() for tensor in message.tensors]
            given = f", given shapes {shapes}" if shapes else ""
            self._failure = self._context.report_failure(error, f"{instruction}{unit}{given}")
        finally:
            self._activity.end()
        self._abandoned = True
        return None

    def _act(self, stage: Acting, instruction: Compute, inputs: Messages) -> Messages:
        kind, _, microbatch = instruction.action
        if not stage.has(microbatch):  # only other replicas have it
            if instruction.last:
                stage.flush()
            return {transfer.target: _NOTHING for transfer in instruction.gives}
        if self._changes:
            self._changes.use(instruction.weights)
        if upcoming := instruction.next_backward:
            self._stages[upcoming.stage].expect_backward(upcoming.microbatch)
        if kind == "F":
            return stage.forward(microbatch, inputs)
        outputs = stage.backward(microbatch, inputs, kind == "B") if kind != "W" else {}
        if kind != "B":
            stage.weight_gradients(microbatch, instruction.last)
        return outputs
