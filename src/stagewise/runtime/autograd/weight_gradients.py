"""Split backward, as zero-bubble schedules need it: the input gradients now (`B`), the weight gradients later (`W`).

    F    `patched`        linear layers, convolutions and embeddings run as `SplitBackwardLayer`s
    B    `collect`        one ordinary backward, in which those layers only queue a `DeferredWeightGrad`
    W    `apply`          the queued weight gradients are computed and added to `.grad`

Cutting the autograd graph for every microbatch instead would cost more than it gains, and goes wrong on reused blocks.
The gradients of all other layers are computed in `B`, so an unknown layer costs a little idle time, never correctness.

A weight gradient is added to `.grad` in place, where autograd would make a tensor and add that. This is mostly worth
doing even if backward is not split (`BW`), and then the gradients' sums do not depend on the schedule.
"""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.plan.units import LARGE
from stagewise.runtime.autograd.grad_pool import GradBufferPool
from stagewise.runtime.autograd.split_layers import KINDS, DeferredWeightGrad, SplitBackwardLayer
from stagewise.utils.overrides import Overrides

_MIN_ROWS = 64
"""With fewer rows, a weight gradient's time goes into reading `.grad`, so it waits to be batched with the next."""


def calls_per_matmul(deferred: DeferredWeightGrad) -> int:
    """Return how many deferred weight gradients of this size are batched into one matrix product."""
    return math.ceil(_MIN_ROWS / max(len(deferred.gradient), 1)) if deferred.layer.batchable else 1


def _bw_forward(layer: SplitBackwardLayer) -> Callable[[Tensor], Tensor]:
    """Return the layer's `forward` for a microbatch whose backward will not be split.

    Autograd is quicker for a linear layer whose `.grad` fits the cache, unless the input has few enough rows to batch.
    """
    if layer.batchable and 0 < layer.weight_bytes < LARGE:
        return functools.partial(layer.forward, numel_limit=_MIN_ROWS * layer.weight.shape[1])
    return layer.forward


class WeightGradients(Overrides):
    """Defers and computes the weight gradients of the supported layers among `modules`, for one stage and one pass.

    As a context manager, it patches those layers' `forward`.
    """

    def __init__(self, modules: Iterable[nn.Module], grad_pool: GradBufferPool | None = None) -> None:
        modules = list(modules)
        # Compiled code cannot defer anything, and would be compiled again for each pass's patches.
        compiled = {inner for module in filter(private.is_compiled_module, modules) for inner in module.modules()}
        kinds = ((module, KINDS.get(type(module).forward)) for module in modules if module not in compiled)
        self._layers = [
            kind(module, self._defer)
            for module, kind in kinds
            if kind and "forward" not in vars(module) and kind.supports_module(module)
        ]
        super().__init__((layer.module, "forward", layer.forward) for layer in self._layers)
        self._for_bw = Overrides((layer.module, "forward", _bw_forward(layer)) for layer in self._layers)
        self._grad_pool = grad_pool or GradBufferPool()
        self._queue: list[DeferredWeightGrad] | None = None
        """What the running backward has deferred to `W`. It is None outside `collect`."""
        self._batches: dict[SplitBackwardLayer, list[DeferredWeightGrad]] = {}
        """For each layer, the weight gradients that are due, but wait until they have `_MIN_ROWS` rows together."""
        self._batch_rows: dict[SplitBackwardLayer, int] = {}
        self._split = False

    def disable_cast_cache(self) -> None:
        """Cast the weights for autocast anew in each call. Use this if one copy cannot serve all microbatches."""
        for layer in self._layers:
            layer.caches_cast = False

    def patched(self, will_split: bool) -> Overrides:
        """Return a context that patches the layers to defer their weight gradients. Run the forward within it.

        With `will_split=False`, small linear layers use autograd. A split backward still works then, but defers less.
        """
        return self if will_split else self._for_bw

    def collect(self, backward: Callable[[], None], split: bool, will_split: bool = True) -> list[DeferredWeightGrad]:
        """Run `backward`, and return the weight gradients that it deferred. Unless it is `split`, there are none.

        `will_split` must be what the forward had.
        """
        deferred = self._queue = []
        self._split = split
        try:
            with self.patched(will_split):  # a checkpointed layer must run its forward again in the same way
                backward()
        finally:
            self._queue = None
        return deferred

    def apply(self, deferred: list[DeferredWeightGrad]) -> None:
        """Compute the weight gradients that `collect` returned. The list is emptied, so that each is freed once used.

        Those with few rows may wait for later ones, so call `flush` after the last microbatch.
        """
        deferred.reverse()
        while deferred:
            self._add_to_batch(deferred.pop())

    def waiting(self) -> list[DeferredWeightGrad]:
        """Return the weight gradients that wait to be batched with later ones."""
        return [deferred for batch in self._batches.values() for deferred in batch]

    def flush(self) -> bool:
        """Compute the weight gradients that still wait to be batched, and return whether there were any."""
        layers = [layer for layer in self._layers if layer in self._batches]
        for layer in layers:
            self._compute_batch(layer)
        return bool(layers)

    def _defer(self, deferred: DeferredWeightGrad) -> bool:
        """Take charge of a weight gradient. Return False in a backward of the model's own, which needs it at once."""
        if self._queue is None or torch.is_grad_enabled() or not private.accumulating():
            return False
        if self._split:
            self._queue.append(deferred)
        else:
            self._add_to_batch(deferred)
        return True

    def _add_to_batch(self, deferred: DeferredWeightGrad) -> None:
        layer = deferred.layer
        self._batches.setdefault(layer, []).append(deferred)
        self._batch_rows[layer] = self._batch_rows.get(layer, 0) + deferred.gradient.shape[0]
        if not layer.batchable or self._batch_rows[layer] >= _MIN_ROWS:
            self._compute_batch(layer)

    def _compute_batch(self, layer: SplitBackwardLayer) -> None:
        batch = self._batches.pop(layer)
        del self._batch_rows[layer]
        _, input, gradient, _ = batch[0]
        if any(d.versions != (private.version(d.input), private.version(d.gradient)) for d in batch):
            raise ConfigError(
                f"The input or gradient of {layer.module} was changed in place during backward, before its weight "
                "gradient was computed. Let that code work on a clone."
            )
        # Under ZeRO-3 the weight's data may have been freed. Only its shape is needed, so its guard is bypassed.
        with torch.no_grad(), private.plain_tensors():
            if len(batch) > 1:
                input, gradient = torch.cat([d.input for d in batch]), torch.cat([d.gradient for d in batch])
            layer.accumulate_gradients(input, gradient, self._grad_pool)
