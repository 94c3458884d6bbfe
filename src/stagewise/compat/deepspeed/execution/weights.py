"""The tensors that the pipeline trains for a stage.

Without fp16 or bf16, those are the module's parameters. With either, the module is converted to 16 bits, and the
pipeline trains an fp32 master copy of each parameter.
"""

import functools

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.model.module import PipelineModule


class Weights:
    """A stage's parameters and their masters, by name.

    Constructing it converts the module to the configuration's type. It also changes the optimizer's groups in place,
    so that they hold the trained tensors, and none of other stages.
    """

    def __init__(self, module: PipelineModule, optimizer: Optimizer, config: Config) -> None:
        in_optimizer = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        in_layers = {*module.parameters(), *module.other_stages_parameters()}
        # The optimizer may also have parameters that no module registers, such as one in a function's closure.
        loose = nn.ParameterList(parameter for parameter in in_optimizer if parameter not in in_layers)
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        """The tensors that the program's layers compute with."""
        self.parameters.update(loose.named_parameters("loose"))
        self._masters = _convert(module, config.dtype, config.buffer_dtype) if config.dtype else {}
        self.trained = {name: self.master(parameter) for name, parameter in self.parameters.items()}
        """For each parameter, its master if it has one, or else the parameter itself."""
        visible = [nn.ParameterList(self.trained.values())] if config.dtype else [module, loose]
        self.tree = nn.ModuleList(visible)
        """The module through which the pipeline finds this stage's tensors."""
        names = {parameter: name for name, parameter in self.parameters.items()}
        self.group_names = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
        """The names in each optimizer group, in the program's order, with None for another stage's parameter."""
        for group in optimizer.param_groups:
            group["params"] = [self.master(parameter) for parameter in group["params"] if parameter in names]
        for parameter in self._masters.keys() & optimizer.state.keys():
            optimizer.state[self._masters[parameter]] = optimizer.state.pop(parameter)

    def master(self, parameter: Tensor) -> Tensor:
        """Return the fp32 master of `parameter`, or `parameter` itself if it has none."""
        return self._masters.get(parameter, parameter)

    def copy_masters_to_module(self) -> None:
        for parameter, master in self._masters.items():
            parameter.detach().copy_(master.detach())

    def copy_module_to_masters(self) -> None:
        for parameter, master in self._masters.items():
            master.detach().copy_(parameter.detach())


def _convert(module: nn.Module, dtype: torch.dtype, buffer_dtype: torch.dtype | None) -> dict[Tensor, Tensor]:
    """Convert `module` in place, and return each trainable parameter's master, in which its gradients add up."""
    masters: dict[Tensor, Tensor] = {}
    for parameter in filter(Tensor.is_floating_point, module.parameters()):
        parameter.data = parameter.data.to(dtype)
        if parameter.requires_grad:
            masters[parameter] = master = nn.Parameter(parameter.detach().float())
            parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
    for layer in module.modules():
        # A normalization kernel needs its running statistics to have the type of its weight.
        new_dtype = dtype if getattr(layer, "track_running_stats", False) else buffer_dtype
        for buffer in filter(Tensor.is_floating_point, layer.buffers(recurse=False)):
            buffer.data = buffer.data.to(new_dtype or buffer.dtype)
    return masters


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Add a parameter's 16-bit gradient to its master's, and clear it."""
    gradient = parameter.grad
    if gradient is None:
        return
    parameter.grad = None
    if master.grad is None:
        master.grad = gradient.float()
    else:
        master.grad.add_(gradient)
