"""What `fit` stores in a checkpoint. The names of these classes' fields are part of the format."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Position:
    """How far a run has got."""

    key: list[int]
    """The root of the data's RNG keys: the pipeline's seed, and the pipeline's step count when the run began."""
    generators: list[Tensor]
    """The states that the data's `torch.Generator`s had when the epoch began."""
    step: int = 0
    epoch: int = 0
    batch: int = 0
    """The number of this epoch's batches that are done."""
    fingerprint: str = ""
    """The fingerprint of the last batch that is done."""
    loss: float = math.nan
    evaluation: dict[str, Any] | None = None
    """The fields of the last `EvalReport`."""
    skipped: int = 0


@dataclass
class Setup:
    """How a run was set up. It tells a script that resumes the run from a script that means another run."""

    options: dict[str, str]
    """The settings of the optimizer and the scheduler, `clip_norm`, `precision` and `ema`, as text."""
    origin: int | None = None
    """The checksum of the weights that the user loaded before the run began."""
    new_weights: bool = False
    """Whether the user called `load_state_dict` before the run began."""
    lr: float | None = None
    """The learning rate that the user set before the run began."""
    length: int | None = None
    """The number of batches in an epoch, if the data has a length."""
    first: dict[str, Any] | None = None
    """The first batch's `fingerprint`, with the `epoch` and the `generators` with which to fetch that batch again."""
