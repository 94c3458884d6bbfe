"""A pipeline's options, checked all at once before anything starts."""

import contextlib
import dataclasses
import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import ConfigError, listing, unknown
from stagewise.plan.amounts import read_bytes, show_bytes
from stagewise.plan.grid import Grid
from stagewise.plan.layouts import Request
from stagewise.plan.named import NAMED
from stagewise.plan.plan import Plan
from stagewise.plan.schedule import Schedule
from stagewise.plan.streams import ASYNCHRONOUS, STASHING

_CHOICES = {
    "schedule": ("auto", *NAMED),
    "split": ("auto", "uniform", "parameters"),
    "recompute": ("auto", "never", "always", "except_last", "offload"),
    "batch_norm": ("microbatch", "deferred"),
    "launch": ("auto", "inline", "local", "torchrun", "ray"),
    "data": ("batch", "first", "replica", "ends"),
    "shard": ("optimizer", "gradients", "parameters"),
    "precision": ("bf16", "fp16"),
}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FUNCTIONS = {
    "loss_fn": "lambda output, target: ...",
    "loss_weight": "lambda target: target.numel()",
    "optimizer": "lambda parameters: torch.optim.AdamW(parameters)",
    "lr_scheduler": "lambda optimizer: StepLR(optimizer, 100)",
    "param_groups": 'lambda name, parameter: {"weight_decay": 0.0}',
}


