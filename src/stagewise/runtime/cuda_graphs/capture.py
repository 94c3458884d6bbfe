"""Make the `Slot`s for one kind of input, by running an ordinary stage's F, B and W while their kernels are recorded.

All three are captured together, between steps. No microbatch is under way then, so nothing is lost if the stage turns
out not to be capturable. An eager rehearsal comes first. It finds most obstacles before they can spoil a capture, and
it shows where the stage draws random numbers.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.model import huggingface, scope
from stagewise.model.randomness import RngKey
from stagewise.model.state import gradients
from stagewise.runtime.cuda_graphs import recorder
from stagewise.runtime.cuda_graphs.audit import Audit, Uncapturable, is_plain
from stagewise.runtime.cuda_graphs.draws import Draw, DrawLog, Position, UnmovedKey
from stagewise.runtime.cuda_graphs.slot import BATCH, Graph, Slot, map_keeping_layout, map_messages
from stagewise.runtime.engine.host_values import Question
from stagewise.runtime.engine.stage import Messages, Stage, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.losses.objective import Objective
from stagewise.runtime.model_state.rollback import fresh_gradients
from stagewise.runtime.tracking.attributes import Attributes, stores_of
from stagewise.runtime.tracking.meter import storages_in
from stagewise.values import mutable
from stagewise.values.message import unpack

MakeStageRun = Callable[[Stage, StepInputs, StepOutputs, Attributes], StageRun]
_AroundAction = Callable[[str], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass
class Sample:
    """Copies of what the eager actions of one microbatch were given. Made-up values could trip a kernel's assert."""

    inputs: Messages
    on_host: Batch
    """The microbatch as `HostValues` reads it."""
    objective: Objective
    number: int
    """The microbatch's number for the objective, counting through all replicas."""
    gradients: Messages | None = None
    """The gradients that backward has received, or None before the first backward."""
    split: bool = False
    """Whether any backward was a `B` with a separate `W`."""


