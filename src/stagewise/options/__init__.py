"""A pipeline's options, checked all at once before anything starts."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.options.loss_scale import LossScale
from stagewise.options.mistakes import FUNCTIONS, mistakes
from stagewise.plan.amounts import read_bytes
from stagewise.plan.grid import Grid
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import Request
from stagewise.plan.programs.streams import ASYNCHRONOUS, STASHING, Stream
from stagewise.plan.schedule import Schedule

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Options:
    ranks: int
    microbatches: int | str
    plan: Plan | None
    schedule: str | Schedule
    split: Any
    loss_fn: Callable[[Any, Any], Tensor] | None
    loss_weight: Callable[[Any], Any] | None
    optimizer: Callable[[Any], torch.optim.Optimizer] | None
    lr_scheduler: Callable[[torch.optim.Optimizer], Any] | None
    param_groups: Callable[[str, Any], dict[str, Any] | None] | None
    keep_eval: tuple[str, ...]
    clip_norm: float | None
    recompute: str
    memory_limit: Any
    batch_norm: str
    copy: bool
    launch: str
    data: str
    from_files: bool
    compile: bool
    cuda_graphs: bool
    seed: int
    timeout: float
    replicas: int = 1
    shard: str | None = None
    tensor_parallel: int = 1
    tensor_plan: Mapping[str, Any] | None = None
    precision: str | None = None
    loss_scale: LossScale | None = None
    processes: tuple[int, ...] | None = None
    survey: bool = True
    update_every: int | None = None
    microbatches_given: bool = False
    """Whether the user has chosen their number, and not Stagewise."""
    sliced: frozenset[str] = frozenset()
    """The parameters that tensor parallelism divides, once the model is known."""

    def __post_init__(self) -> None:
        if found := list(mistakes(self)):
            raise ConfigError("\n".join(found))

    @property
    def workers(self) -> int:
        """How many there are in all."""
        return self.ranks * self.replicas * self.tensor_parallel

    @property
    def own_shares(self) -> bool:
        """Whether each replica passes its own part of the batch."""
        return self.launch == "torchrun" and self.data in ("replica", "ends")

    @property
    def asynchronous(self) -> str:
        """The schedule's name, if it is."""
        schedule = self.plan.schedule if self.plan else self.schedule
        return schedule.asynchronous if isinstance(schedule, Schedule) else schedule if schedule in ASYNCHRONOUS else ""

    @property
    def must_cut(self) -> bool:
        """Whether the user has asked for microbatches, so that a batch may not run as one in their place."""
        return self.microbatches_given or bool(self.asynchronous)

    @property
    def state_by_microbatch(self) -> bool:
        """Whether the user has chosen that batch norm and other state see one microbatch at a time."""
        return self.must_cut or self.batch_norm == "deferred"

    @property
    def scales_loss(self) -> bool:
        return self.precision == "fp16" or self.loss_scale is not None

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.precision or "")

    def autocast(self, device: torch.device, wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
        if self.precision is None or not wanted:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.autocast_dtype, cache_enabled=False)

    def grid(self) -> Grid:
        shard = self.shard if self.replicas != 1 else None
        return Grid(self.replicas, shard, self.tensor_parallel, self.sliced, self.precision)

    def request(self) -> Request:
        split = self.split if isinstance(self.split, str) else tuple(self.split)
        count = self.microbatches if isinstance(self.microbatches, int) else 4 * self.ranks
        lean = self.from_files and not self.memory_limit
        schedule = self.asynchronous or self.schedule
        recompute = "never" if self.recompute == "auto" and self.asynchronous not in ("", *STASHING) else self.recompute
        every = self.update_every
        if self.asynchronous == "pipedream_2bw":  # the plan's count is only that of the batch planned with
            every = Stream.of(self.asynchronous, self.ranks, count, every).every
        return Request(self.ranks, count, schedule, split, recompute, 0, lean, self.grid(), every)

    def limits(self) -> tuple[int, ...] | None:
        """Each rank's `memory_limit` in bytes, with 0 for one that cannot be read."""
        if (limit := self.memory_limit) is None:
            return None
        return tuple(
            read_bytes(own) or 0 for own in (limit if isinstance(limit, list | tuple) else [limit] * self.ranks)
        )

    def summary(self) -> dict[str, str]:
        """What all processes of a job must agree on."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["seed"], values["launch"], values["sliced"]
        values["plan"] = self.plan and f"checksum {zlib.crc32(self.plan.to_json().encode()):08x}"
        return {name: "given" if name in FUNCTIONS and value else repr(value) for name, value in values.items()}
