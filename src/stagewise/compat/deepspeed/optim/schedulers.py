"""DeepSpeed's learning-rate schedulers.

Their counter, `last_batch_iteration`, is -1 during the first update, and advances after each update. The
attributes and the underscored methods are DeepSpeed's, since subclasses use and override them.
"""

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.guards import SCHEDULER_UNUSED
from stagewise.compat.overrides import Guard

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
        _GUARD.check(self)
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


_GUARD = Guard(_Scheduler, SCHEDULER_UNUSED)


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
        self.delta_lrs = [high - low for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]
        self.warmup_num_steps = max(2, _steps("warmup_num_steps", warmup_num_steps))
        self.inverse_log_warm_up = 1 / math.log(self.warmup_num_steps)
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        factor = 0.0 if self.last_batch_iteration < 0 else self._get_gamma()
        return [low + delta * factor for low, delta in zip(self.min_lrs, self.delta_lrs, strict=True)]

    def _get_gamma(self) -> float:
        """Return how far the rate is on the way from its minimum to its maximum."""
        t = self.last_batch_iteration
        if t >= self.warmup_num_steps:
            return 1.0
        if self.warmup_type == "linear":
            return t / self.warmup_num_steps
        return math.log(t + 1) * self.inverse_log_warm_up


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

    def _get_gamma(self) -> float:
        t = self.last_batch_iteration
        if t < self.warmup_num_steps:
            return super()._get_gamma()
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
        self.org_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        return [rate * self.get_lr_ratio() for rate in self.org_lrs]

    def get_lr_ratio(self) -> float:
        """Return the present rates as a share of the optimizer's initial ones."""
        t = self.last_batch_iteration
        if t < 0:
            return 0.0
        if t < self.warmup_num_steps:
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * WarmupLR._get_gamma(self)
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
        self.step_size = _steps("lr_range_test_step_size", lr_range_test_step_size)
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
        self.min_moms = [(momentum, 0.99) for momentum in _per_group(optimizer, cycle_min_mom)]
        self.max_moms = [(momentum, 0.99) for momentum in _per_group(optimizer, cycle_max_mom)]
        self.first_step_size = self.second_step_size = _steps("cycle_first_step_size", cycle_first_step_size)
        if cycle_second_step_size is not None:
            self.second_step_size = _steps("cycle_second_step_size", cycle_second_step_size, least=0)
        self.first_stair_count = self.second_stair_count = cycle_first_stair_count
        if cycle_second_stair_count is not None:
            self.second_stair_count = cycle_second_stair_count
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        height, decay = self._get_scale_factor(), 1 + self.decay_lr_rate * self.__decay_intervals()
        return [(low + (high - low) * height) / decay for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Return each group's betas, or None if the momentum does not cycle."""
        if not self.cycle_momentum:
            return None
        height, growth = self._get_scale_factor(), 1 + self.decay_mom_rate * self.__decay_intervals()
        limits = zip(self.min_moms, self.max_moms, strict=True)
        return [((high - (high - low) * height) * growth, second) for (low, second), (high, _) in limits]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if betas_by_group := self.get_mom():
            if self.last_batch_iteration < 0:  # DeepSpeed makes the first update with the least momentum.
                betas_by_group = self.min_moms
            for group, betas in zip(self.optimizer.param_groups, betas_by_group, strict=False):
                group["betas"] = betas

    def _get_scale_factor(self) -> float:
        """Return how high the cycle is now: 0 at its start and its end, and 1 at its peak."""
        done = self.last_batch_iteration + 1
        left = self.first_step_size + self.second_step_size - done
        if left <= 0:
            return 0.0
        if done <= self.first_step_size:
            return _ramp(done, self.first_step_size, self.first_stair_count)
        return _ramp(left, self.second_step_size, self.second_stair_count)

    def __decay_intervals(self) -> float:
        """Return how many intervals of `decay_step_size` have passed since the cycle ended."""
        beyond = max(0, self.last_batch_iteration + 1 - self.first_step_size - self.second_step_size)
        return beyond / self.decay_step_size if self.decay_step_size else 0.0


SCHEDULERS = {cls.__name__: cls for cls in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)}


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


def _steps(name: str, steps: Any, least: int = 1) -> int:
    is_number = isinstance(steps, numbers.Real)
    if not (is_number and least <= steps < math.inf):
        raise sw.ConfigError(f"{name} is {steps!r}. Give a number of steps from {least} up.")
    return steps
