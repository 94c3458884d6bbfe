"""A rank's one stage under an asynchronous schedule, where the microbatches of several batches are under way."""

import math
import warnings
from typing import NamedTuple

import torch

from stagewise.model.scope import Scope
from stagewise.parallel import gradients, replicas
from stagewise.plan.actions import Action, Weights
from stagewise.runtime.engine.stage import Messages, StageRun
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps.passes import Pass
from stagewise.runtime.weights.stash import WeightStash
from stagewise.values.message import pack


class _Slot(NamedTuple):
    batch: Pass
    microbatch: int
    factor: float
    """Turns its weight within its batch into its weight within its update."""


class Flow:
    """It hands each action to the stage of the microbatch's own batch, and changes the weights between them."""

    def __init__(self, part: RankState, versions: WeightStash) -> None:
        self._part, self._stash, self._rank = part, versions, part.context.pp_rank
        self._slots: dict[int, _Slot] = {}
        self._stage: StageRun | None = None
        self._scale = 1.0
        """That of the pending gradients."""
        self._scales: dict[int, float] = {}
        """By microbatch, also for those that only other replicas have."""
        self.scheduled = 0
        """The batches for which the scheduler has stepped."""
        self.overflows: set[float] = set()
        """The loss scales at which gradients have overflowed."""

    @property
    def scope(self) -> Scope | None:
        return self._stage.scope if self._stage else None

    @property
    def batches(self) -> list[Pass]:
        """Those that still have backwards to come here."""
        return list({slot.batch: None for slot in self._slots.values()})

    def admit(self, batch: Pass, start: int, factors: list[float]) -> None:
        self._slots |= {start + i: _Slot(batch, i, factors[i]) for i in range(len(batch.step_inputs.microbatches))}
        self._scales = {i: scale for i, scale in self._scales.items() if i >= start - self._part.context.pp_size}
        self._scales |= dict.fromkeys(range(start, start + len(factors)), batch.scale)

    def has(self, microbatch: int) -> bool:
        return microbatch in self._slots

    def use(self, weights: Weights) -> None:
        self._stash.use(weights)

    def forward(self, microbatch: int, inputs: Messages) -> Messages:
        slot = self._slots[microbatch]
        self._stage = slot.batch.stages[self._rank]
        check_weights = replicas.watch(self._part.param_placement, self._part.context)
        with self._stash.unwritten():
            outputs = self._stage.forward(slot.microbatch, inputs)
        check_weights()
        return outputs

    def expect_backward(self, microbatch: int) -> None:
        if slot := self._slots.get(microbatch):
            slot.batch.stages[self._rank].expect_backward(slot.microbatch)

    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        slot = self._slots[microbatch]
        stage = slot.batch.stages[self._rank]
        factor = slot.factor  # through the slot, the stage would refer to itself and outlast its batch
        self._stage, stage.seed = stage, lambda loss, weight: torch.full_like(loss, weight * factor)
        self.rescale(slot.batch.scale)
        return stage.backward(slot.microbatch, gradients, split)

    def weight_gradients(self, microbatch: int, last: bool) -> None:
        slot = self._slots.pop(microbatch)
        slot.batch.stages[self._rank].weight_gradients(slot.microbatch, last=True)

    def flush(self) -> None:
        """Nothing waits to be joined: an update may follow any backward."""

    def finish(self) -> None:
        pass

    def rescale(self, scale: float) -> None:
        for parameter in self._part.param_placement.parameters.values() if scale != self._scale else ():
            if parameter.grad is not None:
                parameter.grad.mul_(scale / self._scale)
        self._scale = scale

    def gather(self, healthy: bool) -> bool:
        """Sum the replicas' gradients, and say whether all are well. All must, whether they have failed or not."""
        context = self._part.context
        self._stash.use(None)
        self.rescale(1.0)
        if context.dp_size == 1:
            return healthy
        replicas.sum_gradients(self._part.param_placement, context)
        return all(well for (well,) in context.dp_group.exchange("an update", pack([healthy])))

    def change(self, action: Action) -> None:
        kind, _, number = action
        optimization, versions = self._part.optimization, self._stash
        assert optimization is not None
        if kind == "U":
            self._update(optimization.optimizer, number)
        elif kind == "L":
            self.schedule_until(self.scheduled + 1)
        elif kind == "S":
            versions.stash(number)
        elif kind[0] == "P":
            versions.predict(kind[1])
        elif kind[0] == "R":
            versions.release(kind[1:] or number)

    def schedule_until(self, batches: int) -> None:
        assert self._part.optimization is not None
        scheduler, owed, self.scheduled = self._part.optimization.scheduler, batches - self.scheduled, batches
        for _ in range(owed if scheduler else 0):
            with warnings.catch_warnings():  # a batch may well end before the first update
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                scheduler.step()  # type: ignore[union-attr]

    def _update(self, optimizer: torch.optim.Optimizer, microbatch: int) -> None:
        part = self._part
        if part.scaler and not math.isfinite(gradients.squared_norm(part.param_placement.parameters.values())):
            self.overflows.add(self._scales[microbatch])
        else:
            part.rng_key(replica=0).reseed(f"optimizer {microbatch}")
            optimizer.step()
        gradients.take(part.param_placement.parameters)
