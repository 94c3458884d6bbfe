"""What the optimizer's step would take on a described device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.estimate.hardware import Hardware
from stagewise.estimate.operations import Counting
from stagewise.model.state import absent
from stagewise.parallel import gradients
from stagewise.plan.costs.machine import Update
from stagewise.runtime.surveying import calibration

_SIDE = 512  # of the matrix that stands in for the weights
_ADAM_PASSES = 22  # over the weights' bytes, for an optimizer that will not take the stand-in

_Factory = Callable[[Any], torch.optim.Optimizer]


def update_on(device: Hardware, factory: _Factory | None, weights: Sequence[Tensor]) -> Update:
    """The optimizer is tried on a small real tensor, which shows its state and the bytes that it moves."""
    if factory is None or not weights:
        return Update()

    def as_on_a_gpu(parameters: Any) -> torch.optim.Optimizer:
        optimizer = factory(parameters)
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        return optimizer

    like = absent.placeholder((_SIDE, _SIDE), max(weights, key=Tensor.numel).dtype, "cpu")
    return calibration.update(as_on_a_gpu, [like], frugal=False)._replace(
        tensor_seconds=device.overhead, byte_seconds=_passes(as_on_a_gpu, like) / device.bandwidth, together=True
    )


def _passes(factory: _Factory, like: Tensor) -> float:
    parameter = nn.Parameter(torch.ones_like(like))
    parameter.grad = torch.ones_like(like)
    with contextlib.suppress(Exception):
        optimizer = factory([parameter])
        if [id(own) for group in optimizer.param_groups for own in group["params"]] == [id(parameter)]:
            optimizer.step()  # the first makes the state
            with Counting() as counting:
                gradients.squared_norm([parameter])
                optimizer.step()
            return sum(operation.bytes for operation in counting.take()[0].elements()) / like.nbytes
    return _ADAM_PASSES
