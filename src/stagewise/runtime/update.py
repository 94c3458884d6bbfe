"""From the pending gradients to new weights.

An optimizer that fails mostly does so at once, for want of memory for its state or on a wrong setting, so its
first step is undone if it fails anywhere. A copy before every step would cost too much: after a later
failure, which some ranks may have stepped through, the pipeline is torn and trains no further.
"""

import math

from stagewise.errors import RankError
from stagewise.parallel import gradients, ties
from stagewise.runtime import optimizer_trial
from stagewise.runtime.backup import Backup
from stagewise.runtime.part import Part


def check_whole(part: Part) -> None:
    if part.optimization and (torn := part.optimization.torn):
        raise RankError(
            torn.rank,
            "An earlier call failed after some ranks may have taken a step of the optimizer. Go back to a "
            f"checkpoint with load(), or accept the weights as they are with load_state_dict(state_dict()). {torn}",
        )


def mend(part: Part) -> None:
    """The user has loaded weights."""
    part.changes += 1
    if part.optimization:
        part.optimization.torn = None


def update(part: Part) -> tuple[float, bool]:
    """Clip, step the optimizer and the scheduler, and clear the gradients.

    Returns their norm before clipping, and whether the step was skipped for an overflow.
    """
    optimization, backup = part.optimization, None
    assert optimization is not None
    optimizer_trial.check_placement(part)  # planning or unfreezing may have changed it
    if not optimization.proven and all(part.team.everyone("the optimizer's step", lambda: _has_room(part))):
        backup = part.team.agree("the optimizer's step", lambda: Backup(part, True, part.options.clip_norm is not None))
    try:
        norm = step(part)
    except RankError as error:
        if backup:
            backup.restore()
        else:
            gradients.take(part.holdings.parameters)
            optimization.torn = RankError(error.rank, str(error))
        raise
    part.changes += 1
    skipped = _overflows(part, norm)
    optimization.proven |= not skipped
    if part.scaler:
        part.scaler.note(skipped)
    return norm, skipped


def step(part: Part, scheduling: bool = True) -> float:
    """The same with no care for failures."""
    team, holdings, limit, optimization = part.team, part.holdings, part.options.clip_norm, part.optimization
    assert optimization is not None

    def squared_norm() -> float:
        return gradients.squared_norm(holdings.counted())

    def own_step() -> float:
        own, norm = squares[team.worker] if squares else squared_norm(), math.sqrt(sum(squares))
        if not _overflows(part, norm):
            if limit is not None:
                gradients.clip(holdings.parameters.values(), norm, limit)
            part.draws(replica=0).reseed("optimizer")
            optimization.step() if scheduling else optimization.optimizer.step()
        gradients.take(holdings.parameters)
        return own

    # Unless the norm is needed first, no rank waits for the others to find theirs.
    squares = [] if limit is None and not part.scaler else team.everyone("the gradient norm", squared_norm)
    with ties.refreshed(holdings, team):
        return math.sqrt(sum(team.everyone("the optimizer's step", own_step)))


def _overflows(part: Part, norm: float) -> bool:
    return part.scaler is not None and not math.isfinite(norm)


def _has_room(part: Part) -> bool:
    """For a backup, which on a CPU counts against the memory limit."""
    plan, rank = part.plan, part.team.rank
    if plan.machine is None or part.team.device.type != "cpu":
        return True
    lasting = plan.forecast.lasting[rank]
    return lasting.total + 2 * lasting.gradients <= plan.machine.limits[rank]
