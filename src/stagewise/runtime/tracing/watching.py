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
    """The position in the model's code at which a torch function is called."""

    place: str
    """A unit's name, `LOSS_FN`, or the name that `scope.after` gives to the code between two units."""
    function: str
    source: str
    """The file, line and column. It is empty within torch's layers, since a stage replaces some of those."""

    def __str__(self) -> str:
        # A script's functions reach a worker without the name of their file.
        line = self.source.rpartition(":")[0].replace("<dynamic-code>:", "line ")
        return f"{self.function} in {describe_place(self.place)}" + (f" ({line})" if line else "")


class Site(NamedTuple):
    """One call of a torch function."""

    line: Line
    repeat: int
    """How many times the same forward has already run this line."""


class Watcher(Observer, TorchFunctionMode):
    """A base class for observers that intercept torch functions. Each call in a watched place goes to `apply`."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope
        self.calls: dict[Line, int] = {}
        """How often each line has run."""

    def watches(self, place: str) -> bool:
        """Return whether the calls in this place are intercepted."""
        raise NotImplementedError

    def apply(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run one intercepted call and return its result, or a replacement for it."""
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
        if self.scope.outer or function in QUERIES:  # between units, the front end calls `operation` itself
            return function(*args, **(kwargs or {}))
        return self.operation(function)(*args, **(kwargs or {}))


def name_of(function: Any) -> str:
    """Return the name of a torch function, method, property or operator."""
    name = getattr(function, "__name__", "an operation")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    return name.partition(".")[0]


def _caller() -> str:
    """Return the `Line.source` of the code that has called the current torch function."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        source = _source(frame.f_code, frame.f_lasti)
        if source is not None:
            return source
        frame = frame.f_back
    return ""


@functools.lru_cache(8192)
def _source(code: CodeType, instruction: int) -> str | None:
    """Return the `Line.source` of an instruction, or None if its frame only passes the call on."""
    folder, file = os.path.split(code.co_filename)
    if code.co_name == "__torch_function__":
        return None
    if code.co_filename.startswith(_OURS) or (folder == _LAYERS and file not in ("module.py", "loss.py")):
        return ""
    if code.co_filename.startswith(_TORCH):
        return None
    # The instruction's offset is not stable: once code is warm, Python may make a call from the adjacent instruction.
    _, line, _, column = list(code.co_positions())[instruction // 2]
    return f"{file}:{line}:{column}"
