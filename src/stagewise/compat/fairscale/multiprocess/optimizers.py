"""The optimizers for `AMPnetPipe`. Two of them predict future weights, to make up for stale gradients.

They write to `.data`, because autograd has saved the weights for the microbatches in flight, and would refuse a
backward after a change that it could see.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import stagewise as sw

ParamGroup = dict[str, Any]


class _Optimizer(torch.optim.Optimizer):
    """An optimizer that can put predicted weights into the parameters, and always updates the true weights."""

    def __init__(self, params: Any, **defaults: Any) -> None:
        for name in ("lr", "momentum", "eps", "weight_decay"):
            if not defaults.get(name, 0) >= 0:
                raise sw.ConfigError(f"{name}={defaults[name]!r} is not valid. Give a number, 0 or more.")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.restore_weights()
        for group, parameter in _parameters(self):
            if parameter.grad is not None:
                self._stagewise_update(parameter.data, parameter.grad.detach(), self.state[parameter], group)
        return loss

    def restore_weights(self) -> None:
        """Put the true weights back in place of predicted ones."""
        for parameter, state in self.state.items():
            if "true_weight" in state:
                parameter.data.copy_(state.pop("true_weight"))

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: ParamGroup) -> None:
        """Apply one step to `weight`, in place."""
        raise NotImplementedError


class MySGD(_Optimizer):
    """SGD without momentum or weight prediction."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, lr=lr)

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: ParamGroup) -> None:
        weight.add_(gradient, alpha=-group["lr"])


class SpectrainSGDMomentum(_Optimizer):
    """SGD on a moving average of the gradients. It predicts the weights by taking further steps along that average."""

    def __init__(self, params: Any, lr: float, momentum: float = 0.9) -> None:
        super().__init__(params, lr=lr, momentum=momentum)

    def update_weight_using_future_predictions(
        self, model_index: int, num_gpus: int, batch_index: int, chunks: int, forward: bool
    ) -> None:
        """Predict the weights for the next forward or backward of stage `model_index`, of `num_gpus` stages."""
        steps_ahead = model_index // 2
        if forward:
            steps_ahead += num_gpus - model_index - 1
        _predict(
            self, lambda weight, state, group: weight - group["lr"] * steps_ahead * state.get("momentum_buffer", 0)
        )

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: ParamGroup) -> None:
        average = _moment(state, "momentum_buffer", weight).lerp_(gradient, 1 - group["momentum"])
        weight.add_(average, alpha=-group["lr"])


class XpipeAdam(_Optimizer):
    """Adam with decoupled weight decay, which predicts the weights from its moments."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise sw.ConfigError(f"betas={betas!r} is not valid. Give two numbers from 0 up to, but less than, 1.")
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)

    def update_weight_using_future_predictions(
        self, model_index: int, num_gpus: int, batch_index: int, chunks: int, forward: bool
    ) -> None:
        """Predict the weights for the next forward or backward of stage `model_index`, of `num_gpus` stages.

        The first of every `chunks` microbatches computes the prediction, and the others reuse it.
        """
        if forward:
            key = "forward_weight"
            steps_ahead = round((chunks + num_gpus - model_index / 2 - 2) / chunks)
        else:
            key = "backward_weight"
            steps_ahead = (chunks + model_index // 2 - 1) // chunks

        def predicted(weight: Tensor, state: dict[str, Any], group: ParamGroup) -> Tensor:
            if batch_index % chunks == 0 or key not in state:
                beta1, beta2 = group["betas"]
                exp_avg = _moment(state, "exp_avg", weight)
                exp_avg_sq = _moment(state, "exp_avg_sq", weight)
                direction = exp_avg / (1 - beta1) / (exp_avg_sq / (1 - beta2) + group["eps"]).sqrt()
                state[key] = weight - group["lr"] * steps_ahead * direction
            return state[key]

        _predict(self, predicted)

    def _stagewise_update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: ParamGroup) -> None:
        beta1, beta2 = group["betas"]
        step = state.get("step", 0) + 1
        state["step"] = step
        exp_avg = _moment(state, "exp_avg", weight).lerp_(gradient, 1 - beta1)
        exp_avg_sq = _moment(state, "exp_avg_sq", weight).lerp_(gradient.square(), 1 - beta2)
        if group["amsgrad"]:
            exp_avg_sq = _moment(state, "max_exp_avg_sq", weight).clamp_(min=exp_avg_sq)
        step_size = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(exp_avg, exp_avg_sq.sqrt() + group["eps"], value=-step_size)


def _predict(optimizer: _Optimizer, weight_of: Callable[[Tensor, dict[str, Any], ParamGroup], Tensor]) -> None:
    """Set each parameter to `weight_of(true weight, state, group)`, and keep its true weight in the state."""
    for group, parameter in _parameters(optimizer):
        state = optimizer.state[parameter]
        if "true_weight" not in state:
            state["true_weight"] = parameter.detach().clone()
        parameter.data.copy_(weight_of(state["true_weight"], state, group))


def _parameters(optimizer: _Optimizer) -> Iterator[tuple[ParamGroup, Tensor]]:
    return ((group, parameter) for group in optimizer.param_groups for parameter in group["params"])


def _moment(state: dict[str, Any], name: str, weight: Tensor) -> Tensor:
    """Return `state[name]`, which starts as zeros of the weight's shape."""
    if name not in state:
        state[name] = torch.zeros_like(weight)
    return state[name]
