"""Copy a model without its weights, for this process or for another.

`copy.deepcopy` leaves functions alone, so a copied `lambda x: F.linear(x, embedding.weight)` would go on
using the original's weight, and its gradient would be lost silently. A blueprint is a pickle in which
such functions are copied along, and in which each parameter and buffer is left absent. A quantised weight is packed.
"""

import gc
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.code import nested_code
from stagewise.model.state import absent, quantized
from stagewise.model.state.tensors import Tensors
from stagewise.values import classes
from stagewise.values.message import Message, Packer, Unpacker


class Blueprint(NamedTuple):
    """A pickled value from which any number of copies can be built."""

    message: Message
    kept: Sequence[Any] = ()
    """Objects that the copy shares with the original."""

    def build(self, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
        """Return a new copy. `copy_tensor` copies each tensor that is not left absent."""
        unpacker = Unpacker(self.message._replace(tensors=[copy_tensor(tensor) for tensor in self.message.tensors]))
        unpacker.persistent_load = self.kept.__getitem__  # type: ignore[method-assign]
        value = unpacker.load()
        for cls, token in unpacker.load():  # a second pickle lists the classes that were sent by value
            classes.register(cls, token, None)
        return value


def for_this_process(value: Any, weights: Mapping[str, Tensor], parts: Iterable[Any] = ()) -> Blueprint:
    """Return a blueprint for copies within this process, in which `weights` are absent.

    The copies share with the original all classes, and each function that refers to no weight and to none of `parts`.
    """
    return _LocalPacker(weights, {id(part) for part in (*weights.values(), *parts)}).blueprint(value)


def for_workers(value: Any, weights: Mapping[str, Tensor]) -> Blueprint:
    """Return a blueprint for new worker processes, which have none of this script's classes. `weights` are absent."""
    classes.send_spawned_script_by_value()
    message = _RemotePacker(weights).blueprint(value).message
    return Blueprint(message._replace(note=tuple(tensor.is_cpu for tensor in message.tensors)))


def in_worker(message: Message, device: torch.device) -> Any:
    """Build a copy from the message of a `for_workers` blueprint.

    All its tensors arrive on the CPU. The message's note says which of them were there, and the others go to `device`.
    """
    on_cpu: Any = message.note
    tensors = [tensor if stays else tensor.to(device) for tensor, stays in zip(message.tensors, on_cpu, strict=True)]
    return Blueprint(message._replace(tensors=tensors)).build(copier(device))


def for_peers(value: Any, weights: Mapping[str, Tensor], kept: Sequence[Any]) -> Blueprint:
    """Return a blueprint for other ranks, which supply their own counterparts of the objects in `kept`."""
    if names := [name for name, tensor in weights.items() if quantized.is_quantized(tensor)]:
        raise ConfigError(f"sw.Lazy cannot build the quantised {names[0]}. Build it on the meta device, with weights=.")
    return _BlueprintPacker(weights, kept).blueprint(value)


def for_arguments(value: Any, kept: Sequence[Any]) -> Callable[[], Any]:
    """Return a function that copies a call's arguments, except the objects in `kept`.

    A copy is cut off from the original's autograd graph, and a layer may change it in place.
    """
    blueprint = _ArgumentPacker({}, set(), kept).blueprint(value)
    return lambda: blueprint.build(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad).clone())


