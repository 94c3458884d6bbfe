"""PiPPy's `pipeline`, which takes a whole example batch, and remembers how to cut later batches in the same way."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

import stagewise as sw
from stagewise.compat import pipelining
from stagewise.compat.pipelining.microbatch import TensorChunkSpec, split_args_kwargs_into_chunks
from stagewise.compat.pipelining.tracing import Policy, SplitPoint, split_points, trace


class Pipe(pipelining.Pipe):
    """A traced model. As in PiPPy, the class has the chunk specs with which the next model will be traced."""

    args_chunk_spec: ClassVar[Any] = None
    kwargs_chunk_spec: ClassVar[Any] = None

    @staticmethod
    def from_tracing(  # type: ignore[override]
        mod: nn.Module,
        num_chunks: int,
        example_args: tuple[Any, ...] = (),
        example_kwargs: dict[str, Any] | None = None,
        split_policy: Policy | None = None,
    ) -> "Pipe":
        """Export `mod` with the first of the example batch's `num_chunks` microbatches, and cut it into stages."""
        if not isinstance(num_chunks, int) or num_chunks < 1:
            raise sw.ConfigError("num_chunks is not a count. Give the module, then num_chunks, and then example_args.")
        specs = Pipe.args_chunk_spec, Pipe.kwargs_chunk_spec
        args, kwargs = split_args_kwargs_into_chunks(example_args, example_kwargs, num_chunks, *specs)
        pipe = Pipe(*trace(mod, args[0], kwargs[0], split_policy))
        pipe.info().chunk_specs = specs
        return pipe


class _ChunkSpec:
    """A context manager that assigns its chunk specs to an attribute of `Pipe`, which the subclass names."""

    _stagewise_attribute: str

    def __init__(self, chunk_dims: Any) -> None:
        setattr(self, self._stagewise_attribute, TensorChunkSpec.from_tuple(chunk_dims))

    def __enter__(self) -> Any:
        name = self._stagewise_attribute
        self.__earlier = getattr(Pipe, name)
        setattr(Pipe, name, getattr(self, name))
        return getattr(self, name)

    def __exit__(self, *_: object) -> None:
        setattr(Pipe, self._stagewise_attribute, self.__earlier)


class ArgsChunkSpec(_ChunkSpec):
    """Makes a pipe that is traced in this context cut each positional argument along its entry of `chunk_dims`."""

    _stagewise_attribute = "args_chunk_spec"


class KwargsChunkSpec(_ChunkSpec):
    """Makes a pipe that is traced in this context cut each keyword argument along its entry of `chunk_dims`."""

    _stagewise_attribute = "kwargs_chunk_spec"


def pipeline(
    module: nn.Module,
    num_chunks: int,
    example_args: tuple[Any, ...] = (),
    example_kwargs: dict[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
    split_policy: Policy | None = None,
) -> Pipe:
    """Make a pipe as `Pipe.from_tracing` does, with further split points where `split_spec` says."""
    with split_points(module, split_spec, split_policy):
        return Pipe.from_tracing(module, num_chunks, example_args, example_kwargs, split_policy)
