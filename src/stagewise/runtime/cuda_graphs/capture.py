"""Make a slot, by running an ordinary stage's F, B and W while their kernels are recorded.

That is done between steps, for all three at once. Nothing is under way then, and a stage that turns out not to be
capturable has lost nothing.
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
from stagewise.runtime.cuda_graphs.slot import BATCH, Replay, Slot, alike, mapped
from stagewise.runtime.engine.stage import Messages, Stage, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.tracking.attributes import Attributes
from stagewise.runtime.tracking.meter import storages_in
from stagewise.values.message import unpack

MakeStage = Callable[[Stage, StepInputs, StepOutputs, Attributes], StageRun]


@dataclasses.dataclass
class Sample:
    """What eager actions showed of one form of input. The tensors are on the meta device."""

    inputs: Messages
    gradients: Messages | None = None
    split: bool = False
    slots: int = 0
    """The most microbatches that were between F and W at once."""


class Capture:
    """`sums` has a tensor for each parameter's gradient, which all slots of the rank share."""

    def __init__(
        self, stage: Stage, make: MakeStage, sample: Sample, rng_key: RngKey, sums: dict[Tensor, Tensor]
    ) -> None:
        self._stage, self._make, self._sample, self._rng_key, self._sums = stage, make, sample, rng_key, sums
        self._recorder = recorder.Recorder(rng_key.device)
        self.audit = Audit(rng_key.device, self._recorder.drawing)
        self._graphs: list[tuple[Any, Replay]] = []
        self._open: list[Any] = []
        """The unit whose graph is being recorded, if one is."""

    def run(self) -> Slot:
        fixed = functools.partial(torch.zeros_like, device=self._rng_key.device)
        weight = torch.ones((), dtype=torch.float64, device=self._rng_key.device)
        slot = Slot(alike(fixed, self._sample.inputs), alike(fixed, self._sample.gradients or {}), weight)
        versions = {parameter: private.version(total) for parameter, total in self._sums.items()}
        try:
            for parameter, total in self._sums.items():
                parameter.grad = total
            with self._recorder.ready(), torch.enable_grad():
                self._act(slot)
            if any(p.grad is not self._sums.get(p) for p in self._stage.tensors.parameters.values()):
                raise Uncapturable("it makes a gradient for a weight that planning did not see it use")
        finally:
            for parameter in self._stage.tensors.parameters.values():
                parameter.grad = None
        slot.sums = [(p, total) for p, total in self._sums.items() if private.version(total) != versions[p]]
        slot.kept = dict(self.audit.used)
        if slot.kept.keys().isdisjoint(storages_in(list(slot.inputs[BATCH].tensors))):
            del slot.inputs[BATCH]
        return slot

    def _act(self, slot: Slot) -> None:
        front, inputs = self._stage.front, mapped(Tensor.detach, {k: p for k, p in slot.inputs.items() if k != BATCH})
        step_inputs = StepInputs("gradients", [Batch(*unpack(slot.inputs[BATCH]))], [1.0], self._rng_key)
        vars(step_inputs)["rng_key_of"] = lambda _: self._cutting_rng_key()
        attributes = Attributes(front.root.modules() if front.has_outer_code else ())
        run = self._make(self._stage, step_inputs, slot.step_outputs, attributes)
        run.loss_gradient = lambda loss, _: slot.weight.to(loss.dtype, copy=True)
        # A journal holds the generator's state for later stages, and a replay would send the same one each time.
        with self._recording("in a model with a forward of its own" if front.has_outer_code else ""):
            slot.outputs = run.forward(0, inputs)
        slot.forwards, self._graphs = self._graphs, []
        if any(attributes.writes.values()):
            raise Uncapturable("it writes to its modules' attributes")
        with self._recording("during backward"):
            slot.answers = run.backward(0, slot.gradients, self._sample.split)
        with self._recording("during backward"):
            run.weight_gradients(0, last=True)
        slot.backwards = [replay for _, replay in self._graphs]
        made = [tensor for message in (*slot.outputs.values(), *slot.answers.values()) for tensor in message.tensors]
        if not all(is_plain(tensor) and tensor.device == self._rng_key.device for tensor in made):
            raise Uncapturable("it passes on a tensor that is not dense, or not on its device")

    @contextlib.contextmanager
    def _recording(self, barring_draws: str) -> Iterator[None]:
        self.audit.barring_draws = barring_draws
        self._begin(None)
        try:
            with self.audit:
                yield
        except BaseException:
            with contextlib.suppress(RuntimeError, Uncapturable):  # the first fault says more
                self._end()
            raise
        self._end()

    def _cutting_rng_key(self) -> RngKey:
        capture = weakref.proxy(self)  # a class is in a cycle, which would keep discarded graphs and their memory

        class Cutting(RngKey):
            def reseed(self, unit: int | str) -> None:
                with private.no_dispatch_modes(), private.no_modes():
                    capture._end()
                    super().reseed(unit)
                    capture._begin(unit)

        return Cutting(*self._rng_key)

    def _begin(self, unit: Any) -> None:
        self._others = randomness.other_state()
        self._recorder.begin()
        self._open.append(unit)

    def _end(self) -> None:
        if self._open:
            self._graphs.append((self._open.pop(), self._recorder.end()))
            if self._others != randomness.other_state():
                raise Uncapturable("it draws from Python's or NumPy's generator")
