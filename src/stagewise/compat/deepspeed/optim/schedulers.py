"""DeepSpeed's learning-rate schedules. Their counter is -1 for the first update, and advances after each."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import stagewise as sw

PerGroup = float | Sequence[float]


class _Scheduler:
    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.step(last_batch_iteration)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self.step(sd["last_batch_iteration"])


class WarmupLR(_Scheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            warnings.warn(f'warmup_type={warmup_type!r} is taken as "log", as in DeepSpeed.', stacklevel=2)
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.min_lrs = _per_group(optimizer, warmup_min_lr)
        self.max_lrs = _per_group(optimizer, rates if warmup_max_lr is None else warmup_max_lr)
        self.warmup_num_steps, self.warmup_type = max(2, _positive("warmup_num_steps", warmup_num_steps)), warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        t = self.last_batch_iteration
        factor = 0.0 if t < 0 else self._rising(t) if t < self.warmup_num_steps else self._afterwards(t)
        return _between(self.min_lrs, self.max_lrs, factor)

    def _rising(self, t: int) -> float:
        return t / self.warmup_num_steps if self.warmup_type == "linear" else math.log(t + 1, self.warmup_num_steps)

    def _afterwards(self, t: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _afterwards(self, t: int) -> float:
        return max(0, self.total_num_steps - t) / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(WarmupLR):
    """Multiplies the optimizer's own rates."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def _rising(self, t: int) -> float:
        return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * super()._rising(t)

    def _afterwards(self, t: int) -> float:
        progress = min(1, (t - self.warmup_num_steps + 1) / max(1, self.total_num_steps - self.warmup_num_steps))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * math.cos(math.pi / 2 * progress) ** 2


class LRRangeTest(_Scheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lr = _per_group(optimizer, lr_range_test_min_lr)
        self.step_size = _positive("lr_range_test_step_size", lr_range_test_step_size)
        self.step_rate, self.staircase = lr_range_test_step_rate, lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        return [low * (1 + self.step_rate * (intervals // 1 if self.staircase else intervals)) for low in self.min_lr]


class OneCycle(_Scheduler):
    """One triangle and then a decay. An optimizer's first beta moves the other way, and its second becomes 0.99."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs, self.max_lrs = _per_group(optimizer, cycle_min_lr), _per_group(optimizer, cycle_max_lr)
        self._momenta = _per_group(optimizer, cycle_min_mom), _per_group(optimizer, cycle_max_mom)
        self._up = _positive("cycle_first_step_size", cycle_first_step_size)
        self._down = self._up if cycle_second_step_size is None else cycle_second_step_size
        self._stairs_up = cycle_first_stair_count
        self._stairs_down = self._stairs_up if cycle_second_stair_count is None else cycle_second_stair_count
        self.decay_step_size, self.decay_lr_rate, self.decay_mom_rate = decay_step_size, decay_lr_rate, decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        rates = _between(self.min_lrs, self.max_lrs, self._height())
        return [rate / (1 + self.decay_lr_rate * self._decay()) for rate in rates]

    def get_mom(self) -> list[tuple[float, float]] | None:
        if not self.cycle_momentum:
            return None
        momenta = _between(*self._momenta, 0 if self.last_batch_iteration < 0 else 1 - self._height())
        return [(momentum * (1 + self.decay_mom_rate * self._decay()), 0.99) for momentum in momenta]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas

    def _height(self) -> float:
        """From 0 at the triangle's feet to 1 at its top."""
        done = self.last_batch_iteration + 1
        if (left := self._up + self._down - done) <= 0:
            return 0.0
        far, side, stairs = (
            (done, self._up, self._stairs_up) if done <= self._up else (left, self._down, self._stairs_down)
        )
        return far * stairs // side / stairs if stairs else far / side

    def _decay(self) -> float:
        beyond = max(0, self.last_batch_iteration + 1 - self._up - self._down)
        return beyond / self.decay_step_size if self.decay_step_size else 0.0


def _per_group(optimizer: Optimizer, value: PerGroup) -> list[float]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise sw.ConfigError(f"The scheduler got {value!r} for {count} parameter groups. Give one number, or one each.")
    return values


def _between(lows: list[float], highs: list[float], factor: float) -> list[float]:
    return [low + (high - low) * factor for low, high in zip(lows, highs, strict=True)]


def _positive(name: str, steps: int) -> int:
    if not steps > 0:
        raise sw.ConfigError(f"{name} is {steps!r}. Give a number of steps from 1 up.")
    return steps
