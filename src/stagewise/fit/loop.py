"""The training loop. What it does next depends on its `Position` alone, so it can be resumed at any checkpoint."""

import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from stagewise.errors import ConfigError, unknown
from stagewise.fit.callers import Callers
from stagewise.fit.cursor import Cursor
from stagewise.fit.data import Data, Item
from stagewise.fit.progress import ProgressBar
from stagewise.fit.settings import Settings
from stagewise.results import EvalReport, StepReport


@dataclasses.dataclass
class Loop:
    """Trains, evaluates and saves, from the cursor's position until the run is finished or a signal comes."""

    pipe: Any
    settings: Settings
    callers: Callers
    cursor: Cursor
    eval_data: Data | None
    bar: ProgressBar
    save: Callable[[bool], None]
    """Saves a checkpoint. Its argument says whether the save may go on in the background."""
    check_weights: Callable[[int], None]
    """Raises if training has made the weights NaN or infinite. Its argument is the step, for the message."""
    monitor: str | None
    """The name of what the scheduler steps on after each evaluation, if it steps on a metric."""
    stopped: bool = False
    """Whether a callback has asked to end the run."""

    def run(self) -> None:
        self.position = self.cursor.position
        self._saved_work = self._work_done()
        self._evaluate_and_save_if_due()
        while not self._must_end():
            self._train_epoch()
            self._evaluate_and_save_if_due()
        self._save_remaining_work()
        self.pipe.wait_for_save()

    def _train_epoch(self) -> None:
        began = time.perf_counter()
        for item in self.cursor.items:
            self._train_step(item, began)
            self._evaluate_and_save_if_due()
            if self._must_end():
                return
            began = time.perf_counter()
        if self.callers.agreed_signal:  # the signal has cut the epoch short
            return
        if self.position.batch == 0:
            self._save_remaining_work()
            raise ConfigError(
                f"data has no batches for epoch {self.position.epoch}, after {self.position.step} steps. "
                "Give data that is not empty and can be gone through again, such as a list or a DataLoader."
            )
        self.cursor.next_epoch()

    def _train_step(self, item: Item, began: float) -> None:
        result = item.passed_to(self.pipe.train_step)
        position = self.position
        position.step += 1
        position.batch += 1
        position.skipped += result.skipped
        position.loss, position.fingerprint = result.loss, item.fingerprint
        report = StepReport(position.step, position.epoch, result, item.raw, item.rows, time.perf_counter() - began)
        self.bar.stepped(report, position.skipped)
        self._run_callback("on_step", self.settings.on_step, report)
        if not math.isfinite(result.loss + (result.grad_norm or 0)):  # the weights may still be sound, as after a skip
            self.check_weights(position.step)

    def _evaluate_and_save_if_due(self) -> None:
        step, eval_every, save_every = self.position.step, self.settings.eval_every, self.settings.save_every
        at_interval = step % eval_every == 0 if eval_every else self.position.batch == 0
        due = (at_interval or self._finished()) and step > self._last_evaluated_step()
        if self.eval_data and due and not self.callers.agreed_signal:
            self._evaluate(self.eval_data)
        if save_every and step % save_every == 0 and step > self._saved_work[0] and not self._must_end():
            self.save(True)
            self._saved_work = self._work_done()

    def _save_remaining_work(self) -> None:
        if self._work_done() != self._saved_work:
            self.save(False)

    def _evaluate(self, data: Data) -> None:
        # Both are keyed by the metrics' names, and by None for the loss.
        sums, weights = defaultdict[str | None, float](float), defaultdict[str | None, float](float)
        states = data.generator_states()  # they are restored, because the training data may use the same generators
        with contextlib.closing(data.epoch(self.position.key, 0)) as items:
            for item in items:
                result = item.passed_to(self.pipe.eval_step)
                for name, value in {None: result.loss, **result.metrics}.items():
                    sums[name] += value * result.weight
                    weights[name] += result.weight
        data.set_generator_states(states)
        if self.callers.agreed_signal:
            return
        if not weights:
            raise ConfigError("eval_data has no batches. Give some, or leave it out.")
        means = {name: sums[name] / (weight or 1) for name, weight in weights.items()}
        metrics = {name: mean for name, mean in means.items() if name is not None}
        report = EvalReport(self.position.step, means[None], metrics)
        if self.monitor is not None:
            values = metrics | {"loss": report.loss}
            if self.monitor not in values:
                raise ConfigError(unknown("monitor", self.monitor, values))
            self.pipe.scheduler_step(values[self.monitor])
        self.position.evaluation = dataclasses.asdict(report)
        self.bar.evaluated(report)
        self._run_callback("on_eval", self.settings.on_eval, report)

    def _run_callback(self, name: str, callback: Callable[[Any], object] | None, report: object) -> None:
        """A process without the callback takes part too, to learn whether another process's has asked to stop."""

        def asks_to_stop() -> bool:
            return callback is not None and self.callers.loaders.call(callback, report) is True

        self.stopped |= any(self.callers.all_gather(name, asks_to_stop))

    def _work_done(self) -> tuple[int, int]:
        """Return the last steps that were trained and evaluated. A checkpoint is out of date once either changes."""
        return self.position.step, self._last_evaluated_step()

    def _last_evaluated_step(self) -> int:
        return self.position.evaluation["step"] if self.position.evaluation else 0

    def _finished(self) -> bool:
        return self.stopped or self.settings.is_finished(self.position)

    def _must_end(self) -> bool:
        return self._finished() or bool(self.callers.agreed_signal)
