"""What an asynchronous schedule does to a rank's weights and gradients between its forwards and backwards."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator

import torch

from stagewise.model.state import gradients
from stagewise.parallel import replicas
from stagewise.plan.actions import Action, Weights
from stagewise.runtime.engine.stage import Messages, within
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps.passes import Pass
from stagewise.runtime.weights.stash import WeightStash


class AsyncUpdates:
    """Carries out the `Change` instructions of one rank's program, and prepares each batch's stage for them."""

    def __init__(self, rank: RankState, stash: WeightStash) -> None:
        assert rank.training.optimization is not None
        self._rank, self._context, self._stash = rank, rank.context, stash
        self._optimization, self._placement = rank.training.optimization, rank.model.param_placement
        self._gradient_scale = 1.0
        """The loss scale that the accumulated gradients carry."""
        self._loss_scales: dict[int, float] = {}
        """The loss scale of each recent microbatch, including those that only other replicas have."""
        self.scheduled = 0
        """The number of batches for which the learning rate scheduler has stepped."""
        self.overflows: set[float] = set()
        """The loss scales at which gradients have overflowed."""

    def apply(self, batch: Pass, start: int, factors: list[float]) -> None:
        """Wrap the actions of a batch, whose microbatches are numbered from `start` in the stream.

        `factors` turn the microbatches' weights within their batch into their weights within their update.
        """
        run, weights, scale = batch.stages[self._context.pp_rank], batch.step_inputs.loss_weights, batch.scale

        def backward(action: Callable[..., Messages], microbatch: int, gradients: Messages, split: bool) -> Messages:
            self._rescale(scale)
            return action(microbatch, gradients, split)

        run.around_forward.insert(0, within(self._forbidding_writes))
        run.around_backward.insert(0, backward)
        run.loss_gradient = lambda loss, microbatch: torch.full_like(loss, weights[microbatch] * factors[microbatch])
        oldest = start - self._context.pp_size
        self._loss_scales = {number: old for number, old in self._loss_scales.items() if number >= oldest}
        self._loss_scales |= dict.fromkeys(range(start, start + len(factors)), scale)

    def use(self, weights: Weights) -> None:
        """Let the next action run on a stashed or predicted version of the weights, or on the live ones."""
        self._stash.use(weights)

    def reduce_gradients(self, healthy: bool) -> bool:
        """Sum the replicas' gradients, and return whether all are healthy. A replica that has failed takes part."""
        self._stash.use(None)
        self._rescale(1.0)
        if self._context.dp_size == 1:
            return healthy
        parameters, reducer = self._placement.parameters, self._rank.gradient_reducer()
        reducer.reduce((self._context.pp_rank,))  # each rank has one stage, and no trained weight is tied
        reducer.wait()
        presence, healthy = self._context.dp_group.all_reduce_object(
            "an update", (reducer.presence(), healthy), lambda a, b: (a[0].merged(b[0], True), a[1] and b[1])
        )
        for name, gradient in reducer.finish(presence).items():
            gradients.accumulate(parameters[name], gradient)
        return healthy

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
            self._stash.discard(kind[1:] or number)

    def step_scheduler_until(self, batches: int) -> None:
        """Step the learning rate scheduler until it has stepped once for each of that many batches."""
        owed, self.scheduled = batches - self.scheduled, batches
        if self._optimization.schedulers:
            with warnings.catch_warnings():  # a batch may well end before the first update
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(owed):
                    self._optimization.step_schedulers()

    @contextlib.contextmanager
    def _forbidding_writes(self, microbatch: int) -> Iterator[None]:
        """Refuse a forward that changes a weight, where the change would be lost or would differ between replicas."""
        check_replicas = replicas.weight_change_check(self._placement, self._context)
        with self._stash.forbid_writes():
            yield
        check_replicas()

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
            self._optimization.step()
        gradients.pop_all(parameters)
