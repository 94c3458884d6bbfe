"""An output layer and its cross-entropy, computed a few rows at a time, and with no matrix product made twice.

Autograd would hold the logits, their float32 copy, their log-softmax and two gradients. There are two ways round that:

    `_InBlocks`   The forward computes the logits for one block of rows at a time, turns them into their gradient, and
                  adds that block's part of the layer's gradients. Backward only scales those, so a trained layer needs
                  a loss that is one number. Its weight's gradient is held in place of the logits.
    `_InPlace`    The layer runs as usual, and backward overwrites its result with the gradient. That holds the logits
                  once, in the layer's dtype. In 16 bits it is also much quicker than adding up a gradient in blocks.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagewise import private
from stagewise.model.lazy_logits import Elementwise, TensorFn
from stagewise.model.state.gradients import accumulate

_BLOCKS, _FEWEST_ROWS = 8, 256
"""The number of blocks, and the rows below which a block's matrix products would wait for the weight to be read."""
_PIECES = 16
"""Softmax runs on so many pieces of the rows, or on twice as many if the logits are scaled or capped before it."""


class CrossEntropy:
    """One call of `F.cross_entropy` with a label for each row, on logits of `dtype` that `operations` have given.

    `check` is called at the start of its backward, which can run only once and cannot be differentiated.
    """

    def __init__(
        self,
        labels: Tensor,
        options: dict[str, Any],
        operations: tuple[Elementwise, ...],
        dtype: torch.dtype,
        check: Callable[[], None],
    ) -> None:
        self.check, self.reduction = check, options["reduction"]
        self._ignore_index, self._smoothing = options["ignore_index"], options["label_smoothing"]
        self._wide = torch.promote_types(dtype, torch.float32)
        self._labels = labels.clone()
        self._class_weights = options["weight"]
        if self._class_weights is not None:
            self._class_weights = self._class_weights.to(self._wide, copy=True)
        while operations and operations[-1].only_widens:  # softmax does that itself
            operations = operations[:-1]
        self._operations = operations
        self._piece = max(1, math.ceil(len(labels) / (2 * _PIECES if operations else _PIECES)))

    def of_layer(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, layer: TensorFn, has_backward: bool
    ) -> Tensor:
        """Return the loss of `layer(input)`, which is a linear layer with these parameters and the input's dtype."""
        block = max(_FEWEST_ROWS, math.ceil(len(input) / _BLOCKS))
        with_grad = has_backward and torch.is_grad_enabled()
        if with_grad and (weight.requires_grad or (bias is not None and bias.requires_grad)):
            is_smaller = input.shape[1] + block < len(input)  # than the logits: the weight's gradient, with one block
            in_blocks = is_smaller and input.itemsize >= 4 and self.reduction != "none"
        else:  # float16 would lose small gradients, since the loss scale comes only with backward
            in_blocks = not (with_grad and input.dtype == torch.float16)
        if in_blocks:
            parameters = [None if parameter is None else parameter.to(input.dtype) for parameter in (weight, bias)]
            losses = _InBlocks.apply(input, *parameters, self, block, with_grad)
        else:
            losses = _InPlace.apply(layer(input), self)
        if self.reduction != "mean":
            return losses
        # As in torch, the mean of nothing is NaN, and its gradient is zero.
        count = self._label_weights(slice(None)).sum()
        return (losses / count.where(count != 0, 1)).add(torch.zeros_like(count) / count)

    def losses(self, logits: Tensor, first: int) -> Tensor:
        """Return the loss of each row. The logits are those of the rows from `first` on."""
        losses = logits.new_empty(len(logits), dtype=self._wide)
        options = {"ignore_index": self._ignore_index, "label_smoothing": self._smoothing, "reduction": "none"}
        for rows, among_all in self._pieces(logits, first):
            scores = self._scores(logits[rows]).to(self._wide)
            losses[rows] = F.cross_entropy(scores, self._labels[among_all], self._class_weights, **options)
            del scores
        return losses

    def reduced(self, losses: Tensor) -> Tensor:
        return losses if self.reduction == "none" else losses.sum()

    def overwrite(self, logits: Tensor, first: int, gradients: Tensor) -> None:
        """Replace the logits by their gradient, given one gradient for each row's loss."""
        for rows, among_all in self._pieces(logits, first):
            piece = logits[rows]
            if not self._operations:
                self._softmax_backward(piece, among_all, gradients[rows])
                continue
            with torch.enable_grad(), private.no_saved_tensor_hooks():
                leaf = piece.detach().requires_grad_()
                scores = self._scores(leaf)
                gradient = scores.detach().clone()  # an operation may have saved its result
                edge = torch.autograd.graph.get_gradient_edge(scores)
            del scores
            self._softmax_backward(gradient, among_all, gradients[rows])
            piece.copy_(torch.autograd.grad([edge], leaf, [gradient])[0])
            del gradient

    def _softmax_backward(self, scores: Tensor, rows: slice, gradients: Tensor) -> None:
        """Replace the scores by their gradient: the softmax times the row's total target, less each class's target."""
        is_valid = self._labels[rows] != self._ignore_index
        labels = (self._labels[rows] * is_valid).unsqueeze(1)
        gradients = gradients.where(is_valid, 0).unsqueeze(1)
        total = on_label = gradients * (1 - self._smoothing) * self._label_weights(rows).unsqueeze(1)
        probabilities = scores.to(self._wide).softmax(1)
        if self._smoothing:
            weights = torch.ones_like(probabilities[0]) if self._class_weights is None else self._class_weights
            spread = weights * (self._smoothing / len(weights))
            probabilities.mul_(total + gradients * spread.sum()).addcmul_(gradients, spread, value=-1)
            total = torch.ones_like(total)
        at_labels = probabilities.gather(1, labels) * total - on_label
        torch.mul(probabilities, total, out=scores).scatter_(1, labels, at_labels.to(scores.dtype))

    def _label_weights(self, rows: slice) -> Tensor:
        """Return the weight of each row's label, which is 0 if the label is ignored."""
        is_valid = self._labels[rows] != self._ignore_index
        if self._class_weights is None:
            return is_valid.to(self._wide)
        return self._class_weights[self._labels[rows] * is_valid].where(is_valid, 0)

    def _scores(self, logits: Tensor) -> Tensor:
        return functools.reduce(lambda scores, operation: operation.function(scores), self._operations, logits)

    def _pieces(self, logits: Tensor, first: int) -> Iterator[tuple[slice, slice]]:
        """Yield each piece's rows, as counted within these logits and among all rows."""
        for start in range(0, len(logits), self._piece):
            end = min(start + self._piece, len(logits))
            yield slice(start, end), slice(first + start, first + end)


