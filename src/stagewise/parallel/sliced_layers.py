"""The collectives around the call of a tensor-parallel layer, for each style of `tensor_plan`.

style                   forward                                       backward
colwise                 each rank computes its output features        all-reduce the input's gradient
colwise_gather_output   the same, then all-gather the output          split the gradient, then the same
rowwise                 each rank takes its input features,           nothing
                        then all-reduce the output
rowwise_split_input     split the input first, then the same          all-gather the input's gradient
embedding_rowwise       each rank looks up its rows, then all-reduce  nothing
sliced_dropout          use this rank's part of the whole mask        nothing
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

_TensorFn = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    """Applies one function to a tensor in forward, and another to its gradient in backward."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, in_forward: _TensorFn, in_backward: _TensorFn) -> Tensor:
        context.in_backward = in_backward
        return in_forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.in_backward(gradient), None, None


def _identity(tensor: Tensor) -> Tensor:
    return tensor


class SlicedLayers:
    """Wraps the call of each module in `styles` with its collectives.

    The modules stay wrapped for good, but a copy of one is not wrapped.
    """

    def __init__(
        self, root: nn.Module, styles: Styles, tensor_parallel: TensorParallel, tp_rank: int, tp_size: int
    ) -> None:
        self._tp, self._tp_rank, self._tp_size = tensor_parallel, tp_rank, tp_size
        wrappers = {
            "colwise": self._colwise,
            "colwise_gather_output": self._colwise_gather_output,
            "rowwise": self._rowwise,
            "rowwise_split_input": self._rowwise_split_input,
            "embedding_rowwise": self._embedding,
            "sliced_dropout": self._dropout,
        }
        self._last_colwise: tuple[Tensor, tuple[Any, ...], Tensor] | None = None
        """The latest colwise layer's input, the state in which it was used, and the input as the layer got it."""
        self.summed: set[int] = set()
        """The ids of whole parameters that act on split activations, so that their gradients need an all-reduce."""
        self.rowwise = [name for name, style in styles.items() if style.startswith("rowwise")]
        self.inputs: dict[str, Sketch] | None = None
        """Set this to a dict to record each rowwise layer's first input, for checking the plan."""
        self.gradients: dict[str, Sketch] | None = None
        """Set this to a dict to record the first gradient of each layer's output that is whole on every rank."""
        for name, style in styles.items():
            module, parent = root.get_submodule(name), root.get_submodule(name.rpartition(".")[0])
            if isinstance(parent, nn.TransformerEncoderLayer):
                parent.activation_relu_or_gelu = 0  # or its fast path in eval mode would bypass the layers' calls
            if style in wrappers:
                vars(module)[private.CALL] = functools.partial(wrappers[style], name, module, private.call_of(module))
            else:
                self.summed |= set(map(id, module.parameters()))

    def _colwise(self, name: str, module: nn.Module, call: _TensorFn, input: Tensor) -> Tensor:
        if isinstance(input, nn.Parameter):  # its data may be replaced with no change of version
            return call(_Collective.apply(input, _identity, self._tp.all_reduce))
        # Layers that take the same input, as queries, keys and values do, share one all-reduce of its gradient.
        state = private.version(input), torch.is_grad_enabled(), private.checkpoint_region()
        if self._last_colwise is None or self._last_colwise[0] is not input or self._last_colwise[1] != state:
            self._last_colwise = input, state, _Collective.apply(input, _identity, self._tp.all_reduce)
        return call(self._last_colwise[2])

    def _colwise_gather_output(self, name: str, module: nn.Module, call: _TensorFn, input: Tensor) -> Tensor:
        output = call(_Collective.apply(input, _identity, self._tp.all_reduce))
        return self._whole_output(name, output, self._tp.all_gather, self._split)

    def _rowwise(self, name: str, module: Any, call: _TensorFn, input: Tensor) -> Tensor:
        self._last_colwise = None
        if input.shape[-1] != module.weight.shape[1]:
            raise ConfigError(
                f"{name} is rowwise, so each slice takes {module.weight.shape[1]} features, but it got "
                f'{input.shape[-1]}. Make the layer before it "colwise", or this one "rowwise_split_input".'
            )
        if self.inputs is not None and name not in self.inputs:
            with private.no_modes():
                self.inputs[name] = Sketch.of(input)
        table = private.parameter_table(module)
        bias, table["bias"] = table["bias"], None  # the bias must be added only once, after the all-reduce
        try:
            output = self._whole_output(name, call(input), self._tp.all_reduce, _identity)
        finally:
            table["bias"] = bias
        return output if bias is None else output + bias.to(output.dtype)

    def _rowwise_split_input(self, name: str, module: Any, call: _TensorFn, input: Tensor) -> Tensor:
        return self._rowwise(name, module, call, _Collective.apply(input, self._split, self._tp.all_gather))

    def _embedding(self, name: str, module: Any, call: _TensorFn, input: Tensor) -> Tensor:
        rows, padding = len(module.weight), module.padding_idx
        # An index outside the whole table goes to the nearest rank, whose lookup then raises.
        is_local = input.div(rows, rounding_mode="floor").clamp(0, self._tp_size - 1) == self._tp_rank
        module.padding_idx = padding % rows if padding is not None and padding // rows == self._tp_rank else None
        try:
            output = call((input - self._tp_rank * rows) * is_local)
        finally:
            module.padding_idx = padding
        return self._whole_output(name, output * is_local.unsqueeze(-1), self._tp.all_reduce, _identity)

    def _dropout(self, name: str, module: nn.Module, call: _TensorFn, input: Tensor) -> Tensor:
        """Draw the mask that the unsplit model would, and apply this rank's part of it."""
        if not module.training:
            return input
        return input * self._split(call(input.new_ones(*input.shape[:-1], input.shape[-1] * self._tp_size)))

    def _whole_output(self, name: str, output: Tensor, in_forward: _TensorFn, in_backward: _TensorFn) -> Tensor:
        """Apply the collective that makes a layer's output whole, and record its gradient if that is asked for."""

        def record_and_continue(gradient: Tensor) -> Tensor:
            if self.gradients is not None and name not in self.gradients:
                self.gradients[name] = Sketch.of(gradient)
            return in_backward(gradient)

        return _Collective.apply(output, in_forward, record_and_continue)

    def _split(self, tensor: Tensor) -> Tensor:
        """Return this rank's part of the last dimension."""
        return tensor.chunk(self._tp_size, -1)[self._tp_rank].contiguous()
