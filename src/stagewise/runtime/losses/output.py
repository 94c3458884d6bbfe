"""Get the loss of one forward from the model's output."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.model.scope import LOSS_FN, Call, Scope, describe


def add_main_loss(scope: Scope, output: Any, target: Any, loss_fn: Callable[[Any, Any], Tensor] | None) -> None:
    """Add the result of `loss_fn`, or else the model's own loss, to the scope's losses."""
    scope.rng_key.reseed("loss")
    if scope.observer is None or loss_fn is None:
        loss = loss_of(output, target, loss_fn)
    else:
        scope.place = LOSS_FN
        call = Call((output, target), {})
        loss = scope.observer.run_unit(LOSS_FN, loss_fn, call, lambda: loss_of(output, target, loss_fn))
    if scope.observer is None or scope.observer.add_loss(loss):
        scope.losses.append(loss)


def loss_of(output: Any, target: Any, loss_fn: Callable[[Any, Any], Tensor] | None) -> Tensor:
    """Return the result of `loss_fn`, or else the model's own loss. Raise `ConfigError` unless it is a scalar."""
    if loss_fn is None:
        return _own_loss(output)
    try:
        loss = loss_fn(output, target)
    except (TypeError, AttributeError) as error:
        if target is not None:
            raise
        raise ConfigError(f"loss_fn got no target, and failed: {error}. Pass target=... with the batch.") from error
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ConfigError(
            f"loss_fn must return a scalar tensor, but returned {describe(loss)}. Reduce it to one number."
        )
    return loss


def has_own_loss(output: Any) -> bool:
    """Return whether the model's output is a scalar, or has a scalar in `.loss` or `["loss"]`."""
    try:
        _own_loss(output)
    except ConfigError:
        return False
    return True


def _own_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()) if loss.ndim else loss
    if isinstance(output, Tensor) and not output.ndim:
        return output
    cause = f"its output is {describe(output)}" if loss is None else f"its loss is {describe(loss)}"
    raise ConfigError(
        f"The model gives no scalar loss: {cause}. Pass loss_fn=, or have the model return a scalar, "
        'or an object with .loss or ["loss"], which may need labels among the arguments.'
    )
