"""The exponential moving average of the weights that a worker updates.

A parameter gets its average just before its first step, as a copy of itself. Until then it is its own average. So
frozen weights cost nothing, and the average begins at the right values however the weights were loaded or initialised.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stagewise.errors import ConfigError, listing
from stagewise.runtime.optim.masters import stepped_dtype


def dtype_for(weight: Tensor) -> torch.dtype:
    """Return the dtype of a weight's average. In 16 bits, rounding would swallow each update."""
    return torch.promote_types(weight.dtype, torch.float32)


def relative_size(weights: Sequence[Tensor], precision: str | None) -> float:
    """Return the bytes that the average takes for each byte of these weights, or of their masters."""
    size = sum(weight.numel() * stepped_dtype(weight, precision).itemsize for weight in weights)
    return sum(weight.numel() * dtype_for(weight).itemsize for weight in weights) / max(size, 1)


class Average:
    """A worker's averages. They are keyed like an optimizer's state: by the parameters, or under ZeRO their shards."""

    def __init__(self, decay: float, parameters: dict[str, Tensor]) -> None:
        if sparse := [name for name, parameter in parameters.items() if parameter.layout != torch.strided]:
            raise ConfigError(
                f"ema= cannot average the sparse {listing(sparse, 3)}. Use a dense parameter or a buffer for that."
            )
        self._decay = float(decay)
        self.values: dict[Tensor, Tensor] = {}
        self.live: dict[Tensor, Tensor] = {}
        """The live weights, in host memory, while the averages stand in their place."""

    def begin(self, weights: Iterable[Tensor]) -> None:
        """Start the average of those weights that have none yet."""
        for weight in weights:
            if weight not in self.values:
                self.values[weight] = weight.data.to(dtype_for(weight), copy=True)

    def update(self) -> None:
        """Move each average towards its weight, including a weight that has been frozen since it was trained."""
        for weight, average in self.values.items():
            average.lerp_(weight.data.to(average.dtype), 1 - self._decay)
            # A model may rule something out with -inf, of which `lerp_` has made NaN.
            average.masked_fill_(weight.data == -math.inf, -math.inf)

    def swap_in(self) -> list[Tensor]:
        """Write the averages into their weights, and return those weights."""
        self.live.update({weight: weight.data.to("cpu", copy=True) for weight in self.values})
        for weight, average in self.values.items():
            weight.data.copy_(average)
        return list(self.values)

    def swap_out(self) -> list[Tensor]:
        """Undo `swap_in`, and return the weights that it had written."""
        weights = list(self.live)
        for weight in weights:
            weight.data.copy_(self.live.pop(weight))
        return weights
