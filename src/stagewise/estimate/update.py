"""Estimate the time and the memory of the optimizer's step on a described device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.estimate.hardware import Hardware
from stagewise.estimate.operations import OperationCounter
from stagewise.model.state import absent, gradients
from stagewise.options import OptimizerFactory
from stagewise.plan.costs.machine import Update
from stagewise.runtime.optim.masters import stepped_dtype
from stagewise.runtime.optim.optimizer import all_groups, is_elementwise, listed
from stagewise.runtime.surveying import calibration
from stagewise.runtime.surveying.failures import MayFail

_SIDE = 512  # the side of the square matrix that stands in for the weights
_ADAM_PASSES = 22  # how often Adam and clipping go over the weights' bytes
_MASTER_PASSES = 9  # the same for comparing a master with its weight, and for writing it back


def update_on(
    device: Hardware, factory: OptimizerFactory | None, weights: Sequence[Tensor], precision: str | None
) -> Update:
    """Try the optimizer on a small real tensor, which shows its state and the bytes that it moves."""
    if factory is None or not weights:
        return Update()

    def as_on_a_gpu(parameters: Any) -> list[torch.optim.Optimizer]:
        """Build the optimizers with `foreach`, which torch chooses by default on a GPU."""
        optimizers = listed(factory(parameters))
        for group in all_groups(optimizers):
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        return optimizers

    largest = max(weights, key=Tensor.numel)
    like = absent.placeholder((_SIDE, _SIDE), stepped_dtype(largest, precision), "cpu")
    stand_ins = calibration.with_other_ndims([like], weights)
    passes = _passes(as_on_a_gpu, like, weights) + (_MASTER_PASSES if like.dtype != largest.dtype else 0)
    return calibration.update(as_on_a_gpu, stand_ins, frugal=False)._replace(
        tensor_seconds=device.overhead, byte_seconds=passes / device.bandwidth, together=True
    )


def needs_whole_parameters(factory: OptimizerFactory | None, weights: Sequence[Tensor]) -> bool:
    """Return whether ZeRO would have to give each parameter whole to one replica."""
    if factory is None:
        return False
    with MayFail("The optimizer refuses a stand-in weight, so the estimate assumes that it needs whole parameters"):
        parameters = calibration.with_other_ndims([nn.Parameter(torch.ones(_SIDE, _SIDE, device="cpu"))], weights)
        return not all(map(is_elementwise, listed(factory(parameters))))
    return True


def _passes(factory: OptimizerFactory, like: Tensor, weights: Sequence[Tensor]) -> float:
    """Return the bytes that clipping and a step move for each byte of the weights, or Adam's if that cannot be told."""
    parameter = nn.Parameter(torch.ones_like(like))
    parameter.grad = torch.ones_like(like)
    with MayFail("The optimizer refuses a stand-in weight, so the estimate assumes that it takes Adam's time"):
        optimizers = calibration.optimizers_for(factory, calibration.with_other_ndims([parameter], weights))
        for optimizer in optimizers:  # the first step creates the state
            optimizer.step()
        with OperationCounter() as counter:
            gradients.squared_norm([parameter])
            for optimizer in optimizers:
                optimizer.step()
        return sum(operation.bytes for operation in counter.take()[0].elements()) / like.nbytes
    return _ADAM_PASSES
