"""The factor that keeps fp16's gradients from vanishing. Every worker sees the same overflows, and so has the same."""

from stagewise.options.loss_scale import LossScale


class Scaler:
    def __init__(self, settings: LossScale) -> None:
        self._settings = settings
        self.scale, self._clean, self._patience = float(settings.initial), 0, settings.hysteresis

    def note(self, overflow: bool) -> None:
        settings = self._settings
        if not settings.dynamic:
            return
        self._clean = 0 if overflow else self._clean + 1
        if settings.consecutive and not overflow:
            self._patience = settings.hysteresis
        if overflow and self._patience > 1:
            self._patience -= 1
        elif overflow:
            self.scale = max(self.scale / 2, settings.minimum)
        elif self._clean >= settings.window:
            self.scale, self._clean, self._patience = self.scale * 2, 0, settings.hysteresis

    def state(self) -> list[float]:
        return [self.scale, self._clean, self._patience]

    def resume(self, state: list[float]) -> None:
        if self._settings.dynamic:
            self.scale, self._clean, self._patience = state[0], int(state[1]), int(state[2])
