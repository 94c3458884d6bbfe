"""Where torch uses other kernels on a GPU than on the CPU, make an estimate count the GPU's work and memory."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise.estimate.hollow import Hollow, ValuesNeeded
from stagewise.estimate.operations import OperationCounter, attention_flops

_ATTENTION = F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default
_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__  # a dispatch mode does not see these


class GpuKernels(TorchFunctionMode):
    """While entered, replaces attention, dropout and a few other functions with stand-ins for their GPU kernels."""

    def __init__(self, hollow: Hollow, counter: OperationCounter) -> None:
        super().__init__()
        self._hollow, self._counter = hollow, counter

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _READERS and args[0] in self._hollow:
            raise ValuesNeeded(f"calls .{function.__name__}()")
        if function in _ATTENTION:
            return self._attention(*args, **kwargs)
        if function is F.dropout and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask takes one byte an element
        if function is F.multi_head_attention_forward:
            # No function mode sees the attention within this, but without dropout the CPU has a fused kernel too.
            args, kwargs = (), inspect.signature(function).bind(*args, **kwargs).arguments | {"dropout_p": 0.0}
        if function is F.ctc_loss:  # it has no meta kernel, and this stand-in takes about as much memory
            losses = args[0].square().sum((0, -1))
            return losses if kwargs["reduction"] == "none" else losses.sum()
        return function(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        if torch.is_autocast_enabled("cpu") and query.dtype != torch.float64:  # autocast skips custom functions
            query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
        if attn_mask is not None and attn_mask.dtype != query.dtype:  # the fused kernels take an additive mask
            attn_mask = attn_mask.to(query.dtype)
        # Taking a view borrows a weight that is used only here. Passing it to a custom function would not.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in (query, key, value, attn_mask)]
        return _Attention.apply(self._hollow, self._counter, is_causal, *inputs)


class _Attention(torch.autograd.Function):
    """A stand-in for fused attention, which saves one number for each query, and no matrix of scores."""

    @staticmethod
    def forward(ctx: Any, hollow: Hollow, counter: OperationCounter, causal: bool, *inputs: Any) -> Tensor:
        query, key, value, _ = inputs
        rows = query.shape[:-1]
        logsumexp = hollow.empty(rows, torch.float32)
        if len(rows) == 3:  # a position's heads lie together, so that merging them needs no copy
            result = hollow.empty((rows[0], rows[2], rows[1], value.shape[-1]), query.dtype).transpose(1, 2).detach()
        else:
            result = hollow.empty((*rows, value.shape[-1]), query.dtype)
        counter.add(attention_flops(query, key, value, causal, backward=False), inputs, (result, logsumexp))
        ctx.save_for_backward(*inputs, result, logsumexp)
        ctx.tools = hollow, counter, causal
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hollow, counter, causal = ctx.tools
        saved = ctx.saved_tensors
        pairs = zip(saved[:4], ctx.needs_input_grad[3:], strict=True)
        gradients = [hollow.empty(tensor.shape, tensor.dtype) if needed else None for tensor, needed in pairs]
        counter.add(attention_flops(saved[0], saved[1], saved[2], causal, backward=True), (saved, gradient), gradients)
        return None, None, None, *gradients
