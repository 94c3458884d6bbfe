"""The calls with which ColossalAI's own test helper sets up each of the processes that it spawns.

The first of those processes drives the engines, and an engine starts workers of its own. So these calls connect
nothing, and the other processes have no work.
"""

import logging
from collections.abc import Collection
from typing import Any, NoReturn

import torch

import stagewise as sw
from stagewise.compat.ambient import seed_generators


def launch(
    config: Any,
    rank: int,
    world_size: int,
    host: str,
    port: int,
    backend: str = "nccl",
    local_rank: int | None = None,
    seed: int = 1024,
    verbose: bool = True,
) -> None:
    """Seed this process's generators. `config` must be empty, since its settings are for ColossalAI's other engines."""
    if config:
        raise sw.ConfigError(
            "launch's config is not covered. Pass an empty one, or use stagewise.Pipeline(model), which has "
            "replicas=, tensor_parallel= and precision=."
        )
    seed_generators(seed)


class PipelineProcessGroup:
    """The class of `ppg`. ColossalAI's describes the RPC workers, which do not exist here."""

    def set_global_info(
        self,
        rank: int,
        world_size: int,
        dp_degree: int = 1,
        tp_degree: int = 1,
        num_worker_threads: int = 1,
        device: str = "cuda",
    ) -> None:
        """Check that the job is a plain pipeline."""
        check_degrees(dp_degree, tp_degree)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"ppg.{name} is not covered. partition_fn gets its stage, and stagewise.Pipeline has mesh."
        )


ppg = PipelineProcessGroup()


def check_degrees(dp_degree: int, tp_degree: int) -> None:
    """Raise `sw.ConfigError` unless the degrees of data and tensor parallelism are 1."""
    if (dp_degree, tp_degree) != (1, 1):
        raise sw.ConfigError(
            f"{dp_degree=} with {tp_degree=} is not covered. "
            "Use stagewise.Pipeline(model, replicas=..., tensor_parallel=...)."
        )


def disable_existing_loggers(
    include: Collection[str] | None = None, exclude: Collection[str] = ("colossalai",)
) -> None:
    """Set the existing loggers in `include`, or by default all but those in `exclude`, to the level of warnings."""
    names = set(logging.root.manager.loggerDict)
    for name in names.difference(exclude) if include is None else names.intersection(include):
        logging.getLogger(name).setLevel(logging.WARNING)


def assert_close(a: Any, b: Any, rtol: float | None = None, atol: float | None = None, **options: Any) -> None:
    """Call torch's `assert_close`. ColossalAI's programs also pass the tolerances by position."""
    torch.testing.assert_close(a, b, rtol=rtol, atol=atol, **options)
