"""PiPPy's `pipeline`, which takes a whole example batch, and remembers how to cut later batches in the same way."""

import contextvars
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

import stagewise as sw
from stagewise.compat import pipelining
from stagewise.compat.pipelining.microbatch import TensorChunkSpec, split_args_kwargs_into_chunks
from stagewise.compat.pipelining.tracing import Policy


class _ChunkSpec:
    """A context manager that puts its chunk specs into the subclass's `current`, where `pipeline` reads them."""

    current: ClassVar[contextvars.ContextVar[Any]]

    def __init__(self, chunk_dims: Any) -> None:
        self._spec = TensorChunkSpec.from_tuple(chunk_dims)

    def __enter__(self) -> Any:
        self._token = self.current.set(self._spec)
        return self._spec

    def __exit__(self, *_: object) -> None:
        self.current.reset(self._token)


class ArgsChunkSpec(_ChunkSpec):
    """Makes a pipe that is traced in this context cut each positional argument along its entry of `chunk_dims`."""

    current = contextvars.ContextVar("pippy.args", default=None)


class KwargsChunkSpec(_ChunkSpec):
    """Makes a pipe that is traced in this context cut each keyword argument along its entry of `chunk_dims`."""

    current = contextvars.ContextVar("pippy.kwargs", default=None)


def pipeline(
    module: nn.Module,
    num_chunks: int,
    example_args: tuple[Any, ...] = (),
    example_kwargs: dict[str, Any] | None = None,
    split_spec: Mapping[str, pipelining.SplitPoint] | None = None,
    split_policy: Policy | None = None,
) -> pipelining.Pipe:
    """Export `module` with the first of the example batch's `num_chunks` microbatches, and cut it into stages."""
    if not isinstance(num_chunks, int) or num_chunks < 1:
        raise sw.ConfigError("num_chunks is not a count. Call pipeline(module, num_chunks, example_args).")
    specs = ArgsChunkSpec.current.get(), KwargsChunkSpec.current.get()
    args, kwargs = split_args_kwargs_into_chunks(example_args, example_kwargs, num_chunks, *specs)
    pipe = pipelining.pipeline(module, args[0], kwargs[0], split_spec, split_policy)
    pipe.info().inputs.chunk_specs = specs
    return pipe
