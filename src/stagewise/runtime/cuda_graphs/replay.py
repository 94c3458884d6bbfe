"""Wrap a stage's actions so that each microbatch with a free slot is replayed, and the others run eagerly."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch

from stagewise.errors import PipelineError
from stagewise.runtime.cuda_graphs.audit import is_plain
from stagewise.runtime.cuda_graphs.capture import Sample
from stagewise.runtime.cuda_graphs.slot import BATCH, Signature, Slot, map_keeping_layout, map_messages, signature_of
from stagewise.runtime.engine.stage import Messages, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.values.message import pack
from stagewise.values.nested import tensors_in

_on_meta = functools.partial(torch.empty_like, device="meta")


class CudaGraphMismatch(PipelineError):
    """A replayed forward has received gradients that its backward was not captured for. The pass must be run again."""


@dataclasses.dataclass
class StageGraphs:
    """One stage's graphs, and what it remembers of its inputs from step to step."""

    slots: dict[Signature, list[Slot]] = dataclasses.field(default_factory=dict)
    seen: set[int] = dataclasses.field(default_factory=set)
    """The hashes of the signatures that earlier steps have had."""
    eager: dict[Signature, str] = dataclasses.field(default_factory=dict)
    """The signatures that always run eagerly, and why. The empty one stands for inputs that no slot can hold."""


class Replayer:
    """Wraps the three actions of a stage for one pass. Each wrapper gets the `eager` action, and may replace it."""

    def __init__(self, run: StageRun, graphs: StageGraphs, step_inputs: StepInputs, step_outputs: StepOutputs) -> None:
        self._graphs, self._step_inputs, self._step_outputs = graphs, step_inputs, step_outputs
        self._is_last_stage = run.stage.last
        run.around_forward.insert(0, self._forward)
        run.around_backward.insert(0, self._backward)
        run.around_weight_gradients.insert(0, self._weight_gradients)
        self._free = {signature: list(slots) for signature, slots in graphs.slots.items()}
        self._busy: dict[int, Slot] = {}
        """The slots in use, by microbatch."""
        self._signatures: dict[int, Signature] = {}
        """The signature of each microbatch that is between its F and its W."""
        self.samples: dict[Signature, Sample] = {}
        """What a capture needs to know of each signature that has no slots yet."""

    def _forward(self, eager: Callable[..., Messages], microbatch: int, inputs: Messages) -> Messages:
        step_inputs, weight = self._step_inputs, self._step_inputs.loss_weights[microbatch]
        # A microbatch of weight 0 leaves its loss out, which a graph cannot do.
        replays = weight and step_inputs.objective.can_replay(self._is_last_stage, step_inputs.first + microbatch)
        slot_inputs = self._slot_inputs(microbatch, inputs) if replays else {}
        signature = self._signatures[microbatch] = signature_of(slot_inputs)
        if free := self._free.get(signature):
            slot = self._busy[microbatch] = free.pop()
            return slot.forward(slot_inputs, step_inputs.rng_key_of(microbatch), weight, self._step_outputs)
        if signature and signature not in self._free and signature not in self._graphs.eager:
            sample = self.samples.setdefault(signature, Sample(map_keeping_layout(_on_meta, slot_inputs)))
            sample.slots = max(sample.slots, list(self._signatures.values()).count(signature))
        return eager(microbatch, inputs)

    def _backward(self, eager: Callable[..., Messages], microbatch: int, gradients: Messages, split: bool) -> Messages:
        signature = self._signatures[microbatch]
        if slot := self._busy.get(microbatch):
            if not self._check_gradients(signature, gradients, slot.output_grads):
                raise CudaGraphMismatch
            return slot.backward(gradients)
        sample = self.samples.get(signature)
        if sample and self._check_gradients(signature, gradients, sample.gradients):
            sample.gradients = map_messages(_on_meta, gradients)
            sample.split |= split
        return eager(microbatch, gradients, split)

    def _weight_gradients(self, eager: Callable[[int], None], microbatch: int) -> None:
        signature = self._signatures.pop(microbatch)
        if slot := self._busy.pop(microbatch, None):
            slot.weight_gradients()
            self._free[signature].append(slot)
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
        self._graphs.eager[()] = (
            "its batch or input holds a tensor that is not dense, one off its device, "
            "or an object that cannot be copied"
        )
        return {}

    def _are_plain(self, messages: Messages) -> bool:
        """Return whether all the messages' tensors are dense and on this rank's device."""
        device = self._step_inputs.rng_key.device
        return all(is_plain(t) and t.device == device for message in messages.values() for t in message.tensors)

    def _check_gradients(self, signature: Signature, gradients: Messages, expected: Messages | None) -> bool:
        """Return whether the gradients are like the `expected` ones, if any. If not, keep the signature eager."""
        if self._are_plain(gradients) and (
            expected is None or signature_of(gradients, strides=False) == signature_of(expected, strides=False)
        ):
            return True
        self._graphs.eager[signature] = "which of its results get a gradient changes from microbatch to microbatch"
        self._graphs.slots.pop(signature, None)
        self.samples.pop(signature, None)
        return False
