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
    """The stage does something that a graph cannot replay. The message says what, for the plan's remarks.

    This is a `BaseException` so that an `except Exception` in the model's code cannot swallow it.
    """


class Audit(private.DispatchMode):
    """A dispatch mode that raises `Uncapturable`. It runs each operation within `around(number)`."""

    def __init__(self, device: torch.device, around: Callable[[int], contextlib.AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._device, self._around = device, around
        self.trace: list[Any] = []
        """Each operation with the numbers among its arguments, to compare two runs by."""
        self.storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        """The storages of the operations' arguments that are still alive, by id."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if wrapper := private.rng_wrapper_on_gpu(function):
            with self:  # so that the draw within is seen
                return wrapper(*args, **kwargs)
        if not hasattr(function, "tags"):
            raise Uncapturable(f"it runs {function}, whose operations cannot be seen")
        if function is torch.ops.aten.equal.default and all(t.is_cpu and t.dtype == torch.uint8 for t in args):
            with private.no_dispatch_modes():  # this is the journal, comparing the generators' states
                return function(*args)
        self._check(function, args, kwargs)
        self.storages.update(storages_in((args, kwargs)))
        with self._around(len(self.trace)):
            result = function(*args, **kwargs)
        if not all(map(is_plain, tensors_in(result))):
            raise Uncapturable(f"{function} gives a tensor that is not dense")
        self.trace.append((function, *(repr(x) for _, x in leaves((args, kwargs)) if isinstance(x, int | float))))
        return result

    def _check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(private.argument_names(function), args, strict=False)) | kwargs
        # Attention's backward is given its forward's seed, which may be on the host if nothing was drawn.
        takes_seed = "attention" in function.name() and "backward" in function.name()
        devices = [tensor.device for tensor in tensors_in((args, kwargs)) if tensor.numel()]
        # In torch 2.11, a checkpoint makes an empty tensor on the host.
        if arguments.get("device") and arguments.get("size") != [0]:
            devices.append(arguments["device"])
        if any(device.type != self._device.type for device in devices) and not (function.is_view or takes_seed):
            raise Uncapturable(f"{function} works on the host's memory")
        if _synchronizes(function, arguments):
            raise Uncapturable(f"{function} makes the host wait for a value")
        if arguments.get("generator") is not None:
            raise Uncapturable(f"{function} draws from a generator of its own")


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is dense and of no subclass, so that a graph can work on its memory."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _synchronizes(function: Any, arguments: dict[str, Any]) -> bool:
    """Return whether the host must read values from the device, for the operation's result or for its shape."""
    if function is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments["indices"]))
    dynamic_shape = torch.Tag.dynamic_output_shape in function.tags and arguments.get("output_size") is None
    return dynamic_shape or torch.Tag.data_dependent_output in function.tags
