"""Write the metrics file, and show progress: as a bar on a terminal, and elsewhere as a line for each step."""

import json
import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from stagewise.cli.data.batches import Batches
from stagewise.cli.terminal import is_first, is_watched, say
from stagewise.cli.tuning.recipe import Recipe
from stagewise.cli.tuning.trackers import Report


class Monitor:
    """Provides `fit`'s callbacks: `stepped` for `on_step`, and `evaluated` for `on_eval`."""

    def __init__(self, pipe: Any, recipe: Recipe, batches: Batches, metrics: Path, report: Report) -> None:
        self._pipe = pipe
        self._recipe = recipe
        self._batches = batches
        self._metrics = metrics
        self._report = report
        self._first: tuple[float, float] | None = None
        """When this process's first step ended, and which fraction of the run was done then."""
        self.state = {"written": 0, "lr": pipe.lr}
        """The size of the metrics file, and the next step's learning rate.

        `fit` saves this with each checkpoint, so that a resumed run drops the lines of the steps that it takes again.
        """
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(highlight=False, quiet=not is_watched()),
            disable=not is_watched(),
            redirect_stderr=False,
        )
        self._task = self.bar.add_task("starting", total=1.0)

    def stepped(self, report: Any) -> None:
        """Record and show a training step."""
        result = report.result
        tokens = int(report.batch["attention_mask"].sum())
        epochs = report.epoch + self._batches.done
        speed = tokens / report.seconds
        figures = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": self.state["lr"], "tokens": tokens}
        peak = max(self._pipe.peak_memory())
        self._write(report.step, epoch=round(epochs, 6), **figures, tokens_per_second=round(speed, 1), peak_memory=peak)
        self.state["lr"] = self._pipe.lr
        total = f"/{self._recipe.steps}" if self._recipe.steps else ""
        done, is_first_step = self._fraction_done(report.step, epochs), self._first is None
        line = (
            f"step {report.step}{total}  epoch {epochs:.2f}  loss {result.loss:.4f}  {speed:,.0f} tokens/s  "
            f"peak {peak / 2**30:.1f} GiB  {self._time_left(done, report)} left"
        )
        self.bar.update(self._task, completed=done, description=line)
        if self.bar.disable or is_first_step:
            say(line)

    def evaluated(self, report: Any) -> None:
        """Record and show an evaluation."""
        self._write(report.step, eval_loss=report.loss)
        say(f"step {report.step}  eval loss {report.loss:.4f}")

    def _time_left(self, done: float, report: Any) -> timedelta:
        """Estimate the rest of the run from its pace since the first step, which is slower than the others."""
        self._first = self._first or (time.monotonic(), done)
        start, done_at_start = self._first
        if done > done_at_start:
            whole_run = (time.monotonic() - start) / (done - done_at_start)
        else:
            whole_run = report.seconds * report.step / max(done, 1e-9)
        return timedelta(seconds=round(min(max(0.0, 1 - done) * whole_run, 1e9)))

    def _fraction_done(self, step: int, epochs: float) -> float:
        """Return how far the run has got towards its last step or its last epoch, whichever is nearer."""
        if not self._recipe.steps:
            return round(epochs / (self._recipe.epochs or 1), 6)
        return round(max(step / self._recipe.steps, epochs / (self._recipe.epochs or math.inf)), 6)

    def _write(self, step: int, **figures: float | None) -> None:
        """Append a line to the metrics file. JSON has no NaN or infinity, so these are written as null."""
        if is_first():
            finite = {name: value if math.isfinite(value or 0) else None for name, value in figures.items()}
            with self._metrics.open("ab") as file:
                if file.tell() > self.state["written"]:
                    file.truncate(self.state["written"])
                file.write(f"{json.dumps({'step': step} | finite)}\n".encode())
            self.state["written"] = self._metrics.stat().st_size
            self._report(step, {name: value for name, value in finite.items() if value is not None})
