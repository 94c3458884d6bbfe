"""The state of one forward of one microbatch, and the calls through which the model's code reaches that state."""

import contextvars
import functools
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
    """A dummy input for a custom autograd function, so that its results get a `grad_fn` without a real input."""


class Call(NamedTuple):
    """The positional and keyword arguments of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class AbsentTensorUsed(BaseException):
    """The model used a parameter or buffer that this rank does not hold. The argument is the tensor's name.

    Lazy logits also raise this, with the output layer's weight, to have the pass repeated with ordinary logits.

    This is a `BaseException` so that an `except Exception` in the model's code cannot swallow it.
    """


class UnsentTensorUsed(AbsentTensorUsed):
    """The model used a tensor that an earlier stage's unit stored somewhere, and that was not sent."""


LOSS_FN = "loss_fn"
"""The name under which `loss_fn` runs, as if it were one more unit."""


class Observer:
    """Sees the units and operations of one forward, and may change their results. This base class changes nothing."""

    sees_units = True
    """Whether `run_unit` is called for the units. If not, it is called only for `loss_fn`."""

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
        """Return whether this value counts towards the step's metrics."""
        return True


class LocalOperations:
    """Runs those operations of a module's outer code that depend on the batch alone. This base class only runs them."""

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def notice(self, function: Callable[..., Any]) -> None:
        """Hear of an operation that an observer runs instead."""

    def knows(self, tensor: Tensor) -> bool:
        """Return whether the code can ask for a GPU tensor's values without waiting for the GPU."""
        return False


def after(unit: str) -> str:
    """Return the name of the place in the outer code that follows a unit."""
    return f"the code after unit {unit}"


def describe_place(place: str) -> str:
    """Return the words for a `Scope.place` in an error message or a warning."""
    if not place:
        return "the start of forward"
    return place if place == LOSS_FN or place.startswith(after("")) else f"unit {place}"


class Scope:
    """The state of one forward: its RNG key, and the losses, metrics and stashed values that the model hands in.

    Within `with scope:`, `current()` returns the scope, which is how `sw.add_loss` and the like find it. The planner's
    survey subclasses it, to act before each unit and to supply absent weights.
    """

    watches = False
    """Whether every unit must go through `run_unit`, even in the unsplit model."""
    is_trial = False
    """Whether the forward runs on a copy of the model, for planning."""
    all_gather: Callable[[Any], list[Any]] | None = None
    """Exchanges a value with the other replicas, if they run this forward too."""
    value: list[Any] | None = None
    """A list with the value that a step function has returned, if one has."""
    local_operations = LocalOperations()
    call_block: Callable[..., Any]
    """While a module's outer code runs, this takes each of its calls of a block."""

    def __init__(self, rng_key: RngKey, returns_output: bool = False) -> None:
        self.rng_key = rng_key
        self.returns_output = returns_output
        """Whether the caller gets the model's output, and not only a loss."""
        self.losses: list[Tensor] = []
        self.metrics: list[tuple[str, Tensor | float]] = []
        self.stashed: dict[str, Any] = {}
        self.unit = ""
        """The unit that is running, for error messages."""
        self.place = ""
        """The unit that is running or being replayed, or else `after(latest_unit)`. It is empty before the first."""
        self.observer: Observer | None = None
        self.outer = False
        """Whether the code that runs now is a module's outer code, which later stages replay."""
        self.muted = False
        """Whether the code that runs now is a replay. An earlier stage has then counted its losses and metrics."""

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        _current.reset(self._token)
        if failure:
            self.observer = None  # the observer refers to the scope, and the cycle would keep the forward's tensors

    def run_unit(self, name: str, layer: Callable[..., Any], call: Call, run: Callable[..., Any] | None = None) -> Any:
        """Call `layer`, or `run` in its place, as the unit `name`. Every front end runs every unit through here."""
        self.unit = self.place = name
        if self.observer is None or not self.observer.sees_units:
            result = (run or layer)(*call.args, **call.kwargs)
        else:
            result = self.observer.run_unit(
                name, layer, call, functools.partial(run or layer, *call.args, **call.kwargs)
            )
        self.unit = ""
        return result

    def supply(self, name: str) -> None:
        """Fill an absent tensor that the model is about to use. This base class raises `AbsentTensorUsed` instead."""
        raise AbsentTensorUsed(name)

    def keep_together(self, since: str | None, why: str) -> None:
        """Tell planning that the next unit must share a stage with the unit `since`, or if None with the latest one."""

    def note_crossing(self, tensors: Callable[[], Any]) -> None:
        """Tell planning how to find the tensors that would cross a cut before the next unit."""

    def mark(self) -> None:
        """Tell planning that the user wants a stage to begin at the next unit."""

    def stash(self, name: str, value: Any) -> None:
        """Keep a value for `pop`, under a name that is not in use."""
        if name in self.stashed:
            raise ConfigError(f"{name!r} is stashed twice with no pop between. Give each value a name of its own.")
        self.stashed[name] = value

    def pop(self, name: str) -> Any:
        """Remove and return a stashed value."""
        if name not in self.stashed:
            raise ConfigError(
                f"{f'Unit {self.unit}' if self.unit else 'The model'} pops {name!r}, but what is stashed for it is: "
                f"{listing(map(repr, self.stashed)) or 'nothing'}. Stash it in an earlier layer, and pop it once, in "
                "every batch alike."
            )
        return self.stashed.pop(name)


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("stagewise.scope", default=None)
current = _current.get
"""Return the scope of the forward that is running, or None outside a pipeline."""
_stashed_outside: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("stagewise.stashed")


