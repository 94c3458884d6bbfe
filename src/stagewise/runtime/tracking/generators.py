"""The random number generators that a model has of its own.

The global generators are seeded for each unit, so they need no care. A layer's own generator is state, like a buffer:
a recomputation must find it as the forward did, and it must have moved on wherever the layer runs next.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from stagewise.errors import ConfigError, listing
from stagewise.model import randomness
from stagewise.model.front import Front
from stagewise.runtime.tracking.variables import by_name, variables
from stagewise.values import mutable


class Generators:
    def __init__(self, front: Front, loss_fn: Any) -> None:
        found = variables(front.root, [*front.layers().values(), loss_fn])
        self.initial = {name: own.generator for name, own in by_name(found).items() if own.generator is not None}
        """Those that the model had at the start, which all workers know."""
        modules = front.root.named_modules()
        self._attributes = {path or "the model": vars(module) for path, module in modules if mutable.may_write(module)}

    def current(self) -> dict[str, Any]:
        """Return them by name. A layer may make its generator in its first forward, when it knows the device."""
        kinds = set(map(type, itertools.chain.from_iterable(map(dict.values, self._attributes.values()))))
        if not any(issubclass(kind, randomness.GENERATORS) for kind in kinds):
            return self.initial
        found = dict(self.initial)
        for path, attributes in self._attributes.items():
            for key, value in attributes.items():
                is_new = isinstance(value, randomness.GENERATORS) and all(value is not old for old in found.values())
                if is_new and randomness.is_own_generator(value):
                    found[f"{path}.{key}"] = value
        return found

    def align(self, moves: Iterable[tuple[int, dict[str, bytes]]]) -> None:
        """Take over the states that workers have left. Each move is a replica and its states, in the stages' order."""
        replicas: dict[str, set[int]] = {}
        reported: dict[str, list[bytes]] = {}
        for replica, states in moves:
            for name, state in states.items():
                replicas.setdefault(name, set()).add(replica)
                reported.setdefault(name, []).append(state)
        if shared := [name for name, drawing in replicas.items() if len(drawing) > 1]:
            raise ConfigError(
                f"The model draws from its own generator, {listing(shared, 3)}, so all replicas would draw the same "
                "numbers, where the unsplit model draws new ones for each row. Draw from the global generator, which "
                "seed= controls, or use replicas=1."
            )
        for name, generator in self.current().items():
            # Of one that a unit has just made, later stages report the copy that the journal gave them.
            if name in reported and (name in self.initial or len(reported[name]) == 1):
                randomness.set_state(generator, reported[name][-1])
