"""One call of `fit`: find where to begin, run the loop, and begin again if workers are lost."""

import contextlib
import copy
import functools
import signal
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stagewise.checkpoint import folders
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError, PipelineError, RankLost, listing
from stagewise.fit import resuming
from stagewise.fit.callers import Callers
from stagewise.fit.cursor import Cursor
from stagewise.fit.data import Data
from stagewise.fit.history import Ending, History
from stagewise.fit.loop import Loop
from stagewise.fit.position import Position, Setup
from stagewise.fit.progress import Bar
from stagewise.fit.resuming import Start
from stagewise.fit.settings import Settings
from stagewise.launch.base import Launch
from stagewise.options import Options
from stagewise.results import EvalReport, FitResult
from stagewise.runtime.saving.checkpoints import Request
from stagewise.runtime.worker import Worker
from stagewise.utils import locks

T = TypeVar("T")


class Run:
    """`restart` starts lost workers again from a checkpoint."""

    def __init__(
        self,
        pipe: Any,
        launch: Launch,
        options: Options,
        settings: Settings,
        restart: Callable[[Path], None],
        history: History,
    ) -> None:
        self._pipe, self._launch, self._options, self._settings = pipe, launch, options, settings
        self._restart, self._history, self._restarts = restart, history, 0
        self._begun = False
        """Whether the folder has a checkpoint that this call has saved, or trains on from."""
        self._callers, self._path = Callers(launch, options), settings.checkpoints

    def fit(self, data: Any, eval_data: Any) -> FitResult:
        callers, reading = self._callers, lambda example: self._launch.call(Worker.reading, example)
        ignored = self._options.data == "first" and callers.rank != 0
        self._data = Data("data", None if ignored else data, callers, reading)
        evaluation = Data("eval_data", None if ignored else eval_data, callers, reading)
        counts = self._needs_data() or (data is not None and not ignored)
        self._eval_data = evaluation if self._agree(counts, None if eval_data is None else evaluation) else None
        for own in filter(None, (self._data, self._eval_data)):
            own.join()
        self._bar = Bar(self._settings.progress and callers.rank == 0, self._total())
        with callers.deferring_signals() if self._path else contextlib.nullcontext(), self._bar.shown():
            with self._claimed():
                at = self._persist()
        last = EvalReport(**at.evaluation) if at.evaluation else None
        return FitResult(at.step, at.loss, last, self._restarts, at.skipped)

    def _needs_data(self) -> bool:
        options, rank = self._options, self._callers.rank
        if options.own_shares and options.data == "ends":
            return rank // (options.replicas * options.tensor_parallel) == self._pipe.plan.placement[0]
        return rank == 0 or options.data != "first"

    def _agree(self, counts: bool, evaluation: Data | None) -> bool:
        """Check the arguments of every process, and say whether there is data to evaluate on."""
        settings = self._settings

        def check() -> tuple[dict[str, str], int]:
            settings.check()
            if self._options.optimizer is None:
                raise ConfigError("fit needs an optimizer. Give the pipeline one, with optimizer=.")
            if counts:
                self._check_data(evaluation)
            given = {"eval_data": "given" if evaluation else "None"} if counts else {}
            return settings.summary() | given, self._options.seed

        found = self._callers.share("fit", check)
        self._seed = found[0][1]
        leader, first = next((rank, summary) for rank, (summary, _) in enumerate(found) if "eval_data" in summary)
        for rank, (summary, _) in enumerate(found):
            if name := next((name for name in summary if summary[name] != first[name]), None):
                raise ConfigError(
                    f"The processes disagree on fit's {name}: {first[name]} on rank {leader}, "
                    f"{summary[name]} on rank {rank}. Give each the same."
                )
        return first["eval_data"] == "given"

    def _check_data(self, evaluation: Data | None) -> None:
        self._data.check()
        if evaluation:
            evaluation.check()
        elif self._settings.eval_every or self._settings.on_eval:
            raise ConfigError("eval_every and on_eval need data to evaluate on. Add eval_data=.")
        if (evaluation and evaluation.once) or (self._data.once and (self._settings.epochs or 1) > 1):
            name = "eval_data" if evaluation and evaluation.once else "data"
            raise ConfigError(f"{name} is an iterator, which can be gone through only once. Give a list or a loader.")

    def _total(self) -> int | None:
        length, epochs = self._data.length, self._settings.last_epoch
        return min(filter(None, [self._settings.steps, length and epochs and length * epochs]), default=None)

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Keep other runs out of the folder, and note in the history how this call has left the pipeline."""
        path = self._path
        if path is None:
            yield
            return

        def claim() -> None:
            with saving_to(path):
                held.enter_context(locks.for_run(path))

        with contextlib.ExitStack() as held:
            self._lead("locking the folder", claim)
            checkpoint = None
            try:
                yield
                if self._begun:
                    checkpoint = self._lead("finding a checkpoint", lambda: folders.latest(path).resolve())
            finally:
                if self._begun:
                    self._history.note_fit(path, Ending(self._steps_if_alive(), checkpoint))

    def _steps_if_alive(self) -> int | None:
        with contextlib.suppress(PipelineError):
            return self._pipe.steps
        return None

    def _lead(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` in the first process, and give all its result or its failure."""
        return self._callers.share(topic, lambda: None if self._callers.rank else work())[0]  # type: ignore[return-value]

    def _persist(self) -> Position:
        while True:
            try:
                return self._attempt()
            except RankLost as error:
                if obstacle := self._obstacle():
                    error.add_note(f"fit did not start the workers again: {obstacle}.")
                    raise
                self._restarts += 1
                again = f"Starting again from the last checkpoint ({self._restarts} of {self._settings.restarts})."
                warnings.warn(f"{str(error).splitlines()[0]} {again}", stacklevel=4)

    def _obstacle(self) -> str:
        obstacles = {
            "only local workers and Ray actors can be": self._options.launch not in ("local", "ray"),
            "there is no checkpoint of this run": not self._has_checkpoint(),
            "data is an iterator, which cannot go back": self._data.once,
            "it has been told to end": bool(self._callers.received),
            f"restarts={self._settings.restarts} are used up": self._restarts >= self._settings.restarts,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), "")

    def _has_checkpoint(self) -> bool:
        return self._begun or (self._path is not None and self._path.resolve() in self._history.endings)

    def _attempt(self) -> Position:
        start = None
        if self._restarts and self._path:
            if (start := resuming.last_saved(self._path)) is None:
                raise ConfigError(f"{self._path} no longer has a checkpoint of fit's. Save others to another folder.")
            self._restart(start.folder)
        with self._sheltered_workers():
            self._pipe.wait_for_save()
            options = self._recorded_options()
            if self._path and start is None:
                choose = functools.partial(resuming.choose, self._path, self._history, self._pipe.steps, options)
                start = self._lead("finding a checkpoint", choose)
            self._cursor = cursor = self._cursor_at(start, options)
            with contextlib.closing(cursor):
                if start:
                    self._resume(start)
                else:
                    self._begin()
                parts = self._callers, cursor, self._eval_data, self._bar
                Loop(self._pipe, self._settings, *parts, self._save, self._check_weights).run()
        return cursor.at

    def _recorded_options(self) -> dict[str, str]:
        """Return the options that make it another run. The layout does not, and functions cannot be compared."""
        limit = self._options.clip_norm
        options = {"clip_norm": str(limit and float(limit)), "precision": str(self._options.precision)}
        return self._launch.call(Worker.initial_settings) | options

    def _cursor_at(self, start: Start | None, options: dict[str, str]) -> Cursor:
        if start is None:
            loaded = self._history.loaded
            at = Position([self._seed, self._pipe.steps], self._data.generators())
            origin = loaded.weights if loaded else None
            setup = Setup(options, origin, self._history.new_weights, self._history.lr, self._data.length)
        else:
            at, setup = start.at, copy.copy(start.setup) or Setup(options)
            setup.options = options
        return Cursor(self._data, self._callers, at, setup, fingerprints=self._path is not None)

    def _begin(self) -> None:
        """Save a new run at once: to start again from, and so that what cannot be saved shows now."""
        path = self._path
        self._note_nonfinite()
        if path:
            untrained = self._lead("finding a checkpoint", lambda: resuming.untrained(path))
            self._save(False)
            self._lead("clearing the folder", lambda: self._clear(path, untrained))

    def _resume(self, start: Start) -> None:
        """The data is looked at first, so that a refusal leaves the pipeline as it is."""
        path, extra, finished = self._path, self._settings.extra, self._settings.reached(start.at)
        assert path is not None
        refusal = None
        if not self._begun and (finished or not start.chosen):
            refusal = functools.partial(resuming.refusal, start, finished=finished)
        self._cursor.seek(finished, refusal)
        ahead = start.ahead
        if start.load:
            lr = self._history.lr if self._has_checkpoint() and not self._begun else None
            self._launch.call(Worker.restore, start.folder, False)
            self._begun = True
            if lr is not None:  # the user has set it since this pipeline's last call failed
                self._pipe.lr, ahead = lr, True
        if extra is not None and start.extra is not None:
            extra.clear()
            extra.update(start.extra)
        self._bar.resumed(start.at.step, start.folder)
        self._lead("clearing the folder", lambda: self._clear(path))
        self._note_nonfinite()
        if not finished:
            if ahead:  # or a restart would go back behind it
                self._save(False)
            self._begun = True

    def _clear(self, path: Path, untrained: Path | None = None) -> None:
        """Remove what earlier calls have left when they were killed, or failed at once."""
        with saving_to(path), locks.for_save(path, self._options.timeout) as lock:
            folders.clear_unfinished(path, alone=lock.effective)
            if untrained:
                folders.remove(path, untrained)

    def _note_nonfinite(self) -> None:
        """Note the infinite values that the model has by design, which are no sign of divergence."""
        found = self._launch.call(Worker.nonfinite)
        if unsound := [finding for finding in found if found[finding]]:
            raise ConfigError(
                f"The model has {listing(unsound, 3)}, so fit cannot train it. Load an earlier checkpoint, or give "
                "it finite weights."
            )
        self._tolerated = set(found)

    def _save(self, may_go_on: bool) -> None:
        if self._path is None:
            self._check_weights()
            return
        self._pipe.drain()  # as saving would, after the check
        self._check_weights()
        settings, cursor = self._settings, self._cursor
        caller = {"extra": settings.extra, "fit": vars(cursor.at), "fit_setup": vars(cursor.setup)}
        self._launch.save(Request(self._path, caller, settings.keep, may_go_on and settings.background))
        self._begun = True

    def _check_weights(self) -> None:
        found = [finding for finding in self._launch.call(Worker.nonfinite) if finding not in self._tolerated]
        if not found:
            return
        step, path = self._cursor.at.step, self._path
        self._pipe.wait_for_save()
        good = self._lead("finding a checkpoint", lambda: _describe_last(path))
        raise ConfigError(
            f"Training diverged at step {step}: the model has {listing(found, 3)}, so it was not saved. {good} "
            "Look for NaN in that step's batch, or lower the learning rate."
        )

    @contextlib.contextmanager
    def _sheltered_workers(self) -> Iterator[None]:
        """A job scheduler sends SIGTERM to every process, and local workers have to outlive it to save."""
        wanted = self._path and self._options.launch == "local"
        if wanted:
            self._pipe.on_ranks(functools.partial(_on_sigterm, signal.SIG_IGN))
        try:
            yield
        finally:
            if wanted:
                with contextlib.suppress(PipelineError):  # they may be gone, which the next call will say
                    self._pipe.on_ranks(functools.partial(_on_sigterm, signal.SIG_DFL))


def _describe_last(path: Path | None) -> str:
    last = resuming.last_saved(path) if path else None
    if last is None:
        return "There is no checkpoint to go back to."
    return f"The last good checkpoint is {last.folder}, from step {last.at.step}."


def _on_sigterm(action: signal.Handlers, *_: object) -> None:
    signal.signal(signal.SIGTERM, action)
