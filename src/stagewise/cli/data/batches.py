"""Batches for `fit`, in an order that depends on the seed and the epoch alone."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from stagewise.cli.data.examples import Chat, Example, Fault
from stagewise.cli.data.reading import Data
from stagewise.cli.data.rows import IGNORED, Row, check_known, ensure_template, rendered, rows_of

# Examples are shuffled before they are encoded, which is quick, so that pool can be large. The second mixes windows.
_CHARACTERS, _TOKENS = 2**25, 2**18

T = TypeVar("T")


class Batches:
    def __init__(
        self, data: Data, tokenizer: Any, size: int, length: int, seed: int, vocabulary: int | None = None
    ) -> None:
        self._data, self._tokenizer, self._size, self._length, self._seed = data, tokenizer, size, length, seed
        self._vocabulary, self._epoch = vocabulary, 0
        self.done = 0.0
        """The share of the epoch that has been handed out. Counting its batches would mean encoding the whole file."""
        if data.chats:
            ensure_template(tokenizer)
            for chat in (example for example in data if isinstance(example, Chat)):
                with self._blaming(chat):
                    rendered(tokenizer, chat)
        self._longest = self._rows(data.longest)
        if not self._longest:
            raise data.file.empty()

    def widest(self) -> dict[str, Any]:
        """The batch to plan with."""
        return self._padded([max(self._longest, key=lambda row: len(row.ids))] * self._size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.done, draws = 0.0, random.Random(f"{self._seed}/{self._epoch}")
        examples = _shuffled(self._data, draws, lambda example: 256 + len(example.content()), _CHARACTERS)
        rows = _shuffled(self._with_shares(examples), draws, lambda item: 64 + len(item[0].ids), _TOKENS)
        while items := list(itertools.islice(rows, self._size)):
            self.done += sum(share for _, share in items)
            yield self._padded([row for row, _ in items])

    def _with_shares(self, examples: Iterable[Example]) -> Iterator[tuple[Row, float]]:
        for example in examples:
            rows, share = self._rows(example), len(example.content().encode()) / self._data.size
            yield from ((row, share / len(rows)) for row in rows)

    def _rows(self, example: Example) -> list[Row]:
        with self._blaming(example):
            rows = list(rows_of(example, self._tokenizer, self._length))
            check_known([max(row.ids) for row in rows], self._tokenizer, self._vocabulary)
            return rows

    def _padded(self, rows: list[Row]) -> dict[str, Any]:
        """Padding is masked and has no label, so any token serves, and the tokenizer needs none for it."""
        width = max(len(row.ids) for row in rows)

        def filled(lists: Iterable[list[int]], filling: int) -> torch.Tensor:
            return torch.tensor([own + [filling] * (width - len(own)) for own in lists])

        return {
            "input_ids": filled((row.ids for row in rows), 0),
            "attention_mask": filled(([1] * len(row.ids) for row in rows), 0),
            "labels": filled((row.labels for row in rows), IGNORED),
            "use_cache": False,
        }

    @contextlib.contextmanager
    def _blaming(self, example: Example) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            raise self._data.file.broken(example.place, str(fault)) from None


def _shuffled(items: Iterable[T], draws: random.Random, size: Callable[[T], int], room: int) -> Iterator[T]:
    """Wholly, if they fit into `room`. Otherwise each is drawn from those that do."""
    pool: list[T] = []
    for item in items:
        pool.append(item)
        room -= size(item)
        while room < 0:
            chosen = draws.randrange(len(pool))
            pool[chosen], pool[-1] = pool[-1], pool[chosen]
            room += size(pool[-1])
            yield pool.pop()
    draws.shuffle(pool)
    yield from pool
