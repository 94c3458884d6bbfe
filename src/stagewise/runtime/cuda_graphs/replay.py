"""Wrap a stage's actions so that each microbatch with a free slot is replayed, and the others run eagerly."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from stagewise.errors import PipelineError
from stagewise.runtime.cuda_graphs.audit import is_plain
from stagewise.runtime.cuda_graphs.capture import Sample
from stagewise.runtime.cuda_graphs.slot import BATCH, Signature, Slot, map_keeping_layout, map_messages, signature_of
from stagewise.runtime.engine.host_values import Question
from stagewise.runtime.engine.stage import Messages, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.losses.objective import Objective
from stagewise.utils import switches
from stagewise.values.message import pack
from stagewise.values.nested import tensors_in

MAX_CAPTURED = 8
"""How many variants a stage captures, or tries to."""


class CudaGraphMismatch(PipelineError):
    """A replayed forward has received gradients that its backward was not captured for. The pass must be run again."""


@dataclasses.dataclass(eq=False)
class Variant:
    """One way in which a stage runs for inputs of one signature."""

    objective: Objective
    """The objective of the pass that first went this way."""
    questions: list[Question]
    """The answers about the batch's values that lead this way, in the order in which they were asked for."""
    slots: list[Slot] = dataclasses.field(default_factory=list)
    """The slots at the same position share a memory pool in all of a stage's variants."""
    why_eager: str = ""

    @property
    def is_tried(self) -> bool:
        return bool(self.slots or self.why_eager)


@dataclasses.dataclass
class StageGraphs:
    """One stage's graphs, and what it remembers of its inputs from step to step."""

    variants: dict[Signature, list[Variant]] = dataclasses.field(default_factory=dict)
    tried: list[Variant] = dataclasses.field(default_factory=list)
    """The variants that have been captured, or that always run eagerly."""
    unfit: str = ""
    """Why some inputs could not be copied into a slot, if any could not."""

    def refuse(self, variant: Variant, why: str) -> None:
        """Let a variant run eagerly from now on."""
        if not variant.is_tried:
            self.tried.append(variant)
        variant.slots, variant.why_eager = [], why


