"""The step function of `Pipeline.run`, which takes the place of the model's forward as the outermost outer code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model import scope as scopes
from stagewise.model.scope import Scope, describe
from stagewise.values.nested import map_tensors, tensors_in


class StepContext:
    """The third argument of a step function, which tells it where it runs. See `Pipeline.run`.

    Attributes:
        index: The position of the batch among those of the call.
        device: The worker's device.
        is_trial: Whether this run only serves planning, on a copy of the model. Its results are dropped.
    """

    def __init__(self, scope: Scope, index: int, replicas: int) -> None:
        self._scope, self._replicas = scope, replicas
        self.index, self.device, self.is_trial = index, scope.rng_key.device, scope.is_trial

    @property
    def is_replay(self) -> bool:
        """Whether an earlier stage has run the present line too, for the same batch."""
        return self._scope.muted

    def all_gather(self, value: Any) -> list[Any]:
        """Return each replica's value, with its tensors detached. All replicas must make the same calls.

        In a trial, every replica seems to have this replica's value.
        """
        # As one torch function, the call is recorded in the journal, and later stages need not repeat it.
        if has_torch_function(tensors := tensors_in(value)):
            return handle_torch_function(self.all_gather, tensors, value)
        value = map_tensors(Tensor.detach, value)
        if self._scope.all_gather is None:
            return [value] * self._replicas
        return map_tensors(lambda tensor: tensor.to(self.device), self._scope.all_gather(value))


StepFunction = Callable[[Any, Any, StepContext], tuple[Tensor | None, Any]]


class Step:
    """As the first argument of a batch, this makes the stages call `function` in place of the model.

    The other two arguments are the batch's position in the call, and the batch itself. All forwards of a worker share
    one `Step`, which is not copied for each as other arguments are.
    """

    def __init__(self, function: StepFunction, replicas: int) -> None:
        self._function, self._replicas = function, replicas

    def __call__(self, model: nn.Module, index: int, batch: Any) -> Tensor:
        """Run the function, leave its value in the scope, and return its loss."""
        scope = scopes.current()
        assert scope is not None
        result = self._function(model, batch, StepContext(scope, index, self._replicas))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"The step function returned {describe(result)}. Return a pair, (loss, value).")
        loss, value = result
        if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise ConfigError(f"The step's loss is {describe(loss)}. Return a tensor with one element, or None.")
        scope.value = [map_tensors(Tensor.detach, value)]
        with private.no_modes():
            # A loss on the whole batch computes only what its losses and metrics depend on.
            for tensor in tensors_in(value) if scope.observer else ():
                scope.observer.log_metric(tensor)  # type: ignore[union-attr]
        return torch.zeros((), device=scope.rng_key.device) if loss is None else loss.reshape(())
