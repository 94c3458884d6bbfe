"""Decide what `fit` goes on from when its folder holds a run: the latest checkpoint, or the pipeline as it is.

The checkpoint is loaded only where that undoes nothing that the user has done. docs/checkpoints.md lists the cases.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stagewise.checkpoint import folders, rotation
from stagewise.checkpoint.manifest import Checkpoint
from stagewise.errors import ConfigError, listing
from stagewise.fit.position import Position, Setup
from stagewise.runtime.saving.checkpoints import Loaded


class Ending(NamedTuple):
    """How a call of `fit` left the pipeline."""

    steps: int | None
    """The pipeline's step count, or None if its workers were lost."""
    checkpoint: Path | None
    """The checkpoint that holds the pipeline's state. After an exception, no checkpoint does."""


@dataclass
class History:
    """What the user has done to a pipeline. The pipeline records loads and edits, and `fit` records its endings."""

    endings: dict[Path, Ending] = field(default_factory=dict)
    """How the last call of `fit` ended, for each folder that `fit` has used since the user's last load."""
    loaded: Loaded | None = None
    """What the user has loaded since the last `fit` with a folder. The other fields count from then too."""
    model_only: bool = False
    """Whether that load left all but the model alone."""
    lr: float | None = None
    """The learning rate that the user has set."""
    new_weights: bool = False
    """Whether the user has called `load_state_dict`."""

    @property
    def edited(self) -> bool:
        """Whether the user has set the learning rate or the weights."""
        return self.lr is not None or self.new_weights

    def note_load(self, loaded: Loaded, model_only: bool) -> None:
        """Record a call of `Pipeline.load`, which replaces whatever was done before."""
        if model_only or "fit" not in loaded.caller:  # `extra` may be large, and fit will not need it
            loaded = loaded._replace(caller={})
        self.endings.clear()
        self.loaded, self.model_only = loaded, model_only
        self.new_weights = False
        if not model_only:
            self.lr = None

    def note_fit(self, path: Path, ending: Ending) -> None:
        """Record the end of a call of `fit`, whose run now includes the user's earlier loads and edits."""
        self.endings[path.resolve()] = ending
        self.loaded = self.lr = None
        self.model_only = self.new_weights = False


class Start(NamedTuple):
    """Where a run goes on, and what must be done to the pipeline for that."""

    folder: Path
    """The checkpoint that says where the run is."""
    position: Position
    setup: Setup | None
    """It is None in checkpoints of earlier releases."""
    extra: Any
    load: bool = True
    """Whether to load the checkpoint. Otherwise the pipeline goes on as it is."""
    user_loaded: bool = False
    """Whether the user has loaded the checkpoint, and so vouches for the data and the options."""
    unsaved: bool = False
    """Whether the pipeline goes on from a state that the folder's latest checkpoint lacks."""


def choose(path: Path, history: History, steps: int, options: dict[str, str]) -> Start | None:
    """Return where the run in `path` goes on, or None for a new run. `steps` and `options` are the pipeline's.

    Raise `ConfigError` if resuming would undo what the user has done, or if the run had other options.
    """
    checkpoints = folders.complete(path)
    if not checkpoints:
        return None
    loaded = history.loaded
    chosen = None  # a checkpoint of fit's that the user has loaded
    loaded_here = loaded is not None and path.resolve() in (loaded.folder.resolve(), loaded.folder.parent.resolve())
    if loaded and "fit" in loaded.caller:
        unsaved = loaded.folder.resolve() != checkpoints[-1].resolve() or steps != loaded.steps or history.edited
        chosen = _start(loaded.folder, loaded.caller)._replace(load=False, user_loaded=True, unsaved=unsaved)
        if loaded_here:
            return chosen
    latest = _read(checkpoints[-1])
    if latest is None:
        raise ConfigError(
            f"{checkpoints[-1]} was not saved by fit. Call pipe.load on it, and give fit another folder; or call "
            f"pipe.load on a checkpoint that fit saved to {path}, to go on from that."
        )
    if ending := history.endings.get(path.resolve()):
        return _after_own_run(latest, ending, history, steps)
    if latest.position.step == 0:  # the run holds no work, and its script may have been corrected since
        return None
    # A script that is run again does the same before fit, so its pipeline is where the run began, or is new.
    initial_steps = latest.position.key[1]
    if chosen and steps != initial_steps and chosen.position.key == latest.position.key:
        return chosen  # it is a copy of one of the run's checkpoints
    if loaded and (loaded_here or not _is_origin(latest, history, steps)):
        what = f"the weights of {loaded.folder}" if history.model_only else str(loaded.folder)
        raise _conflict(latest, f"has loaded {what}, which the run did not begin from")
    if steps not in (0, initial_steps):
        raise _conflict(latest, f"has made {steps} steps of its own")
    if history.new_weights and latest.setup and not latest.setup.new_weights:
        raise _conflict(latest, "has weights from load_state_dict, which the run did not begin from")
    _check_options(latest, options, history.lr)
    return latest