class _InPlace(torch.autograd.Function):
    """The loss of logits that nothing else refers to."""

    @staticmethod
    def forward(context: Any, logits: Tensor, loss: CrossEntropy) -> Tensor:
        context.save_for_backward(logits)
        context.loss = loss
        with torch.autocast(logits.device.type, enabled=False):
            return loss.reduced(loss.losses(logits, 0))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.loss.check()
        logits = context.saved_tensors[0].detach()
        with torch.no_grad(), torch.autocast(logits.device.type, enabled=False):
            context.loss.overwrite(logits, 0, gradient.expand(len(logits)))
        return logits, None


class _InBlocks(torch.autograd.Function):
    """The loss of a linear layer's input. The gradients are computed in the forward, as if the loss's own were 1."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, weight: Tensor, bias: Any, loss: CrossEntropy, block: int, with_grad: bool
    ) -> Tensor:
        needed = [with_grad and needs for needs in context.needs_input_grad[:3]]
        input_grad = input.new_empty(input.shape) if needed[0] else None
        weight_grad = weight.new_empty(weight.shape) if needed[1] else None
        bias_grad = torch.zeros_like(bias) if needed[2] else None
        memory = input.new_empty(min(block, len(input)), len(weight))
        losses = []
        with torch.autocast(input.device.type, enabled=False):
            for index, rows in enumerate(input.split(block)):
                first, logits = index * block, memory[: len(rows)]
                if bias is None:
                    torch.mm(rows, weight.t(), out=logits)
                else:
                    torch.addmm(bias, rows, weight.t(), out=logits)
                losses.append(loss.losses(logits, first))
                if any(needed):
                    loss.overwrite(logits, first, torch.ones_like(losses[-1]))
                if input_grad is not None:
                    torch.mm(logits, weight, out=input_grad[first : first + block])
                if weight_grad is not None:
                    weight_grad.addmm_(logits.t(), rows, beta=1 if index else 0)
                if bias_grad is not None:
                    bias_grad.add_(logits.sum(0))
        context.save_for_backward(input_grad, weight_grad, bias_grad)
        context.loss, context.weight = loss, weight if needed[1] else None
        return loss.reduced(torch.cat(losses))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.loss.check()
        input_grad, weight_grad, bias_grad = context.saved_tensors
        # Under ZeRO-3 the weight's data may have been freed. Only its shape is needed, so its guard is bypassed.
        with torch.no_grad(), private.plain_tensors():
            if input_grad is not None:
                input_grad = (input_grad * gradient.unsqueeze(-1)).to(input_grad.dtype)
            if bias_grad is not None:
                bias_grad = bias_grad * gradient
            if weight_grad is not None:
                weight_grad.mul_(gradient)
                # Autograd would hold the gradient of a tied weight until the embedding's has come too.
                if private.accumulating() and not private.has_gradient_hooks(context.weight):
                    accumulate(context.weight, weight_grad)
                    weight_grad = None
        return input_grad, weight_grad, bias_grad, None, None, None
