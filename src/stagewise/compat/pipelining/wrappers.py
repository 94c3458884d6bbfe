"""Stages in PyTorch's wrappers for other kinds of parallelism.

Those count on one backward for each forward, and on autograd making every gradient. So the module inside DDP is run
bare, and its gradients are averaged afterwards. The others are refused.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stagewise as sw

_REPLICAS = "Wrap the whole stage in DistributedDataParallel, or use stagewise.Pipeline(model, replicas=...)."
_SHARDS = 'Use stagewise.Pipeline(model, replicas=..., shard="parameters").'
_REFUSED = {
    "DistributedDataParallel": ("DDP inside it", _REPLICAS),
    "DDP": ("DDP through replicate()", _REPLICAS),
    "FSDPModule": ("FSDP", _SHARDS),
    "FullyShardedDataParallel": ("FSDP", _SHARDS),
    "DTensor": ("DTensor parameters", "Use stagewise.Pipeline(model, tensor_parallel=...)."),
}


def bare(module: nn.Module, stage: int) -> nn.Module:
    """The module to run."""
    module = module.module if isinstance(module, DistributedDataParallel) else module
    for kind in dict.fromkeys(map(type, [*module.modules(), *module.parameters()])):
        for base in kind.__mro__:
            if base.__module__.startswith("torch.") and base.__name__ in _REFUSED:
                what, native = _REFUSED[base.__name__]
                raise sw.ConfigError(f"Stage {stage} has {what} ({kind.__name__}), which is not covered. {native}")
    return module


def share_buffers(wrapper: DistributedDataParallel) -> None:
    for name, buffer in wrapper.module.named_buffers() if wrapper.broadcast_buffers else ():
        if name not in wrapper.parameters_to_ignore:
            dist.broadcast(buffer, group=wrapper.process_group, group_src=0)


def average_gradients(wrapper: DistributedDataParallel) -> None:
    """A parameter that only some replicas used counts as zero in the others."""
    group, named = wrapper.process_group, wrapper.module.named_parameters()
    trained = [own for name, own in named if own.requires_grad and name not in wrapper.parameters_to_ignore]
    users = torch.tensor([own.grad is not None for own in trained], dtype=torch.int32, device=wrapper.device)
    dist.all_reduce(users, group=group)
    pending = []
    for parameter, count in zip(trained, users.tolist(), strict=True):
        if count:
            gradient = parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pending.append(dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True))
    for work in pending:
        work.wait()
