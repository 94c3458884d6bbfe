"""How bitsandbytes keeps a quantised weight, which it does not promise to keep.

A 4-bit weight has its scales in the attribute `quant_state`. An 8-bit weight has them in `SCB`, until its layer's first
forward moves them to the layer's `state`.
"""

import copy
import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

LAYER_STATE = ("state", "quant_state")
"""The attributes in which a layer keeps parts of its weight, and notes from its last forward."""
_SUFFIXES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_STATE_SUFFIXES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


class Settings(NamedTuple):
    """All of a quantised weight but its tensors."""

    method: str
    """It is "nf4", "fp4" or "int8"."""
    shape: torch.Size
    dtype: torch.dtype
    """The dtype of the values from which the weight is made."""
    block: int = 0
    nested_block: int = 0
    """How many scales share a scale of their own under double quantisation, or else 0."""
    storage: torch.dtype = torch.int8


def _library() -> Any:
    return sys.modules.get("bitsandbytes")


def is_weight(tensor: Tensor) -> bool:
    """Return whether this is a weight that bitsandbytes has quantised, or would on moving it to a device."""
    if (library := _library()) is None:
        return False
    is_8bit = isinstance(tensor, library.nn.Int8Params) and not vars(tensor)["has_fp16_weights"]
    return is_8bit or isinstance(tensor, library.nn.Params4bit)


def is_repacked(weight: Tensor) -> bool:
    """Return whether a forward in eval mode has rearranged the weight for a CPU kernel, which rounds its scales."""
    return getattr(vars(weight).get("quant_state"), "packing_format_for_cpu", False)


def is_stored_transposed(layer: nn.Module) -> bool:
    """Return whether transformers has put the layer in the place of a `Conv1D`, whose weight is the transpose."""
    return getattr(vars(layer).get("source_cls"), "__name__", None) == "Conv1D"


def flatten(weight: Any, layer: Any = None) -> tuple[dict[str, Tensor], Settings]:
    """Return a weight's tensors and settings. If it is not quantised yet, those of a quantised copy are returned."""
    data = weight.data
    if isinstance(weight, _library().nn.Int8Params):
        dtype = data.dtype if data.is_floating_point() else torch.float16
        settings = Settings("int8", data.shape, dtype)
        if data.is_meta and weight.SCB is None:
            return outline(settings), settings
        if data.is_floating_point():
            return flatten(quantize(data, settings))[0], settings
        return {"data": data, "scales": layer.state.SCB if weight.SCB is None else weight.SCB}, settings
    # A copy of the weight may have lost the state, which its layer then gives back.
    if (state := weight.quant_state or getattr(layer, "quant_state", None)) is None:
        dtype = data.dtype if data.is_floating_point() else torch.float32
        nested_block = 256 if weight.compress_statistics else 0
        settings = Settings(weight.quant_type, data.shape, dtype, weight.blocksize, nested_block, weight.quant_storage)
        return outline(settings) if data.is_meta else flatten(quantize(data, settings))[0], settings
    parts = {"data": data, "scales": state.absmax, "code": state.code}
    nested_block = 0
    if state.nested:
        parts |= {"offset": state.offset, "nested_scales": state.state2.absmax, "nested_code": state.state2.code}
        nested_block = state.state2.blocksize
    return parts, Settings(state.quant_type, state.shape, state.dtype, state.blocksize, nested_block, data.dtype)


@functools.cache
def outline(settings: Settings) -> dict[str, Tensor]:
    """Return the tensors that a weight with these settings has, on the meta device."""
    values = torch.empty(settings.shape, dtype=torch.float32, device="meta")
    if settings.method == "int8":
        return {"data": values.to(torch.int8), "scales": values.new_empty(len(values))}
    return flatten(quantize(values, settings))[0]


def unflatten(parts: Mapping[str, Tensor], settings: Settings) -> Tensor:
    """Undo `flatten`, without copying the tensors."""
    library = importlib.import_module("bitsandbytes")
    if settings.method == "int8":
        return library.nn.Int8Params(parts["data"], requires_grad=False, CB=parts["data"], SCB=parts["scales"])
    make_state, nested = library.functional.QuantState, None
    if settings.nested_block:
        scales, code = parts["nested_scales"], parts["nested_code"]
        nested = make_state(scales, code=code, blocksize=settings.nested_block, dtype=torch.float32)
    described = {"shape": settings.shape, "blocksize": settings.block, "quant_type": settings.method}
    tensors = {"absmax": parts["scales"], "code": parts["code"], "offset": parts.get("offset")}
    return _weight_4bit(parts["data"], make_state(**tensors, **described, dtype=settings.dtype, state2=nested))


