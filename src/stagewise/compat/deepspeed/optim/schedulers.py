"""DeepSpeed's learning-rate schedulers.

Their counter, `last_batch_iteration`, is -1 during the first update, and advances after each update.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import stagewise as sw

PerGroup = float | Sequence[float]


class _Scheduler:
    """A base for schedulers whose rates depend only on the counter. A subclass defines `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.step(last_batch_iteration)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Advance the counter, or set it to the given value, and write the new rates into the optimizer."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self.step(sd["last_batch_iteration"])


class WarmupLR(_Scheduler):
    """Raises the rate from `warmup_min_lr` to `warmup_max_lr`, and then holds it."""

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
        self.warmup_num_steps = max(2, _positive("warmup_num_steps", warmup_num_steps))
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        t = self.last_batch_iteration
        if t < 0:
            factor = 0.0
        elif t < self.warmup_num_steps:
            factor = self._warmup_factor(t)
        else:
            factor = self._decay_factor(t)
        return _interpolate(self.min_lrs, self.max_lrs, factor)

    def _warmup_factor(self, t: int) -> float:
        if self.warmup_type == "linear":
            return t / self.warmup_num_steps
        return math.log(t + 1, self.warmup_num_steps)

    def _decay_factor(self, t: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    """Warms up, and then lowers the rate linearly to `warmup_min_lr` at `total_num_steps`."""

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

    def _decay_factor(self, t: int) -> float:
        return max(0, self.total_num_steps - t) / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(WarmupLR):
    """Warms up to the optimizer's initial rates, and then lowers them along a cosine to `cos_min_ratio` of those."""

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
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def _warmup_factor(self, t: int) -> float:
        return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * super()._warmup_factor(t)

    def _decay_factor(self, t: int) -> float:
        progress = min(1, (t - self.warmup_num_steps + 1) / max(1, self.total_num_steps - self.warmup_num_steps))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * math.cos(math.pi / 2 * progress) ** 2


class LRRangeTest(_Scheduler):
    """Raises the rate without end, linearly or in stairs, to find the largest one at which training is stable."""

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
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        if self.staircase:
            intervals = math.floor(intervals)
        return [low * (1 + self.step_rate * intervals) for low in self.min_lr]


class OneCycle(_Scheduler):
    """Raises the rate from `cycle_min_lr` to `cycle_max_lr`, lowers it back, and then lets it decay.

    With `cycle_momentum`, an optimizer's first beta moves the opposite way, and its second beta is set to 0.99.
    """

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
        self.min_lrs = _per_group(optimizer, cycle_min_lr)
        self.max_lrs = _per_group(optimizer, cycle_max_lr)
        self._min_momenta = _per_group(optimizer, cycle_min_mom)
        self._max_momenta = _per_group(optimizer, cycle_max_mom)
        self._steps_up = _positive("cycle_first_step_size", cycle_first_step_size)
        self._steps_down = self._steps_up if cycle_second_step_size is None else cycle_second_step_size
        self._stairs_up = cycle_first_stair_count
        self._stairs_down = self._stairs_up if cycle_second_stair_count is None else cycle_second_stair_count
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        rates = _interpolate(self.min_lrs, self.max_lrs, self._height())
        return [rate / (1 + self.decay_lr_rate * self._decay_intervals()) for rate in rates]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Return each group's betas, or None if the momentum does not cycle."""
        if not self.cycle_momentum:
            return None
        factor = 0 if self.last_batch_iteration < 0 else 1 - self._height()
        momenta = _interpolate(self._min_momenta, self._max_momenta, factor)
        return [(momentum * (1 + self.decay_mom_rate * self._decay_intervals()), 0.99) for momentum in momenta]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if betas_by_group := self.get_mom():
            for group, betas in zip(self.optimizer.param_groups, betas_by_group, strict=False):
                group["betas"] = betas

    def _height(self) -> float:
        """Return how high the cycle is now: 0 at its start and its end, and 1 at its peak."""
        done = self.last_batch_iteration + 1
        left = self._steps_up + self._steps_down - done
        if left <= 0:
            return 0.0
        if done <= self._steps_up:
            return _ramp(done, self._steps_up, self._stairs_up)
        return _ramp(left, self._steps_down, self._stairs_down)

    def _decay_intervals(self) -> float:
        """Return how many intervals of `decay_step_size` have passed since the cycle ended."""
        beyond = max(0, self.last_batch_iteration + 1 - self._steps_up - self._steps_down)
        return beyond / self.decay_step_size if self.decay_step_size else 0.0


def _ramp(steps: int, length: int, stairs: int) -> float:
    """Return `steps / length`, rounded down to one of `stairs` equal stairs if there are any."""
    if stairs:
        return steps * stairs // length / stairs
    return steps / length


def _per_group(optimizer: Optimizer, value: PerGroup) -> list[float]:
    """Return one number for each parameter group, from a single number or a sequence."""
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise sw.ConfigError(f"The scheduler got {value!r} for {count} parameter groups. Give one number, or one each.")
    return values


def _interpolate(lows: list[float], highs: list[float], factor: float) -> list[float]:
    return [low + (high - low) * factor for low, high in zip(lows, highs, strict=True)]


def _positive(name: str, steps: int) -> int:
    if not steps > 0:
        raise sw.ConfigError(f"{name} is {steps!r}. Give a number of steps from 1 up.")
    return steps
