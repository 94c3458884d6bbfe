"""Give each call of a torch function a name that is the same in every forward and on every rank."""

import functools
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from stagewise import errors
from stagewise.model.module.stand_in import QUERIES
from stagewise.model.scope import Call, Observer, Scope, describe_place

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_OURS = os.path.dirname(errors.__file__) + os.sep


class Line(NamedTuple):
    """Where in the model's code a torch function is called."""

    place: str
    """The unit, the outer code after a unit, or `loss_fn`."""
    function: str
    source: str
    """The file, line and column. It is empty within torch's layers, some of which a stage replaces with its own."""

    def __str__(self) -> str:
        # A script's functions reach a worker without the name of their file.
        line = self.source.rpartition(":")[0].replace("<dynamic-code>:", "line ")
        return f"{self.function} in {describe_place(self.place)}" + (f" ({line})" if line else "")


class Site(NamedTuple):
    """One call of a torch function."""

    line: Line
    repeat: int
    """How often the same forward has made this call before."""


class Watcher(Observer, TorchFunctionMode):
    """Passes each torch function that is called in the watched places to `apply`."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope
        self.calls: dict[Line, int] = {}
        """How often each line has run."""

    def watches(self, place: str) -> bool:
        raise NotImplementedError

    def apply(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        if not self.watches(name):
            return run()
        with self:
            return run()

    def operation(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.watches(self.scope.place):
            return function
        line = Line(self.scope.place, name_of(function), _caller())
        repeat = self.calls.get(line, 0)
        self.calls[line] = repeat + 1
        return functools.partial(self.apply, Site(line, repeat), function)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.scope.outer or function in QUERIES:  # the front end reports the outer code's operations itself
            return function(*args, **(kwargs or {}))
        return self.operation(function)(*args, **(kwargs or {}))


def name_of(function: Any) -> str:
    """Return the name of a torch function, method, property or operator."""
    name = getattr(function, "__name__", "an operation")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    return name.partition(".")[0]


def _caller() -> str:
    frame: Any = sys._getframe(2)
    while frame is not None:
        source = _source(frame.f_code, frame.f_lasti)
        if source is not None:
            return source
        frame = frame.f_back
    return ""


@functools.lru_cache(8192)
def _source(code: CodeType, instruction: int) -> str | None:
    """Describe an instruction, or return None if its frame merely passes the call on."""
    folder, file = os.path.split(code.co_filename)
    if code.co_name == "__torch_function__":
        return None
    if code.co_filename.startswith(_OURS) or (folder == _LAYERS and file not in ("module.py", "loss.py")):
        return ""
    if code.co_filename.startswith(_TORCH):
        return None
    # The instruction's own number will not do, since Python moves a call to its neighbour once the code is warm.
    _, line, _, column = list(code.co_positions())[instruction // 2]
    return f"{file}:{line}:{column}"
