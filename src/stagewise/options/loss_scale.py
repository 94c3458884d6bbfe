"""How the loss is scaled."""

from dataclasses import dataclass

from stagewise.errors import ConfigError


@dataclass(frozen=True)
class LossScale:
    """For fp16. It halves after `hysteresis` overflows, and doubles after `window` steps without one."""

    initial: float = 2.0**16
    window: int = 2000
    hysteresis: int = 1
    minimum: float = 1.0
    dynamic: bool = True
    consecutive: bool = False
    """Whether only overflows in a row count towards `hysteresis`, and not all since it last doubled."""

    def __post_init__(self) -> None:
        sizes = all(isinstance(size, int | float) and 0 < size < float("inf") for size in (self.initial, self.minimum))
        if not (sizes and all(type(count) is int and count > 0 for count in (self.window, self.hysteresis))):
            raise ConfigError(f"{self} is no loss scale. Give positive numbers, whole ones for window and hysteresis.")
