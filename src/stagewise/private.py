"""Every private PyTorch name that Stagewise needs. Each has a test in tests/test_private.py."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def version(tensor: Tensor) -> int:
    """How often the tensor's memory has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def accumulating() -> bool:
    """Whether the running backward fills `.grad`, as `backward()` does and `autograd.grad()` does not."""
    return torch.autograd._is_checkpoint_valid()


def gradient_hooks(tensor: Tensor) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks that run before a gradient is added to `tensor.grad`, and those that run after."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [*before.values()] if before else [], [*after.values()] if after else []


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters. Writing here skips the checks of `setattr`."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers. Writing here skips the checks of `setattr`."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    """The module's children, repeated ones included."""
    return module._modules


def plain_tensors() -> Any:
    """A context in which neither tensor subclasses nor modes intercept operations."""
    return torch._C.DisableTorchFunction()


def default_store() -> dist.Store:
    """The key-value store behind the user's own process group."""
    return dist.distributed_c10d._get_default_store()


def transforming() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def nccl_options(timeout: datetime.timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """A context in which the active `TorchFunctionMode`s rest, while tensor subclasses still intercept."""
    popped = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(popped):
            torch.overrides._push_mode(mode)


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """A context without the active `saved_tensors_hooks`."""
    popped = []
    while hooks := torch._C._autograd._top_saved_tensors_default_hooks(False):
        popped.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its `forward`."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(tables)