def add_loss(loss: Tensor) -> None:
    """Add a term to the loss from within the model, on any stage, such as a router's load-balancing loss.

    The term counts as it would if the unsplit model had run the whole batch. Outside a pipeline the call adds nothing,
    so the same model still runs on its own.

    Args:
        loss: A tensor with no dimensions. Gradients flow back through it.

    Raises:
        ConfigError: If `loss` is not a scalar tensor.

    Example:
        def forward(self, x):
            hidden = self.linear(x)
            sw.add_loss(0.01 * hidden.square().mean())
            return hidden
    """
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ConfigError(f"add_loss takes a scalar tensor, but got {describe(loss)}. Reduce it, with .mean() say.")
    if (scope := current()) and not scope.muted:
        with private.no_modes():
            if scope.observer is None or scope.observer.add_loss(loss):
                scope.losses.append(loss.clone())


def log_metric(name: str, value: Tensor | float) -> None:
    """Report a number from within the model, on any stage. It appears in the step's result as `.metrics[name]`.

    The values are averaged over the microbatches, weighted by what the loss is a mean over, such as the valid labels,
    or else by rows. Outside a pipeline the call reports nothing.

    Args:
        name: The metric's key in `.metrics`.
        value: A number, or a tensor with one element. No gradient flows through it.

    Raises:
        ConfigError: If `value` is a tensor that does not have exactly one element.

    Example:
        def forward(self, x):
            sw.log_metric("activation", x.abs().mean())
            return self.linear(x)

        pipe.train_step(x, target=y).metrics["activation"]
    """
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ConfigError(f"log_metric({name!r}) takes one number, but got {describe(value)}. Reduce it first.")
    if (scope := current()) and not scope.muted:
        with private.no_modes():
            if scope.observer is None or scope.observer.log_metric(value):
                scope.metrics.append((name, value.detach().clone() if isinstance(value, Tensor) else float(value)))


def stash(name: str, value: Any) -> None:
    """Keep a value for a later layer to `sw.pop`, as for a skip connection.

    In a list or a graph, the value goes straight to the stage that pops it, past the stages between. Every batch must
    stash and pop in the same layers. Both calls work in the unsplit model too.

    Args:
        name: The name to pop the value by.
        value: A tensor, or any picklable value. Tensors, also within tuples, lists and dicts, are cloned, so a later
            change in place does not affect them. Gradients flow back through the clones.

    Raises:
        ConfigError: In a pipeline, if `name` is already stashed and has not been popped.

    Example:
        def down(x):
            sw.stash("skip", x)
            return x

        layers = [down, nn.Linear(8, 8), lambda x: x + sw.pop("skip")]
    """
    # A later layer's change in place would reach an uncloned tensor only within one stage, and so depend on the cuts.
    value = map_tensors(torch.clone, value)
    if scope := current():
        scope.stash(name, value)
    else:
        _stashed_outside.set(_stashed_outside.get({}) | {name: value})


def pop(name: str) -> Any:
    """Take the value that an earlier layer gave to `sw.stash`. Each stashed value can be popped once.

    Args:
        name: The name that the value was stashed under.

    Returns:
        The value as it was when it was stashed.

    Raises:
        ConfigError: If nothing is stashed under `name`.

    Example:
        def up(x):
            return x + sw.pop("skip")  # an earlier layer called sw.stash("skip", x)
    """
    if scope := current():
        return scope.pop(name)
    if name not in _stashed_outside.get({}):
        raise ConfigError(f"Nothing is stashed as {name!r}. Stash it in an earlier layer, and pop it once.")
    return _stashed_outside.get().pop(name)


def describe(value: object) -> str:
    """Return a value's type, or a tensor's shape, in words for an error message."""
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
