"""The loop. What it does next depends on its `Position` alone, so it can be taken up at any checkpoint."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.fit.callers import Callers
from stagewise.fit.data import Data, Item
from stagewise.fit.progress import Bar
from stagewise.fit.reports import EvalReport, StepReport
from stagewise.fit.settings import Settings


@dataclass
class Position:
    """Stored in checkpoints, so its fields are part of their format."""

    key: list[int]
    """The root of the data's randomness."""
    generators: list[Tensor]
    """The states of the data's own generators when the epoch began."""
    step: int = 0
    epoch: int = 0
    batch: int = 0
    """How many of the epoch's batches are done."""
    fingerprint: str = ""
    """Of the last of those."""
    loss: float = math.nan
    evaluation: dict[str, Any] | None = None
    skipped: int = 0


@dataclass
class Loop:
    pipe: Any
    settings: Settings
    callers: Callers
    data: Data
    eval_data: Data | None
    bar: Bar
    at: Position
    save: Callable[[Position, bool], None]
    """Takes whether it may go on in the background."""
    stopped: bool = False

    def run(self) -> None:
        self._saved = self._mark()
        self._between_steps()
        while not self._ended():
            self._epoch()
            self._between_steps()
        if self._mark() != self._saved:
            self.save(self.at, False)
        self.pipe.wait_for_save()

    def _epoch(self) -> None:
        at, count = self.at, 0
        self.data.rewind(at.generators)
        with contextlib.closing(self.data.epoch(at.key, at.epoch, bool(self.settings.checkpoints))) as items:
            began = time.perf_counter()
            for count, item in enumerate(items, start=1):
                if count > at.batch:
                    self._step(item, began)
                    self._between_steps()
                    if self._ended():
                        return
                elif count == at.batch and self.callers.rank == 0 and item.fingerprint != at.fingerprint:
                    warnings.warn(
                        f"Batch {count} of epoch {at.epoch} is not what it was before the checkpoint, so this run "
                        "will differ from an uninterrupted one. Give data whose order can be repeated.",
                        stacklevel=1,
                    )
                began = time.perf_counter()
        if not self.callers.signal:
            self._next_epoch(count)

    def _next_epoch(self, count: int) -> None:
        at = self.at
        if count < at.batch:
            raise ConfigError(
                f"The checkpoint was saved after batch {at.batch} of epoch {at.epoch}, but data has only {count}. "
                "Give the same data, or another folder for checkpoints."
            )
        if count == 0:
            if self._mark() != self._saved:
                self.save(at, False)
            raise ConfigError(
                f"data has no batches for epoch {at.epoch}, after {at.step} steps. "
                "Give data that is not empty and can be gone through again, such as a list or a DataLoader."
            )
        at.epoch, at.batch, at.generators = at.epoch + 1, 0, self.data.generators()

    def _step(self, item: Item, began: float) -> None:
        at, result = self.at, item.passed_to(self.pipe.train_step)
        at.step, at.batch, at.loss = at.step + 1, at.batch + 1, result.loss
        at.fingerprint, at.skipped = item.fingerprint, at.skipped + result.skipped
        report = StepReport(at.step, at.epoch, result, item.given, item.rows, time.perf_counter() - began)
        self.bar.stepped(report, at.skipped)
        self._call("on_step", self.settings.on_step, report)

    def _between_steps(self) -> None:
        at, every, save_every = self.at, self.settings.eval_every, self.settings.save_every
        due = self._finished() or (at.step % every if every else at.batch) == 0
        if self.eval_data and due and at.step > self._mark()[1] and not self.callers.signal:
            self._evaluate(self.eval_data)
        if save_every and at.step % save_every == 0 and at.step > self._saved[0] and not self._ended():
            self.save(at, True)
            self._saved = self._mark()

    def _evaluate(self, data: Data) -> None:
        sums, weights = defaultdict[str | None, float](float), defaultdict[str | None, float](float)
        states = data.generators()  # the training data may have the same
        with contextlib.closing(data.epoch(self.at.key, 0)) as items:
            for item in items:
                result = item.passed_to(self.pipe.eval_step)
                for name, value in {None: result.loss, **result.metrics}.items():
                    sums[name] += value * result.weight
                    weights[name] += result.weight
        data.rewind(states)
        if self.callers.signal:
            return
        if not weights:
            raise ConfigError("eval_data has no batches. Give some, or leave it out.")
        means = {name: sums[name] / (weight or 1) for name, weight in weights.items()}
        report = EvalReport(self.at.step, means[None], {name: mean for name, mean in means.items() if name is not None})
        self.at.evaluation = dataclasses.asdict(report)
        self.bar.evaluated(report)
        self._call("on_eval", self.settings.on_eval, report)

    def _call(self, name: str, callback: Callable[[Any], object] | None, report: object) -> None:
        self.stopped |= any(self.callers.share(name, lambda: callback is not None and callback(report) is True))

    def _mark(self) -> tuple[int, int]:
        """The steps of the latest work that a checkpoint should hold: training, and evaluation."""
        return self.at.step, self.at.evaluation["step"] if self.at.evaluation else 0

    def _finished(self) -> bool:
        steps, epochs = self.settings.steps or math.inf, self.settings.last_epoch or math.inf
        return self.stopped or self.at.step >= steps or self.at.epoch >= epochs

    def _ended(self) -> bool:
        return self._finished() or bool(self.callers.signal)
