"""Show a training loop only the replicas among a job's processes.

A loop takes every process for a replica: it deals out data, counts tokens and gathers metrics over the default process
group. So while it runs, that group is replaced by the processes that hold the same stage. With 2 ranks and 2 replicas:

                 replica 0    replica 1
    pp_rank 0    process 0    process 1     <- a world of two, which *leads*: its batches count, and it writes the files
    pp_rank 1    process 2    process 3     <- another world of two
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from stagewise.errors import ConfigError, RankError


class Job:
    """This process's place among those that run the script. If there are several, all must make one together.

    `options` are the pipeline's. Make it after the default process group, if there is to be one.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.replicas, tp_size = options.get("replicas", 1), options.get("tensor_parallel", 1)
        self.process, self.size = _place()
        self._whole = dist.group.WORLD if self.size > 1 else None
        if self.size > 1 and options.get("launch", "auto") not in ("auto", "torchrun"):
            raise ConfigError(f"launch={options['launch']!r} would start a pipeline in each process. Leave it out.")
        if self.replicas != 1 and self.size == 1:
            raise ConfigError(
                f"With replicas={self.replicas}, each replica needs a process that runs the trainer, as under DDP. "
                "Start the script with torchrun, accelerate launch or stagewise launch."
            )
        if self.size > 1 and self.size % (self.replicas * tp_size):
            raise ConfigError(
                f"The job has {self.size} processes, which replicas={self.replicas} x tensor_parallel={tp_size} does "
                "not divide. Start a multiple of that."
            )
        if self.replicas > 1 and not self._whole:
            raise ConfigError("Replicas need the trainer to be distributed. On CPUs, set use_cpu=True.")
        self.replica = self.process // tp_size % self.replicas
        self.leads = self.process == self.replica * tp_size
        """Whether this is its replica's first process."""
        self._same_stage = _same_stage(self._whole, self.replicas, tp_size) if self._whole else None

    def as_replica(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the default process group has one process for each replica."""
        return _as_default(self._same_stage)

    def as_process(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the default process group is the whole job's again."""
        return _as_default(self._whole)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Within the context, the user's step cannot use torch.distributed's collectives over several replicas.

        Planning runs the step in process 0 alone, so such a collective would wait for ever.
        """
        try:
            with self.as_replica() if self.replicas == 1 else _as_default(self._without_backend):
                yield
        except RankError as error:
            if self.replicas == 1 or "No backend type associated" not in str(error):
                raise
            raise ConfigError(
                "Within a pipelined step, torch.distributed cannot reach the other replicas. Use "
                "self.accelerator.gather or reduce, or a LightningModule's self.all_gather."
            ) from error

    def barrier(self) -> None:
        """Wait for all the job's processes."""
        if self._whole:
            dist.barrier(self._whole)

    @functools.cached_property
    def _without_backend(self) -> dist.ProcessGroup:
        return dist.ProcessGroup(dist.HashStore(), self.replica, self.replicas)


def _place() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


@functools.lru_cache(4)  # a script with several trainers needs the groups only once
def _same_stage(whole: dist.ProcessGroup, replicas: int, tp_size: int) -> dist.ProcessGroup:
    """Return the group of the processes that differ from this one only in their replica."""
    per_rank = replicas * tp_size
    starts = [first + tp_rank for first in range(0, whole.size(), per_rank) for tp_rank in range(tp_size)]
    return dist.new_subgroups_by_enumeration([list(range(start, start + per_rank, tp_size)) for start in starts])[0]


@contextlib.contextmanager
def _as_default(group: dist.ProcessGroup | None) -> Iterator[None]:
    earlier = dist.group.WORLD
    dist.group.WORLD = group or earlier
    try:
        yield
    finally:
        if group:
            dist.group.WORLD = earlier
