"""One call of `fit`: find where to begin, run the loop, and begin again if workers are lost."""

import contextlib
import copy
import functools
import logging
import signal
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stagewise.checkpoint import folders
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.fit import resuming
from stagewise.fit.callers import Callers
from stagewise.fit.cursor import Cursor
from stagewise.fit.data import Data
from stagewise.fit.divergence import DivergenceCheck
from stagewise.fit.loop import Loop
from stagewise.fit.position import Position, Setup
from stagewise.fit.progress import ProgressBar
from stagewise.fit.settings import Settings
from stagewise.launch.base import Launch
from stagewise.options import Options
from stagewise.results import EvalReport, FitResult
from stagewise.runtime.saving.checkpoints import SaveRequest
from stagewise.runtime.worker import Worker
from stagewise.utils import locks

logger = logging.getLogger(__name__)


class Run:
    """Carries out one call of `fit` on `pipe`. `restart(checkpoint)` replaces lost workers with new ones."""

    def __init__(
        self,
        pipe: Any,
        launch: Launch,
        options: Options,
        settings: Settings,
        restart: Callable[[Path], None],
        history: resuming.History,
    ) -> None:
        self._pipe, self._launch, self._options, self._settings = pipe, launch, options, settings
        self._restart, self._history, self._path = restart, history, settings.checkpoints
        self._callers = Callers(launch, options)
        self._divergence = DivergenceCheck(launch, self._callers, self._path)
        self._restarts = 0
        self._begun = False
        """Whether the folder has a checkpoint that this call has saved, or that it trains on from."""

    def fit(self, data: Any, eval_data: Any) -> FitResult:
        """Check the arguments, and then train until the run is finished."""
        callers = self._callers
        ignored = self._options.data == "first" and callers.rank != 0
        self._data = Data("data", None if ignored else data, callers, self._interpret)
        evaluation = Data("eval_data", None if ignored else eval_data, callers, self._interpret)
        data_counts = not ignored and (self._needs_data() or data is not None)
        evaluates = self._check_arguments(data_counts, None if eval_data is None else evaluation)
        self._eval_data = evaluation if evaluates else None
        self._data.exchange_facts()
        if evaluates:
            evaluation.exchange_facts()
        self._bar = ProgressBar(self._settings.progress and callers.rank == 0, self._total_steps())
        if self._path is None:
            with self._bar.shown():
                position = self._train_with_restarts()
        else:
            with callers.deferring_signals(), self._bar.shown(), self._folder_locked(self._path):
                position = self._train_with_restarts()
        last_evaluation = EvalReport(**position.evaluation) if position.evaluation else None
        return FitResult(position.step, position.loss, last_evaluation, self._restarts, position.skipped)

    def _interpret(self, example: Any) -> Any:
        return self._launch.call(Worker.batch_of, example)

    def _needs_data(self) -> bool:
        """Return whether this process must be given data. With `data="ends"`, only the first stage's must."""
        only_ends = self._options.batch_per_replica and self._options.data == "ends"
        return not only_ends or self._launch.coordinates[self._callers.rank][0] == self._pipe.plan.placement[0]

    def _check_arguments(self, data_counts: bool, evaluation: Data | None) -> bool:
        """Check every process's arguments and that they agree. Return whether there is data to evaluate on."""

        def check() -> tuple[dict[str, str], int]:
            self._settings.check()
            if self._options.optimizer is None:
                raise ConfigError("fit needs an optimizer. Give the pipeline one, with optimizer=.")
            summary = self._settings.summary()
            if data_counts:
                self._check_data(evaluation)
                summary["eval_data"] = "given" if evaluation else "None"
            return summary, self._options.seed

        summaries, seeds = zip(*self._callers.all_gather("fit", check), strict=True)
        self._seed = seeds[0]
        leader = next(rank for rank, summary in enumerate(summaries) if "eval_data" in summary)
        for rank, summary in enumerate(summaries):
            for name, value in summary.items():
                if value != summaries[leader][name]:
                    raise ConfigError(
                        f"The processes disagree on fit's {name}: {summaries[leader][name]} on rank {leader}, "
                        f"{value} on rank {rank}. Give each the same."
                    )
        return summaries[leader]["eval_data"] == "given"

    def _check_data(self, evaluation: Data | None) -> None:
        self._data.check()
        if evaluation:
            evaluation.check()
        elif self._settings.eval_every or self._settings.on_eval:
            raise ConfigError("eval_every and on_eval need data to evaluate on. Add eval_data=.")
        if (evaluation and evaluation.is_iterator) or (self._data.is_iterator and (self._settings.epochs or 1) > 1):
            name = "eval_data" if evaluation and evaluation.is_iterator else "data"
            raise ConfigError(f"{name} is an iterator, which can be gone through only once. Give a list or a loader.")

    def _total_steps(self) -> int | None:
        steps_in_epochs = (self._data.length or 0) * (self._settings.epoch_limit or 0)
        return min((limit for limit in (self._settings.steps, steps_in_epochs) if limit), default=None)

    @contextlib.contextmanager
    def _folder_locked(self, path: Path) -> Iterator[None]:
        """Keep other runs out of the folder, and record in the history how this call has left the pipeline."""

        def lock() -> None:
            with saving_to(path):
                held.enter_context(locks.for_run(path))

        with contextlib.ExitStack() as held:
            self._callers.broadcast("locking the folder", lock)
            checkpoint = None
            try:
                yield
                if self._begun:
                    checkpoint = self._callers.broadcast("finding a checkpoint", lambda: folders.latest(path).resolve())
            finally:
                if self._begun:
                    self._history.note_fit(path, resuming.Ending(self._steps_if_alive(), checkpoint))

    def _steps_if_alive(self) -> int | None:
        with contextlib.suppress(PipelineError):  # this is how a pipeline says that it has ended
            return self._pipe.steps
        return None

    def _train_with_restarts(self) -> Position:
        while True:
            try:
                return self._train()
            except RankLost as error:
                if obstacle := self._obstacle_to_restart():
                    error.add_note(f"fit did not start the workers again: {obstacle}.")
                    raise
                self._restarts += 1
                again = f"Starting again from the last checkpoint ({self._restarts} of {self._settings.restarts})."
                warnings.warn(f"{str(error).splitlines()[0]} {again}", stacklevel=4)

    def _obstacle_to_restart(self) -> str:
        """Return the reason why lost workers cannot be started again, or the empty string if they can."""
        obstacles = {
            "only local workers and Ray actors can be": self._options.launch not in ("local", "ray"),
            "there is no checkpoint of this run": not self._has_checkpoint(),
            "data is an iterator, which cannot go back": self._data.is_iterator,
            "it has been told to end": bool(self._callers.received_signal),
            f"restarts={self._settings.restarts} are used up": self._restarts >= self._settings.restarts,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), "")

    def _has_checkpoint(self) -> bool:
        return self._begun or (self._path is not None and self._path.resolve() in self._history.endings)

    def _train(self) -> Position:
        """Begin or resume the run, and run the loop. After a loss of workers, start new ones first."""
        start = None
        if self._restarts and self._path:
            if (start := resuming.last_saved(self._path)) is None:
                raise ConfigError(f"{self._path} no longer has a checkpoint of fit's. Save others to another folder.")
            self._restart(start.folder)
        with self._workers_ignoring_sigterm():
            self._pipe.wait_for_save()
            options, monitor = self._recorded_options(), self._monitor()
            if self._path and start is None:
                choose = functools.partial(resuming.choose, self._path, self._history, self._pipe.steps, options)
                start = self._callers.broadcast("finding a checkpoint", choose)
            self._cursor = cursor = self._cursor_at(start, options)
            with contextlib.closing(cursor):
                if start:
                    self._resume(start)
                else:
                    self._begin()
                Loop(
                    self._pipe,
                    self._settings,
                    self._callers,
                    cursor,
                    self._eval_data,
                    self._bar,
                    self._save,
                    self._divergence.check,
                    monitor,
                ).run()
        return cursor.position

    def _monitor(self) -> str | None:
        """Return the name of what the scheduler is to step on after each evaluation, or None if it is not to."""
        monitor, modes = self._settings.monitor, self._launch.call(Worker.plateau_modes)
        if monitor is None or not modes:
            return None
        remedy = "or give monitor=None and call scheduler_step yourself."
        if self._eval_data is None:
            raise ConfigError(f"fit steps ReduceLROnPlateau after each evaluation. Add eval_data=, {remedy}")
        if monitor == "loss" and "max" in modes:
            raise ConfigError(
                f'ReduceLROnPlateau has mode="max", but would step on the loss. Name a metric with monitor=, {remedy}'
            )
        return monitor

    def _recorded_options(self) -> dict[str, str]:
        """Return the options that must stay the same within a run. Functions cannot be compared, so are left out."""
        clip_norm = None if self._options.clip_norm is None else float(self._options.clip_norm)
        options = {"clip_norm": str(clip_norm), "precision": str(self._options.precision)}
        options["ema"] = str(self._options.ema and float(self._options.ema))
        return self._launch.call(Worker.initial_settings) | options

    def _cursor_at(self, start: resuming.Start | None, options: dict[str, str]) -> Cursor:
        if start is None:
            history = self._history
            position = Position([self._seed, self._pipe.steps], self._data.generator_states())
            origin = history.loaded.weights if history.loaded else None
            setup = Setup(options, origin, history.new_weights, history.lr, self._data.length)
        else:
            position, setup = start.position, copy.copy(start.setup) or Setup(options)
            setup.options = options
        return Cursor(self._data, self._callers, position, setup, fingerprints=self._path is not None)

    def _begin(self) -> None:
        """Save a new run at once, so that a restart has a checkpoint, and so that what cannot be saved shows now."""
        self._divergence.start()
        if path := self._path:
            untrained = self._callers.broadcast("finding a checkpoint", lambda: resuming.untrained(path))
            self._save(False)
            self._callers.broadcast("clearing the folder", lambda: self._clear_leftovers(path, untrained))

    def _resume(self, start: resuming.Start) -> None:
        """Go on with a run. The data is checked before anything is loaded, so that a refusal changes nothing."""
        path, extra = self._path, self._settings.extra
        assert path is not None
        finished = self._settings.is_finished(start.position)
        may_refuse = not self._begun and (finished or not start.user_loaded)
        self._cursor.seek(
            finished, functools.partial(resuming.refusal, start, finished=finished) if may_refuse else None
        )
        logger.info("Resuming after step %s of %s. Loading it: %s.", start.position.step, start.folder, start.load)
        lr = None  # a rate that the user has set since this pipeline's last `fit` failed, which must outlast the load
        if start.load:
            lr = self._history.lr if self._has_checkpoint() and not self._begun else None
            self._launch.call(Worker.restore, start.folder, model_only=False)
            self._begun = True
            if lr is not None:
                self._pipe.lr = lr
        if extra is not None and start.extra is not None:
            extra.clear()
            extra.update(start.extra)
        self._bar.resumed(start.position.step, start.folder)
        self._callers.broadcast("clearing the folder", lambda: self._clear_leftovers(path))
        self._divergence.start()
        if not finished:
            if start.unsaved or lr is not None:  # without a save, a restart would go back behind this state
                self._save(False)
            self._begun = True

    def _clear_leftovers(self, path: Path, untrained: Path | None = None) -> None:
        """Remove what earlier calls left in the folder when they were killed, or failed before their first step."""
        with saving_to(path), locks.for_save(path, self._options.timeout) as lock:
            folders.clear_unfinished(path, alone=lock.effective)
            if untrained:
                folders.remove(path, untrained)

    def _save(self, may_use_background: bool) -> None:
        """Check the weights, and save a checkpoint if the run has a folder."""
        if self._path is None:
            self._divergence.check(self._cursor.position.step)
            return
        self._pipe.drain()  # saving would drain too, but only after the check
        self._divergence.check(self._cursor.position.step)
        settings, cursor = self._settings, self._cursor
        caller = {"extra": settings.extra, "fit": vars(cursor.position), "fit_setup": vars(cursor.setup)}
        self._launch.save(SaveRequest(self._path, caller, settings.keep, may_use_background and settings.background))
        self._begun = True

    @contextlib.contextmanager
    def _workers_ignoring_sigterm(self) -> Iterator[None]:
        """Let local workers outlive the SIGTERM that a job scheduler sends to every process, so that they can save."""
        if not (self._path and self._options.launch == "local"):
            yield
            return
        self._pipe.on_ranks(functools.partial(_set_sigterm_action, signal.SIG_IGN))
        try:
            yield
        finally:
            try:
                self._pipe.on_ranks(functools.partial(_set_sigterm_action, signal.SIG_DFL))
            except PipelineError as error:  # the workers may be gone, which the next call will report
                logger.debug("The workers' handling of SIGTERM was not restored: %s", error)


def _set_sigterm_action(action: signal.Handlers, *_: object) -> None:
    signal.signal(signal.SIGTERM, action)
