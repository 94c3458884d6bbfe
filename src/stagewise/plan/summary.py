"""Describe a plan or a profile in a `Sheet`, which `pictures` then draws as text, SVG or HTML."""

from collections.abc import Iterator, Sequence

from stagewise.plan.amounts import show_bytes
from stagewise.plan.grid import Grid
from stagewise.plan.pictures.contents import counted, stream_fact, title, unit_time_step
from stagewise.plan.pictures.sheet import Sheet, show_number, show_seconds
from stagewise.plan.spec import PlanSpec
from stagewise.plan.step import Span, Step
from stagewise.plan.units import parameters

ESTIMATED = "Estimated"
"""The caption of a step that was predicted for described hardware, and not from measurements."""

_RECOMPUTED = {"always": "recomputed", "except_last": "recomputed but for the last microbatch", "offload": "offloaded"}
_SHARDED = {
    "optimizer": "optimizer state",
    "gradients": "optimizer state and gradients",
    "parameters": "optimizer state, gradients and weights",
}


def plan_sheet(plan: PlanSpec, predicted: Step | None, measured: Step | None = None) -> Sheet:
    """Describe a plan with the steps that are known. Without either step, the timeline uses equal times."""
    limits = plan.machine.limits if plan.machine else ()
    assumed = plan.machine.assumed if plan.machine else ""
    captioned = {"Measured": measured, ESTIMATED if assumed else "Predicted": predicted}
    steps = {caption: step for caption, step in captioned.items() if step}
    facts = list(_grid_facts(plan.grid, plan.ranks))
    parts = counted(max(map(len, plan.parts)), "part")
    if plan.reshards:
        facts.append(f"To save memory, a stage runs in up to {parts}, and each is resharded after its actions.")
    if plan.offloads_frozen:
        facts.append(f"Frozen weights wait in host memory. A stage runs in up to {parts}, whose weights come ahead.")
    if plan.offloads_optimizer:
        facts.append("The optimizer's state and any master weights live and step in host memory.")
    if predicted and any(predicted.host_memory):
        total = sum(predicted.host_memory) * plan.grid.replicas * plan.grid.slices
        facts.append(f"Offloading takes {show_bytes(total)} of host memory, for all workers together.")
    if plan.stream:
        facts.append(stream_fact(plan.stream))
    if assumed:
        facts.append(f"The plan's times and memory are estimates for {assumed}, not measurements.")
    facts += [_step_fact(caption, step, limits) for caption, step in steps.items()]
    if measured and predicted and predicted.seconds:
        facts.append(f"The measured step took {measured.seconds / predicted.seconds:.0%} of the time expected.")
    drawn = steps or {"": unit_time_step(plan.orders(plan.microbatches), list(plan.crossings), len(plan.split))}
    if not steps:
        facts.append(f"Nothing is measured yet. If F, B and W take equal times, a step is {drawn[''].idle:.0%} idle.")
    name = plan.schedule if isinstance(plan.schedule, str) else "own schedule"
    timed_columns = ["busy ms", "memory", "stage", "ms/microbatch"] if steps else ["stage"]
    rows = [row for rank in range(plan.ranks) for row in _table_rows(plan, rank, list(steps.values()))]
    return Sheet(
        title(f"{name}, reordered to fit the costs," if plan.tuned else name, plan.ranks, plan.microbatches),
        facts,
        drawn,
        timed=bool(steps),
        table=[["rank", "parameters", *timed_columns, "modules"], *rows],
        notes=[note for note in (plan.reason, *plan.remarks) if note],
        modules=[
            [f"stage {stage}: {_modules(plan, stage, rank)}" for stage in stages]
            for rank, stages in enumerate(plan.rank_stages)
        ],
        limits=limits,
    )


def _grid_facts(grid: Grid, ranks: int) -> Iterator[str]:
    if (pipelines := grid.replicas * grid.slices) > 1:
        counts = {"rank": ranks, "replica": grid.replicas, "tensor-parallel slice": grid.slices}
        product = " x ".join(counted(count, noun) for noun, count in counts.items() if count > 1 or noun == "rank")
        yield f"{ranks * pipelines:,} workers: {product}. A rank's figures are those of its fullest worker."
    if grid.shard and grid.replicas > 1:
        yield f"The replicas shard the {_SHARDED[grid.shard]}."
    if grid.expert_parallel > 1:
        yield f"Each layer's experts are divided among {grid.expert_parallel} replicas."
    if grid.precision:
        yield f"Mixed precision: {grid.precision}."


def _step_fact(caption: str, step: Step, limits: Sequence[int]) -> str:
    """State the step's time, and the memory of the rank that comes nearest to its limit."""
    totals = [memory.total for memory in step.memory]
    rank = max(range(len(totals)), key=lambda rank: totals[rank] / (limits[rank] if limits else 1))
    limit = f" of {show_bytes(limits[rank])}" if limits else ""
    return (
        f"{caption} step: {show_seconds(step.seconds)}, {max(0.0, step.idle):.0%} idle. "
        f"Peak memory: {show_bytes(totals[rank])}{limit}, on rank {rank}."
    )


def _table_rows(plan: PlanSpec, rank: int, steps: list[Step]) -> Iterator[list[str]]:
    """Yield a row for each of the rank's stages. Without a step, the rows have no cells for time and memory."""
    held = parameters(plan.tp_units[i] for stage in plan.rank_stages[rank] for i in plan.stages[stage])
    rank_cells = [str(rank), f"{held:,}"]
    if steps:
        rank_cells += [
            " / ".join(show_number(1e3 * step.busy[rank]) for step in steps),
            " / ".join(show_bytes(step.memory[rank].total) for step in steps),
        ]
    for stage in plan.rank_stages[rank]:
        pace = [" / ".join(_ms_per_microbatch(step.spans[rank], stage) for step in steps)] if steps else []
        yield [*rank_cells, str(stage), *pace, _modules(plan, stage, rank)]
        rank_cells = [""] * len(rank_cells)


def _ms_per_microbatch(spans: Sequence[Span], stage: int) -> str:
    microbatches = {span: span.action.microbatch for span in spans if span.action and span.action.stage == stage}
    seconds = sum(span.end - span.start for span in microbatches)
    return show_number(1e3 * seconds / len(set(microbatches.values()))) if microbatches else "-"


def _modules(plan: PlanSpec, stage: int, rank: int) -> str:
    """Name the stage's first and last unit, and say whether it is recomputed, offloaded or spread."""
    first, last = (plan.units[plan.stages[stage][end]].name for end in (0, -1))
    names = first if first == last else f"{first} .. {last}"
    notes = [_RECOMPUTED[plan.recompute[stage]]] if plan.recompute[stage] in _RECOMPUTED else []
    if plan.tuned and len(plan.stage_ranks[stage]) > 1:
        count = sum(action[:2] == ("F", stage) for action in plan.tuned[rank])
        notes.append(f"spread: {count} of {plan.microbatches} microbatches")
    return f"{names} ({'; '.join(notes)})" if notes else names
