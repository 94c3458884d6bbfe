"""All that can be wrong with a pipeline's options, each with its remedy."""

import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from stagewise.errors import listing, unknown
from stagewise.options.loss_scale import LossScale
from stagewise.plan.amounts import show_bytes
from stagewise.plan.grid import PRECISIONS, SHARDS
from stagewise.plan.named import NAMED
from stagewise.plan.plan import Plan
from stagewise.plan.programs.streams import ASYNCHRONOUS, STASHING
from stagewise.plan.schedule import Schedule

if TYPE_CHECKING:
    from stagewise.options import Options

_CHOICES = {
    "schedule": ("auto", *NAMED),
    "split": ("auto", "uniform", "parameters"),
    "recompute": ("auto", "never", "always", "except_last", "offload"),
    "batch_norm": ("microbatch", "deferred"),
    "launch": ("auto", "inline", "local", "torchrun", "ray"),
    "data": ("batch", "first", "replica", "ends"),
    "shard": SHARDS,
    "precision": PRECISIONS,
}
FUNCTIONS = {
    "loss_fn": "lambda output, target: ...",
    "loss_weight": "lambda target: target.numel()",
    "optimizer": "lambda parameters: torch.optim.AdamW(parameters)",
    "lr_scheduler": "lambda optimizer: StepLR(optimizer, 100)",
    "param_groups": 'lambda name, parameter: {"weight_decay": 0.0}',
}


def mistakes(given: "Options") -> Iterator[str]:
    if wrong := [name for name in ("replicas", "tensor_parallel", "ranks") if not _is_count(getattr(given, name))]:
        yield from (f"{n}={getattr(given, n)!r} is not a count. Give a whole number from 1 up." for n in wrong)
    elif (limits := given.limits()) is not None and (len(limits) != given.ranks or not all(limits)):
        yield (
            f"memory_limit={given.memory_limit!r} is not an amount of memory. Give bytes, text such as "
            f'"20GiB" or "512 MB", or a list with one of those for each of the {given.ranks} ranks.'
        )
    elif given.plan:
        yield from _against(given, given.plan)
    if not _is_count(given.microbatches) and given.microbatches != "auto":
        yield f'microbatches={given.microbatches!r} is not a count. Give a whole number from 1 up, or "auto".'
    for name in ("clip_norm", "timeout"):
        value = getattr(given, name)
        if not (isinstance(value, numbers.Real) and value > 0) and (value is not None or name == "timeout"):  # type: ignore[operator]
            yield f"{name}={value!r} is not a positive number. Give one, or leave {name} out."
    for name in ("compile", "cuda_graphs", "survey"):
        if not isinstance(value := getattr(given, name), bool):
            yield f"{name}={value!r} is neither True nor False. Give one of those."
    if not isinstance(given.seed, int):
        yield f"seed={given.seed!r} is not a whole number. Give one, or leave seed out."
    for name, choices in _CHOICES.items():
        value = getattr(given, name)
        if (
            not isinstance(value, {"schedule": Schedule, "split": list | tuple}.get(name, ()))
            and value not in choices
            and (value is not None or name not in ("shard", "precision"))
        ):
            yield unknown(name, value, choices)
    for name, sample in FUNCTIONS.items():
        if (value := getattr(given, name)) is not None and not callable(value):
            yield f"{name} must be a function, but is a {type(value).__name__}. Write {name}={sample}."
        if value is not None and name in ("lr_scheduler", "param_groups") and given.optimizer is None:
            yield f"{name} needs an optimizer. Add optimizer={FUNCTIONS['optimizer']}."
    if isinstance(given.loss_fn, type):
        yield f"loss_fn is the class {given.loss_fn.__name__}. Give an instance: {given.loss_fn.__name__}()."
    yield from _conflicts(given)
    yield from _grid_conflicts(given)
    yield from _stream_conflicts(given)


