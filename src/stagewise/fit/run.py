"""One call of `fit`: find where to begin, run the loop, and begin again if workers are lost."""

import contextlib
import functools
import signal
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stagewise.checkpoint import folders
from stagewise.checkpoint.manifest import Checkpoint
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.fit.callers import Callers
from stagewise.fit.data import Data
from stagewise.fit.loop import Loop, Position
from stagewise.fit.progress import Bar
from stagewise.fit.reports import EvalReport, FitResult
from stagewise.fit.settings import Settings
from stagewise.launch.base import Launch
from stagewise.options import Options
from stagewise.runtime.checkpoints import Request


class Run:
    """`restart` starts lost workers again from a checkpoint. `used`: the folders of this pipeline's runs so far."""

    def __init__(
        self,
        pipe: Any,
        launch: Launch,
        options: Options,
        settings: Settings,
        restart: Callable[[Path], None],
        used: set[Path],
    ) -> None:
        self._pipe, self._launch, self._options, self._settings = pipe, launch, options, settings
        self._restart, self._used, self._restarts = restart, used, 0
        self._callers, self._path = Callers(launch, options), settings.checkpoints

    def fit(self, data: Any, eval_data: Any) -> FitResult:
        callers, reading = self._callers, functools.partial(self._launch.call, "reading")
        ignored = self._options.data == "first" and callers.rank != 0
        self._data = Data("data", None if ignored else data, callers, reading)
        evaluation = Data("eval_data", None if ignored else eval_data, callers, reading)
        counts = self._needs_data() or (data is not None and not ignored)
        self._eval_data = evaluation if self._agree(counts, None if eval_data is None else evaluation) else None
        for own in filter(None, (self._data, self._eval_data)):
            own.join()
        self._bar = Bar(self._settings.progress and callers.rank == 0, self._total())
        with callers.deferring_signals() if self._path else contextlib.nullcontext(), self._bar.shown():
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

    def _persist(self) -> Position:
        while True:
            try:
                if self._restarts and self._path:
                    self._restart(self._path)
                with self._sheltered_workers():
                    at = self._begin()
                    parts = self._callers, self._data, self._eval_data, self._bar
                    Loop(self._pipe, self._settings, *parts, at, self._save).run()
                return at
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
            "there is no checkpoint of this run": self._path not in self._used,
            "data is an iterator, which cannot go back": self._data.once,
            "it has been told to end": bool(self._callers.received),
            f"restarts={self._settings.restarts} are used up": self._restarts >= self._settings.restarts,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), "")

    def _begin(self) -> Position:
        path, extra = self._path, self._settings.extra
        self._pipe.wait_for_save()
        if path and self._callers.share("finding a checkpoint", lambda: self._resumable(path))[0]:
            self._used.add(path)
            saved = self._launch.call("restore", path, False)
            at = Position(**saved["fit"])
            if extra is not None and saved["extra"] is not None:
                extra.clear()
                extra.update(saved["extra"])
            self._bar.resumed(at.step, path)
            return at
        at = Position([self._seed, self._pipe.steps], self._data.generators())
        if path:  # to start again from, and so that what cannot be saved shows now
            self._save(at, False)
            self._used.add(path)
        return at

    def _resumable(self, path: Path) -> bool:
        """Another pipeline's checkpoint from before the first step holds no work, and its script may be mended."""
        if self._callers.rank or not (found := folders.complete(path)):
            return False
        if (position := Checkpoint(found[-1]).read("caller", "fit")) is None:
            raise ConfigError(f"{found[-1]} was not saved by fit. Call pipe.load on it, and give fit another folder.")
        with saving_to(path):
            folders.tidy(path)
        return position["step"] > 0 or path in self._used

    def _save(self, at: Position, may_go_on: bool) -> None:
        if self._path:
            settings, caller = self._settings, {"extra": self._settings.extra, "fit": vars(at)}
            self._launch.save(Request(self._path, caller, settings.keep, may_go_on and settings.background))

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


def _on_sigterm(action: signal.Handlers, *_: object) -> None:
    signal.signal(signal.SIGTERM, action)
