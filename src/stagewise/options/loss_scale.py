"""The settings of loss scaling."""

from dataclasses import dataclass

from stagewise.errors import ConfigError


@dataclass(frozen=True)
class LossScale:
    """How a pipeline scales its loss, so that small gradients do not vanish in fp16. Pass it as `loss_scale=`.

    This does the job of `torch.amp.GradScaler`, with one scale for all workers. When the gradients overflow on any
    worker, all skip the optimizer and the scheduler, and the step's result says `skipped`.

    Args:
        initial: The scale at the start.
        window: The scale doubles after this many steps in a row without an overflow.
        hysteresis: The scale halves at each overflow, once this many have come since it last doubled.
        minimum: Halving never takes the scale below this.
        dynamic: Whether the scale changes at all.
        consecutive: Whether only overflows in a row count towards `hysteresis`.

    Raises:
        ConfigError: A number is not positive and finite, or `window` or `hysteresis` is not a whole number.
    """

    initial: float = 2.0**16
    window: int = 2000
    hysteresis: int = 1
    minimum: float = 1.0
    dynamic: bool = True
    consecutive: bool = False

    def __post_init__(self) -> None:
        if not (
            all(isinstance(scale, int | float) and 0 < scale < float("inf") for scale in (self.initial, self.minimum))
            and all(type(count) is int and count > 0 for count in (self.window, self.hysteresis))
        ):
            raise ConfigError(f"{self} is no loss scale. Give positive numbers, whole ones for window and hysteresis.")
