"""Find a run's place in its data, and notice on the way if it is other data.

It is other data if it has another length or another first batch. Later batches may differ for a harmless reason, such
as another number of workers that augment them. So may the first, if the order cannot be repeated, and such data shows
itself by giving another each time. Both still resume a run, with a warning.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Generator
from typing import Any

from stagewise.errors import ConfigError
from stagewise.fit.callers import Callers
from stagewise.fit.data import Data, Item
from stagewise.fit.position import Position, Setup

_REPEATS = 5
"""How often data must give the same first batch to count as repeatable, since a short list may do so by chance."""

Refusal = Callable[[str], ConfigError]


class Cursor:
    def __init__(self, data: Data, callers: Callers, at: Position, setup: Setup, fingerprints: bool) -> None:
        self.data, self.at, self.setup = data, at, setup
        self._callers, self._fingerprints = callers, fingerprints
        self.items = self._open()
        """The rest of the current epoch."""

    def seek(self, finished: bool, refusal: Refusal | None) -> None:
        """Skip the batches that are done. For other data, raise what `refusal` makes of the difference, or warn."""
        at, setup = self.at, self.setup
        before, setup.length = setup.length, self.data.length
        if at.step == 0:
            setup.first = None
            return
        if refusal and None not in (before, setup.length) and before != setup.length:
            raise refusal(f"on other data: that had {before} batches, and this has {setup.length}")
        first, once = setup.first, self.data.once
        if at.batch and not finished:
            if self._skip() == at.fingerprint or self._callers.signal:
                return
            if refusal and first and not once:
                self.close()
                self._refuse_other(first, refusal)
                self.items = self._open()
                self._skip()
            self._warn(at.batch, at.epoch)
        elif first and (finished or not once):
            if self._fetch_again(first) == first["fingerprint"] or self._callers.signal:
                return
            if refusal and not once:
                self._refuse_other(first, refusal)
            self._warn(1, first["epoch"])

    def next_epoch(self) -> None:
        at = self.at
        at.epoch, at.batch, at.generators = at.epoch + 1, 0, self.data.generators()
        self.items = self._open()

    def close(self) -> None:
        self.items.close()

    def _skip(self) -> str:
        """Skip the epoch's batches that are done, and return the last one's fingerprint."""
        at, last, count = self.at, "", 0
        for item in itertools.islice(self.items, at.batch):
            count, last = count + 1, item.fingerprint
        if count < at.batch and not self._callers.signal:
            raise ConfigError(
                f"The checkpoint was saved after batch {at.batch} of epoch {at.epoch}, but data has only {count}. "
                "Give the same data, or another folder for checkpoints."
            )
        return last

    def _refuse_other(self, first: dict[str, Any], refusal: Refusal) -> None:
        found = self._fetch_again(first)
        if found == first["fingerprint"]:
            return
        if all(self._fetch_again(first) == found for _ in range(_REPEATS)) and not self._callers.signal:
            raise refusal("on other data: its first batch is not what it was")

    def _warn(self, batch: int, epoch: int) -> None:
        self.setup.first = None  # the run goes on with this data
        if self._callers.rank == 0:
            warnings.warn(
                f"Batch {batch} of epoch {epoch} is not what it was before the checkpoint, so this run will differ "
                "from an uninterrupted one. Give data whose order can be repeated.",
                stacklevel=1,
            )

    def _open(self) -> Generator[Item]:
        at = self.at
        self.data.rewind(at.generators)
        with contextlib.closing(self.data.epoch(at.key, at.epoch, self._fingerprints)) as items:
            for index, item in enumerate(items):
                if index == 0 and self.setup.first is None:
                    self.setup.first = {"fingerprint": item.fingerprint, "epoch": at.epoch, "generators": at.generators}
                yield item

    def _fetch_again(self, first: dict[str, Any]) -> str:
        """Return the fingerprint that the first batch has now."""
        self.data.rewind(first["generators"])
        with contextlib.closing(self.data.epoch(self.at.key, first["epoch"], fingerprints=True)) as items:
            item = next(items, None)
        self.data.rewind(self.at.generators)
        return item.fingerprint if item else ""
