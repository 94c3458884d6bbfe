"""The progress bar of `fit`."""

import contextlib
import sys
from collections import deque
from typing import Any

from stagewise.results import EvalReport, StepReport


class ProgressBar:
    """Shows the steps, the loss and the recent rows per second on standard error, but only if that is a terminal."""

    def __init__(self, wanted: bool, total: int | None) -> None:
        from rich import console, progress

        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._display = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[training]}{task.fields[evaluation]}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console.Console(stderr=True),
            disable=not (wanted and _is_terminal(sys.stderr)),
            redirect_stdout=_is_terminal(sys.stdout),
        )
        self._task = self._display.add_task("", total=total, training="", evaluation="")

    def shown(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context within which the bar is on the screen."""
        return contextlib.nullcontext() if self._display.disable else self._display

    def resumed(self, step: int, source: object) -> None:
        self._display.reset(self._task, completed=step)
        if not self._display.disable:
            self._display.console.out(f"Resuming after step {step}, from {source}", highlight=False)

    def stepped(self, report: StepReport, skipped: int) -> None:
        self._recent.append((report.rows, report.seconds))
        rows, seconds = map(sum, zip(*self._recent, strict=True))
        skips = f"  {skipped} skipped" if skipped else ""
        text = f"loss {report.result.loss:.4f}  {rows / seconds:,.1f} rows/s{skips}"
        self._display.update(self._task, completed=report.step, training=text)

    def evaluated(self, report: EvalReport) -> None:
        self._display.update(self._task, evaluation=f"  eval {report.loss:.4f}")


def _is_terminal(stream: object) -> bool:
    return hasattr(stream, "isatty") and bool(stream.isatty())