def _against(given: "Options", plan: Plan) -> Iterator[str]:
    if (plan.ranks, plan.microbatches) != (given.ranks, given.microbatches):
        yield (
            f"The plan is for {plan.ranks} ranks and {plan.microbatches} microbatches, but there are {given.ranks} "
            f"ranks and {given.microbatches} microbatches. Match those, or leave plan= out, to plan anew."
        )
    for name in ("schedule", "split", "recompute"):
        if getattr(given, name) != "auto":
            yield f"The plan has settled the {name} already. Leave out {name}= or plan=."
    needs = [memory.total for memory in plan.predicted.memory] if plan.predicted else []
    for rank, (need, limit) in enumerate(zip(needs, given.limits() or (), strict=False)):
        if need > limit:
            yield (
                f"The plan needs {show_bytes(need)} on rank {rank}, but memory_limit is {show_bytes(limit)}. "
                "Leave plan= out, to plan anew."
            )


def _conflicts(given: "Options") -> Iterator[str]:
    split, schedule = given.split, given.schedule
    if isinstance(split, list | tuple) and not (all(map(_is_count, split)) or all(type(s) is str for s in split)):
        yield f"split={split!r} is neither counts from 1 up, such as [3, 1], nor names of modules."
    if isinstance(schedule, Schedule) and (schedule.ranks, schedule.microbatches) != (
        given.ranks,
        given.microbatches,
    ):
        yield (
            f"The schedule is for {schedule.ranks} ranks and {schedule.microbatches} microbatches, but "
            f"ranks={given.ranks} and microbatches={given.microbatches}. Leave those options out."
        )
    if not given.survey and (given.microbatches == "auto" or given.memory_limit or given.tensor_parallel != 1):
        yield 'microbatches="auto", memory_limit and tensor_parallel need the survey. Leave out survey=False.'
    if not given.copy and given.launch in ("local", "ray"):
        yield (
            "copy=False trains in place, which worker processes cannot do. "
            'Use launch="inline" or torchrun, or keep copy=True and call pipe.copy_to(model).'
        )


def _grid_conflicts(given: "Options") -> Iterator[str]:
    if given.tensor_plan is not None and not (
        isinstance(given.tensor_plan, Mapping) and all(isinstance(key, str) for key in given.tensor_plan)
    ):
        yield f'tensor_plan={given.tensor_plan!r} is not a dict of names and styles, such as {{"up": "colwise"}}.'
    if given.loss_scale is not None and not isinstance(given.loss_scale, LossScale):
        yield f"loss_scale={given.loss_scale!r} is not an sw.LossScale. Write sw.LossScale(initial=...)."
    if given.processes is not None and given.launch != "torchrun":
        yield "processes= chooses among those of a job. Start the script with torchrun, or leave it out."
    if not given.copy and (given.tensor_parallel != 1 or given.grid().shard == "parameters"):
        option = "tensor_parallel" if given.tensor_parallel != 1 else 'shard="parameters"'
        yield f"{option} would take weights out of the caller's model, which copy=False trains. Keep copy=True."
    elif not given.copy and given.launch == "inline" and given.replicas != 1:
        yield "With copy=False, inline replicas would all be the same model. Keep copy=True, or use torchrun."


def _stream_conflicts(given: "Options") -> Iterator[str]:
    name, every = given.asynchronous, given.update_every
    if every is not None and not (_is_count(every) and name and not given.plan):
        yield f"update_every={every!r} takes a count of microbatches, and schedule= one of {listing(ASYNCHRONOUS)}."
    elif every and name == "pipedream_2bw" and _is_count(given.ranks) and every < given.ranks - 1:
        yield f"pipedream_2bw keeps two versions, which takes update_every={given.ranks - 1} or more on these ranks."
    refused = {
        "clip_norm, as there is no moment at which all gradients exist": given.clip_norm is not None,
        "shard, as each rank needs its own versions and optimizer state": given.grid().shard is not None,
        "tensor_parallel": given.tensor_parallel != 1,
        "cuda_graphs, whose weights must stay in place": given.cuda_graphs,
        'microbatches="auto", as their number decides the result': given.microbatches == "auto",
        f"recompute={given.recompute!r}, as the weights have changed by then": (
            name not in STASHING and given.recompute in ("always", "except_last")
        ),
    }
    for what in (what for what, found in refused.items() if found and name):
        yield f"The asynchronous schedule {name} does not go with {what}. Leave that out, or use another schedule."
    if name and given.optimizer is None:
        yield f"{name} updates the weights as it goes. Add optimizer={FUNCTIONS['optimizer']}."


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
