"""The optimizer's step: from the accumulated gradients to new weights.

An optimizer that fails mostly does so at once, for want of memory for its state or on a wrong setting, so its first
step has a backup, if memory allows. A backup before every step would cost too much. After a failure without one, some
ranks may have stepped and others not: the weights are *torn*, and training stops until the user loads weights.
"""

import logging
import math
import operator
import socket
from collections import Counter

from stagewise.errors import PipelineError, RankError
from stagewise.model.state import gradients
from stagewise.parallel import ties
from stagewise.runtime.model_state.rollback import Backup
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying import calibration

logger = logging.getLogger(__name__)


def check_not_torn(rank: RankState) -> None:
    """Refuse to train or save weights of which only a part may have been updated."""
    if rank.training.optimization and (torn := rank.training.optimization.torn):
        raise RankError(
            torn.rank,
            "An earlier call failed after some ranks may have taken a step of the optimizer. Go back to a "
            f"checkpoint with load(), or accept the weights as they are with load_state_dict(state_dict()). {torn}",
        )


def set_torn(rank: RankState, cause: PipelineError | None) -> None:
    """Mark the weights as torn and drop the gradients. With None, clear the mark, since weights have been loaded."""
    if optimization := rank.training.optimization:
        optimization.torn = RankError(getattr(cause, "rank", 0), str(cause)) if cause else None
    if cause:
        gradients.pop_all(rank.model.param_placement.local)


def update(rank: RankState) -> tuple[float, bool]:
    """Step the optimizer, and update the loss scale. After a failure, roll back or mark the weights as torn.

    Return the gradients' norm before clipping, and whether the step was skipped for an overflow.
    """
    context, optimization, backup = rank.context, rank.training.optimization, None
    assert optimization is not None
    if rank.model.param_placement.divides and not optimization.can_update_shards():  # it has been given a global hook
        with rank.undivided():
            logger.info("The optimizer has been changed, and needs whole parameters from now on.")
    if not optimization.has_stepped and _has_room_for_backup(rank):
        clips = rank.options.clip_norm is not None
        backup = context.run_on_all("the optimizer's step", lambda: Backup(rank.model, optimization, clips))
    try:
        norm = step(rank)
    except RankError as error:
        if backup:
            backup.restore()
        else:
            set_torn(rank, error)
        raise
    skipped = _overflows(rank, norm)
    optimization.has_stepped |= not skipped
    if scaler := rank.training.scaler:
        if skipped:
            logger.info("The gradients overflowed at the loss scale %g, so the update is skipped.", scaler.scale)
        scaler.note(skipped)
    return norm, skipped


def step(rank: RankState, scheduling: bool = True) -> float:
    """Clip the gradients, step the optimizer and the scheduler, and clear the gradients. Return their norm."""
    context, placement, limit = rank.context, rank.model.param_placement, rank.options.clip_norm
    optimization = rank.training.optimization
    assert optimization is not None

    # Unless the norm is needed before the step, no rank waits for the others to find theirs.
    needs_norm = limit is not None or rank.training.scaler is not None
    norm = gradient_norm(rank) if needs_norm else 0.0
    changed = set(rank.following.trained)

    def local_step() -> tuple[float, set[str]]:
        """Return this worker's squared norm, and the weights that it has updated although they have been frozen."""
        square = 0.0 if needs_norm else gradients.squared_norm(placement.counted())
        frozen = {name for name, part in placement.local.items() if name not in changed and part.grad is not None}
        placement.refresh_shards()
        if not _overflows(rank, norm):
            if limit is not None:
                gradients.clip(placement.local.values(), norm, limit)
            rank.rng_key(dp_rank=0).reseed("optimizer")
            optimization.step()
            if scheduling:
                optimization.step_schedulers()
        gradients.pop_all(placement.local)
        return square, frozen

    with ties.afterwards(lambda: ties.spread(placement, context, changed)):
        square, frozen = context.all_reduce("the optimizer's step", local_step, lambda a, b: (a[0] + b[0], a[1] | b[1]))
        changed |= frozen
    return norm if needs_norm else math.sqrt(square)


def gradient_norm(rank: RankState) -> float:
    """Return the norm of the whole model's accumulated gradients. All workers must call this."""

    def square() -> float:
        return gradients.squared_norm(rank.model.param_placement.counted())

    return math.sqrt(rank.context.all_reduce("the gradient norm", square, operator.add))


def _overflows(rank: RankState, norm: float) -> bool:
    return rank.training.scaler is not None and not math.isfinite(norm)


def _has_room_for_backup(rank: RankState) -> bool:
    """Return whether all workers have the host memory for a backup. All workers must call this."""
    context, plan = rank.context, rank.partition.chosen

    def need() -> tuple[str, int, int]:
        """Return a name for the memory that this worker's backup would take, its size, and the room there."""
        if context.device.type != "cpu":  # the script, and the model that it has built, need the host's memory too
            return socket.gethostname(), rank.held_bytes(with_offloaded=True), calibration.host_memory() // 4
        if plan.machine is None:
            return "", 0, 0
        lasting = plan.forecast.lasting[context.pp_rank]
        return (
            f"rank {context.global_rank}",
            2 * lasting.gradients,
            plan.machine.limits[context.pp_rank] - lasting.total,
        )

    needs = context.all_gather("the optimizer's step", need)
    taken: Counter[str] = Counter()
    for memory, size, _ in needs:
        taken[memory] += size
    return all(taken[memory] <= room for memory, _, room in needs)
