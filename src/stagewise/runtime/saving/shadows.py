"""Save and load tensors that shadow the weights, one for each, as a moving average and float32 masters do."""

import torch
from torch import Tensor

from stagewise.checkpoint.manifest import Checkpoint
from stagewise.model.state.gradients import laid_out_like
from stagewise.runtime.local_model import LocalModel


def entries(model: LocalModel, shadows: dict[Tensor, Tensor]) -> dict[str, Tensor]:
    """Return the shadows that this worker writes, by their weights' names."""
    return {name: shadows[weight] for name, weight in model.param_placement.owned().items() if weight in shadows}


def read(
    model: LocalModel, checkpoint: Checkpoint, section: str, shadows: dict[Tensor, Tensor], device: torch.device
) -> None:
    """Replace `shadows` with what the section has for the weights that this worker updates."""
    placement = model.param_placement
    shadows.clear()
    for name, weight in placement.updated.items():
        if (value := checkpoint.read(section, name, placement.region(name))) is not None:
            shadows[weight] = laid_out_like(weight, value.to(device))
