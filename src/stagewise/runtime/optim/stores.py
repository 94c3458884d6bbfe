"""One view of all that a worker keeps for each parameter, so that it moves and is sharded together."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor


class Stores(MutableMapping[Tensor, list[Any]]):
    """Joins several dicts whose keys are parameters, such as the optimizers' `state`.

    A parameter's value is a list with its entry in each dict, or None where it has none.
    """

    def __init__(self, stores: Sequence[dict[Tensor, Any]]) -> None:
        self._stores = stores

    def __getitem__(self, parameter: Tensor) -> list[Any]:
        if not any(parameter in store for store in self._stores):
            raise KeyError(id(parameter))
        return [store.get(parameter) for store in self._stores]

    def __setitem__(self, parameter: Tensor, entries: list[Any]) -> None:
        for store, entry in zip(self._stores, entries, strict=True):
            if entry is None:
                store.pop(parameter, None)
            else:
                store[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        for store in self._stores:
            store.pop(parameter, None)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(dict.fromkeys(parameter for store in self._stores for parameter in store))

    def __len__(self) -> int:
        return sum(1 for _ in self)