def copier(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that copies a tensor to `device`. A CPU tensor stays on the CPU, as under `Module.to`."""
    return lambda tensor: tensor.detach().to("cpu" if tensor.is_cpu else device, copy=True)


def reachable(start: Any) -> Iterator[Any]:
    """Yield all that `start` refers to, through closures, globals, containers and attributes, but not imports."""
    pending = [start]
    seen = {}  # it holds the objects, so that their ids are not reused
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            yield item
            if isinstance(item, types.FunctionType):
                if not classes.importable(item, same_script=False):
                    pending += _captured(item)
            elif not isinstance(item, type | types.ModuleType | types.FrameType | Tensor):
                pending += gc.get_referents(item)


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names of the globals and attributes that code, or a function nested in it, refers to."""
    return (name for nested in nested_code(code) for name in nested.co_names)


def _captured(function: types.FunctionType) -> list[Any]:
    """Return the globals that a function uses, its default arguments, and the values in its closure."""
    used = [function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*used, *defaults, *gc.get_referents(*function.__closure__ or ())]


class _BlueprintPacker(Packer):
    """Pickles a value with `weights` left absent, and with a reference in place of each object in `kept`."""

    def __init__(self, weights: Mapping[str, Tensor], kept: Sequence[Any] = ()) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.forms: dict[int, quantized.Form] = {}
        """The forms of the weights that the copy gets packed, by their ids."""
        if isinstance(weights, Tensors) and any(map(quantized.is_quantized, weights.parameters.values())):
            self.forms = {id(weights[name]): form for name, form in weights.forms().items()}
        self.kept = list(kept)
        self.indices = {id(item): index for index, item in enumerate(kept)}
        self.by_value: list[type] = []
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}

    def blueprint(self, value: Any) -> Blueprint:
        self.dump(value)
        return Blueprint(self.pack([(cls, classes.token(cls)) for cls in self.by_value]), self.kept)

    def persistent_id(self, value: Any) -> int | None:
        return self.indices.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if self.forms and isinstance(value, nn.Module) and (state := quantized.module_state(value, self.forms)):
            return object.__new__, (type(value),), state
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # these refuse to be pickled
            return object.__new__, (type(value),), nn.Module.__getstate__(value)
        reduction = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and value.__closure__ and isinstance(reduction, tuple):
            # cloudpickle gives each function new cells, so one would not see what another assigns with `nonlocal`.
            make, arguments, *rest = reduction
            cells = [self._cells.setdefault(id(cell), (cell, types.CellType()))[1] for cell in value.__closure__]
            return make, (*arguments[:-1], tuple(cells)), *rest
        return reduction

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        name = self.names.get(id(tensor))
        if form := self.forms.get(id(tensor)):
            arguments = nn.Parameter, ((form.bytes,), torch.uint8), False
            state: Any = quantized.packed_attributes(form), ((), ()), name
            return _make_tensor, arguments, state, None, None, _set_tensor_state
        with private.plain_tensors():
            state = absent.attributes(tensor), private.gradient_hooks(tensor), name
            without_data = name is not None and tensor.layout == torch.strided
            data = (tensor.shape, tensor.dtype) if without_data else _Data(self, tensor.detach())
            return (
                _make_tensor,
                (absent.true_class(tensor), data, tensor.requires_grad),
                state,
                None,
                None,
                _set_tensor_state,
            )


class _Data:
    """Wraps a tensor's data, so that it becomes one of the message's tensors and skips `_reduce_tensor`."""

    def __init__(self, packer: Packer, tensor: Tensor) -> None:
        self.reduction = Packer.reducer_override(packer, tensor)

    def __reduce__(self) -> Any:
        return self.reduction


def _make_tensor(cls: type[Tensor], data: Any, requires_grad: bool) -> Tensor:
    tensor = data if isinstance(data, Tensor) else absent.placeholder(data[0], data[1], "cpu").detach()
    tensor.requires_grad_(requires_grad).__class__ = cls
    return tensor


def _set_tensor_state(tensor: Tensor, state: Any) -> None:
    attributes, (hooks, post_accumulate_hooks), name = state
    tensor.__dict__.update(attributes)
    if tensor.requires_grad:
        for hook in hooks:
            tensor.register_hook(hook)
        for hook in post_accumulate_hooks:
            tensor.register_post_accumulate_grad_hook(hook)
    if name is not None:
        absent.guard(tensor, name)


class _LocalPacker(_BlueprintPacker):
    """Packs for this process. A function is copied only if it leads to the model, whose objects' ids are `parts`."""

    def __init__(self, weights: Mapping[str, Tensor], parts: set[int], kept: Sequence[Any] = ()) -> None:
        super().__init__(weights, kept)
        self._parts = parts
        self._reaches: dict[int, tuple[Any, bool]] = {}  # it holds each value, so that the id is not reused

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, type | types.ModuleType):
            self._keep(value)
        elif isinstance(value, types.FunctionType) and not classes.importable(value, same_script=False):
            # Even a copied function shares all that it can with the original, such as a list that it logs to.
            candidates = _captured(value) if self._leads_to_model(value) else [value]
            for item in candidates:
                if not self._leads_to_model(item):
                    self._keep(item)
        return super().persistent_id(value)

    def _leads_to_model(self, value: Any) -> bool:
        if id(value) not in self._reaches:
            self._reaches[id(value)] = value, any(id(item) in self._parts for item in reachable(value))
        return self._reaches[id(value)][1]

    def _keep(self, value: Any) -> None:
        if id(value) not in self.indices:
            self.indices[id(value)] = len(self.kept)
            self.kept.append(value)


class _ArgumentPacker(_LocalPacker):
    """Packs a call's arguments. Its tensors go into the message as they are, for `Blueprint.build` to copy."""

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        return Packer.reducer_override(self, tensor)


class _RemotePacker(_BlueprintPacker):
    """Packs for a new process. A class that cannot be imported there is sent by value, and noted in `by_value`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if not classes.importable(value, same_script=False):
                self.by_value.append(value)
            return cloudpickle.Pickler.reducer_override(self, value)
        return super().reducer_override(value)
