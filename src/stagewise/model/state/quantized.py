"""Quantised weights, which the workers keep as plain bytes.

A quantised weight is several tensors: its data, its scales, and perhaps their scales. bitsandbytes keeps the others in
attributes, where they would stay on every rank. torchao wraps them in a tensor that has no memory of its own, and
which crashes the process once its `.data` has been assigned. So in a worker's copy of the model, such a weight is
*packed*: it is one frozen parameter of bytes, which is moved, counted and saved like any other. Reading the module's
attribute gives the library's tensor again, made of views of those bytes.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model import scope
from stagewise.model.state import absent
from stagewise.private import bitsandbytes, wrappers

_ALIGNMENT = 64  # kernels need their operands' addresses to be multiples of up to this
_FORM = "_stagewise_form"
"""The attribute that marks a parameter as packed, and holds its form."""
_STORED_FORM = "_stagewise_stored_form"


class Part(NamedTuple):
    """One plain tensor of a quantised weight. It begins `start` bytes into the packed weight."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


class Form(NamedTuple):
    """All of a quantised weight but its values. `shape` and `dtype` are those of the matrix that it stands for."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    parts: dict[str, Part]
    settings: bitsandbytes.Settings | wrappers.Settings

    @property
    def bytes(self) -> int:
        return max(part.end for part in self.parts.values())

    @property
    def is_wrapper(self) -> bool:
        return isinstance(self.settings, wrappers.Settings)

    def summary(self) -> str:
        """Describe the form. Packed weights with the same description can stand in for each other."""
        parts = ", ".join(f"{name} {part.dtype} {list(part.shape)}" for name, part in self.parts.items())
        return f"{self.name} {list(self.shape)} with {parts}".replace("torch.", "")

    def views(self, packed: Tensor) -> dict[str, Tensor]:
        """Return the parts of a packed weight."""
        return {
            name: packed[part.start : part.end].view(part.dtype).as_strided(part.shape, part.stride)
            for name, part in self.parts.items()
        }

    def pack(self, weight: Tensor, layer: nn.Module | None = None) -> Tensor:
        """Return the bytes of a weight of this form, on the CPU."""
        packed, parts = torch.zeros(self.bytes, dtype=torch.uint8, device="cpu"), _flatten(weight, layer)[0]
        for name, view in self.views(packed).items():
            view.copy_(parts[name].detach())
        return packed

    def unpack(self, packed: Tensor, copy: bool = False) -> Tensor:
        """Return the library's tensor. Unless it is to `copy`, it shares the memory of `packed`."""
        parts = {name: view.clone() if copy else view for name, view in self.views(packed.detach()).items()}
        if isinstance(self.settings, wrappers.Settings):
            return wrappers.unflatten(parts, self.settings)
        return bitsandbytes.unflatten(parts, self.settings)


def _flatten(weight: Tensor, layer: nn.Module | None) -> tuple[dict[str, Tensor], Any]:
    return wrappers.flatten(weight) if wrappers.is_wrapper(weight) else bitsandbytes.flatten(weight, layer)


def is_quantized(tensor: Tensor | None) -> bool:
    """Return whether this is a library's quantised tensor, as opposed to a plain or a packed one."""
    if tensor is None or type(tensor) in (nn.Parameter, Tensor):
        return False
    return wrappers.is_wrapper(tensor) or bitsandbytes.is_weight(tensor)


def form_of(tensor: Tensor | None, layer: nn.Module | None = None) -> Form | None:
    """Return the form of a quantised or a packed weight, which `layer` holds, or None for any other tensor."""
    if tensor is None:
        return None
    if form := vars(tensor).get(_FORM) or vars(tensor).get(_STORED_FORM):
        return form
    if not is_quantized(tensor):
        return None
    tensors, settings = _flatten(tensor, layer)
    parts, start = {}, 0
    for name, inner in tensors.items():
        stride = torch.empty_like(inner, device="meta").stride()  # it has the same order in memory, without gaps
        parts[name] = Part(inner.dtype, inner.shape, stride, start)
        start = math.ceil(parts[name].end / _ALIGNMENT) * _ALIGNMENT
    if isinstance(settings, wrappers.Settings):
        return Form(type(tensor).__name__, tensor.shape, tensor.dtype, parts, settings)
    name = settings.method if settings.method == "int8" else f"{settings.method} of {settings.dtype}"
    return Form(name, settings.shape, settings.dtype, parts, settings)


def expect(weight: Tensor, form: Form | None) -> None:
    """Let a weight on the meta device take the form in which a file stores it, or with None its own again."""
    vars(weight).pop(_STORED_FORM, None)
    if form:
        vars(weight)[_STORED_FORM] = form


