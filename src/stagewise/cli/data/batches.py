"""Make the batches for `fit`, in an order that depends only on the seed and the epoch."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from stagewise.cli.data.chats import Fault
from stagewise.cli.data.examples import Chat, Example
from stagewise.cli.data.packing import packed
from stagewise.cli.data.reading import Data
from stagewise.cli.data.rows import IGNORED, Row, check_known, rows_of
from stagewise.cli.data.template import Template
from stagewise.errors import ConfigError

_CHARACTERS = 2**25
"""The size of the shuffle buffer for examples. It can be large, since it holds them before they are tokenized."""
_TOKENS = 2**18
"""The size of the shuffle buffer for rows, which separates the rows that come from one long example."""

T = TypeVar("T")


class Batches:
    """An iterable of shuffled batches, each with `size` rows of up to `length` tokens. The last may have fewer rows.

    The constructor checks that the tokenizer's chat template accepts every chat. `vocabulary` is the number of tokens
    that the model knows. With `pack`, a row has several documents, each with positions of its own.
    """

    def __init__(
        self,
        data: Data,
        tokenizer: Any,
        size: int,
        length: int,
        seed: int,
        vocabulary: int | None = None,
        pack: bool = False,
    ) -> None:
        self._data, self._tokenizer, self._vocabulary = data, tokenizer, vocabulary
        self._size, self._length, self._seed, self._pack = size, length, seed, pack
        self._epoch = 0
        self.done = 0.0
        """The fraction of the epoch that has been yielded, by bytes. Counting batches would tokenize all the data."""
        self._template = Template(tokenizer) if data.has_chats else None
        if self._template:
            for example in data:
                if isinstance(example, Chat):
                    with _locating_faults(example):
                        self._template.check(example)
        rows = self._rows(data.longest)
        if not rows:
            raise data.empty()
        self.longest = max(rows, key=lambda row: len(row.ids))
        """The longest row of the longest example."""

    def widest(self) -> dict[str, Any]:
        """Return the batch to plan with, in which every row is `longest`, or is filled with pieces of that."""
        documents = [self.longest]
        if self._pack:
            step = max(2, min(len(self.longest.ids), self._length // 2))
            sizes = (min(step, self._length - start) for start in range(0, self._length, step))
            documents = [Row(self.longest.ids[:size], [IGNORED, *self.longest.ids[1:size]]) for size in sizes]
        return self._padded([documents] * self._size)

    def count(self, epochs: int) -> int:
        """Return the number of batches in the first so many epochs. This tokenizes the data."""
        # Only packed rows depend on the order.
        counts = [sum(1 for _ in self._filled(epoch)) for epoch in range(epochs if self._pack else 1)]
        return sum(math.ceil(count / self._size) for count in counts) * (1 if self._pack else epochs)

    def set_epoch(self, epoch: int) -> None:
        """Select the order of the next iteration. `fit` calls this before each epoch."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.done = 0.0
        rows = self._filled(self._epoch)
        while items := list(itertools.islice(rows, self._size)):
            self.done += sum(share for documents in items for _, share in documents)
            yield self._padded([[row for row, _ in documents] for documents in items])

    def _filled(self, epoch: int) -> Iterator[list[tuple[Row, float]]]:
        """Yield the documents of each of an epoch's rows. Without packing, that is one."""
        rng = random.Random(f"{self._seed}/{epoch}")
        # The constants stand for the memory that an item takes besides its content.
        examples = _shuffled(self._data, rng, lambda example: 256 + len(example.content()), _CHARACTERS)
        rows = _shuffled(self._with_shares(examples), rng, lambda item: 64 + len(item[0].ids), _TOKENS)
        if self._pack:
            return packed(((item, len(item[0].ids)) for item in rows), self._length)
        return ([item] for item in rows)

    def _with_shares(self, examples: Iterable[Example]) -> Iterator[tuple[Row, float]]:
        """Yield the examples' rows, each with the fraction of the epoch that it stands for."""
        for example in examples:
            rows = self._rows(example)
            share = len(example.content().encode()) / self._data.size
            yield from ((row, share / len(rows)) for row in rows)

    def _rows(self, example: Example) -> list[Row]:
        with _locating_faults(example):
            rows = list(rows_of(example, self._tokenizer, self._template, self._length))
            check_known([max(row.ids) for row in rows], self._tokenizer, self._vocabulary)
            return rows

    def _padded(self, rows: list[list[Row]]) -> dict[str, Any]:
        """Return rows of documents as a batch. Padding is masked and has no label, so it needs no special token."""
        width = max(sum(len(document.ids) for document in row) for row in rows)

        def pad(values_of: Callable[[Row], Iterable[int]], padding: Iterable[int]) -> torch.Tensor:
            values = (itertools.chain(*map(values_of, row), padding) for row in rows)
            return torch.tensor([list(itertools.islice(row, width)) for row in values])

        batch = {
            "input_ids": pad(lambda row: row.ids, itertools.repeat(0)),
            "attention_mask": pad(lambda row: [1] * len(row.ids), itertools.repeat(0)),
            "labels": pad(lambda row: row.labels, itertools.repeat(IGNORED)),
            "use_cache": False,
        }
        if self._pack:  # The padding counts as one more document.
            batch["position_ids"] = pad(lambda row: range(len(row.ids)), range(width))
        return batch


@contextlib.contextmanager
def _locating_faults(example: Example) -> Iterator[None]:
    """Turn a `Fault` into a `ConfigError` that says where the example is."""
    try:
        yield
    except Fault as fault:
        raise ConfigError(f"{example.place}: {fault}") from None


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
