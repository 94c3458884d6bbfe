"""Send the metrics to the trackers that --report-to names, through accelerate. Without that flag, nothing is sent."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stagewise.cli.extras import require
from stagewise.cli.terminal import is_first, warn
from stagewise.cli.tuning.recipe import Recipe
from stagewise.errors import ConfigError, unknown

Report = Callable[[int, dict[str, float]], None]
"""Takes a step's number and its figures."""

_PROJECT = "stagewise"


def check(names: Sequence[str]) -> None:
    """Refuse a tracker that is unknown or is not installed."""
    if not names:
        return
    require("accelerate", "--report-to")
    from accelerate import tracking

    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise ConfigError(unknown("tracker", name, tracking.LOGGER_TYPE_TO_CLASS))
        if name == "tensorboard":
            require(name, "--report-to tensorboard")
        elif name not in map(str, tracking.get_available_trackers()):
            raise ConfigError(f"--report-to {name} needs that tracker's library. Run: pip install {name}")


@contextlib.contextmanager
def reporting(names: Sequence[str], folder: Path, recipe: Recipe) -> Iterator[Report]:
    """Start the trackers in the first process, and yield the function that reports to them.

    A tracker that fails during the run is dropped with a warning, since the run matters more than its curves.
    """
    trackers = {name: _started(name, folder, recipe) for name in names if is_first()}

    def tell(call: Callable[[Any], object]) -> None:
        for name, tracker in list(trackers.items()):
            try:
                call(tracker)
            except Exception as error:  # It may come from the tracker's library, from the network or from the disk.
                warn(f"Nothing more is reported to {name}, which has failed: {error}")
                del trackers[name]

    try:
        yield lambda step, figures: tell(lambda tracker: tracker.log(figures, step=step))
    finally:
        tell(lambda tracker: tracker.finish())


def _started(name: str, folder: Path, recipe: Recipe) -> Any:
    from accelerate import PartialState, tracking
    from accelerate.utils import patch_environment

    # The trackers ask accelerate which process they are in. It must not join the job, which only this process would do.
    with patch_environment(world_size=1, rank=0, local_rank=-1, omp_num_threads=os.environ.get("OMP_NUM_THREADS", 1)):
        PartialState(cpu=True)
    cls = tracking.LOGGER_TYPE_TO_CLASS[name]
    settings = {key: value for key, value in dataclasses.asdict(recipe).items() if value is not None}
    try:
        tracker = cls(_PROJECT, str(folder)) if cls.requires_logging_directory else cls(_PROJECT)
        tracker.start()
        tracker.store_init_configuration(settings)
    except Exception as error:
        raise ConfigError(f"Cannot start the tracker {name}: {error}. Set it up, or leave it out.") from None
    return tracker
