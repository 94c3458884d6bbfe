"""Handle stages that a program has wrapped in DDP, FSDP or DTensor.

These wrappers assume one backward for each forward, and that autograd computes every gradient. Neither holds in a
pipeline. So the module inside DDP runs unwrapped, and its gradients are averaged afterwards. The others are refused.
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


def unwrap(module: nn.Module, stage: int) -> nn.Module:
    """Return a stage's module without its outer DDP wrapper. Raise `sw.ConfigError` if it has any other wrapper."""
    if isinstance(module, DistributedDataParallel):
        module = module.module
    for kind in dict.fromkeys(map(type, [*module.modules(), *module.parameters()])):
        for base in kind.__mro__:
            if base.__module__.startswith("torch.") and base.__name__ in _REFUSED:
                feature, remedy = _REFUSED[base.__name__]
                raise sw.ConfigError(f"Stage {stage} has {feature} ({kind.__name__}), which is not covered. {remedy}")
    return module


def broadcast_buffers(wrapper: DistributedDataParallel) -> None:
    """Copy the first replica's buffers to the other replicas, as DDP does before a forward."""
    if not wrapper.broadcast_buffers:
        return
    for name, buffer in wrapper.module.named_buffers():
        if name not in wrapper.parameters_to_ignore:
            dist.broadcast(buffer, group=wrapper.process_group, group_src=0)


def average_gradients(wrapper: DistributedDataParallel) -> None:
    """All-reduce the gradients to their mean over the replicas, as DDP does during a backward.

    A replica that did not use a parameter contributes zero. A parameter that no replica used gets no gradient.
    """
    group = wrapper.process_group
    trained = [
        parameter
        for name, parameter in wrapper.module.named_parameters()
        if parameter.requires_grad and name not in wrapper.parameters_to_ignore
    ]
    has_gradient = [parameter.grad is not None for parameter in trained]
    replica_counts = torch.tensor(has_gradient, dtype=torch.int32, device=wrapper.device)
    dist.all_reduce(replica_counts, group=group)
    pending = []
    for parameter, count in zip(trained, replica_counts.tolist(), strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            pending.append(dist.all_reduce(parameter.grad.div_(group.size()), group=group, async_op=True))
    for work in pending:
        work.wait()
