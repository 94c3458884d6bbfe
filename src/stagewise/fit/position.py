"""What `fit` stores in a checkpoint. The fields of these classes are part of the format."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Position:
    """Where a run is."""

    key: list[int]
    """The root of the data's randomness: the pipeline's seed, and its steps when the run began."""
    generators: list[Tensor]
    """The states of the data's own generators when the epoch began."""
    step: int = 0
    epoch: int = 0
    batch: int = 0
    """How many of the epoch's batches are done."""
    fingerprint: str = ""
    """Of the last of those."""
    loss: float = math.nan
    evaluation: dict[str, Any] | None = None
    skipped: int = 0


@dataclass
class Setup:
    """What a run was given, to tell a script that resumes it from another."""

    options: dict[str, str]
    origin: int | None = None
    """The checksum of the weights that the user loaded before the run began."""
    new_weights: bool = False
    """Whether the user called `load_state_dict` before the run began."""
    lr: float | None = None
    """The rate that the user set before the run began."""
    length: int | None = None
    """The number of batches, if the data knows it."""
    first: dict[str, Any] | None = None
    """The first batch's `fingerprint`, with the `epoch` and the `generators` that give it again."""
