"""Gradients across ranks: ties, the whole model's norm, and keeping a step's gradients apart until it succeeds."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stagewise.parallel.holdings import Holdings
from stagewise.parallel.team import Team
from stagewise.values.parcel import pack, unpack


def take(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the gradients that exist, and return them."""
    taken = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    for name in taken:
        parameters[name].grad = None
    return taken


def accumulate(parameter: Tensor, gradient: Tensor) -> None:
    """Add to `parameter.grad` as autograd would. `gradient` is given away."""
    if parameter.grad is not None and not parameter.grad.is_sparse:
        parameter.grad.add_(gradient)
        return
    total = gradient if parameter.grad is None else gradient + parameter.grad
    laid_out = total.is_sparse or total.stride() == parameter.stride()  # fused optimizers rely on it
    parameter.grad = total if laid_out else torch.empty_like(parameter).copy_(total)


def sum_ties(holdings: Holdings, team: Team) -> None:
    """Give every copy of a tied parameter the sum of all. Each rank adds in the same order, so they stay identical."""
    for name, parameter in holdings.parameters.items():
        if len(holders := holdings.holders[name]) > 1:
            parcels = team.exchange(f"the sum of {name}'s gradients", pack([parameter.grad]), holders)
            parts = [part.to(parameter.device) for (part,) in map(unpack, parcels) if part is not None]
            parameter.grad = None
            if parts:
                accumulate(parameter, functools.reduce(torch.add, sorted(parts, key=lambda part: part.is_sparse)))


def squared_norm(tensors: Iterable[Tensor]) -> float:
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    if not dense:
        return 0.0
    if all(part.is_cpu and part.dtype == torch.float32 for part in dense):
        # BLAS is several times as fast here as torch's own norm.
        total = sum(float(flat.dot(flat)) for flat in (part.reshape(-1) for part in dense))
        if math.isfinite(total):
            return total
    wide = [torch.promote_types(part.dtype, torch.float64 if part.is_cpu else torch.float32) for part in dense]
    norms = [torch.linalg.vector_norm(part, dtype=dtype) for part, dtype in zip(dense, wide, strict=True)]
    return float(torch.stack(norms).double().square().sum())


def clip(parameters: Iterable[Tensor], norm: float, limit: float) -> None:
    """Scale as `torch.nn.utils.clip_grad_norm_` does."""
    if not (factor := limit / (norm + 1e-6)) >= 1.0:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
