"""Every private name that Stagewise needs: PyTorch's here, and other libraries' in a module for each.

A new release may change any of them, so each has a test, in tests/private/.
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

from stagewise.private import lightning as lightning
from stagewise.private import peft as peft
from stagewise.private import ray as ray
from stagewise.private import transformers as transformers

# Tensors


def version(tensor: Tensor) -> int:
    """Return how often the tensor's memory has been changed in place. An inference tensor has no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def become(tensor: Tensor, other: Tensor) -> None:
    """Give the Python object `tensor` the data, autograd history and class of `other`, which must not be used again.

    `torch.utils.swap_tensors` would do, but it refuses a tensor to which there is a weak reference.
    """
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = type(other)


def without_storage(cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor of a subclass that has no data, and so must handle every operation itself."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def is_wrapped(tensor: Tensor) -> bool:
    """Return whether a `torch.func` transform has wrapped the tensor, which then has no storage of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Return each tensor's L2 norm, computed in `dtype`. On a GPU this takes only a few kernels."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def zero_all(tensors: list[Tensor]) -> None:
    """Fill the tensors with zeros. On a GPU this takes only a few kernels."""
    torch._foreach_zero_(tensors)


# Autograd

_ENGINE: Any = torch.autograd.Variable._execution_engine


def backward(roots: Sequence[Any], gradients: Sequence[Tensor]) -> None:
    """Run `torch.autograd.backward` without its checks in Python, which take longer than a small stage's arithmetic."""
    _ENGINE.run_backward(tuple(roots), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


def accumulating() -> bool:
    """Return whether the running backward fills `.grad`, as `backward()` does and `autograd.grad()` does not."""
    return torch.autograd._is_checkpoint_valid()


def in_custom_function() -> bool:
    """Return whether the forward of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


def transforming() -> bool:
    """Return whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def gradient_hooks(tensor: Tensor) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Return the hooks that run before a gradient is added to `tensor.grad`, and those that run afterwards."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [*before.values()] if before else [], [*after.values()] if after else []


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


GRADIENT_HOOK_GETTERS = [getattr(Tensor, name).__get__ for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
"""The functions that a tensor subclass is given when `has_gradient_hooks` looks at it."""


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """Suspend the active `saved_tensors_hooks`."""
    popped = []
    while hooks := torch._C._autograd._top_saved_tensors_default_hooks(False):
        popped.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def checkpoint_region() -> object | None:
    """Return an object that identifies the innermost running checkpoint with `use_reentrant=False`, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


# Modules

MODULE_TABLES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
"""The attributes in which a module keeps its tensors, its children and its hooks."""

BACKWARD_HOOK_KIND = "_is_full_backward_hook"
"""The attribute that must be set for a module's backward hooks to run."""

CALL = "_compiled_call_impl"
"""The instance attribute that, if it is set, runs in place of a module's hooks and `forward`."""


def call_of(module: nn.Module) -> Callable[..., Any]:
    """Return the function that a call of the module runs at present, hooks included."""
    return module._compiled_call_impl or module._call_impl


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict of the module's own parameters. Writing to it skips the checks of `setattr`."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict of the module's own buffers. Writing to it skips the checks of `setattr`."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict of the module's children. Unlike `named_children`, it lists a repeated child each time."""
    return module._modules


def set_child_table(module: nn.Module, children: dict[str, nn.Module | None]) -> None:
    """Give a module another `child_table`."""
    vars(module)["_modules"] = children


def persistent_buffers(root: nn.Module) -> set[str]:
    """Return the full names of the model's buffers that appear in a state dict."""
    return {
        f"{path}.{key}".lstrip(".")
        for path, module in root.named_modules()
        for key in module._buffers.keys() - module._non_persistent_buffers_set
    }


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Return the dicts of a module's forward and backward hooks, and the dicts that say how to call them."""
    return tuple(vars(module)[name] for name in MODULE_TABLES[3:])


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the dict of the hooks that run before the module's forward, and the dict of those that run after."""
    return module._forward_pre_hooks, module._forward_hooks


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the module's own forward and backward hooks."""
    return [hook for table in hook_tables(module)[:4] for hook in table.values()]


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module itself has any forward or backward hooks."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(tables)


def has_global_hooks() -> bool:
    """Return whether any hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


# Optimizers


def note_optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell the optimizer's schedulers that it has taken a step, or they warn that they were called first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether any hook runs before or after this optimizer's step."""
    instance_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(instance_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


# Modes

plain_tensors: Callable[[], Any] = torch._C.DisableTorchFunction
"""Returns a context in which neither tensor subclasses nor torch function modes intercept operations."""


def innermost_mode() -> object | None:
    """Return the `TorchFunctionMode` that was entered last, or None."""
    return torch.overrides._get_current_function_mode()


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Suspend the active `TorchFunctionMode`s. Tensor subclasses still intercept operations."""
    popped = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(popped):
            torch.overrides._push_mode(mode)


class DispatchMode(TorchDispatchMode):
    """A base class for modes that see every operation that reaches a kernel, including those of backward."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the mode's first use would import the compiler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def no_dispatch_modes() -> Any:
    """Return a context that suspends the active `TorchDispatchMode`s."""
    return torch.utils._python_dispatch._disable_current_modes()


# Operators

GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
"""The operator that `F.grouped_mm` runs."""

grouped_product = torch._grouped_mm
"""The function that a `TorchFunctionMode` sees for `F.grouped_mm`."""

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def argument_names(operator: object) -> list[str]:
    """Return the names of a torch operator's arguments, or an empty list for anything but an operator."""
    return [argument.name for argument in getattr(getattr(operator, "_schema", None), "arguments", ())]


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that a torch operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    by_name = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    return [by_name.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def flop_formula(operator: Any) -> Callable[..., int] | None:
    """Return torch's FLOP formula for an operator, if any. It takes the arguments, and the result as `out_val`."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator.overloadpacket)


# torch.distributed


def default_store() -> dist.Store:
    """Return the key-value store behind the user's default process group."""
    return dist.distributed_c10d._get_default_store()


def clone_store(store: dist.Store) -> dist.Store:
    """Return the same store on a new connection, which a long wait on the old connection does not block."""
    return store.clone()  # type: ignore[attr-defined]


def gloo_options(address: str, timeout: datetime.timedelta) -> Any:
    """Return options for a gloo process group that listens at `address`, and not where the host's name resolves to."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], timeout
    return options


def nccl_options(timeout: datetime.timedelta) -> Any:
    """Return options for an NCCL process group with this timeout."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def all_gather(group: Any, output: Tensor, input: Tensor) -> Any:
    """Start `all_gather_into_tensor` on a process group that is not registered, and return its `Work`."""
    return group._allgather_base(output, input, dist.distributed_c10d.AllgatherOptions())


def reduce_scatter(group: Any, output: Tensor, input: Tensor) -> Any:
    """Start `reduce_scatter_tensor` on a process group that is not registered, and return its `Work`."""
    return group._reduce_scatter_base(output, input, dist.ReduceScatterOptions())


def mesh_without_groups(device_type: str, grid: Tensor, names: tuple[str, ...], rank: int) -> DeviceMesh:
    """Return a device mesh that only describes a layout, and creates no process groups."""
    return DeviceMesh(device_type, grid, mesh_dim_names=names, _init_backend=False, _rank=rank)


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """Return the `DistributedDataParallel` wrapper whose forward is running, if any."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


# torch.export


def portable_specs(program: torch.export.ExportedProgram) -> tuple[Any, Any]:
    """Return the structure of an exported program's arguments and of its result, with each leaf's index as the leaf."""
    inputs, outputs = program.call_spec.in_spec, program.call_spec.out_spec
    return tuple(spec.unflatten(range(spec.num_leaves)) for spec in (inputs, outputs))


def flatten_call(numbered: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """Return a call's leaves in the order of `numbered`, from `portable_specs`, or None if its structure differs."""
    ordered = {key: kwargs[key] for key in numbered[1] if key in kwargs} | kwargs
    flat, spec = pytree.tree_flatten((args, ordered))
    return flat if spec == pytree.tree_structure(numbered) else None


def unflatten(numbered: Any, flat: Any) -> Any:
    """Arrange the leaves in `flat` into the structure of `numbered`, from `portable_specs`."""
    return pytree.tree_map(lambda number: flat[number], numbered)


def bare_guard(guard: nn.Module) -> Callable[..., None]:
    """Return the function that checks an exported program's inputs, without dynamo's unpicklable wrapper."""
    return inspect.getclosurevars(guard.forward).nonlocals.get("func", guard.forward)


# torch.compile


@contextlib.contextmanager
def compiler_settings(limit: int, on_start: Callable[[], None]) -> Iterator[None]:
    """Within the context, let a function be compiled `limit` times, and call `on_start` whenever compiling begins."""
    dynamo: Any = torch._dynamo
    callback = dynamo.callback_handler.register_start_callback(lambda _: on_start())
    try:
        with dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=max(limit, 256)):
            yield
    finally:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset` removes all callbacks
            dynamo.callback_handler.remove_start_callback(callback)


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compile with Inductor, but keep torch's eager random kernels, so that the draws are those of an eager run."""
    from torch._inductor import compile

    return compile(graph, inputs, {"fallback_random": True})


def never_compile(function: Any) -> None:
    """Act as `torch.compiler.disable`, but in place, so that defining the function does not import the compiler."""
    from torch._dynamo import eval_frame, types

    skip = types.FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, types.FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True


def is_compiled(node: object) -> bool:
    """Return whether an autograd node is the backward of a compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


def is_compiled_module(module: nn.Module) -> bool:
    """Return whether `module.compile()` has been called, or `torch.compile` has made the module or its `forward`."""
    attributes = vars(module)
    return any(hasattr(attributes.get(name), "_torchdynamo_orig_callable") for name in (CALL, "forward"))


def rng_wrapper_on_gpu(operator: Any) -> Callable[..., Any] | None:
    """Return the Python function behind an operator with which a compiled checkpoint saves or restores a generator.

    Return None for any other operator.
    """
    if getattr(operator, "__name__", "") in ("run_and_save_rng_state", "run_with_rng_state"):
        return operator.py_kernels[torch._C.DispatchKey.CUDA]
    return None


# CUDA and the profiler


def drop_blas_workspaces() -> None:
    """Free the workspaces that cuBLAS keeps for each stream."""
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """Stop routing allocations to a CUDA graph's memory pool."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def profiler_enabled() -> bool:
    """Return whether torch's profiler is recording on this thread."""
    return torch.autograd._profiler_enabled()