def fault(tensor: Tensor, is_parameter: bool) -> str | None:
    """Return why a tensor cannot be moved between workers, with the remedy, or None if it can."""
    if tensor.is_quantized:
        return f"has the dtype {tensor.dtype}. Quantise the model with torchao or bitsandbytes instead"
    if not is_quantized(tensor):
        return None
    kind = type(tensor).__name__
    if hasattr(tensor, "device_mesh"):
        return f"is a {kind}. Give the whole model, and let shard= or tensor_parallel= divide it"
    if wrappers.is_wrapper(tensor) and not wrappers.can_flatten(tensor):
        return f"is a {kind}, which does not list its dense tensors in __tensor_flatten__. Use a plain tensor there"
    if tensor.requires_grad or not is_parameter:
        return f"is a {kind}, which works only as a frozen parameter. Freeze it, or use a plain tensor there"
    if bitsandbytes.is_repacked(tensor):
        return "has been rearranged by bitsandbytes for inference on the CPU, which rounds it. Load the model again"
    return None


def packed_attributes(form: Form) -> dict[str, Any]:
    """Return the Python attributes of a packed weight."""
    return {_FORM: form}


class PackedTable(dict[str, Any]):
    """A module's table of parameters. Indexing it, as the module's attributes do, unpacks a weight. Nothing else does.

    The result is not kept, since it would hold on to the memory of a weight that has been emptied.
    """

    def __getitem__(self, key: str) -> Any:
        parameter = super().__getitem__(key)
        if parameter is None or (form := vars(parameter).get(_FORM)) is None:
            return parameter
        if absent.is_absent(parameter):
            if (current_scope := scope.current()) is None:
                return parameter
            current_scope.supply(absent.name_of(parameter))
        with private.plain_tensors():
            return form.unpack(parameter)


def module_state(module: nn.Module, packed: Mapping[int, Any]) -> dict[str, Any] | None:
    """Return the attributes for a copy of a module in which the weights with these ids are packed, if it has any."""
    table = private.parameter_table(module)
    if not any(id(weight) in packed for weight in table.values()):
        return None
    state = vars(module) | wrappers.attributes_for_table(module, PackedTable(table))
    return state | bitsandbytes.stateless_attributes(module) if bitsandbytes.is_layer(module) else state


def unpacked_state(state: Mapping[str, Any], forms: Mapping[str, Form]) -> dict[str, Any]:
    """Return a state dict with the library's entries in place of the packed weights, whose keys are in `forms`."""
    result = {}
    for key, value in state.items():
        if key not in forms:
            result[key] = value
        elif forms[key].is_wrapper:
            result[key] = forms[key].unpack(value, copy=True)
        else:
            result |= bitsandbytes.to_entries(key, forms[key].unpack(value, copy=True))
    return result


def packed_state(state: Mapping[str, Any], forms: Mapping[str, Form]) -> dict[str, Any]:
    """Undo `unpacked_state`, or raise `ConfigError` if a weight has another form."""
    companions = {other for key in forms for other in bitsandbytes.companion_keys(key)}
    packed = {key: checked_pack(key, form, from_entries(key, state)) for key, form in forms.items() if key in state}
    return {key: value for key, value in state.items() if key not in companions} | packed


def from_entries(key: str, state: Mapping[str, Any]) -> Tensor:
    """Return the weight under `key` in a state dict, together with any entries that belong to it."""
    entries = {other: state[other] for other in bitsandbytes.companion_keys(key) if other in state}
    if not entries:
        return state[key]
    try:
        return bitsandbytes.from_entries(key, entries | {key: state[key]})
    except ImportError:
        raise ConfigError(f"{key} is quantised with bitsandbytes. Run: pip install bitsandbytes") from None
    except Exception as error:  # the library checks with assertions, if at all
        raise ConfigError(
            f"The quantised weight {key} is incomplete or damaged ({type(error).__name__}: {error}), so nothing was "
            "loaded. Save or download the model again."
        ) from None


def checked_pack(key: str, form: Form, weight: Any) -> Tensor:
    """Return the bytes of a weight from elsewhere, or raise `ConfigError` unless it has this form."""
    other = form_of(weight) if isinstance(weight, Tensor) else None
    if other is None or other.summary() != form.summary():
        raise ConfigError(
            f"{key} is {other.summary() if other else 'not quantised'}, but the model has {form.summary()}, so "
            "nothing was loaded. Quantise both in the same way."
        )
    return form.pack(weight)


def overwrite(weight: Tensor, layer: nn.Module, packed: Tensor) -> None:
    """Write the bytes of a packed weight of the same form into a library's tensor."""
    form, parts = form_of(weight, layer), _flatten(weight, layer)[0]
    assert form is not None
    for name, view in form.views(packed).items():
        parts[name].detach().copy_(view)
