"""Run stages that a program has built in the processes of its job on an `sw.Pipeline`, which trains them in place.

Each process has different modules and passes different arguments, so the data of a call stays with the adapter. The
pipeline's layers are `Node`s, which hand each forward to the function that the running call has given to `visiting`.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.ambient import Autocast
from stagewise.compat.resident import Resident

_visit: ContextVar[Callable[..., Any]] = ContextVar("stagewise.compat.visit")


class Node(Resident):
    """Stands for one stage. The pipeline sees the tensors of `module`, of which other stages use `ties` too."""

    def __init__(self, index: int, module: nn.Module, ties: Mapping[Hashable, Tensor]) -> None:
        super().__init__(module)
        self.index = index
        self._ties = ties

    def ties(self) -> Mapping[Hashable, Tensor]:
        return self._ties

    def forward(self, *args: Any) -> Any:
        return _visit.get()(self, *args)


def start(model: Any, stages: int, **options: Any) -> sw.Pipeline:
    """Start a pipeline in the job's processes, with each of the `stages` layers of `model` as one stage."""
    return sw.Pipeline(model, split=[1] * stages, launch="torchrun", copy=False, survey=False, **options)


@contextlib.contextmanager
def visiting(visit: Callable[..., Any]) -> Iterator[None]:
    """Wrap calls of a pipeline, whose nodes then call `visit(node, *arguments)`. Autocast is off in this context."""
    token = _visit.set(visit)
    try:
        with Autocast().lifted():
            yield
    finally:
        _visit.reset(token)