@dataclass(frozen=True)
class LossScale:
    """For fp16. It halves after `hysteresis` overflows, and doubles after `window` steps without one."""

    initial: float = 2.0**16
    window: int = 2000
    hysteresis: int = 1
    minimum: float = 1.0
    dynamic: bool = True
    consecutive: bool = False
    """Whether only overflows in a row count towards `hysteresis`, and not all since it last doubled."""

    def __post_init__(self) -> None:
        sizes = all(isinstance(size, int | float) and 0 < size < float("inf") for size in (self.initial, self.minimum))
        if not (sizes and _is_count(self.window) and _is_count(self.hysteresis)):
            raise ConfigError(f"{self} is no loss scale. Give positive numbers, whole ones for window and hysteresis.")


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
    sliced: frozenset[str] = frozenset()
    """The parameters that tensor parallelism divides, once the model is known."""

    def __post_init__(self) -> None:
        if mistakes := list(self._mistakes()):
            raise ConfigError("\n".join(mistakes))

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
    def scales_loss(self) -> bool:
        return self.precision == "fp16" or self.loss_scale is not None

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.precision or "")

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if self.precision is None:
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
        return Request(self.ranks, count, schedule, split, recompute, 0, lean, self.grid(), self.update_every)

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
        return {name: "given" if name in _FUNCTIONS and value else repr(value) for name, value in values.items()}

    def _mistakes(self) -> Iterator[str]:
        if wrong := [name for name in ("replicas", "tensor_parallel", "ranks") if not _is_count(getattr(self, name))]:
            yield from (f"{n}={getattr(self, n)!r} is not a count. Give a whole number from 1 up." for n in wrong)
        elif (limits := self.limits()) is not None and (len(limits) != self.ranks or not all(limits)):
            yield (
                f"memory_limit={self.memory_limit!r} is not an amount of memory. Give bytes, text such as "
                f'"20GiB" or "512 MB", or a list with one of those for each of the {self.ranks} ranks.'
            )
        elif self.plan:
            yield from self._against(self.plan)
        if not _is_count(self.microbatches) and self.microbatches != "auto":
            yield f'microbatches={self.microbatches!r} is not a count. Give a whole number from 1 up, or "auto".'
        for name in ("clip_norm", "timeout"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and value > 0) and (value is not None or name == "timeout"):  # type: ignore[operator]
                yield f"{name}={value!r} is not a positive number. Give one, or leave {name} out."
        for name in ("compile", "cuda_graphs", "survey"):
            if not isinstance(value := getattr(self, name), bool):
                yield f"{name}={value!r} is neither True nor False. Give one of those."
        if not isinstance(self.seed, int):
            yield f"seed={self.seed!r} is not a whole number. Give one, or leave seed out."
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if (
                not isinstance(value, {"schedule": Schedule, "split": list | tuple}.get(name, ()))
                and value not in choices
                and (value is not None or name not in ("shard", "precision"))
            ):
                yield unknown(name, value, choices)
        for name, sample in _FUNCTIONS.items():
            if (value := getattr(self, name)) is not None and not callable(value):
                yield f"{name} must be a function, but is a {type(value).__name__}. Write {name}={sample}."
            if value is not None and name in ("lr_scheduler", "param_groups") and self.optimizer is None:
                yield f"{name} needs an optimizer. Add optimizer={_FUNCTIONS['optimizer']}."
        if isinstance(self.loss_fn, type):
            yield f"loss_fn is the class {self.loss_fn.__name__}. Give an instance: {self.loss_fn.__name__}()."
        yield from self._conflicts()
        yield from self._grid_conflicts()
        yield from self._stream_conflicts()

    def _against(self, plan: Plan) -> Iterator[str]:
        if (plan.ranks, plan.microbatches) != (self.ranks, self.microbatches):
            yield (
                f"The plan is for {plan.ranks} ranks and {plan.microbatches} microbatches, but there are {self.ranks} "
                f"ranks and {self.microbatches} microbatches. Match those, or leave plan= out, to plan anew."
            )
        for name in ("schedule", "split", "recompute"):
            if getattr(self, name) != "auto":
                yield f"The plan has settled the {name} already. Leave out {name}= or plan=."
        needs = [memory.total for memory in plan.predicted.memory] if plan.predicted else []
        for rank, (need, limit) in enumerate(zip(needs, self.limits() or (), strict=False)):
            if need > limit:
                yield (
                    f"The plan needs {show_bytes(need)} on rank {rank}, but memory_limit is {show_bytes(limit)}. "
                    "Leave plan= out, to plan anew."
                )

    def _conflicts(self) -> Iterator[str]:
        split, schedule = self.split, self.schedule
        if isinstance(split, list | tuple) and not (all(map(_is_count, split)) or all(type(s) is str for s in split)):
            yield f"split={split!r} is neither counts from 1 up, such as [3, 1], nor names of modules."
        if isinstance(schedule, Schedule) and (schedule.ranks, schedule.microbatches) != (
            self.ranks,
            self.microbatches,
        ):
            yield (
                f"The schedule is for {schedule.ranks} ranks and {schedule.microbatches} microbatches, but "
                f"ranks={self.ranks} and microbatches={self.microbatches}. Leave those options out."
            )
        if not self.survey and (self.microbatches == "auto" or self.memory_limit or self.tensor_parallel != 1):
            yield 'microbatches="auto", memory_limit and tensor_parallel need the survey. Leave out survey=False.'
        if not self.copy and self.launch in ("local", "ray"):
            yield (
                "copy=False trains in place, which worker processes cannot do. "
                'Use launch="inline" or torchrun, or keep copy=True and call pipe.copy_to(model).'
            )

    def _grid_conflicts(self) -> Iterator[str]:
        if self.tensor_plan is not None and not (
            isinstance(self.tensor_plan, Mapping) and all(isinstance(key, str) for key in self.tensor_plan)
        ):
            yield f'tensor_plan={self.tensor_plan!r} is not a dict of names and styles, such as {{"up": "colwise"}}.'
        if self.loss_scale is not None and not isinstance(self.loss_scale, LossScale):
            yield f"loss_scale={self.loss_scale!r} is not an sw.LossScale. Write sw.LossScale(initial=...)."
        if self.processes is not None and self.launch != "torchrun":
            yield "processes= chooses among those of a job. Start the script with torchrun, or leave it out."
        if not self.copy and (self.tensor_parallel != 1 or self.grid().shard == "parameters"):
            option = "tensor_parallel" if self.tensor_parallel != 1 else 'shard="parameters"'
            yield f"{option} would take weights out of the caller's model, which copy=False trains. Keep copy=True."
        elif not self.copy and self.launch == "inline" and self.replicas != 1:
            yield "With copy=False, inline replicas would all be the same model. Keep copy=True, or use torchrun."

    def _stream_conflicts(self) -> Iterator[str]:
        name, every = self.asynchronous, self.update_every
        if every is not None and not (_is_count(every) and name and not self.plan):
            yield f"update_every={every!r} takes a count of microbatches, and schedule= one of {listing(ASYNCHRONOUS)}."
        elif every and name == "pipedream_2bw" and _is_count(self.ranks) and every < self.ranks - 1:
            yield f"pipedream_2bw keeps two versions, which takes update_every={self.ranks - 1} or more on these ranks."
        refused = {
            "clip_norm, as there is no moment at which all gradients exist": self.clip_norm is not None,
            "shard, as each rank needs its own versions and optimizer state": self.grid().shard is not None,
            "tensor_parallel": self.tensor_parallel != 1,
            "cuda_graphs, whose weights must stay in place": self.cuda_graphs,
            'microbatches="auto", as their number decides the result': self.microbatches == "auto",
            f"recompute={self.recompute!r}, as the weights have changed by then": (
                name not in STASHING and self.recompute in ("always", "except_last")
            ),
        }
        for what in (what for what, given in refused.items() if given and name):
            yield f"The asynchronous schedule {name} does not go with {what}. Leave that out, or use another schedule."
        if name and self.optimizer is None:
            yield f"{name} updates the weights as it goes. Add optimizer={_FUNCTIONS['optimizer']}."


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
