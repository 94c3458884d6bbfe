"""Go through the user's data in such a way that any epoch can be gone through again.

A shuffled `DataLoader` and random augmentation draw from the global generators. Those are seeded for each fetch from
the pipeline's seed and the place in the data, and put back afterwards. So the batches are the same after a resumption,
whatever else has drawn meanwhile, and the same in every process of a job that has the same share of the data.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from stagewise.batch.arguments import Batch, is_empty, summary
from stagewise.batch.readings import likeliest
from stagewise.batch.rows import Rows
from stagewise.batch.tree import rows_of
from stagewise.errors import ConfigError
from stagewise.fit.callers import Callers
from stagewise.model import randomness
from stagewise.model.randomness import RngKey

_CPU = torch.device("cpu")
_END = object()


class Item(NamedTuple):
    given: Any
    batch: Batch
    rows: int
    """Of all shares together, as is the fingerprint."""
    fingerprint: str

    def passed_to(self, call: Callable[..., Any]) -> Any:
        target = {} if self.batch.target is None else {"target": self.batch.target}
        return call(*self.batch.args, **self.batch.kwargs, **target)


class Data:
    """`source` is None in a process whose data does not count. `reading` reads a batch as `example=` is read."""

    def __init__(self, name: str, source: Any, callers: Callers, reading: Callable[[Any], Batch]) -> None:
        self._name, self._source, self._callers = name, source, callers
        self._reading, self._readings = reading, dict[Any, Batch]()
        self._share, self.once = callers.shares[callers.rank], isinstance(source, Iterator)

    def check(self) -> None:
        source = self._source
        if isinstance(source, Tensor | Mapping | str) or not (
            isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise ConfigError(
                f"{self._name} is a {type(source).__name__}. Give batches, in a DataLoader, a list or another iterable."
            )

    def join(self) -> None:
        """Learn which processes have data, and how much."""
        shares = self._callers.shares
        found = self._callers.share(
            self._name, lambda: None if self._source is None else (self._length(), len(self._generators()), self.once)
        )
        known = {rank: facts for rank, facts in enumerate(found) if facts}
        self._holders = [[rank for rank in known if shares[rank] == share] for share in range(max(shares) + 1)]
        lengths, counts, _ = zip(*(known[ranks[0]] for ranks in self._holders), strict=True)
        self.length: int | None = None if None in lengths else max(lengths)
        self.once = any(once for _, _, once in known.values())
        self._earlier_generators = sum(counts[: self._share])

    def generators(self) -> list[Tensor]:
        """The states of the generators that the loader and its samplers were given, share after share."""
        found = self._callers.share(self._name, lambda: [generator.get_state() for generator in self._generators()])
        return [state for ranks in self._holders for state in found[ranks[0]]]

    def rewind(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators(), states[self._earlier_generators :], strict=False):
            generator.set_state(state)

    def epoch(self, key: Sequence[int], number: int, fingerprints: bool = False) -> Generator[Item]:
        """The same number of items in every process: a share that has run out goes on with empty ones.

        It ends early once the processes know of a signal.
        """
        rng_key = RngKey((*key, self._name, number, *[self._share] * bool(self._share)), _CPU)
        batches, own = self._batches(number), list[Any]()

        def fetch(index: int) -> tuple[int, str] | None:
            with randomness.preserved([_CPU]):
                rng_key.reseed(index)
                given = self._callers.loaders.fetch(batches, _END)
            own[:] = (None, Batch((), {})) if given is _END else (given, self._read(given))
            return None if given is _END else (_rows(own[1]), _fingerprint(own[1]) if fingerprints else "")

        try:
            for index in itertools.count():
                found = self._callers.share(f"fetching from {self._name}", functools.partial(fetch, index))
                if self._callers.signal or not (shares := self._going(found, index)):
                    return
                yield Item(own[0], own[1], sum(rows for rows, _ in shares), " | ".join(mark for _, mark in shares))
        finally:
            self._callers.loaders.close(batches)

    def _going(self, found: list[Any], index: int) -> list[Any]:
        """What was found for each share that has not run out."""
        for ranks in self._holders:
            ended, going = ([rank for rank in ranks if bool(found[rank]) == more] for more in (False, True))
            if ended and going:
                raise ConfigError(
                    f"{self._name} ends after {index} batches on rank {ended[0]}, but goes on on rank {going[0]}. "
                    "Give both the same."
                )
        return [found[ranks[0]] for ranks in self._holders if found[ranks[0]]]

    def _length(self) -> int | None:
        with contextlib.suppress(TypeError):  # a DataLoader has a length only if its data set does
            return len(self._source) if isinstance(self._source, Sized) else None
        return None

    def _batches(self, epoch: int) -> Generator[Any]:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if self._source is not None:
            for batch in _with_fresh_workers(self._source):  # noqa: UP028 (that would close the user's generator)
                yield batch

    def _parts(self) -> list[Any]:
        source = self._source
        if not isinstance(source, DataLoader):
            return [source]
        batcher = source.sampler if source.batch_sampler is None else source.batch_sampler
        parts = source, source.dataset, source.sampler, batcher, getattr(batcher, "sampler", None)
        return list({id(part): part for part in parts}.values())

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _read(self, given: Any) -> Batch:
        """The ranks know the model's signature, and are asked once where each key or position goes."""
        if not isinstance(given, Mapping | tuple | list) or not given:
            return Batch((given,), {})
        keys = tuple(given) if isinstance(given, Mapping) else tuple(range(len(given)))
        if keys not in self._readings:
            self._readings[keys] = self._reading({key: key for key in keys} if isinstance(given, Mapping) else keys)

        def value(key: Any) -> Any:
            return given if isinstance(key, tuple | dict) else given[key]

        args, kwargs, target, _ = self._readings[keys]
        named = {name: value(key) for name, key in kwargs.items()}
        return Batch(tuple(map(value, args)), named, None if target is None else value(target))


def _rows(batch: Batch) -> int:
    """Count the rows for the reports. The model is with the workers, so this goes by the shapes alone."""
    if is_empty(batch):
        return 0
    try:
        return Rows(batch, likeliest(batch, None), None).count
    except ConfigError:  # the model may explain the shapes, and if it does not, the step refuses the batch
        return rows_of((batch.target, batch.args, batch.kwargs)) or 1


def _fingerprint(batch: Batch) -> str:
    return "; ".join(summary(batch).values())


def _with_fresh_workers(source: Any) -> Any:
    """Workers that persist would carry their generators' state from one epoch into the next."""
    if type(source) is not DataLoader or not source.num_workers:
        return source
    loader = copy.copy(source)
    vars(loader).update(persistent_workers=False)
    return loader
