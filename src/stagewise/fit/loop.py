"""The loop. What it does next depends on its `Position` alone, so it can be taken up at any checkpoint."""

import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stagewise.errors import ConfigError
from stagewise.fit.callers import Callers
from stagewise.fit.cursor import Cursor
from stagewise.fit.data import Data, Item
from stagewise.fit.position import Position
from stagewise.fit.progress import Bar
from stagewise.fit.settings import Settings
from stagewise.results import EvalReport, StepReport


@dataclass
class Loop:
    pipe: Any
    settings: Settings
    callers: Callers
    cursor: Cursor
    eval_data: Data | None
    bar: Bar
    save: Callable[[bool], None]
    """Takes whether it may go on in the background."""
    check_weights: Callable[[], None]
    """Raises if training has made them NaN or infinite."""
    stopped: bool = False

    @property
    def at(self) -> Position:
        return self.cursor.at

    def run(self) -> None:
        self._saved = self._mark()
        self._between_steps()
        while not self._ended():
            self._epoch()
            self._between_steps()
        if self._mark() != self._saved:
            self.save(False)
        self.pipe.wait_for_save()

    def _epoch(self) -> None:
        began = time.perf_counter()
        for item in self.cursor.items:
            self._step(item, began)
            self._between_steps()
            if self._ended():
                return
            began = time.perf_counter()
        if not self.callers.signal:
            self._next_epoch()

    def _next_epoch(self) -> None:
        at = self.at
        if at.batch == 0:
            if self._mark() != self._saved:
                self.save(False)
            raise ConfigError(
                f"data has no batches for epoch {at.epoch}, after {at.step} steps. "
                "Give data that is not empty and can be gone through again, such as a list or a DataLoader."
            )
        self.cursor.next_epoch()

    def _step(self, item: Item, began: float) -> None:
        at, result = self.at, item.passed_to(self.pipe.train_step)
        at.step, at.batch, at.loss = at.step + 1, at.batch + 1, result.loss
        at.fingerprint, at.skipped = item.fingerprint, at.skipped + result.skipped
        report = StepReport(at.step, at.epoch, result, item.given, item.rows, time.perf_counter() - began)
        self.bar.stepped(report, at.skipped)
        self._call("on_step", self.settings.on_step, report)
        if not math.isfinite(result.loss + (result.grad_norm or 0)):  # the weights may still be sound, as after a skip
            self.check_weights()

    def _between_steps(self) -> None:
        at, every, save_every = self.at, self.settings.eval_every, self.settings.save_every
        due = self._finished() or (at.step % every if every else at.batch) == 0
        if self.eval_data and due and at.step > self._mark()[1] and not self.callers.signal:
            self._evaluate(self.eval_data)
        if save_every and at.step % save_every == 0 and at.step > self._saved[0] and not self._ended():
            self.save(True)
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
        def stops() -> bool:
            return callback is not None and self.callers.loaders.call(lambda: callback(report)) is True

        self.stopped |= any(self.callers.share(name, stops))

    def _mark(self) -> tuple[int, int]:
        """The steps of the latest work that a checkpoint should hold: training, and evaluation."""
        return self.at.step, self.at.evaluation["step"] if self.at.evaluation else 0

    def _finished(self) -> bool:
        return self.stopped or self.settings.reached(self.at)

    def _ended(self) -> bool:
        return self._finished() or bool(self.callers.signal)
