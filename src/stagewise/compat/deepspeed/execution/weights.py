"""The tensors that the pipeline trains for a stage: its parameters, or fp32 masters if those have 16 bits."""

import functools

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.model.module import PipelineModule


class Weights:
    """Converts the module, and points the optimizer at what is trained."""

    def __init__(self, module: PipelineModule, optimizer: Optimizer, config: Config) -> None:
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        known = {*module.parameters(), *module.other_parameters()}
        loose = nn.ParameterList(parameter for parameter in given if parameter not in known)  # in closures, say
        parameters: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(loose.named_parameters("loose"))}
        self._masters = _convert(module, config.dtype, config.buffer_dtype) if config.dtype else {}
        self.has_masters = config.dtype is not None
        self.parameters = parameters
        self.trained = {name: self.master(parameter) for name, parameter in parameters.items()}
        self.tree = nn.ModuleList([nn.ParameterList(self.trained.values())] if self.has_masters else [module, loose])
        """All that the pipeline gets to see."""
        names = {parameter: name for name, parameter in parameters.items()}
        self.groups = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
        """The optimizer's parameters as they were given, with None for those of other stages."""
        for group in optimizer.param_groups:
            group["params"] = [self.master(parameter) for parameter in group["params"] if parameter in names]
        for parameter in self._masters.keys() & optimizer.state.keys():
            optimizer.state[self._masters[parameter]] = optimizer.state.pop(parameter)

    def master(self, parameter: Tensor) -> Tensor:
        return self._masters.get(parameter, parameter)

    def round_to_module(self) -> None:
        for parameter, master in self._masters.items():
            parameter.detach().copy_(master.detach())

    def take_from_module(self) -> None:
        for parameter, master in self._masters.items():
            master.detach().copy_(parameter.detach())


def _convert(module: nn.Module, dtype: torch.dtype, buffer_dtype: torch.dtype | None) -> dict[Tensor, Tensor]:
    """Returns each trainable parameter's master, in which its gradients add up."""
    masters: dict[Tensor, Tensor] = {}
    for parameter in filter(Tensor.is_floating_point, module.parameters()):
        parameter.data = parameter.data.to(dtype)
        if parameter.requires_grad:
            masters[parameter] = master = nn.Parameter(parameter.detach().float())
            parameter.register_post_accumulate_grad_hook(functools.partial(_pass_gradient, master))
    for layer in module.modules():
        # A norm's kernel needs its statistics to be of its weight's type.
        wanted = dtype if getattr(layer, "track_running_stats", False) else buffer_dtype
        for buffer in filter(Tensor.is_floating_point, layer.buffers(recurse=False)):
            buffer.data = buffer.data.to(wanted or buffer.dtype)
    return masters


def _pass_gradient(master: Tensor, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
