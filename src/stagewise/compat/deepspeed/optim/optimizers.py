"""DeepSpeed's optimizers, written from their papers' formulas, with DeepSpeed's defaults and names for the state."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stagewise.compat.deepspeed.errors import ConfigRuntimeError

Betas = tuple[float, float]
Entries = dict[str, Any]


class FusedAdam(torch.optim.Adam):
    """Torch's fused Adam with DeepSpeed's arguments. Weight decay is decoupled unless `adam_w_mode=False`."""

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
    """`FusedAdam` with the arguments of DeepSpeed's CPU Adam. It runs on the parameters' device."""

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


class _PerParameterOptimizer(torch.optim.Optimizer):
    """A base for optimizers that update each parameter independently, in `_stagewise_update`."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._stagewise_update(parameter.detach(), parameter.grad.detach(), self.state[parameter], group)
        return loss

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        raise NotImplementedError


class FusedLamb(_PerParameterOptimizer):
    """LAMB: Adam's update times a trust ratio, which is the weight's norm over the update's, within limits."""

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
        lamb = {"eps_inside_sqrt": eps_inside_sqrt, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, adam | lamb)

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        mean, square = _update_moments(gradient, state, group["betas"])
        root = (square + group["eps"]).sqrt() if group["eps_inside_sqrt"] else square.sqrt() + group["eps"]
        direction = (mean / root).add_(weight, alpha=group["weight_decay"])
        direction_norm = direction.norm()
        weight_norm = weight.norm()
        ratio = (weight_norm / direction_norm).clamp(group["min_coeff"], group["max_coeff"])
        trust = torch.where((direction_norm > 0) & (weight_norm > 0), ratio, 1)
        correction1, correction2 = _bias_corrections(state, group["betas"]) if group["bias_correction"] else (1, 1)
        weight.sub_(direction * trust, alpha=group["lr"] * math.sqrt(correction2) / correction1)


class FusedLion(_PerParameterOptimizer):
    """Lion: the update is the sign of a mix of the momentum and the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        mean = _state_tensor(state, "exp_avg", gradient)
        beta1, beta2 = group["betas"]
        _descend(weight, mean.lerp(gradient, 1 - beta1).sign_(), group["lr"], group["weight_decay"])
        mean.lerp_(gradient, 1 - beta2)


class Muon(_PerParameterOptimizer):
    """Steps along the orthogonalized momentum in the groups with `use_muon`, and runs Adam in the others."""

    def __init__(self, params: Iterable[Entries], adam_w_mode: bool = True) -> None:
        super().__init__(params, {"adam_w_mode": adam_w_mode, "weight_decay": 0.0})

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: Entries, group: Entries) -> None:
        decay = group["weight_decay"]
        if group["use_muon"]:
            mean = _state_tensor(state, "momentum_buffer", gradient).lerp_(gradient, 1 - group["momentum"])
            nesterov = gradient.lerp(mean, group["momentum"])
            direction = _orthogonalize(nesterov.flatten(1) if nesterov.ndim == 4 else nesterov).reshape(weight.shape)
        else:
            if not group["adam_w_mode"]:
                gradient = gradient + decay * weight
                decay = 0.0
            mean, square = _update_moments(gradient, state, group["betas"])
            correction1, correction2 = _bias_corrections(state, group["betas"])
            direction = mean / correction1 / ((square / correction2).sqrt() + group["eps"])
        _descend(weight, direction, group["lr"], decay)


def _state_tensor(state: Entries, name: str, like: Tensor) -> Tensor:
    """Return `state[name]`, which starts as zeros."""
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


def _update_moments(gradient: Tensor, state: Entries, betas: Betas) -> tuple[Tensor, Tensor]:
    """Count a step, and update and return Adam's moving averages of the gradient and of its square."""
    state["step"] = int(state.get("step", 0)) + 1
    mean = _state_tensor(state, "exp_avg", gradient).lerp_(gradient, 1 - betas[0])
    return mean, _state_tensor(state, "exp_avg_sq", gradient).lerp_(gradient.square(), 1 - betas[1])


def _bias_corrections(state: Entries, betas: Betas) -> Betas:
    return 1 - betas[0] ** state["step"], 1 - betas[1] ** state["step"]


def _descend(weight: Tensor, direction: Tensor, rate: float, decay: float) -> None:
    """Apply decoupled weight decay, and step against `direction`."""
    weight.mul_(1 - rate * decay).sub_(direction, alpha=rate)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Orthogonalize a matrix approximately, by five Newton-Schulz steps with Muon's published coefficients."""
    rows, columns = matrix.shape[-2:]
    wide = matrix.mT if rows > columns else matrix
    wide = wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = 3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide
    return wide.mT * math.sqrt(rows / columns) if rows > columns else wide
