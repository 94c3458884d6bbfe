"""Dynamic loss scaling, which keeps fp16 gradients from underflowing."""

from stagewise.options.loss_scale import LossScale


class Scaler:
    """Holds the current loss scale. Every worker is told of the same overflows, so all have the same scale."""

    def __init__(self, settings: LossScale) -> None:
        self._settings = settings
        self.scale, self._good_steps, self._hysteresis = float(settings.initial), 0, settings.hysteresis

    def note(self, overflow: bool) -> None:
        """Update the scale after a step, given whether the step's gradients overflowed."""
        settings = self._settings
        if not settings.dynamic:
            return
        self._good_steps = 0 if overflow else self._good_steps + 1
        if settings.consecutive and not overflow:
            self._hysteresis = settings.hysteresis
        if overflow and self._hysteresis > 1:
            self._hysteresis -= 1
        elif overflow:
            self.scale = max(self.scale / 2, settings.minimum)
        elif self._good_steps >= settings.window:
            self.scale, self._good_steps, self._hysteresis = self.scale * 2, 0, settings.hysteresis

    def state(self) -> list[float]:
        """Return what a checkpoint stores, for `resume`."""
        return [self.scale, self._good_steps, self._hysteresis]

    def resume(self, state: list[float]) -> None:
        """Continue from a checkpoint's `state`. A static scale stays as the options give it."""
        if self._settings.dynamic:
            self.scale, self._good_steps, self._hysteresis = state[0], int(state[1]), int(state[2])
