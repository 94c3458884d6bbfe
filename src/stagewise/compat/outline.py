"""Make a picklable skeleton of a module.

A pipeline shows each layer to the other processes by pickling it. Programs for the original libraries build a stage
in one process only, so its code need not be picklable, and the adapters send the skeleton instead.
"""

from torch import nn


def outline(module: nn.Module) -> nn.Module:
    """Return a tree of plain `nn.Module`s that has the parameters and buffers of `module` under the same names."""
    skeleton = nn.Module()
    for name, parameter in module.named_parameters(recurse=False):
        skeleton.register_parameter(name, parameter)
    for name, buffer in module.named_buffers(recurse=False):
        skeleton.register_buffer(name, buffer)
    for name, child in module.named_children():
        skeleton.add_module(name, outline(child))
    return skeleton
