"""Where torch does one thing on the CPU and another on a GPU, do what the GPU would."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise.estimate.hollow import Hollow, ValuesNeeded
from stagewise.estimate.operations import Counting, attention_flops

_ATTENTION = F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default
_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__  # these pass by the dispatcher


class Kernels(TorchFunctionMode):
    def __init__(self, hollow: Hollow, counting: Counting) -> None:
        super().__init__()
        self._hollow, self._counting = hollow, counting

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _READERS and args[0] in self._hollow:
            raise ValuesNeeded(f"calls .{function.__name__}()")
        if function in _ATTENTION:
            return self._attention(*args, **kwargs)
        if function is F.dropout and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask has a byte for each element
        if function is F.multi_head_attention_forward:  # no mode sees into it, but without dropout the CPU fuses too
            args, kwargs = (), inspect.signature(function).bind(*args, **kwargs).arguments | {"dropout_p": 0.0}
        if function is F.ctc_loss:  # it has no meta kernel; this keeps and makes about as much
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
        if torch.is_autocast_enabled("cpu") and query.dtype != torch.float64:  # which sees no custom function
            query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
        if attn_mask is not None and attn_mask.dtype != query.dtype:  # the kernels take a mask that they can add
            attn_mask = attn_mask.to(query.dtype)
        # A weight that is used here and nowhere else must be borrowed, which a custom function would not bring about.
        given = [None if tensor is None else tensor.view_as(tensor) for tensor in (query, key, value, attn_mask)]
        return _Attention.apply(self._hollow, self._counting, is_causal, *given)


class _Attention(torch.autograd.Function):
    """It keeps one number for each query, and no matrix of scores."""

    @staticmethod
    def forward(context: Any, hollow: Hollow, counting: Counting, causal: bool, *given: Any) -> Tensor:
        query, key, value, _ = given
        rows = query.shape[:-1]
        sums = hollow.empty(rows, torch.float32)
        if len(rows) == 3:  # a position's heads lie together, so that joining them needs no copy
            result = hollow.empty((rows[0], rows[2], rows[1], value.shape[-1]), query.dtype).transpose(1, 2).detach()
        else:
            result = hollow.empty((*rows, value.shape[-1]), query.dtype)
        counting.add(attention_flops(query, key, value, causal, backward=False), given, (result, sums))
        context.save_for_backward(*given, result, sums)
        context.tools = hollow, counting, causal
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hollow, counting, causal), saved = context.tools, context.saved_tensors
        pairs = zip(saved[:4], context.needs_input_grad[3:], strict=True)
        made = [hollow.empty(tensor.shape, tensor.dtype) if needed else None for tensor, needed in pairs]
        counting.add(attention_flops(saved[0], saved[1], saved[2], causal, backward=True), (saved, gradient), made)
        return None, None, None, *made
