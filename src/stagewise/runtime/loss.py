"""One microbatch's loss."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.model.scope import describe


def loss_of(output: Any, target: Any, loss_fn: Callable[[Any, Any], Tensor] | None) -> Tensor:
    if loss_fn is None:
        return _own_loss(output)
    try:
        loss = loss_fn(output, target)
    except (TypeError, AttributeError) as error:
        if target is not None:
            raise
        raise ConfigError(f"loss_fn got no target, and failed: {error}. Pass target=... with the batch.") from error
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ConfigError(f"loss_fn must return a scalar tensor, but returned {describe(loss)}. Return the mean loss.")
    return loss


def has_own_loss(output: Any) -> bool:
    try:
        _own_loss(output)
    except ConfigError:
        return False
    return True


def _own_loss(output: Any) -> Tensor:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor) and named.numel() == 1:
        return named.reshape(()) if named.ndim else named
    if isinstance(output, Tensor) and not output.ndim:
        return output
    found = f"its output is {describe(output)}" if named is None else f"its loss is {describe(named)}"
    raise ConfigError(
        f"The model gives no scalar loss: {found}. Pass loss_fn=, or have the model return a scalar, "
        'or an object with .loss or ["loss"], which may need labels among the arguments.'
    )
