"""The tensors that the pipeline trains for a stage."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.model.dualpipev import DualPipeVModule
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.model.ties import ties_of


class Weights:
    """A stage's parameters, by name.

    Constructing it converts the module to the configuration's type. It also changes the optimizer's groups in place,
    so that they hold no parameters of other stages.
    """

    def __init__(self, module: PipelineModule, optimizer: Optimizer, config: Config) -> None:
        in_optimizer = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        built_layers = nn.ModuleList(layer for layer in module._layer_specs if isinstance(layer, nn.Module))
        in_layers = {*module.parameters(), *built_layers.parameters()}  # Other stages run some of those layers.
        # The optimizer may also have parameters that no module registers, such as one in a function's closure.
        loose = nn.ParameterList(parameter for parameter in in_optimizer if parameter not in in_layers)
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.parameters.update(loose.named_parameters("loose"))
        if config.dtype:
            _convert(module, config.dtype, config.buffer_dtype)
        self.trees = [nn.ModuleList([module, loose])]
        """For each of this process's stages, the module through which the pipeline finds its tensors."""
        if isinstance(module, DualPipeVModule):
            self.trees = _by_phase(module, nn.ParameterList(self.parameters.values()))
        names = {parameter: name for name, parameter in self.parameters.items()}
        ties = [tie for tie in ties_of(module) if len(tie.stages) > 1 and module.stage_id in tie.stages]
        keys = {tie.weight(module): (tie.key, tie.attribute) for tie in ties}  # A weight may have only one key.
        self.tied: dict[Hashable, Tensor] = {key: weight for weight, key in keys.items() if weight in names}
        """This stage's copies of the parameters that other stages have too."""
        self.group_names = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
        """The names in each optimizer group, in the program's order, with None for another stage's parameter."""
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter in names]


def _by_phase(module: DualPipeVModule, parameters: nn.ParameterList) -> list[nn.ModuleList]:
    """Divide the modules between the two phases. Both get all parameters, since a function or the loss may use any."""
    way_up = [layer for layer in module.phase_funcs[1] if isinstance(layer, nn.Module)]
    others = [child for child in module.children() if child not in way_up or child in module.phase_funcs[0]]
    return [nn.ModuleList([*others, parameters]), nn.ModuleList([*way_up, parameters])]


def _convert(module: nn.Module, dtype: torch.dtype, buffer_dtype: torch.dtype | None) -> None:
    """Convert `module` to 16 bits in place."""
    for parameter in filter(Tensor.is_floating_point, module.parameters()):
        parameter.data = parameter.data.to(dtype)
    for layer in module.modules():
        # A normalization kernel needs its running statistics to have the type of its weight.
        new_dtype = dtype if getattr(layer, "track_running_stats", False) else buffer_dtype
        for buffer in filter(Tensor.is_floating_point, layer.buffers(recurse=False)):
            buffer.data = buffer.data.to(new_dtype or buffer.dtype)
