"""Make the batches for `fit`, in an order that depends only on the seed and the epoch."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from stagewise.cli.data.examples import Chat, Example, Fault
from stagewise.cli.data.reading import Data
from stagewise.cli.data.rows import IGNORED, Row, check_known, ensure_template, rendered, rows_of

_CHARACTERS = 2**25
"""The size of the shuffle buffer for examples. It can be large, since it holds them before they are tokenized."""
_TOKENS = 2**18
"""The size of the shuffle buffer for rows, which separates the rows that come from one long example."""

T = TypeVar("T")


class Batches:
    """An iterable of shuffled batches, each with `size` rows of up to `length` tokens. The last may have fewer rows.

    The constructor checks that the tokenizer's chat template accepts every chat. `vocabulary` is the number of tokens
    that the model knows.
    """

    def __init__(
        self, data: Data, tokenizer: Any, size: int, length: int, seed: int, vocabulary: int | None = None
    ) -> None:
        self._data = data
        self._tokenizer = tokenizer
        self._size = size
        self._length = length
        self._seed = seed
        self._vocabulary = vocabulary
        self._epoch = 0
        self.done = 0.0
        """The fraction of the epoch that has been yielded, by bytes. Counting batches would tokenize the whole file."""
        if data.has_chats:
            ensure_template(tokenizer)
            for example in data:
                if isinstance(example, Chat):
                    with self._locating_faults(example):
                        rendered(tokenizer, example)
        self._longest = self._rows(data.longest)
        if not self._longest:
            raise data.file.empty()

    def widest(self) -> dict[str, Any]:
        """Return the batch to plan with, in which every row is the longest row of the longest example."""
        return self._padded([max(self._longest, key=lambda row: len(row.ids))] * self._size)

    def set_epoch(self, epoch: int) -> None:
        """Select the order of the next iteration. `fit` calls this before each epoch."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.done = 0.0
        rng = random.Random(f"{self._seed}/{self._epoch}")
        # The constants stand for the memory that an item takes besides its content.
        examples = _shuffled(self._data, rng, lambda example: 256 + len(example.content()), _CHARACTERS)
        rows = _shuffled(self._with_shares(examples), rng, lambda item: 64 + len(item[0].ids), _TOKENS)
        while items := list(itertools.islice(rows, self._size)):
            self.done += sum(share for _, share in items)
            yield self._padded([row for row, _ in items])

    def _with_shares(self, examples: Iterable[Example]) -> Iterator[tuple[Row, float]]:
        """Yield the examples' rows, each with the fraction of the epoch that it stands for."""
        for example in examples:
            rows = self._rows(example)
            share = len(example.content().encode()) / self._data.size
            yield from ((row, share / len(rows)) for row in rows)

    def _rows(self, example: Example) -> list[Row]:
        with self._locating_faults(example):
            rows = list(rows_of(example, self._tokenizer, self._length))
            check_known([max(row.ids) for row in rows], self._tokenizer, self._vocabulary)
            return rows

    def _padded(self, rows: list[Row]) -> dict[str, Any]:
        """Return the rows as the model's keywords. Padding is masked and has no label, so it needs no special token."""
        width = max(len(row.ids) for row in rows)

        def pad(sequences: Iterable[list[int]], padding: int) -> torch.Tensor:
            return torch.tensor([sequence + [padding] * (width - len(sequence)) for sequence in sequences])

        return {
            "input_ids": pad((row.ids for row in rows), 0),
            "attention_mask": pad(([1] * len(row.ids) for row in rows), 0),
            "labels": pad((row.labels for row in rows), IGNORED),
            "use_cache": False,
        }

    @contextlib.contextmanager
    def _locating_faults(self, example: Example) -> Iterator[None]:
        """Turn a `Fault` into a `ConfigError` that says where in the file the example is."""
        try:
            yield
        except Fault as fault:
            raise self._data.file.broken(example.place, str(fault)) from None


def _shuffled(items: Iterable[T], rng: random.Random, size: Callable[[T], int], room: int) -> Iterator[T]:
    """Shuffle `items` through a buffer whose items' sizes add up to at most `room`.

    If all items fit, this is a full shuffle. Otherwise each item is drawn at random from those in the buffer.
    """
    pool: list[T] = []
    for item in items:
        pool.append(item)
        room -= size(item)
        while room < 0:
            chosen = rng.randrange(len(pool))
            pool[chosen], pool[-1] = pool[-1], pool[chosen]
            room += size(pool[-1])
            yield pool.pop()
    rng.shuffle(pool)
    yield from pool
