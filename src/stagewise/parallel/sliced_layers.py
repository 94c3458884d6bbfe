"""What a sliced layer does around its own call.

colwise    all slices take the same input and give their part of the features; the input's gradient is summed
rowwise    each takes its part of the features and gives a term of the output, which is summed
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.slicing import Styles
from stagewise.parallel.sketches import Sketch
from stagewise.parallel.tensor_parallel import TensorParallel

Step = Callable[[Tensor], Tensor]


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Step, backward: Step) -> Tensor:
        context.step = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step(gradient), None, None


def _same(tensor: Tensor) -> Tensor:
    return tensor


class SlicedLayers:
    """The change is made to these modules for good, but a copy of one does not have it."""

    def __init__(self, root: nn.Module, styles: Styles, slices: TensorParallel, position: int, count: int) -> None:
        self._slices, self._position, self._count = slices, position, count
        ways = {"colwise": self._columns, "rowwise": self._rows, "embedding": self._embedding, "sliced": self._dropout}
        self._latest: tuple[Tensor, tuple[Any, ...], Tensor] | None = None
        self.summed: set[int] = set()
        """The ids of whole parameters that meet sliced activations, so that each slice finds a term of the gradient."""
        self.rowwise = [name for name, style in styles.items() if style.startswith("rowwise")]
        self.inputs: dict[str, Sketch] | None = None
        """If set, it gets the first input of each rowwise layer, for checking."""
        self.gradients: dict[str, Sketch] | None = None
        """Likewise, the first gradient of each output that is whole."""
        for name, style in styles.items():
            module, parent = root.get_submodule(name), root.get_submodule(name.rpartition(".")[0])
            if isinstance(parent, nn.TransformerEncoderLayer):
                parent.activation_relu_or_gelu = 0  # or, in eval mode, it would read the weights without a call
            if way := ways.get(style.partition("_")[0]):
                vars(module)[private.CALL] = functools.partial(way, name, module, private.call_of(module), "_" in style)
            else:
                self.summed |= set(map(id, module.parameters()))

    def _columns(self, name: str, module: nn.Module, call: Step, gathers: bool, input: Tensor) -> Tensor:
        if gathers:
            output = call(_Crossing.apply(input, _same, self._slices.sum))
            return self._whole(name, output, self._slices.join, self._own)
        if isinstance(input, nn.Parameter):  # its data may be replaced with no change of version
            return call(_Crossing.apply(input, _same, self._slices.sum))
        # Layers that take one input, as queries, keys and values do, sum its gradient once.
        state = private.version(input), torch.is_grad_enabled(), private.checkpoint_region()
        if self._latest is None or self._latest[0] is not input or self._latest[1] != state:
            self._latest = input, state, _Crossing.apply(input, _same, self._slices.sum)
        return call(self._latest[2])

    def _rows(self, name: str, module: Any, call: Step, splits: bool, input: Tensor) -> Tensor:
        self._latest = None
        input = _Crossing.apply(input, self._own, self._slices.join) if splits else input
        if input.shape[-1] != module.weight.shape[1]:
            raise ConfigError(
                f"{name} is rowwise, so each slice takes {module.weight.shape[1]} features, but it got "
                f'{input.shape[-1]}. Make the layer before it "colwise", or this one "rowwise_split_input".'
            )
        if self.inputs is not None and name not in self.inputs:
            with private.no_modes():
                self.inputs[name] = Sketch.of(input)
        table = private.parameter_table(module)
        bias, table["bias"] = table["bias"], None  # it is added once, to the sum
        try:
            output = self._whole(name, call(input), self._slices.sum, _same)
        finally:
            table["bias"] = bias
        return output if bias is None else output + bias.to(output.dtype)

    def _embedding(self, name: str, module: Any, call: Step, _: bool, input: Tensor) -> Tensor:
        rows, padding = len(module.weight), module.padding_idx
        # An index beyond the whole table is left to the nearest slice, which objects to it.
        ours = input.div(rows, rounding_mode="floor").clamp(0, self._count - 1) == self._position
        module.padding_idx = padding % rows if padding is not None and padding // rows == self._position else None
        try:
            output = call((input - self._position * rows) * ours)
        finally:
            module.padding_idx = padding
        return self._whole(name, output * ours.unsqueeze(-1), self._slices.sum, _same)

    def _dropout(self, name: str, module: nn.Module, call: Step, _: bool, input: Tensor) -> Tensor:
        """With this slice's part of the mask that the unsliced model draws."""
        if not module.training:
            return input
        return input * self._own(call(input.new_ones(*input.shape[:-1], input.shape[-1] * self._count)))

    def _whole(self, name: str, output: Tensor, forward: Step, backward: Step) -> Tensor:
        def noting(gradient: Tensor) -> Tensor:
            if self.gradients is not None and name not in self.gradients:
                self.gradients[name] = Sketch.of(gradient)
            return backward(gradient)

        return _Crossing.apply(output, forward, noting)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.chunk(self._count, -1)[self._position].contiguous()
