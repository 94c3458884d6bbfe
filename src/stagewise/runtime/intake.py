"""From what each process was given to each replica's microbatches. Nothing runs unless all have a good batch."""

from typing import Any, NamedTuple

from stagewise.batch import arguments as batches
from stagewise.batch.arguments import Batch
from stagewise.batch.readings import unchecked
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.runtime.part import Part
from stagewise.values.nested import tensors_in


class Portion(NamedTuple):
    """One replica's part of a call's batch."""

    given: Batch
    """The whole batch, unless each replica passes its own."""
    batch: Batch | None
    """None if it has no rows."""
    microbatches: list[Batch]
    counts: tuple[int, ...]
    """How many microbatches each replica has."""
    form: tuple[Any, ...]
    """Which arguments there are."""


def take(part: Part, call: str, batch: Batch, training: bool, cut: bool = True) -> Portion:
    """Unless `cut`, the batch is only checked, and is a replica's one microbatch."""
    team, options, schedule = part.team, part.options, part.plan.schedule
    batch = _from_ends(part, call, batch) if options.launch == "torchrun" and options.data == "ends" else batch
    own: list[Any] = [None, []]

    def prepare() -> tuple[int, tuple[Any, ...], dict[str, str]]:
        if cut and (microbatches := _share(part, batch, part.microbatches)):
            own[:] = batch, microbatches
        elif not cut and not (options.own_shares and team.replicas > 1 and _has_no_prompt(batch)):
            own[:] = batch, [batch]
        if training and not isinstance(schedule, str) and len(own[1]) > schedule.microbatches:
            raise ConfigError(f"The batch has {len(own[1])} parts, but the schedule only {schedule.microbatches}.")
        part.set_mode(training)
        compared = (
            options.launch == "torchrun" and options.data != "first" and (options.data != "ends" or team.slices > 1)
        )
        form = len(batch.args), batch.target is None, *sorted(batch.kwargs)
        return len(own[1]), form, batches.summary(batch) if compared else {}

    found = team.everyone(call, prepare)
    remedy = (
        "Pass the same to all processes of a replica, which pipe.replica tells."
        if options.own_shares
        else 'Pass each the whole batch, or use data="first" so that only process 0\'s counts.'
    )
    team.same("the batch", [summary for _, _, summary in found], remedy, by_replica=options.own_shares)
    firsts = [found[team.number(0, replica, 0)] for replica in range(team.replicas)]
    forms = {form for count, form, _ in firsts if count}
    if not forms:
        raise ConfigError("The batch is empty: no replica has any rows. Skip such a batch.")
    if len(forms) > 1:
        raise ConfigError("The replicas pass different arguments. Pass each the same ones, with its own rows.")
    return Portion(batch, own[0], own[1], tuple(count for count, _, _ in firsts), forms.pop())


def _share(part: Part, batch: Batch, count: int) -> list[Batch]:
    own_share = part.options.own_shares and part.team.replicas > 1
    if own_share and batches.is_empty(batch):
        return []
    rows = Rows(batch, unchecked(batch, part.front.root), part.front.root)
    return rows.cut(count) if own_share else rows.cut_for(part.team.replica, part.team.replicas, count)


def _has_no_prompt(batch: Batch) -> bool:
    """Its settings, such as `max_new_tokens`, do not count."""
    return batches.is_empty(Batch(batch.args, {"tensors": tensors_in(batch.kwargs)}))


def _from_ends(part: Part, call: str, batch: Batch) -> Batch:
    rank, first, last = part.team.rank, part.plan.placement[0], part.plan.placement[-1]
    ends = part.team.share(call, lambda: (batch[:2] if rank == first else None, batch.target if rank == last else None))
    arguments: Any = ends[first][0]
    return Batch(*arguments, ends[last][1])  # type: ignore[call-arg]
