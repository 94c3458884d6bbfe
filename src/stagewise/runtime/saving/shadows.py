"""Save and load the tensors that shadow the weights, one for each: the moving average and the float32 masters.

Each kind has a section of the checkpoint. A weight without an entry there is its own average, or its own master.
"""

import warnings

from torch import Tensor

from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.model.state.gradients import laid_out_like
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.optim.optimizer import Optimization

_WARNINGS = {
    "average": (
        "a moving average of the weights, which this pipeline will neither update nor save. "
        "Give it ema= to keep the average."
    ),
    "masters": (
        "float32 master weights, but this pipeline will update the 16-bit weights themselves. "
        "Give it precision= to keep the masters."
    ),
}
"""For each section, what a run loses if it resumes without the option for it."""


def sections(model: LocalModel, optimization: Optimization) -> Sections:
    """Return the shadows that this worker writes, by their weights' names. A kind that it has none of is left out."""
    owned = model.param_placement.owned()
    return {
        section: {name: shadows[weight] for name, weight in owned.items() if weight in shadows}
        for section, shadows in _kept(model, optimization).items()
        if shadows
    }


def check(model: LocalModel, optimization: Optimization, checkpoint: Checkpoint, resuming: bool) -> None:
    """Verify the checksums of what this worker will load, and warn if a run goes on without some of its shadows."""
    for section, warning in _WARNINGS.items():
        if section in _kept(model, optimization):
            checkpoint.check(section, model.param_placement.updated, model.param_placement.region)
        elif resuming and checkpoint.names(section) and model.context.global_rank == 0:
            warnings.warn(f"{checkpoint.folder} has {warning}", stacklevel=1)


def load(model: LocalModel, optimization: Optimization, checkpoint: Checkpoint) -> None:
    """Replace the shadows of the weights that this worker updates."""
    placement = model.param_placement
    for section, shadows in _kept(model, optimization).items():
        shadows.clear()
        for name, weight in placement.updated.items():
            if (value := checkpoint.read(section, name, placement.region(name))) is not None:
                shadows[weight] = laid_out_like(weight, value.to(optimization.masters.device))


def _kept(model: LocalModel, optimization: Optimization) -> dict[str, dict[Tensor, Tensor]]:
    """Return the kinds of shadow that the pipeline's options call for, by their sections."""
    kept = {}
    if optimization.average:
        kept["average"] = optimization.average.values
    if model.options.precision:
        kept["masters"] = optimization.masters.values
    return kept
