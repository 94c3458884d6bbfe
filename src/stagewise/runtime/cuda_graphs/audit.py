"""Watch the operations of a capture, and stop at the first that a replay would get wrong."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.runtime.tracking.meter import storages_in
from stagewise.values.nested import leaves, tensors_in


class Uncapturable(BaseException):
    """Says what the stage does that bars it. No `except Exception` in the model may swallow that."""


class Audit(private.DispatchMode):
    def __init__(self, device: torch.device, drawing: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._device, self._drawing = device, drawing
        self.barring_draws = ""
        """Where the code that runs now is, if its random draws cannot be replayed."""
        self.trace: list[Any] = []
        """The operations and their plain arguments."""
        self.used: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(function, "tags"):
            raise Uncapturable(f"it runs {function}, whose operations cannot be seen")
        if function is torch.ops.aten.equal.default and all(t.is_cpu and t.dtype == torch.uint8 for t in args):
            with private.no_dispatch_modes():  # a journal compares the generators' states
                return function(*args)
        self._check(function, args, kwargs)
        self.used.update(storages_in((args, kwargs)))
        with self._drawing() if torch.Tag.nondeterministic_seeded in function.tags else contextlib.nullcontext():
            result = function(*args, **kwargs)
        if not all(map(is_plain, tensors_in(result))):
            raise Uncapturable(f"{function} gives a tensor that is not dense")
        self.trace.append((function, *(repr(x) for _, x in leaves((args, kwargs)) if isinstance(x, int | float))))
        return result

    def _check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        named = dict(zip(private.argument_names(function), args, strict=False)) | kwargs
        # Attention's backward is given its forward's seed, which may be on the host where nothing was drawn.
        given_seed = "backward" in function.name() and "attention" in function.name()
        places = [tensor.device for tensor in tensors_in((args, kwargs)) if tensor.numel()]
        # In torch 2.11, a checkpoint makes an empty tensor on the host.
        places += [named["device"]] if named.get("device") and named.get("size") != [0] else []
        if any(place.type != self._device.type for place in places) and not (function.is_view or given_seed):
            raise Uncapturable(f"{function} works on the host's memory")
        if _waits(function, named):
            raise Uncapturable(f"{function} makes the host wait for a value")
        if named.get("generator") is not None:
            raise Uncapturable(f"{function} draws from a generator of its own")
        if self.barring_draws and not given_seed and _rng_key(function, named):
            raise Uncapturable(f"{function} draws random numbers {self.barring_draws}")


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _waits(function: Any, named: dict[str, Any]) -> bool:
    if function is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(named["indices"]))
    sized = torch.Tag.dynamic_output_shape in function.tags and named.get("output_size") is None
    return sized or torch.Tag.data_dependent_output in function.tags


def _rng_key(function: Any, named: dict[str, Any]) -> bool:
    attention = "attention" in function.name()
    return torch.Tag.nondeterministic_seeded in function.tags and (not attention or bool(named.get("dropout_p")))
