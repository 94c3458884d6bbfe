"""Find the random number generators that belong to a model, and keep them in step across workers.

The global generators need no care here, since the front end seeds them for each unit or for each forward.
A layer's own generator is state, like a buffer: an activation recomputation must find it as the forward did, and it
must have advanced on whichever worker runs the layer next.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from stagewise.errors import ConfigError, listing
from stagewise.model import randomness
from stagewise.model.front import FrontEnd
from stagewise.runtime.tracking.variables import by_name, variables
from stagewise.values import mutable


class Generators:
    """The generators that the model's modules, its layers and the loss function can reach."""

    def __init__(self, front: FrontEnd, loss_fn: Any) -> None:
        named = by_name(variables(front.root, [*front.layers().values(), loss_fn]))
        self.initial = {name: variable.generator for name, variable in named.items() if variable.generator is not None}
        """The generators that the model had at the start, by name. All workers know these."""
        modules = front.root.named_modules()
        self._attributes = {path or "the model": vars(module) for path, module in modules if mutable.may_write(module)}

    def current(self) -> dict[str, Any]:
        """Return all generators by name. A layer may make one in its first forward, once it knows the device."""
        kinds = set(map(type, itertools.chain.from_iterable(map(dict.values, self._attributes.values()))))
        if not any(issubclass(kind, randomness.GENERATORS) for kind in kinds):
            return self.initial
        generators = dict(self.initial)
        for path, attributes in self._attributes.items():
            for key, value in attributes.items():
                if (
                    isinstance(value, randomness.GENERATORS)
                    and all(value is not known for known in generators.values())
                    and randomness.is_own_generator(value)
                ):
                    generators[f"{path}.{key}"] = value
        return generators

    def align(self, moves: Iterable[tuple[int, dict[str, bytes]]]) -> None:
        """Set each generator to the state in which the last stage that drew from it has left it.

        `moves` has an entry for each worker, in the order of the stages: its `dp_rank`, and the states of the
        generators that it drew from. Raise a `ConfigError` if several replicas drew from the same generator.
        """
        replicas: dict[str, set[int]] = {}
        reported: dict[str, list[bytes]] = {}
        for dp_rank, states in moves:
            for name, state in states.items():
                replicas.setdefault(name, set()).add(dp_rank)
                reported.setdefault(name, []).append(state)
        if shared := [name for name, dp_ranks in replicas.items() if len(dp_ranks) > 1]:
            raise ConfigError(
                f"The model draws from its own generator, {listing(shared, 3)}, so all replicas would draw the same "
                "numbers, where the unsplit model draws new ones for each row. Draw from the global generator, which "
                "seed= controls, or use replicas=1."
            )
        for name, generator in self.current().items():
            # If a unit has just made the generator, later stages report the copy that they got from the journal.
            if name in reported and (name in self.initial or len(reported[name]) == 1):
                randomness.set_state(generator, reported[name][-1])
