"""The collectives around the call of a tensor-parallel layer, for each style of `tensor_plan`.

style                   forward                                       backward
colwise                 each rank computes its output features        all-reduce the input's gradient
colwise_gather_output   the same, then all-gather the output          split the gradient, then the same
                        (the last unit's may stay sliced: see `sliced_logits.py`)
rowwise                 each rank takes its input features,           nothing
                        then all-reduce the output
rowwise_split_input     split the input first, then the same          all-gather the input's gradient
embedding_rowwise       each rank looks up its rows, then all-reduce  nothing
sliced_dropout          use this rank's part of the whole mask        nothing
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model import scope
from stagewise.model.lazy_logits import Part
from stagewise.model.slicing import Styles
from stagewise.parallel.sketches import Sketch
from stagewise.parallel.sliced_logits import SlicedSource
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


def _dtype_in_linear(input: Tensor) -> torch.dtype:
    """Return the dtype that a linear layer will cast its input to. Its gradient is all-reduced in that, too."""
    if input.dtype == torch.float32 and torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    return input.dtype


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
        self._colwise_inputs: dict[int, tuple[Tensor, tuple[Any, ...], Tensor]] = {}
        """The colwise layers' inputs since the last rowwise layer, by id.

        An entry has the input, the state under which the entry holds, and the tensor that the layer got in its place.
        """
        self._logits_unit: str | None = None
        self._logits: list[SlicedSource] = []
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

    @contextlib.contextmanager
    def in_forward(self, logits_unit: str | None) -> Iterator[None]:
        """Enter this around a stage's forward. The logits of `logits_unit` stay sliced, and must not be kept."""
        self._logits_unit = logits_unit
        try:
            yield
            for source in self._logits:
                if not source.is_whole and source.alive():  # the model could read them later, on one rank alone
                    raise scope.AbsentTensorUsed(source.weight)
        finally:
            self._logits_unit, self._logits, self._colwise_inputs = None, [], {}

    def _colwise(self, name: str, module: nn.Module, call: _TensorFn, input: Tensor) -> Tensor:
        if isinstance(input, nn.Parameter):  # its data may be replaced with no change of version
            return call(_Collective.apply(input, _identity, self._tp.all_reduce))
        # Layers that take the same input, as queries, keys and values do, share one all-reduce of its gradient.
        dtype = _dtype_in_linear(input)
        state = private.version(input), torch.is_grad_enabled(), private.checkpoint_region(), dtype
        if id(input) not in self._colwise_inputs or self._colwise_inputs[id(input)][1] != state:
            copied = _Collective.apply(input.to(dtype), _identity, self._tp.all_reduce)
            self._colwise_inputs[id(input)] = input, state, copied
        return call(self._colwise_inputs[id(input)][2])

    def _colwise_gather_output(self, name: str, module: nn.Module, call: _TensorFn, input: Tensor) -> Tensor:
        output = call(_Collective.apply(input.to(_dtype_in_linear(input)), _identity, self._tp.all_reduce))
        running = scope.current()
        is_run_again = private.in_custom_function() or private.checkpoint_region() is not None
        if running is None or running.unit != self._logits_unit or is_run_again:
            return self._whole_output(name, output, self._tp.all_gather, self._split)
        self._logits.append(SlicedSource(output, self._tp_rank, self._tp_size, self._gathered, f"{name}.weight"))
        return self._logits[-1].logits(Part(output, output.ndim - 1, output.dtype))

    def _gathered(self, tensor: Tensor) -> Tensor:
        return _Collective.apply(tensor, self._tp.all_gather, self._split)

    def _rowwise(self, name: str, module: Any, call: _TensorFn, input: Tensor) -> Tensor:
        self._colwise_inputs.clear()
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
