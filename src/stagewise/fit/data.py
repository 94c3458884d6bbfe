"""Iterate over the user's data in such a way that any epoch can be repeated.

A shuffled `DataLoader` and random augmentation draw from the global generators. Those are seeded for each fetch from
the pipeline's seed and the place in the data, and restored afterwards. So the batches are the same after a resumption,
whatever else has drawn meanwhile, and the same in every process of a job that has the same share of the data.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from stagewise.batch.arguments import Batch, is_empty, summary
from stagewise.batch.readings import likeliest
from stagewise.batch.rows import Rows
from stagewise.batch.tree import rows_of
from stagewise.errors import ConfigError
from stagewise.fit.callers import Callers
from stagewise.model import randomness

_CPU = torch.device("cpu")
_END = object()


class Item(NamedTuple):
    """One step's batch."""

    raw: Any
    """The batch as this process's data gave it, or None if that data has run out."""
    batch: Batch
    rows: int
    """The number of rows in all shares together."""
    fingerprint: str
    """A summary of all shares' contents, by which a resumed run recognises the batch."""

    def passed_to(self, call: Callable[..., Any]) -> Any:
        """Call a method of the pipeline, such as `train_step`, with the batch."""
        target = {} if self.batch.target is None else {"target": self.batch.target}
        return call(*self.batch.args, **self.batch.kwargs, **target)


