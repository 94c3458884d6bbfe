"""DeepSpeed's own optimizers, from their papers' formulas, with its defaults and its names for their state."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stagewise.compat.deepspeed.errors import ConfigRuntimeError

Betas = tuple[float, float]
Entries = dict[str, Any]


class FusedAdam(torch.optim.Adam):
    """Weight decay is decoupled unless `adam_w_mode=False`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad or not bias_correction:
            raise ConfigRuntimeError("This Adam has no amsgrad, and always corrects its bias. Leave those options out.")
        super().__init__(params, lr, betas, eps, weight_decay, fused=True, decoupled_weight_decay=adam_w_mode)


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


class _OneByOne(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter.detach(), parameter.grad.detach(), self.state[parameter], group)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        raise NotImplementedError


class FusedLamb(_OneByOne):
    """Adam's direction, stretched to the length of the weight within limits."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        *,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        adam = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {"eps_inside_sqrt": eps_inside_sqrt, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, adam | own)

    def _update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        mean, square = _moments(gradient, state, group["betas"])
        root = (square + group["eps"]).sqrt() if group["eps_inside_sqrt"] else square.sqrt() + group["eps"]
        direction = (mean / root).add_(weight, alpha=group["weight_decay"])
        own, wanted = direction.norm(), weight.norm()
        trust = torch.where((own > 0) & (wanted > 0), (wanted / own).clamp(group["min_coeff"], group["max_coeff"]), 1)
        first, second = _biases(state, group["betas"]) if group["bias_correction"] else (1, 1)
        weight.sub_(direction * trust, alpha=group["lr"] * math.sqrt(second) / first)


class FusedLion(_OneByOne):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        mean, (first, second) = _average(state, "exp_avg", gradient), group["betas"]
        _descend(weight, mean.lerp(gradient, 1 - first).sign_(), group["lr"], group["weight_decay"])
        mean.lerp_(gradient, 1 - second)


class Muon(_OneByOne):
    """Orthogonalized momentum in the groups with `use_muon`, and Adam in the others."""

    def __init__(self, params: Iterable[Entries], adam_w_mode: bool = True) -> None:
        super().__init__(params, {"adam_w_mode": adam_w_mode, "weight_decay": 0.0})

    def _update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        decay = group["weight_decay"]
        if group["use_muon"]:
            mean = _average(state, "momentum_buffer", gradient).lerp_(gradient, 1 - group["momentum"])
            ahead = gradient.lerp(mean, group["momentum"])
            direction = _orthogonal(ahead.flatten(1) if ahead.ndim == 4 else ahead).reshape(weight.shape)
        else:
            if not group["adam_w_mode"]:
                gradient, decay = gradient + decay * weight, 0.0
            mean, square = _moments(gradient, state, group["betas"])
            first, second = _biases(state, group["betas"])
            direction = mean / first / ((square / second).sqrt() + group["eps"])
        _descend(weight, direction, group["lr"], decay)


def _average(state: Entries, name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


def _moments(gradient: Tensor, state: Entries, betas: Betas) -> tuple[Tensor, Tensor]:
    state["step"] = int(state.get("step", 0)) + 1
    mean = _average(state, "exp_avg", gradient).lerp_(gradient, 1 - betas[0])
    return mean, _average(state, "exp_avg_sq", gradient).lerp_(gradient.square(), 1 - betas[1])


def _biases(state: Entries, betas: Betas) -> Betas:
    return 1 - betas[0] ** state["step"], 1 - betas[1] ** state["step"]


def _descend(weight: Tensor, direction: Tensor, rate: float, decay: float) -> None:
    weight.mul_(1 - rate * decay).sub_(direction, alpha=rate)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, with the coefficients that Muon was published with."""
    rows, columns = matrix.shape[-2:]
    wide = matrix.mT if rows > columns else matrix
    wide = wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = 3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide
    return wide.mT * math.sqrt(rows / columns) if rows > columns else wide
