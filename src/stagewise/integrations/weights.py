"""Move the weights between the loop's model and the pipeline, and notice when the loop's code needs them.

The loop keeps its own model, whose values go out of date with the first step. A callback that read them would silently
get old weights, so each tensor gets a subclass through which every use of its data is seen.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

import stagewise as sw
from stagewise import private
from stagewise.errors import ConfigError

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "itemsize", "nbytes", "requires_grad", "is_leaf")
_KINDS = ("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized", "is_nested", "grad_fn")
_METHODS = ("size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "requires_grad_")
_WITHOUT_DATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, *_KINDS)),
    *(getattr(Tensor, name) for name in (*_METHODS, "__len__", "__hash__")),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}
_GRAD = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]


class Guard:
    """While it is up, this calls `before_use` when code needs a tensor's data. That must raise or `lower` it.

    `has_gradients` says whether the pipeline has gradients, which the tensors' `.grad` does not show.
    """

    def __init__(self, before_use: Callable[[], None], has_gradients: Callable[[], bool]) -> None:
        self._before_use, self._has_gradients = before_use, has_gradients
        self._subclasses: dict[type, type] = {}
        self._guarded: list[tuple[Tensor, type]] = []

    @property
    def is_up(self) -> bool:
        return bool(self._guarded)

    def put_up(self, tensors: Iterable[Tensor]) -> None:
        self._guarded = [(tensor, type(tensor)) for tensor in tensors]
        for tensor, cls in self._guarded:
            if cls not in self._subclasses:
                self._subclasses[cls] = self._subclass_of(cls)
            tensor.__class__ = self._subclasses[cls]

    def lower(self) -> None:
        for tensor, cls in self._guarded:
            tensor.__class__ = cls
        self._guarded = []

    def _subclass_of(self, cls: type) -> type:
        def torch_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in _GRAD and self._has_gradients():
                raise ConfigError(
                    "The gradients are on the pipeline's ranks, and not in this model's .grad. Let the trainer clip "
                    "them, read them with pipe.gradients(), or change them with pipe.on_ranks(fn)."
                )
            if function in _WITHOUT_DATA or function in _GRAD:
                with private.plain_tensors():
                    return function(*args, **(kwargs or {}))
            self._before_use()
            return function(*args, **(kwargs or {}))

        def deepcopy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
            self._before_use()
            return copy.deepcopy(tensor, memo)

        def reduce(tensor: Tensor, protocol: int) -> Any:
            self._before_use()
            return tensor.__reduce_ex__(protocol)

        methods = {"__torch_function__": classmethod(torch_function), "__deepcopy__": deepcopy, "__reduce_ex__": reduce}
        return type(cls.__name__, (cls,), methods)


def fetch(model: nn.Module, pipe: sw.Pipeline) -> None:
    """Give the model the pipeline's parameters and buffers."""
    pipe.copy_to(model)
    if unsaved := _unsaved_buffers(model):
        for share in pipe.on_ranks(functools.partial(_get_buffers, set(unsaved))):
            for name, value in share.items():
                _assign(model, name, value)


def send(model: nn.Module, pipe: sw.Pipeline) -> None:
    """Give the pipeline the model's parameters and buffers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The pipeline does not follow the change to")  # it is about to get them
        pipe.load_state_dict(model.state_dict())
    if unsaved := _unsaved_buffers(model):
        pipe.on_ranks(functools.partial(_set_buffers, unsaved))


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in saved}


def _get_buffers(names: set[str], modules: nn.Module, _: Any) -> dict[str, Tensor]:
    return {name: buffer.to("cpu", copy=True) for name, buffer in modules.named_buffers() if name in names}


def _set_buffers(values: dict[str, Tensor], modules: nn.Module, _: Any) -> None:
    for name, buffer in modules.named_buffers():
        if name in values:
            buffer.data = values[name].to(buffer.device, copy=True)


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    buffer = model.get_buffer(name)
    buffer.data = value.to(buffer.device, copy=True)
