"""Notice when training has made a model's values NaN or infinite, so that `fit` saves no checkpoint of them."""

from pathlib import Path

from stagewise.errors import ConfigError, listing
from stagewise.fit import resuming
from stagewise.fit.callers import Callers
from stagewise.launch.base import Launch
from stagewise.runtime.worker import Worker


class DivergenceCheck:
    """Compares the model's non-finite values with those at the start. `path` is the run's folder, if it has one."""

    def __init__(self, launch: Launch, callers: Callers, path: Path | None) -> None:
        self._launch, self._callers, self._path = launch, callers, path

    def start(self) -> None:
        """Record the non-finite values that the model has by design, which are no sign of divergence. Refuse others."""
        findings = self._launch.call(Worker.nonfinite)
        if unsound := [finding for finding, is_unsound in findings.items() if is_unsound]:
            raise ConfigError(
                f"The model has {listing(unsound, 3)}, so fit cannot train it. Load an earlier checkpoint, or give "
                "it finite weights."
            )
        self._tolerated = set(findings)

    def check(self, step: int) -> None:
        """Raise if the model has NaN or infinite values that it did not have when training began."""
        if findings := [finding for finding in self._launch.call(Worker.nonfinite) if finding not in self._tolerated]:
            self._launch.wait_for_save()
            last_good = self._callers.broadcast("finding a checkpoint", self._describe_last_checkpoint)
            raise ConfigError(
                f"Training diverged at step {step}: the model has {listing(findings, 3)}, so it was not saved. "
                f"{last_good} Look for NaN in that step's batch, or lower the learning rate."
            )

    def _describe_last_checkpoint(self) -> str:
        last = resuming.last_saved(self._path) if self._path else None
        if last is None:
            return "There is no checkpoint to go back to."
        return f"The last good checkpoint is {last.folder}, from step {last.position.step}."