def _weight_4bit(data: Tensor, state: Any) -> Tensor:
    described = {"blocksize": state.blocksize, "compress_statistics": state.nested, "quant_type": state.quant_type}
    return _library().nn.Params4bit(data, quant_state=state, quant_storage=data.dtype, bnb_quantized=True, **described)


def quantize(values: Tensor, settings: Settings) -> Tensor:
    """Return a weight that is quantised from the values, on their device, with the bits that the library gives."""
    functional = importlib.import_module("bitsandbytes.functional")
    values = values.to(settings.dtype).contiguous()
    if settings.method == "int8":
        data, scales, _ = functional.int8_vectorwise_quant(values.to(torch.float16))
        return unflatten({"data": data, "scales": scales}, settings)
    described = {"blocksize": settings.block, "quant_type": settings.method, "quant_storage": settings.storage}
    return _weight_4bit(*functional.quantize_4bit(values, compress_statistics=settings.nested_block > 0, **described))


def companion_keys(key: str) -> list[str]:
    """Return the further keys that a state dict or a file may have for the weight under `key`."""
    if key.rpartition(".")[2] != "weight":
        return []
    prefix = key.removesuffix("weight")
    return [f"{prefix}SCB", f"{prefix}weight_format", *(f"{key}.{end}" for end in (*_SUFFIXES, *_STATE_SUFFIXES))]


def to_entries(key: str, weight: Any) -> dict[str, Tensor]:
    """Return what a layer puts into a state dict for a weight from `unflatten`."""
    if isinstance(weight, _library().nn.Int8Params):
        scales, order = companion_keys(key)[:2]
        return {key: weight.data, scales: weight.SCB, order: torch.zeros((), dtype=torch.uint8, device="cpu")}
    return {key: weight.data} | {f"{key}.{end}": part for end, part in weight.quant_state.as_dict(packed=True).items()}


def from_entries(key: str, entries: Mapping[str, Tensor]) -> Tensor:
    """Undo `to_entries`. Incomplete or damaged entries may raise any kind of exception."""
    library = importlib.import_module("bitsandbytes")
    data, (scales, order, *_) = entries[key], companion_keys(key)
    if scales not in entries:
        state = {name: value for name, value in entries.items() if name != key}
        return _weight_4bit(data, library.functional.QuantState.from_dict(state, entries[f"{key}.absmax"].device))
    if data.dtype != torch.int8 or (order in entries and entries[order].item() != 0):
        raise ValueError("it is not stored as rows of int8")
    return unflatten({"data": data, "scales": entries[scales]}, Settings("int8", data.shape, torch.float16))


def stateless_attributes(layer: nn.Module) -> dict[str, Any]:
    """Return attributes with which a copy of a layer neither keeps a part of its weight nor writes to it."""
    attributes: dict[str, Any] = {"forward": functools.partial(_forward, layer)}
    if "quant_state" in vars(layer):
        # The kernel for AVX-512 rearranges the weight at the first forward in eval mode, and has no backward.
        attributes |= {"quant_state": None, "support_avx512bf16_for_cpu": False}
    if "state" in vars(layer):
        attributes["state"] = state = copy.copy(vars(layer)["state"])
        state.reset_grads()
        state.subB = state.idx = None
    return attributes


def is_layer(module: nn.Module) -> bool:
    """Return whether the module is one of the library's quantised layers."""
    if (library := _library()) is None:
        return False
    names = ("Linear4bit", "Linear8bitLt", "Embedding4bit", "Embedding8bit")
    return isinstance(module, tuple(getattr(library.nn, name) for name in names))


def seeks_outliers(module: nn.Module) -> bool:
    """Return whether this is an 8-bit layer that leaves a column unquantised if any row has a large value there."""
    return is_layer(module) and getattr(vars(module).get("state"), "threshold", 0) > 0


def register_flops() -> None:
    """Tell torch's counter the arithmetic of the 4-bit matrix product, if the library has an operator for it."""
    from torch.utils import flop_counter

    operator = getattr(torch.ops.bitsandbytes, "gemm_4bit", None)
    if operator and operator not in flop_counter.flop_registry:
        flop_counter.register_flop_formula(operator)(lambda rows, _, shape, *__, **___: 2 * rows.numel() * shape[0])


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the layer's `forward` on a shallow copy, which takes all that the `forward` stores."""
    parameters = {key: layer._parameters[key] for key in layer._parameters}
    if (bias := parameters.get("bias")) is not None and not bias.requires_grad:
        parameters["bias"] = bias.detach()  # the layer casts it in place
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _parameters=parameters, state=copy.copy(vars(layer).get("state")))
    return type(layer).forward(twin, *args, **kwargs)
