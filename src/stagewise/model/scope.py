"""One forward of one microbatch, as the model's own code can reach it."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.randomness import RngKey
from stagewise.values.nested import map_tensors

with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
    """Given to a custom function so that its results have a history, though it has no real input."""


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Missing(BaseException):
    """The model used a parameter or buffer that this rank does not hold. No `except Exception` may swallow that."""


class Withheld(Missing):
    """The model used a tensor that an earlier stage's unit stored somewhere, and that was not sent."""


LOSS_FN = "loss_fn"
"""The name under which `loss_fn` runs, as if it were one more unit."""


class Observer:
    """Sees one forward and may change what it computes. This base class changes nothing."""

    sees_units = True
    """Whether units run through `run_unit`, and not `loss_fn` alone."""

    def begin(self, arguments: Mapping[str, Any]) -> None:
        """Note the leaves of the batch, by their names. Only planning's forwards call this."""

    def end(self, output: Any) -> None:
        """Note the model's output."""

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        """Return the result of a unit or of `loss_fn`, which `run` computes."""
        return run()

    def operation(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of a torch function in the model's outer code."""
        return function

    def add_loss(self, loss: Tensor) -> bool:
        """Return whether this term counts towards the microbatch's loss."""
        return True

    def log_metric(self, value: Tensor | float) -> bool:
        """Return whether this figure counts towards the step's metrics."""
        return True


def after(unit: str) -> str:
    """Return the name of the place in the outer code that follows a unit."""
    return f"the code after unit {unit}"


def describe_place(place: str) -> str:
    """Return the words for a scope's `place` in a message."""
    if not place:
        return "the start of forward"
    return place if place == LOSS_FN or place.startswith(after("")) else f"unit {place}"


class Scope:
    watches = False
    """Whether every unit must go through `run_unit`, even in the unsplit model."""

    def __init__(self, rng_key: RngKey, returns_output: bool = False) -> None:
        self.rng_key, self.returns_output = rng_key, returns_output
        self.losses: list[Tensor] = []
        self.metrics: list[tuple[str, Tensor | float]] = []
        self.stashed: dict[str, Any] = {}
        self.unit = ""
        """The unit that is running, for error messages."""
        self.place = ""
        """The unit that is running or being replayed, or `after` the latest one. It is empty before the first."""
        self.observer: Observer | None = None
        self.outer = False
        """Whether the code that runs now is a module's outer code, which later stages replay."""
        self.muted = False
        """Whether the code that runs now has run on an earlier stage too, and has reported there."""

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        _current.reset(self._token)
        if failure:
            self.observer = None  # it refers to the scope, and the cycle would keep the forward's tensors

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        """Front ends run every unit through here, so that planning can watch. `run` does so in place of `layer`."""
        self.unit = self.place = name
        if self.observer is None or not self.observer.sees_units:
            result = (run or layer)(*call.args, **call.kwargs)
        else:
            result = self.observer.run_unit(name, layer, call, lambda: (run or layer)(*call.args, **call.kwargs))
        self.unit = ""
        return result

    def supply(self, name: str) -> None:
        """Called when the model uses an absent tensor: give it its data, or raise."""
        raise Missing(name)

    def keep_together(self, since: str | None, why: str) -> None:
        """Tell planning that the next unit must share a stage with the unit named, or with the one before it."""

    def mark(self) -> None:
        """Tell planning that the user wants a stage to begin at the next unit."""

    def stash(self, name: str, value: Any) -> None:
        if name in self.stashed:
            raise ConfigError(f"{name!r} is stashed twice with no pop between. Give each value a name of its own.")
        self.stashed[name] = value

    def pop(self, name: str) -> Any:
        if name not in self.stashed:
            raise ConfigError(
                f"{f'Unit {self.unit}' if self.unit else 'The model'} pops {name!r}, but what is stashed for it is: "
                f"{listing(map(repr, self.stashed)) or 'nothing'}. Stash it in an earlier layer, and pop it once, in "
                "every batch alike."
            )
        return self.stashed.pop(name)


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("stagewise.scope", default=None)
current = _current.get
_outside: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("stagewise.stashed")


def add_loss(loss: Tensor) -> None:
    """Add a scalar to the loss, from any stage. It counts as it would for the whole batch.

    Outside a pipeline this does nothing.
    """
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ConfigError(f"add_loss takes a scalar tensor, but got {describe(loss)}. Reduce it, with .mean() say.")
    if (scope := current()) and not scope.muted:
        with private.no_modes():
            if scope.observer is None or scope.observer.add_loss(loss):
                scope.losses.append(loss.clone())


def log_metric(name: str, value: Tensor | float) -> None:
    """Report a figure; the step's `.metrics[name]` is its mean. Outside a pipeline this does nothing."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ConfigError(f"log_metric({name!r}) takes one number, but got {describe(value)}. Reduce it first.")
    if (scope := current()) and not scope.muted:
        with private.no_modes():
            if scope.observer is None or scope.observer.log_metric(value):
                scope.metrics.append((name, value.detach().clone() if isinstance(value, Tensor) else float(value)))


def stash(name: str, value: Any) -> None:
    """Keep a value, as it is now, for a later layer to `pop`. It works in the unsplit model too."""
    value = map_tensors(torch.clone, value)  # a layer between could change it in place, but only within one stage
    if scope := current():
        scope.stash(name, value)
    else:
        _outside.set(_outside.get({}) | {name: value})


def pop(name: str) -> Any:
    """Take the value that an earlier layer gave to `stash`. It comes straight from that layer's rank."""
    if scope := current():
        return scope.pop(name)
    if name not in _outside.get({}):
        raise ConfigError(f"Nothing is stashed as {name!r}. Stash it in an earlier layer, and pop it once.")
    return _outside.get().pop(name)


def describe(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
