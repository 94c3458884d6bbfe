"""Save and load a checkpoint's section with the moving average of the weights."""

import warnings

import torch

from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.optim.average import Average
from stagewise.runtime.saving import shadows


def sections(model: LocalModel, average: Average | None) -> Sections:
    """Return the averages that this worker writes. A weight that is its own average has no entry."""
    if average is None:
        return {}
    return {"average": shadows.entries(model, average.values)}


def check(model: LocalModel, average: Average | None, checkpoint: Checkpoint, resuming: bool) -> None:
    """Verify the checksums of what this worker will load, and warn if a run goes on without its average."""
    if average:
        checkpoint.check("average", model.param_placement.updated, model.param_placement.region)
    elif resuming and checkpoint.names("average") and model.context.global_rank == 0:
        warnings.warn(
            f"{checkpoint.folder} has a moving average of the weights, which this pipeline will neither update nor "
            "save. Give it ema= to keep the average.",
            stacklevel=1,
        )


def load(model: LocalModel, average: Average | None, checkpoint: Checkpoint, device: torch.device) -> None:
    """Replace this worker's averages. Where the checkpoint has none, the average begins at the loaded weight."""
    if average is not None:
        shadows.read(model, checkpoint, "average", average.values, device)
