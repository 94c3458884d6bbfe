"""Every private name that Stagewise needs: PyTorch's here, and other libraries' in a module for each.

Each has a test, in tests/private/test_private.py or tests/private/test_private_libraries.py.
"""

import contextlib
import datetime
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from stagewise.private import peft as peft
from stagewise.private import ray as ray
from stagewise.private import transformers as transformers

_ENGINE: Any = torch.autograd.Variable._execution_engine


def version(tensor: Tensor) -> int:
    """How often the tensor's memory has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def backward(roots: Sequence[Any], gradients: Sequence[Tensor]) -> None:
    """`torch.autograd.backward` without its checks in Python, which take longer than a small stage's arithmetic."""
    _ENGINE.run_backward(tuple(roots), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


class DispatchMode(TorchDispatchMode):
    """Sees every operation that reaches a kernel, those of backward included."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each one's, computed in `dtype`; on a GPU, with few kernels."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def accumulating() -> bool:
    """Whether the running backward fills `.grad`, as `backward()` does and `autograd.grad()` does not."""
    return torch.autograd._is_checkpoint_valid()


def gradient_hooks(tensor: Tensor) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks that run before a gradient is added to `tensor.grad`, and those that run after."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [*before.values()] if before else [], [*after.values()] if after else []


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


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


def gloo_options(address: str, timeout: datetime.timedelta) -> Any:
    """For a group that listens at this address, and not at the one that the host's name resolves to."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], timeout
    return options


def persistent_buffers(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that a state dict has."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def mesh_without_groups(device_type: str, grid: Tensor, names: tuple[str, ...], rank: int) -> DeviceMesh:
    """A mesh that tells the layout, where there is no process group for it."""
    return DeviceMesh(device_type, grid, mesh_dim_names=names, _init_backend=False, _rank=rank)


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


def packed_by_hooks(node: Any) -> list[Any]:
    """What `saved_tensors_hooks` have made of the tensors that an autograd node has saved."""
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [own for item in found for own in (item if isinstance(item, tuple | list) else [item]) if own is not None]
    return [own.data for own in saved if own.unpack_hook is not None]


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward is under way."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its `forward`."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(tables)


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of the hooks that run before the module's forward, and of those that run after."""
    return module._forward_pre_hooks, module._forward_hooks


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The tables of a module's hooks for forward and backward, and those that say how they are called."""
    return tuple(vars(module)[name] for name in MODULE_TABLES[3:])


MODULE_TABLES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
"""The attributes in which a module keeps its tensors, its children and its hooks."""

BACKWARD_HOOK_KIND = "_is_full_backward_hook"
"""The attribute that must be set for a module's backward hooks to run."""

CALL = "_compiled_call_impl"
"""An instance attribute that, if set, a module runs when it is called."""


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling the module runs now, hooks included."""
    return module._compiled_call_impl or module._call_impl


def base(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def become(tensor: Tensor, other: Tensor) -> None:
    """Give an object the data and history of `other`, which is used up.

    `torch.utils.swap_tensors` would do, but it refuses a tensor to which there is a weak reference.
    """
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = type(other)


def in_custom_function() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


def checkpoint_region() -> object | None:
    """An object that stands for the innermost running checkpoint with `use_reentrant=False`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def innermost_mode() -> object | None:
    return torch.overrides._get_current_function_mode()


def argument_names(operator: object) -> list[str]:
    """The names of a torch operator's arguments; none for anything else."""
    return [argument.name for argument in getattr(getattr(operator, "_schema", None), "arguments", ())]


def portable_specs(program: torch.export.ExportedProgram) -> tuple[Any, Any]:
    """An exported program's arguments and result, each with its leaves replaced by their numbers."""
    inputs, outputs = program.call_spec.in_spec, program.call_spec.out_spec
    return tuple(spec.unflatten(range(spec.num_leaves)) for spec in (inputs, outputs))


def flatten_call(numbered: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """The leaves of a call in the program's order, or None if it has another structure."""
    ordered = {key: kwargs[key] for key in numbered[1] if key in kwargs} | kwargs
    flat, spec = pytree.tree_flatten((args, ordered))
    return flat if spec == pytree.tree_structure(numbered) else None


def unflatten(numbered: Any, flat: Any) -> Any:
    return pytree.tree_map(lambda number: flat[number], numbered)


def bare_guard(guard: nn.Module) -> Callable[..., None]:
    """The function that checks an exported program's inputs, without dynamo's wrapper, which cannot be pickled."""
    return inspect.getclosurevars(guard.forward).nonlocals.get("func", guard.forward)


def own_connection(store: dist.Store) -> dist.Store:
    """The same store on a new connection, which a long wait on the old one does not hold up."""
    return store.clone()  # type: ignore[attr-defined]


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    given = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    return [given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def flop_formula(operator: Any) -> Callable[..., int] | None:
    """Torch's count of an operator's arithmetic, if any. It takes the arguments, and the result as `out_val`."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator.overloadpacket)


GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
"""What `F.grouped_mm` runs."""

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@contextlib.contextmanager
def compiler_settings(limit: int, on_start: Callable[[], None]) -> Iterator[None]:
    """A context in which a function may be compiled `limit` times, and `on_start` is called as compiling begins."""
    dynamo: Any = torch._dynamo
    callback = dynamo.callback_handler.register_start_callback(lambda _: on_start())
    try:
        with dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=max(limit, 256)):
            yield
    finally:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset` removes all callbacks
            dynamo.callback_handler.remove_start_callback(callback)


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """`torch.compile`'s own backend, but with torch's random kernels, so that the draws are those of an eager run."""
    from torch._inductor import compile

    return compile(graph, inputs, {"fallback_random": True})


def is_compiled(node: object) -> bool:
    """Whether an autograd node stands for a compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


def never_compile(function: Any) -> None:
    """As `torch.compiler.disable`, but in place, so that the compiler need not be imported to define the function."""
    from torch._dynamo import eval_frame, types

    skip = types.FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, types.FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook runs before or after this optimizer's step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def has_global_hooks() -> bool:
    """Whether there are hooks for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def no_dispatch_modes() -> Any:
    """A context in which the active `TorchDispatchMode`s rest."""
    return torch.utils._python_dispatch._disable_current_modes()


def drop_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """End the routing of allocations to a CUDA graph's pool."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a `torch.func` transform has wrapped the tensor, which then has no storage of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)
