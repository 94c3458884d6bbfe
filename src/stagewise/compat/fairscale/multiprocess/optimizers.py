"""The optimizers for `AMPnetPipe`.

They write to `.data`, since autograd still holds the weights for the microbatches that are under way.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import stagewise as sw

Group = dict[str, Any]


class _Optimizer(torch.optim.Optimizer):
    def __init__(self, params: Any, **defaults: Any) -> None:
        for name in ("lr", "momentum", "eps", "weight_decay"):
            if not defaults.get(name, 0) >= 0:
                raise sw.ConfigError(f"{name}={defaults[name]!r} is not valid. Give a number, 0 or more.")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self.restore_weights()
        for group, parameter in self._parameters():
            if parameter.grad is not None:
                self._update(parameter.data, parameter.grad.detach(), self.state[parameter], group)
        return loss

    def restore_weights(self) -> None:
        """Put the true weights back in place of predicted ones."""
        for parameter, state in self.state.items():
            if "true_weight" in state:
                parameter.data.copy_(state.pop("true_weight"))

    def _predict(self, weight_of: Callable[[Tensor, dict[str, Any], Group], Tensor]) -> None:
        """Let the next pass run on `weight_of(true weight, state, group)`."""
        for group, parameter in self._parameters():
            state = self.state[parameter]
            if "true_weight" not in state:
                state["true_weight"] = parameter.detach().clone()
            parameter.data.copy_(weight_of(state["true_weight"], state, group))

    def _parameters(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, parameter) for group in self.param_groups for parameter in group["params"])

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        raise NotImplementedError


class MySGD(_Optimizer):
    """Plain SGD."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, lr=lr)

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        weight.add_(gradient, alpha=-group["lr"])


class SpectrainSGDMomentum(_Optimizer):
    """SGD on a moving average of the gradients, along which it predicts the weights."""

    def __init__(self, params: Any, lr: float, momentum: float = 0.9) -> None:
        super().__init__(params, lr=lr, momentum=momentum)

    def update_weight_using_future_predictions(
        self, model_index: int, num_gpus: int, batch_index: int, chunks: int, forward: bool
    ) -> None:
        """Before a pass of stage `model_index` of `num_gpus`."""
        ahead = model_index // 2 + (num_gpus - model_index - 1 if forward else 0)
        self._predict(lambda weight, state, group: weight - group["lr"] * ahead * state.get("momentum_buffer", 0))

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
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
        """Before a pass of stage `model_index` of `num_gpus`. The first of `chunks` microbatches predicts for all."""
        if forward:
            key, ahead = "forward_weight", round((chunks + num_gpus - model_index / 2 - 2) / chunks)
        else:
            key, ahead = "backward_weight", (chunks + model_index // 2 - 1) // chunks

        def predicted(weight: Tensor, state: dict[str, Any], group: Group) -> Tensor:
            if batch_index % chunks == 0 or key not in state:
                first, second = (_moment(state, name, weight) for name in ("exp_avg", "exp_avg_sq"))
                direction = first / (1 - group["betas"][0]) / (second / (1 - group["betas"][1]) + group["eps"]).sqrt()
                state[key] = weight - group["lr"] * ahead * direction
            return state[key]

        self._predict(predicted)

    def _update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        (beta1, beta2), step = group["betas"], state.get("step", 0) + 1
        state["step"] = step
        first = _moment(state, "exp_avg", weight).lerp_(gradient, 1 - beta1)
        second = _moment(state, "exp_avg_sq", weight).lerp_(gradient.square(), 1 - beta2)
        if group["amsgrad"]:
            second = _moment(state, "max_exp_avg_sq", weight).clamp_(min=second)
        size = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).addcdiv_(first, second.sqrt() + group["eps"], value=-size)


def _moment(state: dict[str, Any], name: str, weight: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(weight)
    return state[name]
