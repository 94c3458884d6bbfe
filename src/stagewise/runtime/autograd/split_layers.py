"""The layers whose weight gradient can be computed apart from their input gradient, and their arithmetic."""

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
from stagewise.parallel.gradients import accumulate
from stagewise.runtime.autograd.grad_pool import GradBufferPool


class DeferredWeightGrad(NamedTuple):
    """What is needed to add one call's share to the gradients of a layer's weight and bias."""

    layer: "SplitBackwardLayer"
    input: Tensor
    gradient: Tensor
    versions: tuple[int, int]


class SplitBackwardLayer(ABC):
    """One module during one pass. The method `take` is offered each product, and says whether it will see to it."""

    joins = False
    """Whether several products are quicker as one."""
    biased = True
    """Whether such modules have a place for a bias."""

    def __init__(self, module: Any, take: Callable[[DeferredWeightGrad], bool]) -> None:
        self.module, self._table = module, private.parameter_table(module)
        self._take = weakref.WeakMethod(take)  # its object holds this layer, and a cycle would keep the weight's cast
        weight: Any = self._table.get("weight")  # not through the module, where a parametrization would run
        bias: Any = self._table.get("bias")
        self.weight, self.bias = weight, bias
        self._plain = (
            weight is not None
            and absent.true_class(weight) is nn.Parameter
            and (bias is None or (absent.true_class(bias) is nn.Parameter and bias.shape == weight.shape[:1]))
            and ("bias" in self._table) == self.biased
            and weight.is_floating_point()
            and weight.layout == torch.strided
            and weight.numel() > 0
        )
        self._device = weight.device.type if self._plain else ""
        self.bytes = weight.numel() * weight.dtype.itemsize if self._plain else 0
        self.keeps_cast = True
        self._cast: Tensor | None = None

    @staticmethod
    def suits(module: Any) -> bool:
        return True

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if (
            self._plain
            and type(input) is Tensor
            and not (torch.compiler.is_compiling() or _must_stay_plain())
            and self._table["weight"] is weight
            and self._table.get("bias") is bias
            and weight.requires_grad
            and torch.is_grad_enabled()
            and self.takes(input)
            and not (input.is_nested or private.transforming())
            and input.layout is torch.strided
            and not private.has_gradient_hooks(weight)
            and (bias is None or not private.has_gradient_hooks(bias))
        ):
            if torch.is_autocast_enabled(self._device) and input.is_floating_point() and input.itemsize < 8:
                input = input.to(torch.get_autocast_dtype(self._device))
            if input.dtype == weight.dtype or not input.is_floating_point() or self._autocasts():
                return _apply(input, weight, bias, self)
        return type(self.module).forward(self.module, input)

    def offer(self, product: DeferredWeightGrad) -> bool:
        """Return whether the product has been taken. After the pass, nobody takes it."""
        take = self._take()
        return take is not None and take(product)

    def cast(self, weight: Tensor, input: Tensor) -> Tensor:
        """The weight as autocast has it. Autograd would keep such a copy for every microbatch."""
        if weight.dtype == input.dtype or not input.is_floating_point():
            return weight
        cast = self._cast if self._cast is not None and self._cast.dtype == input.dtype else weight.to(input.dtype)
        self._cast = cast if self.keeps_cast else None
        return cast

    def cast_bias(self, bias: Tensor | None, input: Tensor) -> Tensor | None:
        """The bias as autocast has it. On a CPU, autocast passes over `torch.convolution`."""
        if bias is None or bias.dtype == input.dtype or not torch.is_autocast_enabled(self._device):
            return bias
        return bias.to(input.dtype)

    def _autocasts(self) -> bool:
        return torch.is_autocast_enabled(self._device) and self.weight.dtype == torch.float32

    def add(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> None:
        weight = self.weight
        if weight.grad is None:
            weight.grad = self.first(input, gradient, grad_pool)
        elif weight.grad.is_sparse:
            accumulate(weight, self.product(weight, input, gradient).to(weight.dtype))
        else:
            self.further(input, gradient)
        if self.bias is not None and self.bias.requires_grad:
            accumulate(self.bias, _of_bias(gradient).to(self.bias.dtype))

    def first(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> Tensor:
        return grad_pool.like(self.weight).copy_(self.product(self.weight, input, gradient))

    def further(self, input: Tensor, gradient: Tensor) -> None:
        self.weight.grad.add_(self.product(self.weight, input, gradient))

    @abstractmethod
    def takes(self, input: Tensor) -> bool: ...

    @abstractmethod
    def compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def backward(self, input: Tensor, weight: Tensor, gradient: Tensor, wanted: bool) -> tuple[Any, Tensor, Tensor]:
        """The input's gradient if it is `wanted`, and the input and gradient as `product` takes them."""

    @abstractmethod
    def product(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor: ...


def _must_stay_plain() -> bool:
    """Outer code may call a layer from within a block. Other stages replay that call, and know only the plain layer.

    A checkpoint is the exception: it runs the call again in backward, where outer code cannot be told from a unit's.
    """
    return (running := scope.current()) is not None and running.outer and private.checkpoint_region() is None


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: SplitBackwardLayer) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(input, weight)
        context.layer = layer
        return layer.compute(input, layer.cast(weight, input), layer.cast_bias(bias, input))

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        (input, weight), layer, needs = context.saved_tensors, context.layer, context.needs_input_grad
        of_input, input, gradient = layer.backward(input, layer.cast(weight, input), gradient, needs[0])
        versions = private.version(input), private.version(gradient)
        if layer.offer(DeferredWeightGrad(layer, input, gradient, versions)):
            return of_input, None, None, None
        return of_input, layer.product(weight, input, gradient), _of_bias(gradient) if needs[2] else None, None


_apply = super(torch.autograd.Function, _Deferring).apply  # skips what only `torch.func` needs


def _of_bias(gradient: Tensor) -> Tensor:
    return gradient.sum([0, *range(2, gradient.ndim)])


class _Linear(SplitBackwardLayer):
    joins = True

    @staticmethod
    def suits(module: Any) -> bool:
        return getattr(private.parameter_table(module).get("weight"), "ndim", 0) == 2

    def takes(self, input: Tensor) -> bool:
        return True

    def compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = F.linear(input, weight, bias)
        return output if input.ndim == 2 else output.detach()  # as a view, it could not be changed in place

    def backward(self, input: Tensor, weight: Tensor, gradient: Tensor, wanted: bool) -> tuple[Any, Tensor, Tensor]:
        if input.ndim == 2:
            return gradient.mm(weight) if wanted else None, input, gradient
        rows = gradient.reshape(-1, weight.shape[0])
        return rows.mm(weight).view(input.shape) if wanted else None, input.reshape(-1, weight.shape[1]), rows

    def product(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        return gradient.t().mm(input)

    def first(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> Tensor:
        if input.dtype != self.weight.dtype:
            return super().first(input, gradient, grad_pool)
        return torch.mm(gradient.t(), input, out=grad_pool.like(self.weight))

    def further(self, input: Tensor, gradient: Tensor) -> None:
        if input.dtype != self.weight.dtype:
            super().further(input, gradient)
        else:
            self.weight.grad.addmm_(gradient.t(), input)


class _Convolution(SplitBackwardLayer):
    @staticmethod
    def suits(module: Any) -> bool:
        plain = type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)  # a subclass may change what `forward` calls
        return plain and module.padding_mode == "zeros" and not isinstance(module.padding, str)

    def takes(self, input: Tensor) -> bool:
        return input.ndim == self.weight.ndim

    def compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self._geometry()).detach()

    def backward(self, input: Tensor, weight: Tensor, gradient: Tensor, wanted: bool) -> tuple[Any, Tensor, Tensor]:
        return self._gradient(0, weight, input, gradient) if wanted else None, input, gradient

    def product(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        return self._gradient(1, weight.to(input.dtype), input, gradient)

    def _gradient(self, which: int, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        mask = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward.default(gradient, input, weight, None, *self._geometry(), mask)[
            which
        ]

    def _geometry(self) -> tuple[Any, Any, Any, bool, Any, int]:
        module = self.module
        return module.stride, module.padding, module.dilation, False, module.output_padding, module.groups


class _Embedding(SplitBackwardLayer):
    """Autograd would make a whole table of zeros for every microbatch."""

    biased = False

    @staticmethod
    def suits(module: Any) -> bool:
        return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)

    def takes(self, input: Tensor) -> bool:
        return self._device == "cpu"  # on a GPU, `index_add_` is not repeatable

    def compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._padding = self.module.padding_idx  # a slice's differs, but only during forward
        return F.embedding(input, weight).detach()

    def backward(self, input: Tensor, weight: Tensor, gradient: Tensor, wanted: bool) -> tuple[Any, Tensor, Tensor]:
        indices, rows = input.reshape(-1), gradient.reshape(input.numel(), weight.shape[1])
        if (padding := self._padding) is None:
            return None, indices, rows
        used = indices != padding % len(weight)
        return None, indices[used], rows[used]

    def product(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(weight).index_add_(0, input, gradient)

    def first(self, input: Tensor, gradient: Tensor, grad_pool: GradBufferPool) -> Tensor:
        return grad_pool.like(self.weight).zero_().index_add_(0, input, gradient)

    def further(self, input: Tensor, gradient: Tensor) -> None:
        self.weight.grad.index_add_(0, input, gradient)


KINDS: dict[Any, type[SplitBackwardLayer]] = {
    nn.Linear.forward: _Linear,
    nn.Conv1d.forward: _Convolution,
    nn.Conv2d.forward: _Convolution,
    nn.Conv3d.forward: _Convolution,
    nn.Embedding.forward: _Embedding,
}
