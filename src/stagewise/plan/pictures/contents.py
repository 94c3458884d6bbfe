"""The sheets of a schedule, a plan and a profile."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from stagewise.plan.actions import Edge, Orders, chain
from stagewise.plan.amounts import show_bytes
from stagewise.plan.grid import Grid
from stagewise.plan.pictures.sheet import Sheet, show_number, show_seconds
from stagewise.plan.programs.streams import Stream
from stagewise.plan.programs.timeline import makespan, simulate
from stagewise.plan.search import peaks
from stagewise.plan.step import Span, Step
from stagewise.plan.units import parameters

if TYPE_CHECKING:
    from stagewise.plan.plan import Plan
    from stagewise.plan.schedule import Schedule

ESTIMATED = "Estimated"

_WAYS = {"always": "recomputed", "except_last": "recomputed but for the last microbatch", "offload": "offloaded"}
_SHARDED = {
    "optimizer": "optimizer state",
    "gradients": "optimizer state and gradients",
    "parameters": "optimizer state, gradients and weights",
}
_UNITS = {"F": 1, "BW": 2}


def of_schedule(schedule: "Schedule", name: str = "A schedule") -> Sheet:
    step = _in_unit_times(schedule.orders, chain(schedule.stages), schedule.stages)
    peak = max(peaks(schedule.orders, [schedule.ranks / schedule.stages] * schedule.stages))
    facts = [
        f"With F = B = W = 1 on a rank, a step takes {step.seconds:g} and is {step.idle:.0%} idle.",
        f"At the peak, a rank holds the activations of {_counted(round(peak, 2), 'microbatch')}.",
    ]
    if schedule.asynchronous:
        stream = Stream.of(schedule.asynchronous, schedule.ranks, schedule.microbatches, None)
        window = stream.window(schedule.ranks, schedule.ranks + schedule.microbatches)
        seconds = makespan(simulate(window, chain(schedule.ranks), lambda a: _UNITS.get(a.kind, 0), window=True))
        idle = 1 - 3 * schedule.microbatches / seconds
        facts += [*_stream(stream), f"When batches follow each other, a step takes {seconds:g} and is {idle:.0%} idle."]
    return Sheet(_title(name, schedule.ranks, schedule.microbatches), facts, {"": step})


def of_plan(plan: "Plan", measured: Step | None = None) -> Sheet:
    limits, assumed = (plan.machine.limits, plan.machine.assumed) if plan.machine else ((), "")
    known = {"Measured": measured, ESTIMATED if assumed else "Predicted": plan.predicted}
    steps = {caption: step for caption, step in known.items() if step}
    facts = [*_grid(plan.grid, plan.ranks), *(_stream(plan.stream) if plan.stream else ())]
    facts += [f"The plan's times and memory are estimates for {assumed}, not measurements."] if assumed else []
    facts += [_summary(caption, step, limits) for caption, step in steps.items()]
    if measured and plan.predicted and plan.predicted.seconds:
        facts.append(f"The measured step took {measured.seconds / plan.predicted.seconds:.0%} of the time expected.")
    shown = steps or {"": _in_unit_times(plan.orders(plan.microbatches), list(plan.crossings), len(plan.split))}
    if not steps:
        facts.append(f"Nothing is measured yet. If F, B and W take equal times, a step is {shown[''].idle:.0%} idle.")
    name = plan.schedule if isinstance(plan.schedule, str) else "own schedule"
    stages = [[s for s, ranks in enumerate(plan.stage_ranks) if rank in ranks] for rank in range(plan.ranks)]
    return Sheet(
        _title(f"{name}, reordered to fit the costs," if plan.tuned else name, plan.ranks, plan.microbatches),
        facts,
        shown,
        timed=bool(steps),
        table=_table(plan, stages, list(steps.values())),
        notes=[note for note in (plan.reason, *plan.remarks) if note],
        modules=[[f"stage {s}: {_modules(plan, s, rank)}" for s in own] for rank, own in enumerate(stages)],
        limits=limits,
    )


def _in_unit_times(orders: Orders, edges: Sequence[Edge], stages: int) -> Step:
    timeline = simulate(orders, edges, lambda action: len(action.kind) * len(orders) / stages)
    return Step([[Span(action, *timeline[action]) for action in order] for order in orders], [])


def _title(name: str, ranks: int, microbatches: int) -> str:
    return f"{name} on {_counted(ranks, 'rank')}, {_counted(microbatches, 'microbatch')}"


def _grid(grid: Grid, ranks: int) -> Iterator[str]:
    if (each := grid.replicas * grid.slices) > 1:
        counts = {"rank": ranks, "replica": grid.replicas, "tensor-parallel slice": grid.slices}
        product = " x ".join(_counted(count, noun) for noun, count in counts.items() if count > 1 or noun == "rank")
        yield f"{ranks * each:,} workers: {product}. A rank's figures are those of its fullest worker."
    if grid.shard and grid.replicas > 1:
        yield f"The replicas shard the {_SHARDED[grid.shard]}."
    if grid.precision:
        yield f"Mixed precision: {grid.precision}."


def _stream(stream: Stream) -> Iterator[str]:
    versions = ", ".join(str(1 + stream.copies(rank)) for rank in range(stream.ranks))
    every = _counted(stream.every, "microbatch").removeprefix("1 ")
    yield f"Asynchronous, with an update for every {every}. Weight versions: {versions}."


def _counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def _summary(caption: str, step: Step, limits: Sequence[int]) -> str:
    totals = [memory.total for memory in step.memory]
    rank = max(range(len(totals)), key=lambda rank: totals[rank] / (limits[rank] if limits else 1))
    limit = f" of {show_bytes(limits[rank])}" if limits else ""
    return (
        f"{caption} step: {show_seconds(step.seconds)}, {max(0.0, step.idle):.0%} idle. "
        f"Peak memory: {show_bytes(totals[rank])}{limit}, on rank {rank}."
    )


def _table(plan: "Plan", stages: list[list[int]], steps: list[Step]) -> list[list[str]]:
    """A row for each stage of each rank. Without a step, there are no columns for time and memory."""

    def each(figures: list[str]) -> list[str]:
        return [" / ".join(figures)] if steps else []

    def rows(rank: int) -> Iterator[list[str]]:
        held = parameters(plan.slice_units[position] for stage in stages[rank] for position in plan.stages[stage])
        busy = each([_milliseconds(step.spans[rank]) for step in steps])
        memory = each([show_bytes(step.memory[rank].total) for step in steps])
        first = [str(rank), f"{held:,}", *busy, *memory]
        for stage in stages[rank]:
            pace = each([_pace(step.spans[rank], stage) for step in steps])
            yield [*first, str(stage), *pace, _modules(plan, stage, rank)]
            first = [""] * len(first)

    timed = ["busy ms", "memory", "stage", "ms/microbatch"] if steps else ["stage"]
    return [["rank", "parameters", *timed, "modules"], *(row for rank in range(plan.ranks) for row in rows(rank))]


def _milliseconds(spans: Iterable[Span], count: int = 1) -> str:
    return show_number(1e3 * sum(span.end - span.start for span in spans) / count)


def _pace(spans: Sequence[Span], stage: int) -> str:
    own = {span: span.action.microbatch for span in spans if span.action and span.action.stage == stage}
    return _milliseconds(own, len(set(own.values()))) if own else "-"


def _modules(plan: "Plan", stage: int, rank: int) -> str:
    first, last = (plan.units[plan.stages[stage][end]].name for end in (0, -1))
    return (first if first == last else f"{first} .. {last}") + _how(plan, stage, rank)


def _how(plan: "Plan", stage: int, rank: int) -> str:
    words = [_WAYS[way]] if (way := plan.recompute[stage]) in _WAYS else []
    if plan.tuned and len(plan.stage_ranks[stage]) > 1:
        count = sum(action[:2] == ("F", stage) for action in plan.tuned[rank])
        words.append(f"spread: {count} of {plan.microbatches} microbatches")
    return f" ({'; '.join(words)})" if words else ""
