"""Save and load a checkpoint's section with the float32 masters of 16-bit weights."""

import warnings

from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.optim.masters import Masters
from stagewise.runtime.saving import shadows


def sections(model: LocalModel, masters: Masters) -> Sections:
    """Return the masters that this worker writes. A model without any gets no section."""
    entries = shadows.entries(model, masters.values)
    return {"masters": entries} if entries else {}


def check(model: LocalModel, checkpoint: Checkpoint, resuming: bool) -> None:
    """Verify the checksums of what this worker will load, and warn if a run goes on without its masters."""
    if model.options.precision:
        checkpoint.check("masters", model.param_placement.updated, model.param_placement.region)
    elif resuming and checkpoint.names("masters") and model.context.global_rank == 0:
        warnings.warn(
            f"{checkpoint.folder} has float32 master weights, but this pipeline will update the 16-bit weights "
            "themselves. Give it precision= to keep the masters.",
            stacklevel=1,
        )


def load(model: LocalModel, masters: Masters, checkpoint: Checkpoint) -> None:
    """Replace this worker's masters. Where the checkpoint has none, the master begins at the loaded weight."""
    if model.options.precision:
        shadows.read(model, checkpoint, "masters", masters.values, masters.device)
