"""Turn a loop's gradient accumulation into one pass of the pipeline.

The loop asks for each batch's loss, and calls backward on some multiple of it. A pipeline needs all the batches at
once. So each call but the last is only queued, and gets a loss of 0. The last runs them all, and gets their sum:

    batch      0          1          2
    loss       0          0          loss 0 + loss 1 + loss 2, from one pass with its backwards
    backward   factor     factor     factor, which is how the loop has divided or scaled the loss

The pass must guess the last factor, and the gradients are corrected if that turns out to be another.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations.host import Call, RemoteMethod, Result
from stagewise.integrations.model import PipelinedModel
from stagewise.utils.overrides import Overrides

_ONE_FACTOR = (
    "The pipeline runs the batches of one optimizer step together, so the trainer must call backward once for each, "
    "on the same multiple of its loss. Move any other use of the loss into the method that computes it."
)


class Window:
    """The batches and the gradients of one optimizer step of `model`."""

    def __init__(self, model: PipelinedModel, optimizer: Optimizer) -> None:
        self._model = model
        self.queue: list[Call] = []
        self._run_queue: Callable[[list[Call]], list[Result]] = lambda _: []
        self._results: list[Result] = []
        """The results of the calls that have run, and that `add` has yet to return."""
        self.factor = 1.0
        """The factor of the latest backward."""
        self._passes = 0
        """How many passes have added to the pipeline's gradients."""
        self._awaited = 0
        """How many of the losses that were handed out have yet to get their backward."""
        self.losses: list[float] = []
        """The batches' own losses, of which the loop has got the sum most recently."""
        self.skipped = False
        """Whether the latest step was left out, because the scaled gradients overflowed."""
        model.use(optimizer)
        assert model.optimizer is not None
        self._optimizer = model.optimizer
        methods: dict[str, Any] = {"step": self._step, "zero_grad": self.zero_grad, "state_dict": self._state_dict}
        self._optimizer.take_over(methods | {"load_state_dict": self._optimizer.load_state_dict})

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer.optimizer

    @property
    def loss_scale(self) -> float:
        with self._model.calling() as pipe:
            return pipe.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        with self._model.calling() as pipe:
            pipe.loss_scale = scale

    def add(
        self, method: RemoteMethod, call: Call, is_last: bool, complete: Callable[[list[Call]], list[Call]] = list
    ) -> list[Result]:
        """Queue a call. If it is the last, run all after `complete` has seen them, and return their results."""
        self.queue.append(call)
        self._run_queue = lambda calls: method.run(complete(calls), self.factor)
        if not (is_last or method.in_order):
            return []
        self.catch_up()
        results, self._results = self._results, []
        return results

    def catch_up(self) -> None:
        """Run the queued calls now, as before an evaluation between two of them. All processes must call this."""
        calls, self.queue = self.queue, []
        if calls:
            self._results += self._run_queue(calls)
            self._passes += 1

    def loss(self, losses: list[Tensor], device: torch.device) -> Tensor:
        """Return the loss for the loop, after `add` has given these `losses`, which may be none."""
        # In float64 the factor is not rounded, and on the CPU the hook runs in the loop's own thread.
        self.losses = [loss.item() for loss in losses]
        leaf = torch.tensor(sum(self.losses), dtype=torch.float64, device="cpu", requires_grad=True)
        leaf.register_hook(functools.partial(self._backward, len(losses), self.factor))
        self._awaited += 1
        return leaf.to(device, copy=True)  # the loop may change it in place

    def clip_by_norm(self, limit: float) -> float:
        """Clip the gradients, and return their norm before that."""
        self._check_complete()
        with self._model.calling() as pipe:
            return pipe.clip_grad_norm(limit)

    def change_gradients(self, change: Callable[[Tensor], Any]) -> None:
        """Call a function in the workers that changes each gradient in place."""
        with self._model.calling() as pipe:
            pipe.on_ranks(functools.partial(_for_each_gradient, change))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients whose backward the loop has called. It may be between a forward and its backward."""
        if self._model.has_gradients:
            if self._awaited:
                raise ConfigError(_ONE_FACTOR)
            self.reset()
        if not self._model.is_ahead:
            type(self.optimizer).zero_grad(self.optimizer, set_to_none)

    def reset(self) -> None:
        """Forget all batches and gradients, as after a failure."""
        passes, self.queue, self._passes, self._awaited, self._model.has_gradients = self._passes, [], 0, 0, False
        self._results = []
        if passes and self._model.pipe:
            with self._model.calling() as pipe:
                pipe.zero_grad()

    @contextlib.contextmanager
    def settings_as_state_dict(self) -> Iterator[None]:
        """Within the context, the optimizer's state dict has only its settings, and one process may ask for it alone.

        It has no key for the state, so that a plain optimizer fails to load it, and does not silently start afresh.
        """
        with self._model.calling() as pipe:
            settings = self._optimizer.state_dict(pipe, with_state=False)
        self._optimizer.resend_settings()
        methods = {"state_dict": lambda: settings, "load_state_dict": self._optimizer.load_settings}
        with Overrides((self.optimizer, name, method) for name, method in methods.items()):
            yield

    def _backward(self, batches: int, guess: float, gradient: Tensor) -> None:
        """Note the factor of a loss. If that is the sum of some `batches`, their pass has assumed `guess`."""
        factor, is_first = gradient.item(), not self._model.has_gradients
        if not math.isfinite(factor) or (factor != self.factor and not is_first):
            raise ConfigError(_ONE_FACTOR)
        self.factor, self._model.has_gradients = factor, True
        self._awaited -= 1
        if batches and factor != guess:
            if self._passes > 1 or not guess:
                raise ConfigError(_ONE_FACTOR)
            self.change_gradients(functools.partial(Tensor.mul_, other=factor / guess))

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_complete()
        if not self._model.is_ahead and any(p.grad is not None for p in self._model.model.parameters()):
            raise ConfigError(
                "This optimizer steps on a pipeline, which has its state, and not with the model's own gradients. "
                "Call zero_grad() on the model, or make a new optimizer for a loop of your own."
            )
        with self._model.calling(changes_weights=True) as pipe:
            self.skipped = pipe.optimizer_step(settings=self._optimizer.new_settings()).skipped
        self._passes, self._model.has_gradients = 0, False
        private.note_optimizer_step(self.optimizer)
        return loss

    def _state_dict(self) -> dict[str, Any]:
        if self._model.pipe is None:
            return type(self.optimizer).state_dict(self.optimizer)
        with self._model.calling() as pipe:
            return self._optimizer.state_dict(pipe)

    def _check_complete(self) -> None:
        if self._awaited and not (self.queue or self._model.has_gradients):  # the loop has wanted only the forwards
            self.reset()
        if self.queue or self._awaited:
            raise ConfigError(_ONE_FACTOR)


def _for_each_gradient(change: Callable[[Tensor], Any], modules: nn.Module, _: Optimizer) -> None:
    for parameter in modules.parameters():
        if parameter.grad is not None:
            change(parameter.grad)
