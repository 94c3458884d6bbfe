"""A pipeline's options, and all that can be wrong with them. They are checked at once, before anything starts.

The signature of `Pipeline` declares the options and their defaults, and its docstring says what they mean. To add an
option, put it there, and give `Options` a field of the same name.
"""

import contextlib
import dataclasses
import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from stagewise.errors import ConfigError, listing, unknown
from stagewise.options.loss_scale import LossScale
from stagewise.plan.amounts import read_bytes, show_bytes
from stagewise.plan.grid import OFFLOADS, PRECISIONS, SHARDS, Grid
from stagewise.plan.named import NAMED
from stagewise.plan.plan import Plan
from stagewise.plan.planner.layouts import Request
from stagewise.plan.programs.streams import ASYNCHRONOUS, STASHING, Stream
from stagewise.plan.schedule import Schedule

OptimizerFactory = Callable[[Any], torch.optim.Optimizer | Sequence[torch.optim.Optimizer]]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CHOICES = {
    "schedule": ("auto", *NAMED),
    "split": ("auto", "uniform", "parameters"),
    "recompute": ("auto", "never", "always", "except_last", "offload"),
    "offload": ("auto", *OFFLOADS),
    "batch_norm": ("microbatch", "deferred"),
    "launch": ("auto", "inline", "local", "torchrun", "ray"),
    "data": ("batch", "first", "replica", "ends"),
    "shard": SHARDS,
    "precision": PRECISIONS,
}
_OTHER_TYPES: dict[str, Any] = {
    "schedule": Schedule,
    "split": list | tuple,
    "shard": type(None),
    "precision": type(None),
}
"""These options may also have a value of this type, in place of one of their `_CHOICES`."""
_FUNCTIONS = {
    "loss_fn": "lambda output, target: ...",
    "loss_weight": "lambda target: target.numel()",
    "optimizer": "lambda parameters: torch.optim.AdamW(parameters)",
    "lr_scheduler": "lambda optimizer: StepLR(optimizer, 100)",
    "param_groups": 'lambda name, parameter: {"weight_decay": 0.0}',
}
"""These options are functions. Each has an example, which error messages show."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The options as the workers get them, with the defaults settled. Wrong ones raise `ConfigError` at once."""

    ranks: int
    microbatches: int | str
    plan: Plan | None
    schedule: str | Schedule
    split: Any
    loss_fn: Callable[[Any, Any], torch.Tensor] | None
    loss_weight: Callable[[Any], Any] | None
    optimizer: OptimizerFactory | None
    lr_scheduler: Callable[[torch.optim.Optimizer], Any] | None
    param_groups: Callable[[str, Any], dict[str, Any] | None] | None
    keep_eval: tuple[str, ...]
    clip_norm: float | None
    ema: float | None
    recompute: str
    offload: str
    memory_limit: Any
    batch_norm: str
    copy: bool
    launch: str
    data: str
    compile: bool
    cuda_graphs: bool
    seed: int
    timeout: float
    replicas: int
    shard: str | None
    tensor_parallel: int
    tensor_plan: Mapping[str, Any] | None
    expert_parallel: int
    precision: str | None
    loss_scale: LossScale | None
    processes: tuple[int, ...] | None
    update_every: int | None
    survey: bool = True  # `make_plan` has no such option, and relies on this value

    # The user does not give the remaining fields.
    from_files: bool = False
    """Whether the weights are read from the files of `weights=`, so that no process need hold the whole model."""
    microbatches_given: bool = False
    """Whether the user has chosen the number of microbatches."""
    sliced: frozenset[str] = frozenset()
    """The names of the parameters that tensor parallelism divides. Start-up fills this in, once the model is known."""
    experts: frozenset[str] = frozenset()
    """Likewise, the names of the parameters that expert parallelism divides."""
    early_offload: str = "never"
    """What `offload="auto"` means until costs have been measured. Start-up fills this in, from the weights' sizes."""

    def __post_init__(self) -> None:
        checks = (
            _wrong_sizes,
            _wrong_values,
            _conflicts,
            _grid_conflicts,
            _expert_conflicts,
            _asynchronous_conflicts,
            _offload_conflicts,
        )
        if mistakes := [mistake for check in checks for mistake in check(self)]:
            raise ConfigError("\n".join(mistakes))

    @classmethod
    def from_variables(cls, variables: Mapping[str, Any]) -> Self:
        """Make options from a function's `locals()`. Variables that are not named like a field are ignored."""
        return cls(
            **{field.name: variables[field.name] for field in dataclasses.fields(cls) if field.name in variables}
        )

    @property
    def workers(self) -> int:
        """The number of workers, which is the pipeline's world size."""
        return self.ranks * self.replicas * self.tensor_parallel

    @property
    def batch_per_replica(self) -> bool:
        """Whether each replica's processes pass that replica's share of the batch, and not the global batch."""
        return self.launch == "torchrun" and self.data in ("replica", "ends")

    @property
    def asynchronous(self) -> str:
        """The schedule's name if it is asynchronous, and otherwise the empty string."""
        schedule = self.plan.schedule if self.plan else self.schedule
        if isinstance(schedule, Schedule):
            return schedule.asynchronous
        return schedule if schedule in ASYNCHRONOUS else ""

    @property
    def must_cut(self) -> bool:
        """Whether the user has asked for microbatches, so that a batch that cannot be cut is refused, not run whole."""
        return self.microbatches_given or bool(self.asynchronous)

    @property
    def state_by_microbatch(self) -> bool:
        """Whether the user has accepted that batch norm and other state see one microbatch at a time."""
        return self.must_cut or self.batch_norm == "deferred"

    @property
    def scales_loss(self) -> bool:
        return self.precision == "fp16" or self.loss_scale is not None

    @property
    def shares_model(self) -> bool:
        """Whether all workers use the same module objects, as inline ranks do with `copy=False`."""
        return not self.copy and self.launch == "inline"

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.precision or "")

    def autocast(self, device: torch.device, wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Return the autocast context for `precision`. It does nothing if that is None or `wanted` is false."""
        if self.precision is None or not wanted:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.autocast_dtype, cache_enabled=False)

    def grid(self) -> Grid:
        """Return the options of data and tensor parallelism, as a plan records them. One replica shards nothing."""
        shard = self.shard if self.replicas != 1 else None
        return Grid(
            self.replicas,
            shard,
            self.tensor_parallel,
            self.sliced,
            self.precision,
            self.cuda_graphs,
            self.expert_parallel,
            self.experts,
        )

    def request(self) -> Request:
        """Return what the planner needs to know of the options."""
        split = self.split if isinstance(self.split, str) else tuple(self.split)
        microbatches = self.microbatches if isinstance(self.microbatches, int) else 4 * self.ranks
        lean = self.from_files and not self.memory_limit
        schedule = self.asynchronous or self.schedule
        # Without weight stashing, an asynchronous schedule no longer has the weights that a recomputation would need.
        recompute = "never" if self.recompute == "auto" and self.asynchronous not in ("", *STASHING) else self.recompute
        update_every = self.update_every
        if self.asynchronous == "pipedream_2bw":  # a plan has only as many microbatches as the batch it was made with
            update_every = Stream.of(self.asynchronous, self.ranks, microbatches, update_every).every
        return Request(
            self.ranks,
            microbatches,
            schedule,
            split,
            recompute,
            lean=lean,
            grid=self.grid(),
            update_every=update_every,
            offloads=self.offloads(),
            is_offload_given=self.offload != "auto",
        )

    def offloads(self) -> tuple[str, ...]:
        """Return the values that a plan's `offload` may have: the given one, or all that the other options allow."""
        if self.offload != "auto":
            return (self.offload,)
        return tuple(offload for offload in OFFLOADS if not _offload_obstacle(self, offload))

    def limits(self) -> tuple[int, ...] | None:
        """Return each rank's `memory_limit` in bytes, with 0 for one that cannot be parsed, or None without a limit."""
        if self.memory_limit is None:
            return None
        limits = self.memory_limit if isinstance(self.memory_limit, list | tuple) else [self.memory_limit] * self.ranks
        return tuple(read_bytes(limit) or 0 for limit in limits)

    def summary(self) -> dict[str, str]:
        """Return, as text, the options that all processes of a job must agree on."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["seed"], values["launch"], values["sliced"], values["experts"], values["early_offload"]
        values["plan"] = f"checksum {zlib.crc32(self.plan.to_json().encode()):08x}" if self.plan else None
        return {name: "given" if name in _FUNCTIONS and value else repr(value) for name, value in values.items()}


# Each check below yields a message, with a remedy, for every mistake that it finds.


def _wrong_sizes(options: Options) -> Iterator[str]:
    sizes = {name: getattr(options, name) for name in ("replicas", "tensor_parallel", "expert_parallel", "ranks")}
    if not all(map(_is_count, sizes.values())):
        yield from (
            f"{name}={size!r} is not a count. Give a whole number from 1 up."
            for name, size in sizes.items()
            if not _is_count(size)
        )
    elif (limits := options.limits()) is not None and (len(limits) != options.ranks or not all(limits)):
        yield (
            f"memory_limit={options.memory_limit!r} is not an amount of memory. Give bytes, text such as "
            f'"20GiB" or "512 MB", or a list with one of those for each of the {options.ranks} ranks.'
        )
    elif options.plan:
        yield from _plan_conflicts(options, options.plan)
    if not _is_count(options.microbatches) and options.microbatches != "auto":
        yield f'microbatches={options.microbatches!r} is not a count. Give a whole number from 1 up, or "auto".'


def _wrong_values(options: Options) -> Iterator[str]:
    for name in ("clip_norm", "timeout"):
        value = getattr(options, name)
        left_out = name == "clip_norm" and value is None
        if not (left_out or (isinstance(value, numbers.Real) and value > 0)):  # type: ignore[operator]
            yield f"{name}={value!r} is not a positive number. Give one, or leave {name} out."
    if options.ema is not None:
        if not (isinstance(options.ema, numbers.Real) and 0 < float(options.ema) < 1):
            yield f"ema={options.ema!r} is not a decay between 0 and 1. Give one such as 0.999, or leave ema out."
        if options.optimizer is None:
            yield f"ema needs an optimizer. Add optimizer={_FUNCTIONS['optimizer']}."
    for name in ("compile", "cuda_graphs", "survey"):
        if not isinstance(value := getattr(options, name), bool):
            yield f"{name}={value!r} is neither True nor False. Give one of those."
    if not isinstance(options.seed, int):
        yield f"seed={options.seed!r} is not a whole number. Give one, or leave seed out."
    for name, choices in _CHOICES.items():
        value = getattr(options, name)
        if not isinstance(value, _OTHER_TYPES.get(name, ())) and value not in choices:
            yield unknown(name, value, choices)
    for name, example in _FUNCTIONS.items():
        value = getattr(options, name)
        if value is not None and not callable(value):
            yield f"{name} must be a function, but is a {type(value).__name__}. Write {name}={example}."
        if value is not None and name in ("lr_scheduler", "param_groups") and options.optimizer is None:
            yield f"{name} needs an optimizer. Add optimizer={_FUNCTIONS['optimizer']}."
    if isinstance(options.loss_fn, type):
        yield f"loss_fn is the class {options.loss_fn.__name__}. Give an instance: {options.loss_fn.__name__}()."


def _plan_conflicts(options: Options, plan: Plan) -> Iterator[str]:
    if (plan.ranks, plan.microbatches) != (options.ranks, options.microbatches):
        yield (
            f"The plan is for {plan.ranks} ranks and {plan.microbatches} microbatches, but there are {options.ranks} "
            f"ranks and {options.microbatches} microbatches. Match those, or leave plan= out, to plan anew."
        )
    for name in ("schedule", "split", "recompute", "offload"):
        if getattr(options, name) != "auto":
            yield f"The plan has settled the {name} already. Leave out {name}= or plan=."
    needs = [memory.total for memory in plan.predicted.memory] if plan.predicted else []
    for rank, (need, limit) in enumerate(zip(needs, options.limits() or (), strict=False)):
        if need > limit:
            yield (
                f"The plan needs {show_bytes(need)} on rank {rank}, but memory_limit is {show_bytes(limit)}. "
                "Leave plan= out, to plan anew."
            )


def _conflicts(options: Options) -> Iterator[str]:
    split, schedule, ranks, microbatches = options.split, options.schedule, options.ranks, options.microbatches
    if isinstance(split, list | tuple) and not (all(map(_is_count, split)) or set(map(type, split)) == {str}):
        yield f"split={split!r} is neither counts from 1 up, such as [3, 1], nor names of modules."
    if isinstance(schedule, Schedule) and (schedule.ranks, schedule.microbatches) != (ranks, microbatches):
        yield (
            f"The schedule is for {schedule.ranks} ranks and {schedule.microbatches} microbatches, but "
            f"ranks={ranks} and microbatches={microbatches}. Leave those options out."
        )
    if not options.survey and (microbatches == "auto" or options.memory_limit or options.tensor_parallel != 1):
        yield 'microbatches="auto", memory_limit and tensor_parallel need the survey. Leave out survey=False.'
    if not options.copy and options.launch in ("local", "ray"):
        yield (
            "copy=False trains in place, which worker processes cannot do. "
            'Use launch="inline" or torchrun, or keep copy=True and call pipe.copy_to(model).'
        )


def _grid_conflicts(options: Options) -> Iterator[str]:
    if options.tensor_plan is not None and not (
        isinstance(options.tensor_plan, Mapping) and all(isinstance(key, str) for key in options.tensor_plan)
    ):
        yield f'tensor_plan={options.tensor_plan!r} is not a dict of names and styles, such as {{"up": "colwise"}}.'
    if options.loss_scale is not None and not isinstance(options.loss_scale, LossScale):
        yield f"loss_scale={options.loss_scale!r} is not an sw.LossScale. Write sw.LossScale(initial=...)."
    if options.processes is not None and options.launch != "torchrun":
        yield "processes= chooses among those of a job. Start the script with torchrun, or leave it out."
    if not options.copy and (options.tensor_parallel != 1 or options.grid().shard == "parameters"):
        option = "tensor_parallel" if options.tensor_parallel != 1 else 'shard="parameters"'
        yield f"{option} would take weights out of the caller's model, which copy=False trains. Keep copy=True."
    elif options.shares_model and options.replicas != 1:
        yield "With copy=False, inline replicas would all be the same model. Keep copy=True, or use torchrun."


def _expert_conflicts(options: Options) -> Iterator[str]:
    count = options.expert_parallel
    if not (_is_count(count) and _is_count(options.replicas)) or count == 1:
        return
    if options.replicas % count:
        yield f"expert_parallel={count} must divide replicas={options.replicas}. Give replicas={count} or a multiple."
    refused = {
        "tensor_parallel": options.tensor_parallel != 1,
        "an asynchronous schedule": options.asynchronous,
        "cuda_graphs, since the tokens' numbers change with each microbatch": options.cuda_graphs,
        "copy=False, since it would take experts out of the caller's model": not options.copy,
    }
    for what, is_given in refused.items():
        if is_given:
            yield f"expert_parallel does not go with {what}. Leave one of them out."


def _asynchronous_conflicts(options: Options) -> Iterator[str]:
    name, every = options.asynchronous, options.update_every
    if every is not None and not (_is_count(every) and name and not options.plan):
        yield f"update_every={every!r} takes a count of microbatches, and schedule= one of {listing(ASYNCHRONOUS)}."
    elif every and name == "pipedream_2bw" and _is_count(options.ranks) and every < options.ranks - 1:
        yield f"pipedream_2bw keeps two versions, which takes update_every={options.ranks - 1} or more on these ranks."
    refused = {
        "clip_norm, as there is no moment at which all gradients exist": options.clip_norm is not None,
        "shard, as each rank needs its own versions and optimizer state": options.grid().shard is not None,
        "tensor_parallel": options.tensor_parallel != 1,
        "cuda_graphs, whose weights must stay in place": options.cuda_graphs,
        'microbatches="auto", as their number decides the result': options.microbatches == "auto",
        f"recompute={options.recompute!r}, as the weights have changed by then": (
            name not in STASHING and options.recompute in ("always", "except_last")
        ),
    }
    for what, is_given in refused.items():
        if name and is_given:
            yield f"The asynchronous schedule {name} does not go with {what}. Leave that out, or use another schedule."
    if name and options.optimizer is None:
        yield f"{name} updates the weights as it goes. Add optimizer={_FUNCTIONS['optimizer']}."


def _offload_conflicts(options: Options) -> Iterator[str]:
    offload = options.plan.offload if options.plan else options.offload
    if obstacle := _offload_obstacle(options, offload):
        yield f"offload={offload!r} does not go with {obstacle}. Leave one of them out."


def _offload_obstacle(options: Options, offload: str) -> str:
    """Return the option that rules out this value of `offload`, with the reason, or "" if there is none."""
    if offload in OFFLOADS[1:] and options.asynchronous:
        return f"{options.asynchronous}, which updates the weights between microbatches"
    if offload not in ("frozen", "all"):
        return ""
    if options.cuda_graphs:
        return "cuda_graphs, whose weights must stay in place"
    if options.expert_parallel != 1:
        return "expert_parallel, under which other replicas use a worker's weights"
    if options.grid().shard == "parameters":
        return 'shard="parameters", which divides the frozen weights among the replicas'
    return "" if options.copy else "copy=False, which leaves the weights in the caller's model"


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
