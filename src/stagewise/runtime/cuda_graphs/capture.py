"""Make a `Slot`, by running an ordinary stage's F, B and W while their kernels are recorded.

All three are captured together, between steps. No microbatch is under way then, so nothing is lost if the stage turns
out not to be capturable.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.model import randomness
from stagewise.model.randomness import RngKey
from stagewise.runtime.cuda_graphs import recorder
from stagewise.runtime.cuda_graphs.audit import Audit, Uncapturable, is_plain
from stagewise.runtime.cuda_graphs.slot import BATCH, Replay, Slot, map_keeping_layout, map_messages
from stagewise.runtime.engine.stage import Messages, Stage, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.model_state.rollback import fresh_gradients
from stagewise.runtime.tracking.attributes import Attributes
from stagewise.runtime.tracking.meter import storages_in
from stagewise.values.message import unpack

MakeStageRun = Callable[[Stage, StepInputs, StepOutputs, Attributes], StageRun]


@dataclasses.dataclass
class Sample:
    """What the eager actions of a pass have shown about one signature. Its tensors are on the meta device."""

    inputs: Messages
    gradients: Messages | None = None
    """The gradients that backward has received, or None before the first backward."""
    split: bool = False
    """Whether any backward was a `B` with a separate `W`."""
    slots: int = 0
    """The most microbatches that were between F and W at once."""


class Capture:
    """Captures one slot. Its graphs add each parameter's gradient to `static_grads`, which all slots share."""

    def __init__(
        self, stage: Stage, make_run: MakeStageRun, sample: Sample, rng_key: RngKey, static_grads: dict[Tensor, Tensor]
    ) -> None:
        self._stage, self._make_run, self._sample = stage, make_run, sample
        self._rng_key, self._static_grads = rng_key, static_grads
        self._recorder = recorder.Recorder(rng_key.device)
        self.audit = Audit(rng_key.device, self._recorder.allowing_sync)
        self._graphs: list[tuple[Any, Replay]] = []
        """The finished graphs, each with the unit for which the generators are reseeded before it, or None."""
        self._open: list[tuple[Any, Any]] = []
        """While a graph is being recorded, one entry: its unit, and the state of Python's and NumPy's generators."""

    def run(self) -> Slot:
        """Return the slot, or raise `Uncapturable`. The parameters' `.grad`s are left as they were."""
        parameters, static_grads = self._stage.tensors.parameters, self._static_grads
        zeros = functools.partial(torch.zeros_like, device=self._rng_key.device)
        slot = Slot(
            inputs=map_keeping_layout(zeros, self._sample.inputs),
            output_grads=map_keeping_layout(zeros, self._sample.gradients or {}),
            loss_weight=torch.ones((), dtype=torch.float64, device=self._rng_key.device),
        )
        versions = {parameter: private.version(grad) for parameter, grad in static_grads.items()}
        with fresh_gradients(parameters):
            for parameter, grad in static_grads.items():
                parameter.grad = grad
            with self._recorder.capturing(), torch.enable_grad():
                self._record_actions(slot)
            if any(parameter.grad is not static_grads.get(parameter) for parameter in parameters.values()):
                raise Uncapturable("it makes a gradient for a weight that planning did not see it use")
        slot.static_grads = [(p, grad) for p, grad in static_grads.items() if private.version(grad) != versions[p]]
        slot.storages = dict(self.audit.storages)
        if slot.storages.keys().isdisjoint(storages_in(list(slot.inputs[BATCH].tensors))):
            del slot.inputs[BATCH]  # the stage does not read the batch, so a replay need not copy it in
        return slot

    def _record_actions(self, slot: Slot) -> None:
        front = self._stage.front
        inputs = map_messages(Tensor.detach, {key: message for key, message in slot.inputs.items() if key != BATCH})
        step_inputs = StepInputs("gradients", [Batch(*unpack(slot.inputs[BATCH]))], [1.0], self._rng_key)
        vars(step_inputs)["rng_key_of"] = lambda _: self._graph_breaking_key()
        attributes = Attributes(front.root.modules() if front.has_outer_code else ())
        run = self._make_run(self._stage, step_inputs, slot.step_outputs, attributes)
        run.loss_gradient = lambda loss, _: slot.loss_weight.to(loss.dtype, copy=True)
        # A journal carries the generator's state to later stages, and a replay would send the same state each time.
        with self._recording(no_draws="in a model with a forward of its own" if front.has_outer_code else ""):
            slot.outputs = run.forward(0, inputs)
        if any(attributes.writes.values()):
            raise Uncapturable("it writes to its modules' attributes")
        slot.forwards, self._graphs = self._graphs, []
        with self._recording(no_draws="during backward"):
            slot.input_grads = run.backward(0, slot.output_grads, self._sample.split)
        with self._recording(no_draws="during backward"):
            run.weight_gradients(0)
            run.flush()
        slot.backwards = [replay for _, replay in self._graphs]
        sent = [t for message in (*slot.outputs.values(), *slot.input_grads.values()) for t in message.tensors]
        if not all(is_plain(tensor) and tensor.device == self._rng_key.device for tensor in sent):
            raise Uncapturable("it passes on a tensor that is not dense, or not on its device")

    @contextlib.contextmanager
    def _recording(self, no_draws: str) -> Iterator[None]:
        """Record and audit the block, and add its graphs to `_graphs`. For the argument, see `Audit.no_draws`."""
        self.audit.no_draws = no_draws
        self._begin_graph(None)
        try:
            with self.audit:
                yield
        except BaseException:
            with contextlib.suppress(RuntimeError, Uncapturable):  # the first error says more, and is raised below
                self._end_graph()
            raise
        self._end_graph()

    def _graph_breaking_key(self) -> RngKey:
        """Return an RNG key that starts a new graph whenever it reseeds, since a graph cannot contain a reseeding."""
        capture = weakref.proxy(self)  # a class is in a cycle, which would keep discarded graphs and their memory

        class GraphBreakingKey(RngKey):
            def reseed(self, unit: int | str) -> None:
                with private.no_dispatch_modes(), private.no_modes():
                    capture._end_graph()
                    super().reseed(unit)
                    capture._begin_graph(unit)

        return GraphBreakingKey(*self._rng_key)

    def _begin_graph(self, unit: Any) -> None:
        self._recorder.begin()
        self._open.append((unit, randomness.python_numpy_state()))

    def _end_graph(self) -> None:
        if self._open:
            unit, rng_state = self._open.pop()
            self._graphs.append((unit, self._recorder.end()))
            if rng_state != randomness.python_numpy_state():
                raise Uncapturable("it draws from Python's or NumPy's generator")
