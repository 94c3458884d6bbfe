"""From the pending gradients to new weights.

An optimizer that fails mostly does so at once, for want of memory for its state or on a wrong setting, so its
first step is undone if it fails anywhere. A copy before every step would cost too much: after a later
failure, which some ranks may have stepped through, the pipeline is torn and trains no further.
"""

import math

from stagewise.errors import RankError
from stagewise.parallel import gradients, ties
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import optimizer_trial
from stagewise.runtime.steps.backup import Backup


def check_whole(part: RankState) -> None:
    if part.optimization and (torn := part.optimization.torn):
        raise RankError(
            torn.rank,
            "An earlier call failed after some ranks may have taken a step of the optimizer. Go back to a "
            f"checkpoint with load(), or accept the weights as they are with load_state_dict(state_dict()). {torn}",
        )


def mend(part: RankState) -> None:
    """The user has loaded weights."""
    part.changes += 1
    if part.optimization:
        part.optimization.torn = None


def update(part: RankState) -> tuple[float, bool]:
    """Clip, step the optimizer and the scheduler, and clear the gradients.

    Returns their norm before clipping, and whether the step was skipped for an overflow.
    """
    optimization, backup = part.optimization, None
    assert optimization is not None
    optimizer_trial.check_placement(part)  # planning or unfreezing may have changed it
    if not optimization.proven and all(part.context.all_gather("the optimizer's step", lambda: _has_room(part))):
        backup = part.context.run_on_all(
            "the optimizer's step", lambda: Backup(part, True, part.options.clip_norm is not None)
        )
    try:
        norm = step(part)
    except RankError as error:
        if backup:
            backup.restore()
        else:
            gradients.take(part.param_placement.parameters)
            optimization.torn = RankError(error.rank, str(error))
        raise
    part.changes += 1
    skipped = _overflows(part, norm)
    optimization.proven |= not skipped
    if part.scaler:
        part.scaler.note(skipped)
    return norm, skipped


def step(part: RankState, scheduling: bool = True) -> float:
    """The same with no care for failures."""
    context, param_placement, limit, optimization = (
        part.context,
        part.param_placement,
        part.options.clip_norm,
        part.optimization,
    )
    assert optimization is not None

    def squared_norm() -> float:
        return gradients.squared_norm(param_placement.counted())

    def own_step() -> float:
        own, norm = squares[context.global_rank] if squares else squared_norm(), math.sqrt(sum(squares))
        if not _overflows(part, norm):
            if limit is not None:
                gradients.clip(param_placement.parameters.values(), norm, limit)
            part.rng_key(replica=0).reseed("optimizer")
            optimization.step() if scheduling else optimization.optimizer.step()
        gradients.take(param_placement.parameters)
        return own

    # Unless the norm is needed first, no rank waits for the others to find theirs.
    squares = [] if limit is None and not part.scaler else context.all_gather("the gradient norm", squared_norm)
    with ties.refreshed(param_placement, context):
        return math.sqrt(sum(context.all_gather("the optimizer's step", own_step)))


def _overflows(part: RankState, norm: float) -> bool:
    return part.scaler is not None and not math.isfinite(norm)


def _has_room(part: RankState) -> bool:
    """For a backup, which on a CPU counts against the memory limit."""
    plan, rank = part.plan, part.context.pp_rank
    if plan.machine is None or part.context.device.type != "cpu":
        return True
    lasting = plan.forecast.lasting[rank]
    return lasting.total + 2 * lasting.gradients <= plan.machine.limits[rank]