def last_saved(path: Path) -> Start | None:
    """Return the latest checkpoint that `fit` saved to `path`."""
    return next(filter(None, map(_read, reversed(folders.complete(path)))), None)


def untrained(path: Path) -> Path | None:
    """Return the latest checkpoint at `path`, if `fit` saved it before any training and need not keep it."""
    last = last_saved(path)
    if last is None or last.position.step or last.position.key[1]:
        return None
    mark = rotation.mark_of(last.folder)
    if mark is None or mark.permanent:
        return None
    return last.folder


def refusal(start: Start, difference: str, finished: bool = False) -> ConfigError:
    """Return the error that refuses to resume a run, with the `difference` in its data or options."""
    remedy = "Give the same to resume it, or another folder for a new run."
    if not finished:
        remedy += f' To go on from it all the same, call pipe.load("{start.folder}") before fit.'
    return ConfigError(f"The run in {start.folder} has made {start.position.step} steps, but {difference}. {remedy}")


def _after_own_run(latest: Start, ending: Ending, history: History, steps: int) -> Start:
    """Decide for a pipeline that has already run `fit` in this folder."""
    if ending.checkpoint == latest.folder.resolve():
        return latest._replace(load=False, unsaved=steps != ending.steps or history.edited)
    since = "since another job has gone on with the run" if ending.checkpoint else "since fit failed"
    if steps != ending.steps:
        raise _conflict(latest, f"has been trained further {since}")
    if history.new_weights:
        raise _conflict(latest, f"has been given other weights {since}")
    return latest


def _is_origin(latest: Start, history: History, steps: int) -> bool:
    """Return whether what the user has loaded is what the run began from."""
    assert history.loaded is not None
    if steps != latest.position.key[1]:
        return False
    if latest.setup is None:
        return True
    if latest.setup.origin is None:  # the script may have trained those steps the first time, and load them now
        return not history.model_only
    return latest.setup.origin == history.loaded.weights


def _check_options(latest: Start, options: dict[str, str], lr: float | None) -> None:
    if latest.setup is None:
        return
    saved = latest.setup.options
    changed = [
        f"{name} was {saved[name]} and is {options[name]}"
        for name in options
        if name in saved and saved[name] != options[name]
    ]
    if lr is not None and lr != latest.setup.lr:
        changed.append(f"pipe.lr has been set to {lr}")
    if changed:
        raise refusal(latest, f"with other options: {listing(changed, 4)}")


def _conflict(latest: Start, fact: str) -> ConfigError:
    return ConfigError(
        f"The run in {latest.folder} has made {latest.position.step} steps, but the pipeline {fact}, and resuming "
        "would undo that. Give fit another folder to go on as the pipeline is, or call "
        f'pipe.load("{latest.folder}") first.'
    )


def _read(folder: Path) -> Start | None:
    """Return where the run of a checkpoint is, or None if `fit` did not save the checkpoint."""
    checkpoint = Checkpoint(folder)
    if "fit" not in checkpoint.names("caller"):
        return None
    return _start(folder, checkpoint.section("caller"))


def _start(folder: Path, caller: dict[str, Any]) -> Start:
    setup = Setup(**caller["fit_setup"]) if "fit_setup" in caller else None
    return Start(folder, Position(**caller["fit"]), setup, caller["extra"])
