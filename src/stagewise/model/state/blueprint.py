"""Copy a model without its weights, for this process or for another.

`copy.deepcopy` leaves functions alone, so a copied `lambda x: F.linear(x, embedding.weight)` would go on
using the original's weight, and its gradient would be lost without a sound. A blueprint is a pickle in
which such functions are copied along, and in which each parameter and buffer is left absent.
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
from stagewise.model.state import absent
from stagewise.values import classes
from stagewise.values.message import Message, Packer, Unpacker


class Blueprint(NamedTuple):
    message: Message
    kept: Sequence[Any] = ()
    """Objects that the copy shares with the original."""

    def build(self, tensor: Callable[[Tensor], Tensor]) -> Any:
        """A new copy. `tensor` copies each tensor that is not left absent."""
        unpacker = Unpacker(self.message._replace(tensors=[tensor(original) for original in self.message.tensors]))
        unpacker.persistent_load = self.kept.__getitem__  # type: ignore[method-assign]
        value = unpacker.load()
        for cls, token in unpacker.load():
            classes.register(cls, token, None)
        return value


def for_this_process(value: Any, weights: Mapping[str, Tensor], parts: Iterable[Any] = ()) -> Blueprint:
    """Classes are shared with the original, as are functions that refer to no weight and none of `parts`."""
    return _Local(weights, {id(part) for part in (*weights.values(), *parts)}).draw(value)


def for_workers(value: Any, weights: Mapping[str, Tensor]) -> Blueprint:
    """For new processes, which have none of this script's classes."""
    message = _Remote(weights).draw(value).message
    return Blueprint(message._replace(note=tuple(tensor.is_cpu for tensor in message.tensors)))


def in_worker(message: Message, device: torch.device) -> Any:
    """Build what `for_workers` drew. All its tensors arrive on the CPU, and the note says which belong there."""
    on_cpu: Any = message.note
    tensors = [tensor if stays else tensor.to(device) for tensor, stays in zip(message.tensors, on_cpu, strict=True)]
    return Blueprint(message._replace(tensors=tensors)).build(copier(device))


def for_peers(value: Any, weights: Mapping[str, Tensor], kept: Sequence[Any]) -> Blueprint:
    """For other ranks, which supply their own counterparts of `kept`."""
    return _Drawing(weights, kept).draw(value)


def for_arguments(value: Any, kept: Sequence[Any]) -> Callable[[], Any]:
    """Makes copies of a call's arguments, with no history, that a layer may change as it likes."""
    drawing = _Arguments({}, set())
    for item in kept:
        drawing.keep(item)
    drawn = drawing.draw(value)
    return lambda: drawn.build(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad).clone())


def copier(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Copies a tensor for a rank, as `Module.to` would leave it: a plain CPU tensor stays on the CPU."""
    return lambda tensor: tensor.detach().to("cpu" if tensor.is_cpu else device, copy=True)


def reachable(start: Any) -> Iterator[Any]:
    """What `start` refers to, through closures, globals, containers and attributes, but not through imports."""
    left, seen = [start], {}
    while left:
        item = left.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            yield item
            if isinstance(item, types.FunctionType):
                left += [] if classes.importable(item, same_script=False) else _captured(item)
            elif not isinstance(item, type | types.ModuleType | types.FrameType | Tensor):
                left += gc.get_referents(item)


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that code, or a function within it, refers to."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from names_in(constant) if isinstance(constant, types.CodeType) else ()


def _captured(function: types.FunctionType) -> list[Any]:
    used = [function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*used, *defaults, *gc.get_referents(*function.__closure__ or ())]


class _Drawing(Packer):
    def __init__(self, weights: Mapping[str, Tensor], kept: Sequence[Any] = ()) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.kept = list(kept)
        self.indices = {id(item): index for index, item in enumerate(kept)}
        self.by_value: list[type] = []
        self._cells: dict[int, tuple[types.CellType, types.CellType]] = {}

    def draw(self, value: Any) -> Blueprint:
        self.dump(value)
        return Blueprint(self.pack([(cls, classes.token(cls)) for cls in self.by_value]), self.kept)

    def persistent_id(self, value: Any) -> int | None:
        return self.indices.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # these refuse to be pickled
            return object.__new__, (type(value),), value.__dict__
        reduction = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and value.__closure__ and isinstance(reduction, tuple):
            # cloudpickle gives each function new cells, so one would not see what another assigns with `nonlocal`.
            make, arguments, *rest = reduction
            cells = [self._cells.setdefault(id(cell), (cell, types.CellType()))[1] for cell in value.__closure__]
            return make, (*arguments[:-1], tuple(cells)), *rest
        return reduction

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        name = self.names.get(id(tensor))
        with private.plain_tensors():
            state = absent.attributes(tensor), private.gradient_hooks(tensor), name
            hollow = name is not None and tensor.layout == torch.strided
            data = (tensor.shape, tensor.dtype) if hollow else _Data(self, tensor.detach())
            return _tensor, (absent.true_class(tensor), data, tensor.requires_grad), state, None, None, _finish


class _Data:
    """A tensor's data, on its way into the parcel."""

    def __init__(self, packer: Packer, tensor: Tensor) -> None:
        self.reduction = Packer.reducer_override(packer, tensor)

    def __reduce__(self) -> Any:
        return self.reduction


def _tensor(cls: type[Tensor], data: Any, requires_grad: bool) -> Tensor:
    tensor = data if isinstance(data, Tensor) else absent.placeholder(data[0], data[1], "cpu").detach()
    tensor.requires_grad_(requires_grad).__class__ = cls
    return tensor


def _finish(tensor: Tensor, state: Any) -> None:
    attributes, (before, after), name = state
    tensor.__dict__.update(attributes)
    for hook in before if tensor.requires_grad else ():
        tensor.register_hook(hook)
    for hook in after if tensor.requires_grad else ():
        tensor.register_post_accumulate_grad_hook(hook)
    if name is not None:
        absent.guard(tensor, name)


class _Local(_Drawing):
    def __init__(self, weights: Mapping[str, Tensor], parts: set[int]) -> None:
        super().__init__(weights)
        self._parts = parts
        self._reaches: dict[int, tuple[Any, bool]] = {}  # the value is kept, so that no other gets its id

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, type | types.ModuleType):
            self.keep(value)
        elif isinstance(value, types.FunctionType) and not classes.importable(value, same_script=False):
            # Of a function that must be copied, the copy still shares all that it can: a list that it logs to.
            for item in _captured(value) if self._leads_to_model(value) else [value]:
                if not self._leads_to_model(item):
                    self.keep(item)
        return super().persistent_id(value)

    def _leads_to_model(self, value: Any) -> bool:
        if id(value) not in self._reaches:
            self._reaches[id(value)] = value, any(id(item) in self._parts for item in reachable(value))
        return self._reaches[id(value)][1]

    def keep(self, value: Any) -> None:
        if id(value) not in self.indices:
            self.indices[id(value)] = len(self.kept)
            self.kept.append(value)


class _Arguments(_Local):
    def _reduce_tensor(self, tensor: Tensor) -> Any:
        return Packer.reducer_override(self, tensor)


class _Remote(_Drawing):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if not classes.importable(value, same_script=False):
                self.by_value.append(value)
            return cloudpickle.Pickler.reducer_override(self, value)
        return super().reducer_override(value)
