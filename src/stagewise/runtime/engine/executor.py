"""The one instruction loop, for every schedule, transport and launch.

A rank that fails does not stop. It computes no more, but it makes its remaining transfers, and sends a mark in place
of each value. A rank that receives the mark does the same, and both still take part in their collectives. So every
program runs to its end, no rank waits for a message that never comes, and none is left over for the next step. Earlier
stages, which no mark would reach for a while, stop computing when the heartbeat brings them the alarm.

    rank 0   F0  F1  F2  F3  .   .        stops at the alarm
    rank 1       F0  F1! x   x   x        fails in F1, and sends marks (x) from then on
    rank 2           F0  x   x   x        passes the marks on
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

from stagewise import private
from stagewise.errors import PipelineError, RankLost
from stagewise.model.scope import AbsentTensorUsed, Scope, UnsentTensorUsed
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.gradients import GradientReducer
from stagewise.plan.actions import Action, Weights
from stagewise.plan.programs.collectives import Collective, Gather, Reduce, Release
from stagewise.plan.programs.lowering import Change, Compute, Instruction, Receive, Send, Transfer
from stagewise.plan.step import Span
from stagewise.runtime.engine.stage import Messages, StageRun, Wrapper, wrapped
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.transport.base import Pending
from stagewise.utils.accelerator import clock
from stagewise.values.message import Message

_MARK = "a failed step"
_FAILED = Message(b"", (), _MARK)
_NOTHING = Message(b"", ())
"""What is sent for a microbatch that only other replicas have."""


class Unplanned(PipelineError):
    """A stage used a tensor that planning did not see it use.

    The arguments are `(name, stored, stage, unit)`. Usually `name` is that of a parameter or buffer which the stage's
    rank does not hold. If `stored`, it is an attribute in which an earlier stage has left a tensor without sending it.
    """


def failure_of(
    error: BaseException, context: ParallelContext, doing: object, stage: int, scope: Scope | None
) -> PipelineError:
    """Return the error that all workers are to raise for an exception from the model's code on this one."""
    if isinstance(error, AbsentTensorUsed):
        return Unplanned(error.args[0], isinstance(error, UnsentTensorUsed), stage, scope.unit if scope else "")
    return context.report_failure(error, doing)


