"""Split backward for experts, whose weights meet the tokens in grouped matrix products and not in linear layers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagewise import private
from stagewise.model.state import absent
from stagewise.runtime.autograd.split_layers import DeferredWeightGrad, SplitBackwardLayer


class GroupedProducts(TorchFunctionMode):
    """Runs a layer of experts during one pass, and gives each grouped product with a parameter a split backward."""

    def __init__(self, module: nn.Module, defer: Callable[[DeferredWeightGrad], bool]) -> None:
        super().__init__()
        self.module, self._defer = module, weakref.WeakMethod(defer)
        self._region: int | None = None
        """The id of the checkpoint, or of None, within which the layer has been called."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        self._region = id(private.checkpoint_region())
        with self:
            return type(self.module).forward(self.module, *args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is private.grouped_product and (product := self._product_for(args, kwargs)):
            with torch.autocast(product.device_type, enabled=False):  # autocast does not cover grouped products
                return product.forward(args[0])
        return function(*args, **kwargs)

    def _product_for(self, args: Any, kwargs: dict[str, Any]) -> "_GroupedProduct | None":
        """Return the layer for a product of tokens with a parameter or its transpose, and None for any other."""
        if len(args) != 2 or [key for key, value in kwargs.items() if value is not None] != ["offs"]:
            return None
        if id(private.checkpoint_region()) != self._region:  # a checkpoint within the layer recomputes without this
            return None
        (input, operand), defer = args, self._defer()
        weight = private.base(operand)
        if defer is None or not isinstance(weight, nn.Parameter) or absent.is_absent(weight):
            return None
        if (input.ndim, weight.ndim) != (2, 3) or input.dtype != weight.dtype or not operand.requires_grad:
            return None
        if operand is not weight and _layout(operand) != _layout(weight.mT):
            return None
        return _GroupedProduct(self.module, defer, weight, operand is not weight, kwargs["offs"])


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class _GroupedProduct(SplitBackwardLayer):
    """One call of `grouped_mm`. `offsets` says where each expert's rows end."""

    has_bias_slot = False

    def __init__(self, module: nn.Module, defer: Any, weight: Tensor, is_transposed: bool, offsets: Tensor) -> None:
        super().__init__(module, defer, {"weight": weight})
        self._is_transposed, self._offsets = is_transposed, offsets

    @staticmethod
    def supports_module(module: Any) -> bool:
        return True

    def unsplit(self, input: Tensor) -> Tensor:
        return self.compute_output(input, self.weight, None)

    def compute_output(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.grouped_mm(input, weight.mT if self._is_transposed else weight, offs=self._offsets)

    def input_grad_and_operands(
        self, input: Tensor, weight: Tensor, gradient: Tensor, needed: bool
    ) -> tuple[Any, Tensor, Tensor]:
        gradient, operand = gradient.contiguous(), weight if self._is_transposed else weight.mT
        return F.grouped_mm(gradient, operand, offs=self._offsets) if needed else None, input, gradient

    def weight_grad(self, weight: Tensor, input: Tensor, gradient: Tensor) -> Tensor:
        left, right = (gradient, input) if self._is_transposed else (input, gradient)
        return F.grouped_mm(left.t(), right, offs=self._offsets)
