"""Find the weights that the stages of a `PipelineModule` share."""

import warnings
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise.compat.deepspeed.model.specs import TiedLayerSpec


class Tie(NamedTuple):
    """One tied weight: an attribute of the module that the `TiedLayerSpec`s of one key share."""

    key: str
    attribute: str
    stages: list[int]
    """The pipeline ranks that have the module, in order."""
    plain_positions: list[int]
    """The positions of the layers that have no `forward_fn`. Only those get a file in a checkpoint."""

    def weight(self, module: Any) -> Tensor:
        """Return the copy that this process's `PipelineModule` has."""
        return attrgetter(self.attribute)(module.tied_modules[self.key])


def ties_of(module: Any) -> list[Tie]:
    """Return the whole model's tied weights. The list is the same in every process."""
    specs_by_key: dict[str, dict[int, TiedLayerSpec]] = {}
    for position, layer in enumerate(module._layer_specs):
        if isinstance(layer, TiedLayerSpec):
            specs_by_key.setdefault(layer.key, {})[position] = layer
    ties = []
    for key, specs in specs_by_key.items():
        stages = sorted({module.stage_owner(position) for position in specs})
        plain_positions = [position for position, spec in specs.items() if spec.forward_fn is None]
        first_spec = specs[min(specs)]
        ties += [Tie(key, attribute, stages, plain_positions) for attribute in first_spec.tied_weight_attr]
    return ties


def warn_of_untied_sharing(module: Any) -> None:
    """Warn if built modules on different stages share a trainable parameter."""
    first_stage: dict[Tensor, int] = {}
    for position, layer in enumerate(module._layer_specs):
        if not isinstance(layer, nn.Module):
            continue
        stage = module.stage_owner(position)
        trainable = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        if any(first_stage.setdefault(parameter, stage) != stage for parameter in trainable):
            message = f"Layer {position} shares a parameter with an earlier stage, and each will train its own copy"
            warnings.warn(f"{message}, as in DeepSpeed. Use TiedLayerSpec to keep them equal.", stacklevel=3)