class Replayer:
    """Wraps the three actions of a stage for one pass. Each wrapper gets the `eager` action, and may replace it."""

    def __init__(self, run: StageRun, graphs: StageGraphs, step_inputs: StepInputs, step_outputs: StepOutputs) -> None:
        self._graphs, self._step_inputs, self._step_outputs = graphs, step_inputs, step_outputs
        self._is_last_stage, self._questions = run.stage.last, run.questions
        self._has_outer_code = run.stage.front.has_outer_code
        run.around_forward.insert(0, self._forward)
        run.around_backward.insert(0, self._backward)
        run.around_weight_gradients.insert(0, self._weight_gradients)
        self._switches = switches.read()
        self._variants: dict[int, Variant | None] = {}
        """The variant of each microbatch that is between its F and its W, or None if it cannot have one."""
        self._busy: dict[int, tuple[int, Slot]] = {}
        """The slots in use, each with its position, by microbatch."""
        self._new: set[Variant] = set()
        """The variants that no earlier pass has had."""
        self.samples: dict[Variant, Sample] = {}
        """What a capture needs to know of each variant that has recurred, and has yet to be captured."""
        self.most_in_flight = 0
        """The most microbatches that were between F and W at once."""

    def _forward(self, eager: Callable[..., Messages], microbatch: int, inputs: Messages) -> Messages:
        step_inputs, weight = self._step_inputs, self._step_inputs.loss_weights[microbatch]
        self._variants[microbatch] = None
        self.most_in_flight = max(self.most_in_flight, len(self._variants))
        # A microbatch of weight 0 leaves its loss out, which a graph cannot do.
        replays = weight and step_inputs.objective.can_replay(self._is_last_stage, step_inputs.first + microbatch)
        slot_inputs = self._slot_inputs(microbatch, inputs) if replays else {}
        if not slot_inputs:
            return eager(microbatch, inputs)
        variants = self._graphs.variants.setdefault((self._switches, *signature_of(slot_inputs)), [])
        variant = self._variants[microbatch] = next((v for v in variants if self._takes(v, microbatch)), None)
        if variant is None:
            outputs = eager(microbatch, inputs)
            if len(variants) < MAX_CAPTURED:
                variants.append(Variant(step_inputs.objective, self._questions.get(microbatch, [])))
                self._new.add(variants[-1])
            return outputs
        taken = {position for position, _ in self._busy.values()}
        for position, slot in enumerate(variant.slots):
            if position not in taken:
                self._busy[microbatch] = position, slot
                return slot.forward(slot_inputs, step_inputs, microbatch, self._step_outputs)
        has_room = len(self._graphs.tried) + len(self.samples) < MAX_CAPTURED
        if has_room and not (variant.is_tried or variant in self._new or variant in self.samples):
            on_host = (step_inputs.host_microbatches if self._has_outer_code else step_inputs.microbatches)[microbatch]
            copies = map_keeping_layout(torch.clone, slot_inputs)
            self.samples[variant] = Sample(copies, on_host, step_inputs.objective, step_inputs.first + microbatch)
        return eager(microbatch, inputs)

    def _takes(self, variant: Variant, microbatch: int) -> bool:
        """Return whether the microbatch's values lead the way of a variant."""
        known: dict[int, Any] = {}
        return self._step_inputs.objective.records_like(variant.objective) and all(
            question.has_same_answer(self._step_inputs.host_microbatches[microbatch], known)
            for question in variant.questions
        )

    def _backward(self, eager: Callable[..., Messages], microbatch: int, gradients: Messages, split: bool) -> Messages:
        variant = self._variants[microbatch]
        if variant and microbatch in self._busy:
            _, slot = self._busy[microbatch]
            if not self._check_gradients(variant, gradients, slot.output_grads):
                raise CudaGraphMismatch
            return slot.backward(gradients, self._step_inputs.rng_key_of(microbatch))
        sample = self.samples.get(variant) if variant else None
        if variant and sample and self._check_gradients(variant, gradients, sample.gradients):
            if sample.gradients is None:
                sample.gradients = map_messages(torch.clone, gradients)
            sample.split |= split
        return eager(microbatch, gradients, split)

    def _weight_gradients(self, eager: Callable[[int], None], microbatch: int) -> None:
        del self._variants[microbatch]
        if microbatch in self._busy:
            _, slot = self._busy.pop(microbatch)
            slot.weight_gradients(self._step_inputs.rng_key_of(microbatch))
        else:
            eager(microbatch)

    def _slot_inputs(self, microbatch: int, inputs: Messages) -> Messages:
        """Return the inputs with the microbatch added as a message, or no messages if a slot cannot hold them."""
        batch = self._step_inputs.microbatches[microbatch][:3]  # the arguments, the keywords and the target
        with contextlib.suppress(Exception):  # pickling may fail in any way; the plan's remarks report it
            message = pack(list(batch))
            # A tensor within some other object would not be moved to the device.
            all_reachable = set(map(id, tensors_in(batch))) == set(map(id, message.tensors))
            if all_reachable and all(map(is_plain, message.tensors)) and self._are_plain(inputs):
                return {BATCH: message, **inputs}
        self._graphs.unfit = (
            "its batch or input holds a tensor that is not dense, one off its device, "
            "or an object that cannot be copied"
        )
        return {}

    def _are_plain(self, messages: Messages) -> bool:
        """Return whether all the messages' tensors are dense and on this rank's device."""
        device = self._step_inputs.rng_key.device
        return all(is_plain(t) and t.device == device for message in messages.values() for t in message.tensors)

    def _check_gradients(self, variant: Variant, gradients: Messages, expected: Messages | None) -> bool:
        """Return whether the gradients are like the `expected` ones, if any. If not, keep the variant eager."""
        if self._are_plain(gradients) and (
            expected is None or signature_of(gradients, strides=False) == signature_of(expected, strides=False)
        ):
            return True
        self._graphs.refuse(variant, "which of its results get a gradient changes from microbatch to microbatch")
        self.samples.pop(variant, None)
        return False