class Capture:
    """Captures the slots for one sample. The parameters' `.grad`s are left as they were.

    Each method raises `Uncapturable` if a replay would not do what an eager run does.
    """

    def __init__(self, stage: Stage, make_run: MakeStageRun, sample: Sample, rng_key: RngKey) -> None:
        self._stage, self._make_run, self._sample = stage, make_run, sample
        self._rng_key, self._device = rng_key, rng_key.device
        self.questions: list[Question] = []
        """What the latest run has asked about the batch. Its answers are built into the graphs."""

    def rehearse(self) -> dict[Tensor, Tensor]:
        """Run the actions eagerly. Return new tensors for the gradients of the parameters that get one."""
        with gradients.adding_wide(trained := self._stage.trained_parameters()):
            grads = {p: torch.zeros_like(p, dtype=gradients.dtype_of(p)) for p in trained}
        versions = {parameter: private.version(grad) for parameter, grad in grads.items()}
        slot, log = self._new_slot(), DrawLog(self._rng_key)
        audit = Audit(self._device, log.operation)
        with recorder.rehearsing(self._device), log.rehearsing() as rng_key:
            self._run_actions(slot, grads, rng_key, audit, lambda _: contextlib.nullcontext())
        self._trace, self._draws = audit.trace, log.draws
        self._structures = {reader: message.structure for reader, message in slot.outputs.items()}
        self._unused = {p: grad for p, grad in grads.items() if private.version(grad) == versions[p]}
        return {parameter: grad for parameter, grad in grads.items() if parameter not in self._unused}

    def record(self, static_grads: dict[Tensor, Tensor], pool: Any) -> Slot:
        """After `rehearse`, return a slot whose graphs add to `static_grads`. For `pool`, see `Recorder`."""
        slot, graphs = self._new_slot(), _Graphs(recorder.Recorder(self._device, pool), self._draws)
        audit = Audit(self._device, graphs.operation)
        with graphs.recorder.capturing():
            self._run_actions(slot, static_grads | self._unused, UnmovedKey(*self._rng_key), audit, graphs.action)
        if audit.trace != self._trace:  # this reveals state that cannot be inspected, such as an iterator's
            raise Uncapturable("it runs other operations each time")
        slot.pool, slot.graphs, slot.static_grads = graphs.recorder.pool, graphs.by_action, list(static_grads.items())
        # A journal tells later stages how far the generator has got, which only the rehearsal could read.
        slot.outputs = {key: message._replace(structure=self._structures[key]) for key, message in slot.outputs.items()}
        slot.storages = dict(audit.storages)
        if slot.storages.keys().isdisjoint(storages_in(list(slot.inputs[BATCH].tensors))):
            del slot.inputs[BATCH]  # the stage does not read the batch, so a replay need not copy it in
        return slot

    def _new_slot(self) -> Slot:
        copy = functools.partial(Tensor.to, device=self._device, copy=True)
        return Slot(
            inputs=map_keeping_layout(copy, self._sample.inputs),
            output_grads=map_keeping_layout(copy, self._sample.gradients or {}),
            loss_weight=torch.ones((), dtype=torch.float64, device=self._device),
        )

    def _run_actions(
        self, slot: Slot, grads: dict[Tensor, Tensor], rng_key: RngKey, audit: Audit, around: _AroundAction
    ) -> None:
        """Run F, B and W on the slot's tensors, each within `around(action)`, and add the gradients to `grads`."""
        front, parameters, sample = self._stage.front, self._stage.tensors.parameters, self._sample
        inputs = map_messages(Tensor.detach, {key: message for key, message in slot.inputs.items() if key != BATCH})
        step_inputs = StepInputs("gradients", [Batch(*unpack(slot.inputs[BATCH]))], [1.0], self._rng_key)
        step_inputs.objective = sample.objective.for_capture()
        vars(step_inputs).update(rng_key_of=lambda _: rng_key, host_microbatches=[sample.on_host], first=sample.number)
        attributes = Attributes(mutable.Watch(stores_of(front.root.modules() if front.has_outer_code else ())))
        run = self._make_run(self._stage, step_inputs, slot.step_outputs, attributes)
        run.loss_gradient = lambda loss, _: slot.loss_weight.to(loss.dtype, copy=True)
        with fresh_gradients(parameters), torch.enable_grad(), huggingface.masks_as_in_eager_mode(_is_known_on_host):
            for parameter, grad in grads.items():
                parameter.grad = grad
            with around("F"), audit:
                slot.outputs = run.forward(0, inputs)
            self.questions = run.questions.get(0, [])
            if any(attributes.writes.values()):
                raise Uncapturable("it writes to its modules' attributes")
            with around("B"), audit:
                slot.input_grads = run.backward(0, slot.output_grads, sample.split)
            with around("W"), audit:
                run.weight_gradients(0)
                run.flush()
            if any(parameter.grad is not grads.get(parameter) for parameter in parameters.values()):
                raise Uncapturable("it makes a gradient for a weight that planning did not see it use")
        sent = [t for message in (*slot.outputs.values(), *slot.input_grads.values()) for t in message.tensors]
        if not all(is_plain(tensor) and tensor.device == self._device for tensor in sent):
            raise Uncapturable("it passes on a tensor that is not dense, or not on its device")


def _is_known_on_host(tensor: Tensor) -> bool:
    running = scope.current()
    return running is not None and running.outer and running.local_operations.knows(tensor)


class _Graphs:
    """Records the actions' graphs. A new one begins wherever a draw does not follow on from the one before."""

    def __init__(self, recorder: recorder.Recorder, draws: dict[int, Draw]) -> None:
        self.recorder, self._draws = recorder, draws
        self.by_action: dict[str, list[Graph]] = {}
        self._finished: list[Graph] = []
        self._is_open = False
        self._first_draw: Position | None = None
        self._position: Position | None = None
        """Where the open graph's draws have got to, or None before its first."""

    @contextlib.contextmanager
    def action(self, name: str) -> Iterator[None]:
        """Record the block as the graphs of one action."""
        self._finished = self.by_action[name] = []
        self._begin()
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error says more, and is raised below
                self._end()
            raise
        self._end()

    def operation(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Return the context for an operation, after beginning a new graph if it needs one."""
        if number not in self._draws:
            return contextlib.nullcontext()
        start, end = self._draws[number]
        if self._position not in (None, start):
            with private.no_modes():
                self._end()
                self._begin()
        self._first_draw, self._position = self._first_draw or start, end
        return self.recorder.allowing_sync()

    def _begin(self) -> None:
        self.recorder.begin()
        self._is_open, self._first_draw, self._position = True, None, None

    def _end(self) -> None:
        if self._is_open:
            self._is_open = False
            self._finished.append(Graph(self.recorder.end(), self._first_draw))
