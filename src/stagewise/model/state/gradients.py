"""Operations on one worker's gradients: setting them aside, accumulating, the norm, and clipping.

A 16-bit parameter's gradients add up in float32, since each addition in 16 bits would round the whole sum. Its
`grad_dtype` is float32 during a pass, which makes autograd do that too. Between passes it is None, which lets `.grad`
stay as it is, unless the parameter is the caller's own and the caller's optimizer is to read it.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.state import absent
from stagewise.values.nested import map_tensors


def is_narrow(parameter: Tensor) -> bool:
    """Return whether a parameter's data are plain 16-bit floats. A quantized one may only pretend to have those."""
    return (
        parameter.dtype in (torch.bfloat16, torch.float16)
        and parameter.layout == torch.strided
        and absent.true_class(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def dtype_of(parameter: Tensor) -> torch.dtype:
    """Return the dtype in which a parameter's gradients add up at present."""
    with private.plain_tensors():
        return parameter.grad_dtype or torch.promote_types(parameter.dtype, torch.float32)


def set_dtype(parameter: Tensor, dtype: torch.dtype | None) -> None:
    """Set a parameter's `grad_dtype`, and convert its gradient to that."""
    with private.plain_tensors():
        gradient, parameter.grad = parameter.grad, None
        parameter.grad_dtype = dtype
        if gradient is not None:
            parameter.grad = gradient.to(dtype or gradient.dtype)


def set_data(parameter: Tensor, data: Tensor) -> None:
    """Assign to a parameter's `.data`. If that is on another device, the gradient moves there too."""
    if parameter.grad is None or parameter.device == data.device:
        parameter.data = data
        return
    gradient, parameter.grad = parameter.grad, None
    parameter.data = data
    parameter.grad = gradient.to(data.device)


def keep_wide(parameters: Iterable[Tensor]) -> None:
    """Let the 16-bit ones among the parameters keep float32 gradients between passes."""
    for parameter in filter(is_narrow, parameters):
        set_dtype(parameter, None)


def adding_wide(parameters: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the gradients of the trained 16-bit parameters add up in float32."""
    with private.plain_tensors():
        return _with_dtypes([(p, torch.float32) for p in parameters if is_narrow(p) and p.requires_grad])


def like_their_weights(parameters: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which each gradient has the dtype of its parameter, as an optimizer needs it."""
    return _with_dtypes([(p, p.dtype) for p in parameters if p.grad is not None and p.grad.dtype != p.dtype])


@contextlib.contextmanager
def _with_dtypes(dtypes: list[tuple[Tensor, torch.dtype]]) -> Iterator[None]:
    with private.plain_tensors():
        earlier = [(parameter, parameter.grad_dtype) for parameter, _ in dtypes]
    try:
        for parameter, dtype in dtypes:
            set_dtype(parameter, dtype)
        yield
    finally:
        for parameter, earlier_dtype in earlier:
            set_dtype(parameter, earlier_dtype)


def pop_all(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Set each parameter's `.grad` to None, and return the gradients that existed, by name."""
    taken = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    for name in taken:
        parameters[name].grad = None
    return taken


def accumulate(parameter: Tensor, gradient: Tensor) -> None:
    """Add to `parameter.grad` as autograd would. `gradient` may become `.grad`, so the caller must not use it again."""
    dtype = dtype_of(parameter)
    if parameter.grad is not None and not parameter.grad.is_sparse and parameter.grad.dtype == dtype:
        parameter.grad.add_(gradient)
        return
    gradient = gradient.to(dtype)
    if (earlier := parameter.grad) is not None:  # torch adds a sparse tensor to a dense one only in that order
        gradient = gradient + earlier if earlier.is_sparse else earlier.to(dtype) + gradient
    parameter.grad = laid_out_like(parameter, gradient)


def laid_out_like(parameter: Tensor, value: Any) -> Any:
    """Give each tensor of the parameter's shape in a nested value the parameter's strides, as fused optimizers need."""

    def laid_out(tensor: Tensor) -> Tensor:
        is_alike = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.shape == parameter.shape
        if not is_alike or parameter.layout != torch.strided or tensor.stride() == parameter.stride():
            return tensor
        return torch.empty_like(parameter, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    return map_tensors(laid_out, value)


def squared_norm(tensors: Iterable[Tensor]) -> float:
    """Return the squared L2 norm of the tensors' gradients. The workers' results add up to the whole model's."""
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    if all(part.is_cpu and part.dtype == torch.float32 for part in dense):  # also if there are none
        # BLAS is several times as fast here as torch's own norm.
        total = sum((float(flat.dot(flat)) for flat in (part.reshape(-1) for part in dense)), 0.0)
        if math.isfinite(total):
            return total
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for part in dense:
        by_dtype.setdefault(part.dtype, []).append(part)
    min_dtype = torch.float64 if dense[0].is_cpu else torch.float32
    norms = [
        n for dtype, parts in by_dtype.items() for n in private.norms(parts, torch.promote_types(dtype, min_dtype))
    ]
    return float(torch.stack(norms).double().square().sum())


def clip(parameters: Iterable[Tensor], norm: float, limit: float) -> None:
    """Scale the gradients as `torch.nn.utils.clip_grad_norm_` does, given the whole model's gradient norm."""
    factor = limit / (norm + 1e-6)
    if not factor >= 1.0:  # also if the norm is NaN
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
