"""One forward of one microbatch, as the model's own code can reach it."""

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.model.randomness import Draws


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Missing(BaseException):
    """The model used a parameter or buffer that this rank does not hold. No `except Exception` may swallow that."""


class Scope:
    def __init__(self, draws: Draws) -> None:
        self.draws = draws
        self.losses: list[Tensor] = []
        self.metrics: list[tuple[str, Tensor | float]] = []
        self.unit = ""
        """The unit that is running, for error messages."""

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call) -> Any:
        """Front ends run every unit through here, so that planning can watch."""
        self.unit = name
        result = layer(*call.args, **call.kwargs)
        self.unit = ""
        return result

    def supply(self, name: str) -> None:
        """Called when the model uses an absent tensor: give it its data, or raise."""
        raise Missing(name)


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("stagewise.scope", default=None)
current = _current.get


def add_loss(loss: Tensor) -> None:
    """Add a scalar to this microbatch's loss, from any stage. Outside a pipeline this does nothing."""
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ConfigError(f"add_loss takes a scalar tensor, but got {describe(loss)}. Reduce it, with .mean() say.")
    if scope := current():
        scope.losses.append(loss)


def log_metric(name: str, value: Tensor | float) -> None:
    """Report a figure; the step's `.metrics[name]` is its mean. Outside a pipeline this does nothing."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ConfigError(f"log_metric({name!r}) takes one number, but got {describe(value)}. Reduce it first.")
    if scope := current():
        scope.metrics.append((name, value.detach().clone() if isinstance(value, Tensor) else float(value)))


def describe(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
