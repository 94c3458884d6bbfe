"""Progress and the metrics file: a bar on a terminal, and elsewhere a line for each step."""

import json
import math
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from stagewise.cli.data.batches import Batches
from stagewise.cli.terminal import is_first, is_watched, say
from stagewise.cli.tuning.recipe import Recipe


class Monitor:
    def __init__(self, pipe: Any, recipe: Recipe, batches: Batches, metrics: Path) -> None:
        self._pipe, self._recipe, self._batches, self._metrics = pipe, recipe, batches, metrics
        self.state = {"written": 0, "lr": pipe.lr}
        """Saved with each checkpoint, so that a resumed run drops the lines of the steps that it takes again."""
        self.bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(highlight=False, quiet=not is_watched()),
            disable=not is_watched(),
            redirect_stderr=False,
        )
        self._task, self._reached = self.bar.add_task("starting", total=None), False

    def stepped(self, report: Any) -> None:
        result, tokens = report.result, int(report.batch["attention_mask"].sum())
        epochs, speed = report.epoch + self._batches.done, tokens / report.seconds
        figures = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": self.state["lr"], "tokens": tokens}
        self._write(report.step, epoch=round(epochs, 6), **figures, tokens_per_second=round(speed, 1))
        self.state["lr"] = self._pipe.lr
        total = f"/{self._recipe.steps}" if self._recipe.steps else ""
        line = f"step {report.step}{total}  epoch {epochs:.2f}  loss {result.loss:.4f}  {speed:,.0f} tokens/s"
        done = self._share(report.step, epochs)
        if not self._reached:  # a resumed run starts part of the way, which must not count as speed
            self.bar.reset(self._task, total=1.0, completed=done)  # type: ignore[arg-type]
        self.bar.update(self._task, completed=done, description=line)
        if self.bar.disable or not self._reached:
            say(line)
        self._reached = True

    def evaluated(self, report: Any) -> None:
        self._write(report.step, eval_loss=report.loss)
        say(f"step {report.step}  eval loss {report.loss:.4f}")

    def _share(self, step: int, epochs: float) -> float:
        steps, last = self._recipe.steps, self._recipe.epochs or (math.inf if self._recipe.steps else 1)
        return round(max(step / steps if steps else 0, epochs / last), 6)

    def _write(self, step: int, **figures: float | None) -> None:
        if is_first():
            finite = {name: value if math.isfinite(value or 0) else None for name, value in figures.items()}
            with self._metrics.open("ab") as file:
                if file.tell() > self.state["written"]:
                    file.truncate(self.state["written"])
                file.write(f"{json.dumps({'step': step} | finite)}\n".encode())
            self.state["written"] = self._metrics.stat().st_size
