"""A rank's one stage under an asynchronous schedule, where the microbatches of several batches are under way."""

import math
import warnings
from typing import NamedTuple

import torch

from stagewise.model.scope import Scope
from stagewise.model.state import gradients
from stagewise.parallel import replicas
from stagewise.plan.actions import Action, Weights
from stagewise.runtime.engine.stage import Messages, StageRun
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps.passes import Pass
from stagewise.runtime.weights.stash import WeightStash
from stagewise.values.message import pack


class _Microbatch(NamedTuple):
    """Where one of the stream's microbatches belongs."""

    batch: Pass
    run: StageRun
    number: int
    """Its number within its batch."""
    factor: float
    """Turns its weight within its batch into its weight within its update."""


class AsyncStage:
    """Hands each action to the `StageRun` of the microbatch's own batch, and changes the weights between actions."""

    def __init__(self, rank: RankState, stash: WeightStash) -> None:
        assert rank.training.optimization is not None
        self._rank, self._context, self._stash = rank, rank.context, stash
        self._optimization, self._placement = rank.training.optimization, rank.model.param_placement
        self._microbatches: dict[int, _Microbatch] = {}
        self._current: StageRun | None = None
        self._gradient_scale = 1.0
        """The loss scale that the accumulated gradients carry."""
        self._loss_scales: dict[int, float] = {}
        """The loss scale of each recent microbatch, including those that only other replicas have."""
        self.scheduled = 0
        """The number of batches for which the learning rate scheduler has stepped."""
        self.overflows: set[float] = set()
        """The loss scales at which gradients have overflowed."""

    @property
    def scope(self) -> Scope | None:
        return self._current.scope if self._current else None

    @property
    def batches(self) -> list[Pass]:
        """The batches that still have backwards to run on this rank."""
        return list(dict.fromkeys(entry.batch for entry in self._microbatches.values()))

    def admit(self, batch: Pass, start: int, factors: list[float]) -> None:
        """Take on a batch, whose microbatches are numbered from `start` in the stream."""
        run = batch.stages[self._context.pp_rank]
        for number in range(len(batch.step_inputs.microbatches)):
            self._microbatches[start + number] = _Microbatch(batch, run, number, factors[number])
        oldest = start - self._context.pp_size
        self._loss_scales = {number: scale for number, scale in self._loss_scales.items() if number >= oldest}
        self._loss_scales |= dict.fromkeys(range(start, start + len(factors)), batch.scale)

    def has(self, microbatch: int) -> bool:
        return microbatch in self._microbatches

    def forward(self, microbatch: int, inputs: Messages) -> Messages:
        _, self._current, number, _ = self._microbatches[microbatch]
        check_weights = replicas.watch(self._placement, self._context)
        with self._stash.forbid_writes():
            outputs = self._current.forward(number, inputs)
        check_weights()
        return outputs

    def expect_backward(self, microbatch: int) -> None:
        if entry := self._microbatches.get(microbatch):
            entry.run.expect_backward(entry.number)

    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        batch, self._current, number, factor = self._microbatches[microbatch]
        self._current.loss_gradient = lambda loss, weight: torch.full_like(loss, weight * factor)
        self._rescale(batch.scale)
        return self._current.backward(number, gradients, split)

    def weight_gradients(self, microbatch: int, last: bool) -> None:
        entry = self._microbatches.pop(microbatch)
        entry.run.weight_gradients(entry.number, last=True)  # an update may follow any backward

    def flush(self) -> None:
        """Do nothing, since `weight_gradients` leaves nothing waiting."""

    def finish(self) -> None:
        """Do nothing, since the stream's checker sees to what is left over."""

    def use(self, weights: Weights) -> None:
        """Let the next action run on a stashed or predicted version of the weights, or on the live ones."""
        self._stash.use(weights)

    def reduce_gradients(self, healthy: bool) -> bool:
        """Sum the replicas' gradients, and return whether all are healthy. A replica that has failed takes part."""
        self._stash.use(None)
        self._rescale(1.0)
        if self._context.dp_size == 1:
            return healthy
        replicas.sum_gradients(self._placement, self._context)
        return all(well for (well,) in self._context.dp_group.all_gather_object("an update", pack([healthy])))

    def change(self, action: Action) -> None:
        """Update (U), step the learning rate (L), or stash (S), predict (P) or release (R) a version of the weights."""
        kind, _, number = action
        if kind == "U":
            self._update(number)
        elif kind == "L":
            self.step_scheduler_until(self.scheduled + 1)
        elif kind == "S":
            self._stash.stash(number)
        elif kind[0] == "P":
            self._stash.predict(kind[1])
        elif kind[0] == "R":
            self._stash.release(kind[1:] or number)

    def step_scheduler_until(self, batches: int) -> None:
        """Step the learning rate scheduler until it has stepped once for each of that many batches."""
        owed, self.scheduled = batches - self.scheduled, batches
        if self._optimization.scheduler is not None:
            with warnings.catch_warnings():  # a batch may well end before the first update
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(owed):
                    self._optimization.scheduler.step()

    def _rescale(self, scale: float) -> None:
        """Bring the accumulated gradients to another loss scale."""
        if scale != self._gradient_scale:
            for parameter in self._placement.parameters.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(scale / self._gradient_scale)
        self._gradient_scale = scale

    def _update(self, microbatch: int) -> None:
        parameters = self._placement.parameters
        if self._rank.training.scaler and not math.isfinite(gradients.squared_norm(parameters.values())):
            self.overflows.add(self._loss_scales[microbatch])
        else:
            self._rank.rng_key(dp_rank=0).reseed(f"optimizer {microbatch}")
            self._optimization.optimizer.step()
        gradients.pop_all(parameters)
