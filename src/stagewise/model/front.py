"""The interface of a front end: what the planner and the executor need from a model, whatever form it was given in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.model.scope import Call, Scope
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value

STASH = "stash "
"""The prefix of the name of a `Value` that was passed to `sw.stash`."""

Forward = Callable[[Callable[[], Call], dict[int, Any], Scope], tuple[dict[int, Any], Any]]
"""The forward of one stage: `forward(get_call, received, scope) -> (outgoing, output)`.

`get_call()` returns the microbatch's arguments on this rank's device. `received` is keyed by the stage that sent each
entry, and `outgoing` by the stage that will read it. `output` is the model's output only on the last stage.
"""


class Lazy:
    """A layer that is built only on the rank that gets it, so that no process has to hold the whole model.

    Use it in place of a layer in a list or in `sw.Graph.add`. The factory runs once, when the pipeline starts, with the
    random number generators seeded from the pipeline's `seed` and the layer's name. A later plan may move the built
    layer to another rank. One `Lazy` that appears twice is one layer, with shared weights.

    Args:
        factory: A function or a class that takes no arguments and returns the layer.
        ties: `(layer) -> {key: parameter}`, which names the built layer's tied weights. The parameters that lazy layers
            list under one key become one parameter, with the first layer's value. A key is a string, a number or a
            tuple of those.

    Raises:
        ConfigError: If `factory` is a module that is already built, or if it or `ties` is not callable.

    Example:
        layers = [sw.Lazy(lambda: nn.Linear(512, 512)) for _ in range(24)]
        pipe = sw.Pipeline(layers, ranks=4, loss_fn=F.mse_loss)
        head = sw.Lazy(lambda: nn.Linear(512, 50_000), ties=lambda layer: {"vocabulary": layer.weight})
    """

    def __init__(
        self, factory: Callable[[], nn.Module], *, ties: Callable[[Any], Mapping[Hashable, Tensor]] | None = None
    ) -> None:
        if isinstance(factory, nn.Module) or not callable(factory):
            raise ConfigError(
                f"Lazy takes a function that builds a layer, but got a {type(factory).__name__}. "
                "Write sw.Lazy(lambda: MyLayer(...))."
            )
        if not (ties is None or callable(ties)):
            raise ConfigError(
                f'ties is a {type(ties).__name__}. Give a function: lambda layer: {{"key": layer.weight}}.'
            )
        self.factory = factory
        self.ties = ties


def check_layer(name: str, layer: Any) -> None:
    """Raise `ConfigError` unless `layer` is a module, a function or a `Lazy`."""
    if isinstance(layer, type) or not (callable(layer) or isinstance(layer, Lazy)):
        raise ConfigError(f"Layer {name} is {layer!r}. Each layer is a module, a function or an sw.Lazy.")


class FrontEnd(ABC):
    """A front end: it presents one form of model as a sequence of units, and runs all of them or one stage's."""

    root: nn.Module
    """A module that holds the parameters and buffers under the names that they have in the unsplit model."""
    captured: Sequence[Any] = ()
    """The modules and parameters that the factories of lazy layers refer to."""
    wanted: frozenset[str] = frozenset()
    """The attributes and keys in which units store tensors that a later stage has turned out to need."""
    has_outer_code = False
    """Whether the model runs code between its units ("outer code"), so that only a batch shows the units' order."""

    @abstractmethod
    def layers(self) -> dict[str, Any]:
        """Return each unit's module or function by name, in order, as far as that is known without a batch."""

    @abstractmethod
    def entry(self) -> Callable[..., Any]:
        """Return the callable that takes the batch's arguments."""

    @abstractmethod
    def link(self, units: Sequence[Unit]) -> list[Unit]:
        """Return the units, with the values that each one reads from earlier units filled in."""

    @abstractmethod
    def run_whole(self, call: Call, scope: Scope) -> Any:
        """Run the unsplit model, and return its output."""

    @abstractmethod
    def stage(self, plan: Plan, stage: int) -> Forward:
        """Return a stage's forward. Whatever is the same for every microbatch is worked out here, once."""

    def layer(self, unit: str) -> Any:
        """Return the module or function that a unit calls."""
        return self.layers()[unit]

    def ranks(self) -> int | None:
        """Return the number of pipeline ranks that the model's own placement needs, or None if it places nothing."""
        return None

    def check_mode(self, training: bool) -> None:  # noqa: B027
        """Raise `ConfigError` if the model cannot be put into this mode."""

    def lazy(self) -> dict[str, Lazy]:
        """Return the layers that are still to be built, by name."""
        return {name: layer for name, layer in self.layers().items() if isinstance(layer, Lazy)}

    def built(self, name: str, layer: Any) -> None:
        """Replace the `Lazy` of that name with the layer that its factory returned."""
        raise NotImplementedError

    @staticmethod
    def unpack_received(plan: Plan, stage: int, received: dict[int, Any], scope: Scope) -> dict[Value, Any]:
        """Return the values that earlier stages sent with `pack_outgoing`. Stashed values go into the scope instead."""
        values = {}
        for source, items in received.items():
            for value, item in zip(plan.crossings[source, stage], items, strict=True):
                if value.name.startswith(STASH):
                    scope.stashed |= item
                else:
                    values[value] = item
        return values

    @staticmethod
    def pack_outgoing(plan: Plan, stage: int, fetch: Callable[[Value], Any], scope: Scope) -> dict[int, Any]:
        """Return the tuple of values to send to each later stage. `fetch` looks up a value that is not stashed."""

        def item(value: Value) -> Any:
            name = value.name.removeprefix(STASH)
            if name == value.name:
                return fetch(value)
            return {name: scope.stashed[name]} if name in scope.stashed else {}

        return {
            reader: tuple(map(item, values)) for (source, reader), values in plan.crossings.items() if source == stage
        }