def _in_named_ranges(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    for instruction in instructions:
        with torch.profiler.record_function(f"stagewise: {instruction}"):
            yield instruction


class WeightChanges(Protocol):
    """What the executor asks for under an asynchronous schedule. `AsyncUpdates` documents each method."""

    def use(self, weights: Weights) -> None: ...
    def reduce_gradients(self, healthy: bool) -> bool: ...
    def change(self, action: Action) -> None: ...


class Executor:
    """Runs one rank's program. It keeps its state between calls of `run`, so a program may be run in pieces.

    If `spans` is given, each action's times are added to it.
    """

    def __init__(
        self,
        context: ParallelContext,
        reducer: GradientReducer | None = None,
        weight_provider: WeightProvider | None = None,
        changes: WeightChanges | None = None,
        spans: list[Span] | None = None,
    ) -> None:
        self._context, self._activity, self._spans = context, context.activity, spans
        self._reducer, self._weight_provider, self._changes = reducer, weight_provider, changes
        self.batches: dict[int, Mapping[int, StageRun]] = {}
        """The stages of each batch under way, by the number that the program gives the batch's first microbatch.

        The caller fills this in. Only an asynchronous schedule has more than one batch.
        """
        self.around_actions: list[Wrapper] = []
        """The wrappers that run even for an action that is skipped or fails. See `runtime/features.py`."""
        self.is_abandoned = False
        """Whether this rank computes no more, because it has failed or has heard that another one has."""
        self._ready: dict[Transfer, Message] = {}
        """The messages that wait on this rank to be sent or used."""
        self._posted: dict[Transfer, Pending] = {}
        """The receives that have been started."""
        self._failure: PipelineError | None = None

    def run(self, instructions: Sequence[Instruction]) -> None:
        """Carry out the instructions. A failure is kept for `finish` to raise."""
        transport, compute = self._context.pp_group, wrapped(Executor._compute, self.around_actions)
        # A named range costs several microseconds even when no profiler listens.
        for instruction in _in_named_ranges(instructions) if private.profiler_enabled() else instructions:
            if isinstance(instruction, Compute):
                compute(self, instruction)
            elif isinstance(instruction, Send):
                transport.send(instruction.peer, self._ready.pop(instruction.transfer))
            elif isinstance(instruction, Receive):
                self._posted[instruction.transfer] = transport.receive(instruction.peer)
            elif isinstance(instruction, Change):
                self._change(instruction)
            else:
                self._communicate(instruction)
        while self._posted:  # these are for the program's next piece
            transfer, pending = self._posted.popitem()
            self._ready[transfer] = pending()
        transport.flush()
        if self._reducer:
            self._reducer.wait()

    def finish(self) -> bool:
        """Raise this rank's failure, if it had one. Return False if it gave up because another rank had failed."""
        if self._failure:
            try:
                raise self._failure
            finally:  # its traceback leads back to this executor, and the cycle would keep the stages' tensors
                self._failure = None
        return not self.is_abandoned

    def attempt(self, instruction: Compute | Change, work: Callable[[], None]) -> None:
        """Do some work for an instruction, under the timeout and the error handling of an action."""
        self._activity.begin(instruction)
        try:
            work()
        except (Exception, AbsentTensorUsed) as error:
            self._fail(error, instruction, {})
        finally:
            self._activity.end()

    def _compute(self, instruction: Compute) -> None:
        """Take an action's inputs, run it unless the step has been abandoned, and keep its outputs for sending."""
        inputs, outputs = self._take_inputs(instruction), {}
        if not self.is_abandoned:
            self._activity.begin(instruction)
            try:
                start = 0.0 if self._spans is None else clock(self._context.device)
                stage, microbatch = self._prepare(instruction)
                if not stage.has(microbatch):
                    outputs = {transfer.target: _NOTHING for transfer in instruction.gives}
                elif instruction.action.kind == "F":
                    outputs = stage.forward(microbatch, inputs)
                else:
                    outputs = _gradients(stage, instruction.action.kind, microbatch, inputs)
                if instruction.flushes:
                    stage.flush()
                if self._spans is not None:
                    self._spans.append(Span(instruction.action, start, clock(self._context.device)))
            except (Exception, AbsentTensorUsed) as error:
                self._fail(error, instruction, inputs)
            finally:
                self._activity.end()
        for transfer in instruction.gives:
            self._ready[transfer] = _FAILED if self.is_abandoned else outputs[transfer.target]

    def _take_inputs(self, instruction: Compute) -> Messages:
        """Wait for the action's messages, and note whether another rank has failed."""
        inputs, ready = {}, self._ready
        for transfer in instruction.takes:
            message = ready.pop(transfer) if transfer in ready else self._posted.pop(transfer)()
            inputs[transfer.source] = message
            if message.note == _MARK:
                self.is_abandoned = True
        # `round` counts how often all workers have compared outcomes. `alarm` is the latest round with a known failure.
        if self._activity.alarm == self._activity.round:
            self.is_abandoned = True
        return inputs

    def _prepare(self, instruction: Compute) -> tuple[StageRun, int]:
        """Put the action's version of the weights in place, prefetch for the next backward, and locate the action."""
        if self._changes:
            self._changes.use(instruction.weight_version)
        if instruction.next_backward:
            next_stage, next_microbatch = self._locate(instruction.next_backward)
            next_stage.expect_backward(next_microbatch)
        return self._locate(instruction.action)

    def _locate(self, action: Action) -> tuple[StageRun, int]:
        """Return the stage that runs an action, and the number of the action's microbatch within its batch."""
        start = max(start for start in self.batches if start <= action.microbatch) if self._changes else 0
        return self.batches[start][action.stage], action.microbatch - start

    def _fail(self, error: BaseException, instruction: Compute | Change, inputs: Messages) -> None:
        """Abandon the step, and keep the first error for `finish`. Only a lost rank ends the program at once."""
        if isinstance(error, RankLost):
            raise error
        if self.is_abandoned:
            return
        scope = self._locate(instruction.action)[0].scope if isinstance(instruction, Compute) else None
        doing = f"{instruction}, unit {scope.unit}" if scope and scope.unit else str(instruction)
        if shapes := [list(tensor.shape) for message in inputs.values() for tensor in message.tensors]:
            doing += f", given shapes {shapes}"
        self._failure = failure_of(error, self._context, doing, instruction.action.stage, scope)
        self.is_abandoned = True

    def _communicate(self, instruction: Collective) -> None:
        if isinstance(instruction, Gather | Release):
            assert self._weight_provider is not None
            if isinstance(instruction, Gather):
                self._weight_provider.gather(instruction.stages)
            else:
                self._weight_provider.release(instruction.stages)
            return
        assert self._reducer is not None
        if isinstance(instruction, Reduce):
            self._reducer.reduce(instruction.stages)
        else:
            self._reducer.reduce_tied(instruction.ranks)

    def _change(self, instruction: Change) -> None:
        assert self._changes is not None
        if instruction.action.kind == "U":  # before an update, replicas sum their gradients and learn of any failure
            self.is_abandoned = not self._changes.reduce_gradients(healthy=not self.is_abandoned)
        if not self.is_abandoned:
            self.attempt(instruction, functools.partial(self._changes.change, instruction.action))


def _gradients(stage: StageRun, kind: str, microbatch: int, gradients: Messages) -> Messages:
    """Run a `B`, a `W` or a `BW`, and return the gradients of the stage's inputs. A `W` has none."""
    input_gradients = {}
    if kind != "W":
        input_gradients = stage.backward(microbatch, gradients, split=kind == "B")
    if kind != "B":
        stage.weight_gradients(microbatch)
    return input_gradients
