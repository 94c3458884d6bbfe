"""The options of `fit`, checked all at once before anything starts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.errors import ConfigError
from stagewise.fit.position import Position
from stagewise.results import EvalReport, StepReport
from stagewise.runtime.saving.checkpoints import check_keep

_MINIMUMS = {"steps": 1, "epochs": 1, "eval_every": 1, "save_every": 1, "restarts": 0}


@dataclass(frozen=True)
class Settings:
    """The options of one call of `fit`. The docstring of `Pipeline.fit` says what they mean."""

    steps: int | None
    epochs: int | None
    eval_every: int | None
    on_step: Callable[[StepReport], object] | None
    on_eval: Callable[[EvalReport], object] | None
    monitor: str | None
    checkpoints: Path | None
    save_every: int | None
    keep: int | None
    background: bool
    extra: dict[Any, Any] | None
    restarts: int
    progress: bool

    @property
    def epoch_limit(self) -> int | None:
        """The number of epochs after which the run ends, or None if only `steps` ends it."""
        return 1 if self.steps is None and self.epochs is None else self.epochs

    def is_finished(self, position: Position) -> bool:
        """Return whether a run at `position` has made all its steps or all its epochs."""
        return position.step >= (self.steps or math.inf) or position.epoch >= (self.epoch_limit or math.inf)

    def check(self) -> None:
        """Raise a `ConfigError` that lists every wrong option."""
        if mistakes := list(self._mistakes()):
            raise ConfigError("\n".join(mistakes))
        check_keep(self.keep)

    def summary(self) -> dict[str, str]:
        """Return, as text, the options that all processes of a job must agree on."""
        return {name: str(getattr(self, name)) for name in (*_MINIMUMS, "monitor", "checkpoints", "background")}

    def _mistakes(self) -> Iterator[str]:
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if not (type(value) is int and value >= minimum) and (value is not None or name == "restarts"):
                yield f"{name}={value!r} is not a count. Give a whole number from {minimum} up."
        for name in ("on_step", "on_eval"):
            if (value := getattr(self, name)) is not None and not callable(value):
                yield f"{name} must be a function, but is a {type(value).__name__}. Write {name}=lambda report: ..."
        if not isinstance(self.monitor, str | None):
            yield f'monitor={self.monitor!r} is not a name. Give "loss", the name of a metric, or None.'
        if self.extra is not None and type(self.extra) is not dict:
            yield f"extra is a {type(self.extra).__name__}. Give a dict, which fit can fill again when it resumes."
