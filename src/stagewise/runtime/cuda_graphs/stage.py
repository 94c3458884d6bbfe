"""A stage that replays the microbatches which fit a free slot, and runs the others eagerly."""

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import PipelineError
from stagewise.model.scope import Scope
from stagewise.runtime.cuda_graphs.audit import is_plain
from stagewise.runtime.cuda_graphs.capture import Sample
from stagewise.runtime.cuda_graphs.slot import BATCH, Form, Slot, alike, mapped
from stagewise.runtime.engine.stage import Messages, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.values.message import pack
from stagewise.values.nested import tensors_in

_VARYING = "which of its results get a gradient changes from microbatch to microbatch"
_ODD = "its batch or input holds a tensor that is not dense, one off its device, or an object that cannot be copied"


class Misfit(PipelineError):
    """A replayed forward met gradients that its backward was not captured for. The step must be done again."""


@dataclasses.dataclass
class Store:
    """What a stage keeps from step to step."""

    slots: dict[Form, list[Slot]] = dataclasses.field(default_factory=dict)
    seen: set[int] = dataclasses.field(default_factory=set)
    """The hashes of the forms that earlier steps had."""
    barred: dict[Form | None, str] = dataclasses.field(default_factory=dict)
    """The forms that run eagerly, and why."""


class ReplayingStage:
    def __init__(self, eager: StageRun, store: Store, step_inputs: StepInputs, step_outputs: StepOutputs) -> None:
        self._eager, self._store, self._step_inputs, self._step_outputs = eager, store, step_inputs, step_outputs
        self.has, self.expect_backward = eager.has, eager.expect_backward
        self.flush, self.finish = eager.flush, eager.finish
        self._free = {form: list(slots) for form, slots in store.slots.items()}
        self._forms: dict[int, Form | None] = {}
        self._busy: dict[int, Slot] = {}
        self._open: Counter[Form | None] = Counter()
        self.samples: dict[Form, Sample] = {}
        """Of the forms that have no slots yet."""

    @property
    def scope(self) -> Scope | None:
        return self._eager.scope

    def forward(self, microbatch: int, inputs: Messages) -> Messages:
        weight = self._step_inputs.weights[microbatch]
        # A loss that weighs nothing is left out.
        replays = weight and self._step_inputs.objective.can_replay(
            self._eager.stage.last, self._step_inputs.first + microbatch
        )
        given = self._with_batch(microbatch, inputs) if replays else None
        form = self._forms[microbatch] = Form.of(given) if given else None
        self._open[form] += 1
        if given and form and (free := self._free.get(form)):
            slot = self._busy[microbatch] = free.pop()
            return slot.forward(given, self._step_inputs.rng_key_of(microbatch), weight, self._step_outputs)
        if given and form and form not in self._free and form not in self._store.barred:
            sample = self.samples.setdefault(form, Sample(alike(_hollow, given)))
            sample.slots = max(sample.slots, self._open[form])
        return self._eager.forward(microbatch, inputs)

    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        form, slot = self._forms[microbatch], self._busy.get(microbatch)
        if slot:
            if not self._fits(gradients, slot.gradients):
                self._bar(form)
                raise Misfit
            return slot.backward(gradients)
        if sample := self.samples.get(form):  # type: ignore[arg-type]
            if self._fits(gradients, gradients if sample.gradients is None else sample.gradients):
                sample.gradients, sample.split = mapped(_hollow, gradients), sample.split or split
            else:
                self._bar(form)
        return self._eager.backward(microbatch, gradients, split)

    def weight_gradients(self, microbatch: int, last: bool) -> None:
        form = self._forms.pop(microbatch)
        self._open[form] -= 1
        if form and (slot := self._busy.pop(microbatch, None)):
            slot.weight_gradients()
            self._free[form].append(slot)
        else:
            self._eager.weight_gradients(microbatch, last=False)
        if last:
            self._eager.flush()

    def _with_batch(self, microbatch: int, inputs: Messages) -> Messages | None:
        batch = self._step_inputs.microbatches[microbatch][:3]
        try:
            message = pack(list(batch))
            # Tensors within other objects are not moved to the device.
            reached = {id(tensor) for tensor in tensors_in(batch)} == set(map(id, message.tensors))
            if reached and all(map(is_plain, message.tensors)) and self._are_plain(inputs):
                return {BATCH: message, **inputs}
        except Exception:
            pass
        self._store.barred[None] = _ODD
        return None

    def _are_plain(self, messages: Messages) -> bool:
        return all(
            is_plain(t) and t.device == self._step_inputs.rng_key.device for p in messages.values() for t in p.tensors
        )

    def _fits(self, gradients: Messages, expected: Messages) -> bool:
        return self._are_plain(gradients) and Form.of(gradients, strides=False) == Form.of(expected, strides=False)

    def _bar(self, form: Any) -> None:
        self._store.barred[form] = _VARYING
        self._store.slots.pop(form, None)
        self.samples.pop(form, None)


def _hollow(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")
