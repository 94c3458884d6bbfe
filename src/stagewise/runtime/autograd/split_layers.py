"""Linear layers, convolutions and embeddings whose weight gradient can be computed later than their input gradient.

`weight_gradients.WeightGradients` puts `SplitBackwardLayer.forward` in place of such a module's `forward`. This code
runs for every layer and microbatch, so it avoids Python calls between the layer's call and its matrix product.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagewise import private
from stagewise.model import scope
from stagewise.model.state import absent
from stagewise.model.state.gradients import accumulate, dtype_of
from stagewise.runtime.autograd.grad_pool import GradBufferPool


class DeferredWeightGrad(NamedTuple):
    """What is needed to compute the weight and bias gradients of one call of a layer."""

    layer: "SplitBackwardLayer"
    input: Tensor
    gradient: Tensor
    """The gradient of the layer's output."""
    versions: tuple[int, int]
    """The version counters of `input` and `gradient`, which reveal a later change in place."""


class SplitBackwardLayer(ABC):
    """Runs one module during one pass, with a backward that computes only the input gradient.

    That backward passes a `DeferredWeightGrad` to `defer`, a bound method. If `defer` returns False, or its object is
    gone because the pass is over, the weight gradient is computed at once and returned to autograd.
    """

    batchable = False
    """Whether the weight gradients of several calls are quicker to compute as one matrix product."""
    has_bias_slot = True
    """Whether modules of this kind have a `bias` entry, even if it is None."""
    output_dim = 0
    """The weight's dimension that has the output features."""
    compute_output: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    """Computes the layer's output from the input, the weight and the bias."""

    def __init__(
        self, module: Any, defer: Callable[[DeferredWeightGrad], bool], parameters: dict[str, Any] | None = None
    ) -> None:
        self.module, self._parameters = module, parameters or private.parameter_table(module)
        self.defer = weakref.WeakMethod(defer)  # its object holds this layer, and a cycle would keep the weight's cast
        weight: Any = self._parameters.get("weight")  # not through the module, where a parametrization would run
        bias: Any = self._parameters.get("bias")
        self.weight, self.bias = weight, bias
        self._has_plain_parameters = (
            weight is not None
            and absent.true_class(weight) is nn.Parameter
            and (
                bias is None
                or (absent.true_class(bias) is nn.Parameter and bias.shape == weight.shape[self.output_dim :][:1])
            )
            and ("bias" in self._parameters) == self.has_bias_slot
            and weight.is_floating_point()
            and weight.layout == torch.strided
            and weight.numel() > 0
        )
        self.device_type = weight.device.type if self._has_plain_parameters else ""
        self.weight_bytes = weight.numel() * weight.dtype.itemsize if self._has_plain_parameters else 0
        self.caches_cast = True
        self._cast: Tensor | None = None

    @staticmethod
    @abstractmethod
    def supports_module(module: Any) -> bool:
        """Return whether this class computes what the module does, given the module's settings."""

    def forward(self, input: Tensor, *, numel_limit: int | None = None) -> Tensor:
        """Run the layer with a split backward if that is safe, and otherwise run the module's own `forward`.

        An input of `numel_limit` elements or more also goes to the module's own `forward`.
        """
        weight, bias = self.weight, self.bias
        if (
            self._has_plain_parameters
            and type(input) is Tensor
            and (numel_limit is None or input.numel() < numel_limit)
            and not (torch.compiler.is_compiling() or _is_replayed_elsewhere())
            # The model may have swapped the parameters since the pass began, as `functional_call` does.
            and self._parameters["weight"] is weight
            and self._parameters.get("bias") is bias
            and weight.requires_grad
            and torch.is_grad_enabled()
            # The backward below knows only dense inputs, and no `torch.func` transform.
            and self.supports_input(input)
            and not (input.is_nested or private.transforming())
            and input.layout is torch.strided
            # A hook on a parameter runs only if autograd accumulates its gradient.
            and not private.has_gradient_hooks(weight)
            and (bias is None or not private.has_gradient_hooks(bias))
        ):
            autocast = torch.is_autocast_enabled(self.device_type)
            if autocast and input.is_floating_point() and input.itemsize < 8:
                input = input.to(torch.get_autocast_dtype(self.device_type))
            if (
                input.dtype == weight.dtype
                or not input.is_floating_point()
                or (autocast and weight.dtype == torch.float32)
            ):
                return _apply(input, weight, bias, self)
        return self.unsplit(input)

    def unsplit(self, input: Tensor) -> Tensor:
        """Run the layer under plain autograd."""
        return type(self.module).forward(self.module, input)

    def cast_weight(self, weight: Tensor, input: Tensor) -> Tensor:
        """Cast the weight as autocast would. One copy serves all microbatches, where autograd would save one each."""
        if weight.dtype == input.dtype or not input.is_floating_point():
            return weight
        if absent.is_absent(self.weight):  # ZeRO-3 has gathered just the cast, which only this object knows of
            return self.weight.to(input.dtype)
        # In a backward with `create_graph`, the cast needs a history that leads to the weight.
        if torch.is_grad_enabled():
            return weight.to(input.dtype)
        cast = self._cast if self._cast is not None and self._cast.dtype == input.dtype else weight.to(input.dtype)
        self._cast = cast if self.caches_cast else None
        return cast

    def accumulate_gradients(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> None:
        """Add the weight and bias gradients of a `DeferredWeightGrad`'s input and gradient to `.grad`."""
        weight = self.weight
        if weight.grad is None:
            weight.grad = self.first_weight_grad(input, gradient, grad_pool)
        elif weight.grad.is_sparse:
            accumulate(weight, self.weight_grad(weight, input, gradient).to(weight.dtype))
        else:
            self.add_weight_grad(input, gradient)
        if self.bias is not None and self.bias.requires_grad:
            accumulate(self.bias, _bias_grad(gradient).to(self.bias.dtype))

    def first_weight_grad(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> Tensor:
        """Return the weight gradient in memory from the pool, for a weight that has no `.grad` yet."""
        return grad_pool.like(self.weight).copy_(self.weight_grad(self.weight, input, gradient))

    def add_weight_grad(self, input: Tensor, gradient: Tensor) -> None:
        """Add the weight gradient to the weight's dense `.grad` in place."""
        self.weight.grad.add_(self.weight_grad(self.weight, input, gradient))

    def supports_input(self, input: Tensor) -> bool:
        return True

    @abstractmethod
    def input_grad_and_operands(
        self, input: Tensor, weight: Tensor, gradient: Tensor, needed: bool
    ) -> tuple[Any, Tensor, Tensor]:
        """Return the input gradient, or None unless it is `needed`, and the two operands of `weight_grad`."""

    @abstractmethod
    def weight_grad(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        """Return the weight gradient as a new tensor."""


def _is_replayed_elsewhere() -> bool:
    """Return whether the layer is being called by the model's outer code, and not by the block that it belongs to.

    Later stages replay such a call from the journal, which knows only the module's own `forward`. A checkpoint is the
    exception: it runs the call again in backward, where outer code cannot be told from a unit's.
    """
    return (running := scope.current()) is not None and running.outer and private.checkpoint_region() is None


class _SplitBackward(torch.autograd.Function):
    """The autograd node of a `SplitBackwardLayer`'s call."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: SplitBackwardLayer) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(input, weight)
        context.layer = layer
        if bias is not None and bias.dtype != input.dtype and torch.is_autocast_enabled(layer.device_type):
            bias = bias.to(input.dtype)  # on a CPU, autocast does not cover `torch.convolution`
        output = layer.compute_output(input, layer.cast_weight(weight, input), bias)
        # With more dimensions the output may be a view, which autograd would not let the model change in place.
        return output if output.ndim == 2 else output.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        input, weight = context.saved_tensors
        layer, needs = context.layer, context.needs_input_grad
        cast = layer.cast_weight(weight, input)
        input_grad, input, gradient = layer.input_grad_and_operands(input, cast, gradient, needs[0])
        versions = private.version(input), private.version(gradient)
        defer = layer.defer()
        if defer is not None and defer(DeferredWeightGrad(layer, input, gradient, versions)):
            return input_grad, None, None, None
        return input_grad, layer.weight_grad(weight, input, gradient), _bias_grad(gradient) if needs[2] else None, None


_apply = super(torch.autograd.Function, _SplitBackward).apply  # skips the Python that only `torch.func` needs


def _bias_grad(gradient: Tensor) -> Tensor:
    return gradient.sum([0, *range(2, gradient.ndim)])


class _Linear(SplitBackwardLayer):
    batchable = True
    compute_output = staticmethod(F.linear)

    @staticmethod
    def supports_module(module: Any) -> bool:
        return getattr(private.parameter_table(module).get("weight"), "ndim", 0) == 2

    def input_grad_and_operands(
        self, input: Tensor, weight: Tensor, gradient: Tensor, needed: bool
    ) -> tuple[Any, Tensor, Tensor]:
        if input.ndim == 2:
            return gradient.mm(weight) if needed else None, input, gradient
        rows = gradient.reshape(-1, weight.shape[0])
        return rows.mm(weight).view(input.shape) if needed else None, input.reshape(-1, weight.shape[1]), rows

    def weight_grad(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        return torch.mm(*self._factors(input, gradient))

    def first_weight_grad(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> Tensor:
        if input.dtype != dtype_of(self.weight):
            return super().first_weight_grad(input, gradient, grad_pool)
        return torch.mm(*self._factors(input, gradient), out=grad_pool.like(self.weight))

    def add_weight_grad(self, input: Tensor, gradient: Tensor) -> None:
        if input.dtype != self.weight.grad.dtype:
            super().add_weight_grad(input, gradient)
        else:
            self.weight.grad.addmm_(*self._factors(input, gradient))

    def _factors(self, input: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two matrices whose product is the weight gradient."""
        return gradient.t(), input


class _TransposedLinear(_Linear):
    """GPT-2's `Conv1D`. Its weight gradient is a linear layer's, with the two operands swapped."""

    output_dim = 1

    def forward(self, x: Tensor, *, numel_limit: int | None = None) -> Tensor:
        return super().forward(x, numel_limit=numel_limit) if self.bias is not None else self.unsplit(x)

    def compute_output(self, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        rows = torch.addmm(bias, input.reshape(-1, weight.shape[0]), weight)
        return rows.view(*input.shape[:-1], weight.shape[1]).detach()

    def input_grad_and_operands(
        self, input: Tensor, weight: Tensor, gradient: Tensor, needed: bool
    ) -> tuple[Any, Tensor, Tensor]:
        return super().input_grad_and_operands(input, weight.t(), gradient, needed)

    def _factors(self, input: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return input.t(), gradient


class _Convolution(SplitBackwardLayer):
    @staticmethod
    def supports_module(module: Any) -> bool:
        plain = type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)  # a subclass may change what `forward` calls
        return plain and module.padding_mode == "zeros" and not isinstance(module.padding, str)

    def supports_input(self, input: Tensor) -> bool:
        return input.ndim == self.weight.ndim  # the input has a batch dimension

    def compute_output(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self._geometry())

    def input_grad_and_operands(
        self, input: Tensor, weight: Tensor, gradient: Tensor, needed: bool
    ) -> tuple[Any, Tensor, Tensor]:
        mask = [True, False, False]
        input_grad = _conv_backward(gradient, input, weight, None, *self._geometry(), mask)[0] if needed else None
        return input_grad, input, gradient

    def weight_grad(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        weight = weight.to(input.dtype)
        return _conv_backward(gradient, input, weight, None, *self._geometry(), [False, True, False])[1]

    def _geometry(self) -> tuple[Any, Any, Any, bool, Any, int]:
        module = self.module
        return module.stride, module.padding, module.dilation, False, module.output_padding, module.groups


_conv_backward = torch.ops.aten.convolution_backward.default


class _Embedding(SplitBackwardLayer):
    """Adds to the rows of the gradient in place, where autograd would make a table of zeros for every microbatch."""

    has_bias_slot = False

    @staticmethod
    def supports_module(module: Any) -> bool:
        return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)

    def supports_input(self, input: Tensor) -> bool:
        return self.device_type == "cpu"  # on a GPU, `index_add_` is not deterministic

    def compute_output(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._padding_idx = self.module.padding_idx  # tensor parallelism changes it, but only during forward
        return F.embedding(input, weight)

    def input_grad_and_operands(
        self, input: Tensor, weight: Tensor, gradient: Tensor, needed: bool
    ) -> tuple[Any, Tensor, Tensor]:
        indices, rows = input.reshape(-1), gradient.reshape(input.numel(), weight.shape[1])
        if self._padding_idx is None:
            return None, indices, rows
        used = indices != self._padding_idx % len(weight)
        return None, indices[used], rows[used]

    def weight_grad(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(weight).index_add_(0, input, gradient)

    def first_weight_grad(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> Tensor:
        return grad_pool.like(self.weight).zero_().index_add_(0, input, gradient.to(dtype_of(self.weight)))

    def add_weight_grad(self, input: Tensor, gradient: Tensor) -> None:
        self.weight.grad.index_add_(0, input, gradient.to(self.weight.grad.dtype))


_KINDS: dict[Any, type[SplitBackwardLayer]] = {
    nn.Linear.forward: _Linear,
    nn.Conv1d.forward: _Convolution,
    nn.Conv2d.forward: _Convolution,
    nn.Conv3d.forward: _Convolution,
    nn.Embedding.forward: _Embedding,
}
"""The class for each kind of module, by the `forward` of the module's type, so that subclasses that keep it match."""


def kind_of(module: object) -> type[SplitBackwardLayer] | None:
    """Return the class that can split a module's backward, or None."""
    forward = getattr(type(module), "forward", None)
    if forward in _KINDS:
        return _KINDS[forward]
    name = getattr(forward, "__module__", ""), getattr(forward, "__qualname__", "")
    return _TransposedLinear if name == ("transformers.pytorch_utils", "Conv1D.forward") else None
