"""Find a resumed run's place in its data, and notice on the way if the data is not the run's.

Data counts as different if it has another length or another first batch. Later batches may differ for a harmless
reason, such as another number of workers that augment them. The first may too, if the data's order cannot be repeated,
which shows in a new first batch at each try. In both of those cases the run resumes, with a warning.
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
"""Data must give the same first batch this often to count as repeatable, since a short list may do so by chance."""

Refusal = Callable[[str], ConfigError]
"""Makes the error that refuses to resume, from a description of how the data differs."""


class Cursor:
    """A run's place in the training data. `fingerprints` says whether to compute them, which only checkpoints need."""

    def __init__(self, data: Data, callers: Callers, position: Position, setup: Setup, fingerprints: bool) -> None:
        self.data, self.position, self.setup = data, position, setup
        self._callers, self._fingerprints = callers, fingerprints
        self.items = self._open_epoch()
        """The remaining batches of the current epoch."""

    def seek(self, finished: bool, refusal: Refusal | None) -> None:
        """Skip the batches that are done. If the data differs, raise the `refusal`, or warn if there is none.

        A `finished` run will fetch nothing more, so only its first batch is compared.
        """
        position, setup = self.position, self.setup
        old_length, setup.length = setup.length, self.data.length
        if position.step == 0:
            setup.first = None
            return
        if refusal and None not in (old_length, setup.length) and old_length != setup.length:
            raise refusal(f"on other data: that had {old_length} batches, and this has {setup.length}")
        first, repeatable = setup.first, not self.data.is_iterator
        if position.batch and not finished:
            if self._skip_done() == position.fingerprint or self._callers.agreed_signal:
                return
            if refusal and first and repeatable:
                self.close()
                self._refuse_if_different(first, refusal)
                self.items = self._open_epoch()
                self._skip_done()
            self._warn_of_difference(position.batch, position.epoch)
        elif first and (finished or repeatable):
            if self._refetch(first) == first["fingerprint"] or self._callers.agreed_signal:
                return
            if refusal and repeatable:
                self._refuse_if_different(first, refusal)
            self._warn_of_difference(1, first["epoch"])

    def next_epoch(self) -> None:
        self.position.generators = self.data.generator_states()
        self.position.epoch, self.position.batch = self.position.epoch + 1, 0
        self.items = self._open_epoch()

    def close(self) -> None:
        """End the current pass over the data, and with it a loader's workers."""
        self.items.close()

    def _skip_done(self) -> str:
        """Skip the epoch's batches that are done, and return the last one's fingerprint."""
        position = self.position
        count, fingerprint = 0, ""
        for item in itertools.islice(self.items, position.batch):
            count, fingerprint = count + 1, item.fingerprint
        if count < position.batch and not self._callers.agreed_signal:
            raise ConfigError(
                f"The checkpoint was saved after batch {position.batch} of epoch {position.epoch}, but data has only "
                f"{count}. Give the same data, or another folder for checkpoints."
            )
        return fingerprint

    def _refuse_if_different(self, first: dict[str, Any], refusal: Refusal) -> None:
        """Raise if the data gives the same first batch each time, and that batch is not the run's."""
        fingerprint = self._refetch(first)
        if fingerprint == first["fingerprint"]:
            return
        if all(self._refetch(first) == fingerprint for _ in range(_REPEATS)) and not self._callers.agreed_signal:
            raise refusal("on other data: its first batch is not what it was")

    def _warn_of_difference(self, batch: int, epoch: int) -> None:
        self.setup.first = None  # the run goes on with this data, so a new first batch will be recorded
        if self._callers.rank == 0:
            warnings.warn(
                f"Batch {batch} of epoch {epoch} is not what it was before the checkpoint, so this run will differ "
                "from an uninterrupted one. Give data whose order can be repeated.",
                stacklevel=1,
            )

    def _open_epoch(self) -> Generator[Item]:
        """Yield the current epoch's batches from its start, and record the first batch if the setup has none."""
        position = self.position
        self.data.set_generator_states(position.generators)
        with contextlib.closing(self.data.epoch(position.key, position.epoch, self._fingerprints)) as items:
            for index, item in enumerate(items):
                if index == 0 and self.setup.first is None:
                    self.setup.first = {
                        "fingerprint": item.fingerprint,
                        "epoch": position.epoch,
                        "generators": position.generators,
                    }
                yield item

    def _refetch(self, first: dict[str, Any]) -> str:
        """Fetch the run's first batch again, and return the fingerprint that it has now."""
        self.data.set_generator_states(first["generators"])
        with contextlib.closing(self.data.epoch(self.position.key, first["epoch"], fingerprints=True)) as items:
            item = next(items, None)
        self.data.set_generator_states(self.position.generators)
        return item.fingerprint if item else ""
