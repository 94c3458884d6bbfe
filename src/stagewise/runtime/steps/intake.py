"""From what each process was given to each replica's microbatches. Nothing runs unless all have a good batch."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from stagewise.batch import arguments as batches
from stagewise.batch.arguments import Batch
from stagewise.batch.readings import UNCUT, form_and_rows, unchecked
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.runtime.probing.probe import Decision
from stagewise.runtime.probing.rows import MOST_ROWS
from stagewise.runtime.rank import RankState
from stagewise.values.nested import tensors_in


class LocalBatch(NamedTuple):
    """One replica's part of a call's batch."""

    given: Batch
    """The whole batch, unless each replica passes its own."""
    microbatches: list[Batch]
    """There are none if the replica has no rows."""
    counts: tuple[int, ...]
    """How many microbatches each replica has."""
    signature: tuple[Any, ...]
    """Which arguments there are."""
    decision: Decision
    """That of the first replica that has rows."""
    form: Hashable
    """That replica's too."""


class Undecided(NamedTuple):
    """A replica has a batch of a form that has not been probed."""

    replica: int
    form: Hashable
    given: Batch


class _Statement(NamedTuple):
    """What each worker tells the others of its batch."""

    microbatches: int | None
    """None if it cannot be cut yet."""
    signature: tuple[Any, ...]
    form: Hashable
    summary: dict[str, str]
    has_news: bool
    """Whether its model or its loss has been changed in a way that the probe or the planner must hear of."""


def take(
    rank: RankState, call: str, batch: Batch, training: bool, decided: Callable[[Hashable], Decision | None] | None
) -> LocalBatch | Undecided:
    """Cut the batch as `decided` says for its form. Without that, it is only checked, and is left as one microbatch."""
    context, options, schedule = rank.context, rank.options, rank.plan.schedule
    batch = _from_ends(rank, call, batch) if options.launch == "torchrun" and options.data == "ends" else batch
    own_share = options.own_shares and context.dp_size > 1
    microbatches: list[Batch] = []

    def prepare() -> _Statement:
        key, known = None, True
        if decided is None:
            microbatches[:] = [] if own_share and _has_no_prompt(batch) else [batch]
        elif not (own_share and batches.is_empty(batch)):
            key = _form_and_size(rank, batch) if options.survey else None
            if decision := decided(key) if options.survey else Decision(unchecked(batch, rank.model.front.root)):
                microbatches[:] = _cut(rank, batch, decision)
            known = decision is not None
        if training and not isinstance(schedule, str) and len(microbatches) > schedule.microbatches:
            raise ConfigError(
                f"The batch has {len(microbatches)} parts, but the schedule only {schedule.microbatches}."
            )
        rank.model.set_mode(training)
        compared = (
            options.launch == "torchrun" and options.data != "first" and (options.data != "ends" or context.tp_size > 1)
        )
        signature = len(batch.args), batch.target is None, *sorted(batch.kwargs)
        summary = batches.summary(batch) if compared else {}
        return _Statement(len(microbatches) if known else None, signature, key, summary, rank.following.has_news)

    found = context.all_gather(call, prepare)
    if any(statement.has_news for statement in found):
        rank.following.settle()
        microbatches.clear()
        found = context.all_gather(call, prepare)
    remedy = (
        "Pass the same to all processes of a replica, which pipe.replica tells."
        if options.own_shares
        else 'Pass each the whole batch, or use data="first" so that only process 0\'s counts.'
    )
    context.check_same("the batch", [statement.summary for statement in found], remedy, by_replica=options.own_shares)
    firsts = [found[context.global_rank_of(0, replica, 0)] for replica in range(context.dp_size)]
    filled = [statement for statement in firsts if statement.microbatches != 0]
    if not filled:
        raise ConfigError("The batch is empty: no replica has any rows. Skip such a batch.")
    if len({statement.signature for statement in filled}) > 1:
        raise ConfigError("The replicas pass different arguments. Pass each the same ones, with its own rows.")
    for replica, statement in enumerate(firsts):
        if statement.microbatches is None:
            return Undecided(replica, statement.form, batch)
    counts = tuple(statement.microbatches or 0 for statement in firsts)
    decision = decided(filled[0].form) if decided and options.survey else None
    if decision is None:
        decision = Decision(unchecked(batch, rank.model.front.root) if decided and microbatches else UNCUT)
    return LocalBatch(batch, microbatches, counts, filled[0].signature, decision, filled[0].form)


def from_replica(rank: RankState, replica: int, value: Any) -> Any:
    """Return that replica's value in the first replica, where planning runs, and elsewhere the worker's own."""
    group = rank.context.dp_group
    if replica and group.rank == replica:
        group.give(0, value)
    return group.take(replica) if replica and not group.rank else value


def _form_and_size(rank: RankState, batch: Batch) -> Hashable:
    """A batch with far more rows than the probe has seen is probed too, as is one with microbatches of one row."""
    form, rows = form_and_rows(batch, rank.model.front.root)
    pieces = rank.microbatches * (1 if rank.options.own_shares else rank.context.dp_size)
    if pieces == 1 or rows is None:
        return form
    return form, min(max(rows, 4), MOST_ROWS).bit_length(), rows < 2 * pieces


def _cut(rank: RankState, batch: Batch, decision: Decision) -> list[Batch]:
    context = rank.context
    replica, replicas = (0, 1) if rank.options.own_shares else (context.dp_rank, context.dp_size)
    rows = Rows(batch, decision.reading, rank.model.front.root)
    if rows.given:
        return rows.cut_for(replica, replicas, rank.microbatches)
    if decision.uncut_because(rank.options) or rows.count % decision.group:
        return [] if replica else rows.cut(1)
    count = rank.microbatches
    if decision.least_rows > 1:
        count = min(count, rows.count // replicas // decision.least_rows)
    if not count:
        return [] if replica else rows.cut(1)
    return rows.cut_for(replica, replicas, count, decision.group)


def _has_no_prompt(batch: Batch) -> bool:
    """Its settings, such as `max_new_tokens`, do not count."""
    return batches.is_empty(Batch(batch.args, {"tensors": tensors_in(batch.kwargs)}))


def _from_ends(rank: RankState, call: str, batch: Batch) -> Batch:
    pp_rank, first, last = rank.context.pp_rank, rank.plan.placement[0], rank.plan.placement[-1]
    ends = rank.context.all_gather_pp(
        call, lambda: (batch[:2] if pp_rank == first else None, batch.target if pp_rank == last else None)
    )
    arguments: Any = ends[first][0]
    return Batch(*arguments, ends[last][1])  # type: ignore[call-arg]
