"""Backward in two parts: the input gradient now, the weight gradient later.

Cutting the autograd graph for every microbatch costs more than it gains, and goes wrong on reused
blocks. Here `B` is one ordinary backward, in which linear layers, convolutions and embeddings only queue
their weight's product, and `W` works off that queue. All else is computed at once, so a layer that is
unknown here costs a little idle time, never correctness.

A product is added to the gradient in place, where autograd would make a tensor and add that. Mostly that is
worth stepping in for even if backward is not split, and then the gradients' sums do not depend on the schedule.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.overrides import Overrides
from stagewise.plan.units import LARGE
from stagewise.runtime.autograd.grad_pool import GradBufferPool
from stagewise.runtime.autograd.split_layers import KINDS, DeferredWeightGrad, SplitBackwardLayer

_JOINED_ROWS = 64
"""A product of fewer rows is bound by reading the gradient, so it waits to be joined with the next."""


def joined(product: DeferredWeightGrad) -> int:
    """How many like it are added as one."""
    return math.ceil(_JOINED_ROWS / max(len(product.gradient), 1)) if product.layer.joins else 1


def _where_it_pays(layer: SplitBackwardLayer) -> Callable[[Tensor], Tensor]:
    """Autograd is quicker for a product that is not joined, into a gradient that fits the cache."""
    if not layer.joins or not 0 < layer.bytes < LARGE:
        return layer.forward
    module, plain, few = layer.module, type(layer.module).forward, _JOINED_ROWS * layer.weight.shape[1]

    def forward(input: Tensor) -> Tensor:
        return layer.forward(input) if type(input) is Tensor and input.numel() < few else plain(module, input)

    return forward


class WeightGradients(Overrides):
    """While entered, the known layers among `modules` hand over their products."""

    def __init__(self, modules: Iterable[nn.Module], grad_pool: GradBufferPool | None = None) -> None:
        self._layers = [
            kind(module, self._take)
            for module in modules
            if (kind := KINDS.get(type(module).forward)) and "forward" not in vars(module) and kind.suits(module)
        ]
        super().__init__((layer.module, "forward", layer.forward) for layer in self._layers)
        self._unsplit = Overrides((layer.module, "forward", _where_it_pays(layer)) for layer in self._layers)
        self._grad_pool = grad_pool or GradBufferPool()
        self._queue: list[DeferredWeightGrad] | None = None
        self._waiting: dict[SplitBackwardLayer, list[DeferredWeightGrad]] = {}
        self._rows: dict[SplitBackwardLayer, int] = {}
        """In each layer's waiting products."""
        self._split = False
        self.added: Callable[[Tensor], None] | None = None
        """Told of each parameter whose gradient a product has been added to."""

    def forget_casts(self) -> None:
        """Make a weight's copy for autocast anew each time, where one would not serve all microbatches."""
        for layer in self._layers:
            layer.keeps_cast = False

    def stepping_in(self, everywhere: bool) -> Overrides:
        """The context for a forward. Any backward may follow, but unless `everywhere`, it can put less off."""
        return self if everywhere else self._unsplit

    def collect(self, backward: Callable[[], None], split: bool, everywhere: bool = True) -> list[DeferredWeightGrad]:
        """Run a backward, and return the products that it put off. Unless it is `split`, there are none."""
        products = self._queue = []
        self._split = split
        try:
            with self.stepping_in(everywhere):  # a checkpointed layer runs its forward again, in the same way
                backward()
        finally:
            self._queue = None
        return products

    def apply(self, products: list[DeferredWeightGrad]) -> None:
        """The list is emptied, so that each product is freed once it has been added."""
        products.reverse()
        while products:
            self._join(products.pop())

    def waiting(self) -> list[DeferredWeightGrad]:
        """The products that wait to be joined."""
        return [product for group in self._waiting.values() for product in group]

    def flush(self) -> bool:
        """Add the products that still wait to be joined, and say whether there were any."""
        waiting = [layer for layer in self._layers if layer in self._waiting]
        for layer in waiting:
            self._add(layer)
        return bool(waiting)

    def _take(self, product: DeferredWeightGrad) -> bool:
        """False if this backward is one that the model itself has started, which needs the gradient at once."""
        if self._queue is None or torch.is_grad_enabled() or not private.accumulating():
            return False
        if self._split:
            self._queue.append(product)
        else:
            self._join(product)
        return True

    def _join(self, product: DeferredWeightGrad) -> None:
        layer = product.layer
        self._waiting.setdefault(layer, []).append(product)
        self._rows[layer] = self._rows.get(layer, 0) + (product.gradient.shape[0] if layer.joins else _JOINED_ROWS)
        if self._rows[layer] >= _JOINED_ROWS:
            self._add(layer)

    def _add(self, layer: SplitBackwardLayer) -> None:
        group = self._waiting.pop(layer)
        del self._rows[layer]
        _, input, gradient, _ = group[0]
        if any(p.versions != (private.version(p.input), private.version(p.gradient)) for p in group):
            raise ConfigError(
                f"The input or gradient of {layer.module} was changed in place during backward, before its weight "
                "gradient was computed. Let that code work on a clone."
            )
        with torch.no_grad(), private.plain_tensors():  # a borrowed weight may be gone, and only its shape is needed
            if len(group) > 1:
                input, gradient = torch.cat([p.input for p in group]), torch.cat([p.gradient for p in group])
            layer.add(input, gradient, self._grad_pool)
        if self.added:
            self.added(layer.weight)
