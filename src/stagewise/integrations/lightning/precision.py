"""The precision plugin of a pipelined module, which leaves autocast, the loss scale and clipping to the pipeline."""

import functools
from typing import Any

from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from torch import Tensor
from torch.optim import Optimizer

from stagewise.errors import ConfigError
from stagewise.integrations.window import Window


class PipelinePrecision(Precision):  # type: ignore[misc]
    """Replaces the plugin that Lightning has chosen, and keeps its conversions of the model and the inputs."""

    window: Window

    def __init__(self, chosen: Precision) -> None:
        if type(chosen) not in (Precision, MixedPrecision, DoublePrecision, HalfPrecision):
            raise ConfigError(
                f"{type(chosen).__name__} cannot be used with a pipeline. Give the trainer a precision such as "
                '"32-true", "bf16-mixed" or "16-mixed".'
            )
        self.precision = chosen.precision
        for name in ("convert_module", "convert_input", "tensor_init_context", "module_init_context"):
            setattr(self, name, getattr(chosen, name))

    @property
    def pipeline_precision(self) -> str | None:
        """The pipeline's option `precision`."""
        return {"bf16-mixed": "bf16", "16-mixed": "fp16"}.get(self.precision)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.window.clip_by_norm(clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.window.change_gradients(functools.partial(_clamp, clip_val))

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.window.loss_scale} if self.precision == "16-mixed" and hasattr(self, "window") else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.precision == "16-mixed" and hasattr(self, "window"):
            self.window.loss_scale = state_dict["scale"]


def _clamp(limit: float, gradient: Tensor) -> None:
    """Clip a gradient's values, but keep those that show an overflow, for which the step must be skipped."""
    gradient.copy_(gradient.clamp(-limit, limit).where(gradient.isfinite(), gradient))
