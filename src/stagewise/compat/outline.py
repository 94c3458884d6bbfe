"""What other processes are shown of a module that the program has built in one of them, and that need not pickle."""

from torch import nn


def outline(module: nn.Module) -> nn.Module:
    """The same tensors under the same names, with none of the code."""
    bare = nn.Module()
    for name, parameter in module.named_parameters(recurse=False):
        bare.register_parameter(name, parameter)
    for name, buffer in module.named_buffers(recurse=False):
        bare.register_buffer(name, buffer)
    for name, child in module.named_children():
        bare.add_module(name, outline(child))
    return bare
