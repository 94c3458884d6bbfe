"""Decide what `fit` goes on from when its folder holds a run: the latest checkpoint, or the pipeline as it is.

The checkpoint is loaded only where that undoes nothing that the user has done. docs/checkpoints.md lists the cases.
"""

from pathlib import Path
from typing import Any, NamedTuple

from stagewise.checkpoint import folders, rotation
from stagewise.checkpoint.manifest import Checkpoint
from stagewise.errors import ConfigError, listing
from stagewise.fit.history import Ending, History
from stagewise.fit.position import Position, Setup


class Start(NamedTuple):
    folder: Path
    """The checkpoint that says where the run is."""
    at: Position
    setup: Setup | None
    """Checkpoints of earlier releases have none."""
    extra: Any
    load: bool = True
    """Whether it is to be loaded. Otherwise the pipeline goes on as it is."""
    chosen: bool = False
    """Whether the user has loaded it, and so vouches for the data and the options."""
    ahead: bool = False
    """Whether the pipeline goes on from a state that the folder's latest checkpoint lacks."""


def choose(path: Path, history: History, steps: int, options: dict[str, str]) -> Start | None:
    """Return None for a new run. `steps` and `options` are the pipeline's."""
    found = folders.complete(path)
    if not found:
        return None
    loaded, chosen = history.loaded, None
    loaded_here = loaded is not None and path.resolve() in (loaded.folder.resolve(), loaded.folder.parent.resolve())
    if loaded and "fit" in loaded.caller:
        ahead = loaded.folder.resolve() != found[-1].resolve() or steps != loaded.steps or history.edited
        chosen = _start(loaded.folder, loaded.caller)._replace(load=False, chosen=True, ahead=ahead)
        if loaded_here:
            return chosen
    latest = _read(found[-1])
    if latest is None:
        raise ConfigError(
            f"{found[-1]} was not saved by fit. Call pipe.load on it, and give fit another folder; or call pipe.load "
            f"on a checkpoint that fit saved to {path}, to go on from that."
        )
    if ending := history.endings.get(path.resolve()):
        return _after_own_run(latest, ending, history, steps)
    if latest.at.step == 0:  # it holds no work, and its script may have been mended
        return None
    # A script that is run again does the same before fit, so its pipeline is where the run began, or is new.
    began = latest.at.key[1]
    if chosen and steps != began and chosen.at.key == latest.at.key:  # a copy of one of the run's checkpoints
        return chosen
    if loaded and (loaded_here or not _is_origin(latest, history, steps)):
        what = f"the weights of {loaded.folder}" if history.model_only else str(loaded.folder)
        raise _conflict(latest, f"has loaded {what}, which the run did not begin from")
    if steps not in (0, began):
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
    if last is None or last.at.step or last.at.key[1]:
        return None
    mark = rotation.mark_of(last.folder)
    if mark is None or mark.permanent:
        return None
    return last.folder


def refusal(start: Start, difference: str, finished: bool = False) -> ConfigError:
    remedy = "Give the same to resume it, or another folder for a new run."
    if not finished:
        remedy += f' To go on from it all the same, call pipe.load("{start.folder}") before fit.'
    return ConfigError(f"The run in {start.folder} has made {start.at.step} steps, but {difference}. {remedy}")


def _after_own_run(latest: Start, ending: Ending, history: History, steps: int) -> Start:
    if ending.checkpoint == latest.folder.resolve():
        return latest._replace(load=False, ahead=steps != ending.steps or history.edited)
    since = "since another job has gone on with the run" if ending.checkpoint else "since fit failed"
    if steps != ending.steps:
        raise _conflict(latest, f"has been trained further {since}")
    if history.new_weights:
        raise _conflict(latest, f"has been given other weights {since}")
    return latest


def _is_origin(latest: Start, history: History, steps: int) -> bool:
    """Return whether what the user has loaded is what the run began from."""
    assert history.loaded is not None
    if steps != latest.at.key[1]:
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
        f"The run in {latest.folder} has made {latest.at.step} steps, but the pipeline {fact}, and resuming would "
        f'undo that. Give fit another folder to go on as the pipeline is, or call pipe.load("{latest.folder}") first.'
    )


def _read(folder: Path) -> Start | None:
    checkpoint = Checkpoint(folder)
    if not checkpoint.has("caller", "fit"):
        return None
    return _start(folder, checkpoint.section("caller"))


def _start(folder: Path, caller: dict[str, Any]) -> Start:
    setup = Setup(**caller["fit_setup"]) if "fit_setup" in caller else None
    return Start(folder, Position(**caller["fit"]), setup, caller["extra"])
