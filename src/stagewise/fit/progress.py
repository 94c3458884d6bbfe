"""The progress bar, on standard error, and only if that is a terminal."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator

from stagewise.results import EvalReport, StepReport


class Bar:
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

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._display.disable else self._display:
            yield

    def resumed(self, step: int, source: object) -> None:
        self._display.reset(self._task, completed=step)
        if not self._display.disable:
            self._display.console.out(f"Resuming after step {step}, from {source}", highlight=False)

    def stepped(self, report: StepReport, skipped: int) -> None:
        self._recent.append((report.rows, report.seconds))
        rows, seconds = map(sum, zip(*self._recent, strict=True))
        text = f"loss {report.result.loss:.4f}  {rows / seconds:,.1f} rows/s" + (
            f"  {skipped} skipped" if skipped else ""
        )
        self._display.update(self._task, completed=report.step, training=text)

    def evaluated(self, report: EvalReport) -> None:
        self._display.update(self._task, evaluation=f"  eval {report.loss:.4f}")


def _is_terminal(stream: object) -> bool:
    return bool(getattr(stream, "isatty", bool)())