class Data:
    """The training or evaluation data of all calling processes. `name` is that of `fit`'s argument.

    `source` is this process's data, or None if its data does not count. `interpret` turns a value into the model's
    arguments and the target, as is done for `example=`. All processes must call `exchange_facts` before using the data.
    """

    def __init__(self, name: str, source: Any, callers: Callers, interpret: Callable[[Any], Batch]) -> None:
        self._name, self._source, self._callers, self._interpret = name, source, callers, interpret
        self._templates: dict[Any, Batch] = {}
        self._share = callers.shares[callers.rank]
        self.is_iterator = isinstance(source, Iterator)
        """Whether the data can be gone through only once."""

    def check(self) -> None:
        """Refuse a source that is not an iterable of batches."""
        source = self._source
        if isinstance(source, torch.Tensor | Mapping | str) or not (
            isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise ConfigError(
                f"{self._name} is a {type(source).__name__}. Give batches, in a DataLoader, a list or another iterable."
            )

    def exchange_facts(self) -> None:
        """Learn which processes have data, and how much."""
        shares = self._callers.shares
        gathered = self._callers.all_gather(
            self._name,
            lambda: None if self._source is None else (self._length(), len(self._generators()), self.is_iterator),
        )
        facts = {rank: entry for rank, entry in enumerate(gathered) if entry}
        self._ranks_by_share = [[rank for rank in facts if shares[rank] == share] for share in range(max(shares) + 1)]
        lengths, generator_counts, _ = zip(*(facts[ranks[0]] for ranks in self._ranks_by_share), strict=True)
        self.length: int | None = None if None in lengths else max(lengths)
        self.is_iterator = any(is_iterator for _, _, is_iterator in facts.values())
        self._generator_offset = sum(generator_counts[: self._share])

    def generator_states(self) -> list[torch.Tensor]:
        """Return the states of the generators that the loader and its samplers were given, share after share."""
        states = self._callers.all_gather(self._name, lambda: list(map(torch.Generator.get_state, self._generators())))
        return [state for ranks in self._ranks_by_share for state in states[ranks[0]]]

    def set_generator_states(self, states: list[torch.Tensor]) -> None:
        """Restore this process's generators from a result of `generator_states`."""
        for generator, state in zip(self._generators(), states[self._generator_offset :], strict=False):
            generator.set_state(state)

    def epoch(self, key: Sequence[int], number: int, fingerprints: bool = False) -> Generator[Item]:
        """Yield the batches of the epoch with that `number`, seeded from `key`.

        Every process gets equally many, because a share that has run out goes on with empty batches. The epoch ends
        early once the processes know of a signal.
        """
        share_key = (self._share,) if self._share else ()  # the first share is seeded as undivided data is
        rng_key = randomness.RngKey((*key, self._name, number, *share_key), _CPU)
        batches, fetched = self._batches(number), list[Any]()

        def fetch(index: int) -> tuple[int, str] | None:
            """Put the next batch into `fetched`, and return only its rows and fingerprint, which all processes get."""
            with randomness.preserved([_CPU]):
                rng_key.reseed(index)
                raw = self._callers.loaders.fetch(batches, _END)
            if raw is _END:
                fetched[:] = None, Batch((), {})
                return None
            batch = self._as_batch(raw)
            fetched[:] = raw, batch
            return _count_rows(batch), "; ".join(summary(batch).values()) if fingerprints else ""

        try:
            for index in itertools.count():
                by_rank = self._callers.all_gather(f"fetching from {self._name}", functools.partial(fetch, index))
                if self._callers.agreed_signal or not (by_share := self._remaining_shares(by_rank, index)):
                    return
                rows, share_fingerprints = zip(*by_share, strict=True)
                yield Item(fetched[0], fetched[1], sum(rows), " | ".join(share_fingerprints))
        finally:
            self._callers.loaders.close(batches)

    def _remaining_shares(self, by_rank: list[Any], index: int) -> list[Any]:
        """Return one entry of `by_rank` for each share that has not run out. A share's processes must agree on that."""
        for ranks in self._ranks_by_share:
            ended, going = [rank for rank in ranks if not by_rank[rank]], [rank for rank in ranks if by_rank[rank]]
            if ended and going:
                raise ConfigError(
                    f"{self._name} ends after {index} batches on rank {ended[0]}, but goes on on rank {going[0]}. "
                    "Give both the same."
                )
        return [by_rank[ranks[0]] for ranks in self._ranks_by_share if by_rank[ranks[0]]]

    def _length(self) -> int | None:
        with contextlib.suppress(TypeError):  # there is no `__len__`, or a DataLoader's data set has none
            return len(self._source)
        return None

    def _batches(self, epoch: int) -> Generator[Any]:
        for component in self._components():
            if hasattr(component, "set_epoch"):
                component.set_epoch(epoch)
        if self._source is not None:
            for batch in _with_fresh_workers(self._source):  # noqa: UP028 (`yield from` would close the user's generator)
                yield batch

    def _components(self) -> list[Any]:
        """Return the source and, if it is a `DataLoader`, its data set and samplers, each once."""
        source = self._source
        if not isinstance(source, DataLoader):
            return [source]
        batch_sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
        components = source, source.dataset, source.sampler, batch_sampler, getattr(batch_sampler, "sampler", None)
        return list({id(component): component for component in components}.values())

    def _generators(self) -> list[torch.Generator]:
        candidates = (getattr(component, "generator", None) for component in self._components())
        return [candidate for candidate in candidates if isinstance(candidate, torch.Generator)]

    def _as_batch(self, raw: Any) -> Batch:
        """Turn what the data gave into the model's arguments and the target.

        Only the workers know the model's signature. They are asked once for each set of keys or positions, with each
        value replaced by its key. Their answer is a template that says where each value goes.
        """
        if not isinstance(raw, Mapping | tuple | list) or not raw:
            return Batch((raw,), {})
        keys = tuple(raw) if isinstance(raw, Mapping) else tuple(range(len(raw)))
        if keys not in self._templates:
            self._templates[keys] = self._interpret({key: key for key in keys} if isinstance(raw, Mapping) else keys)

        def value(key: Any) -> Any:
            return raw if isinstance(key, tuple | dict) else raw[key]  # the whole container may be one argument

        args, kwargs, target, _ = self._templates[keys]
        keywords = {name: value(key) for name, key in kwargs.items()}
        return Batch(tuple(map(value, args)), keywords, None if target is None else value(target))


def _count_rows(batch: Batch) -> int:
    """Count the rows for the reports. The model is with the workers, so this goes by the shapes alone."""
    if is_empty(batch):
        return 0
    try:
        return Rows(batch, likeliest(batch, None), None).count
    except ConfigError:  # the model may explain the shapes, and if it does not, the step refuses the batch
        return rows_of((batch.target, batch.args, batch.kwargs)) or 1


def _with_fresh_workers(source: Any) -> Any:
    """Turn off a loader's `persistent_workers`, which would carry their generators' state into the next epoch."""
    if type(source) is not DataLoader or not source.num_workers:
        return source
    loader = copy.copy(source)
    vars(loader).update(persistent_workers=False)
    return loader
