"""What the workers tell each other at the end of a pass: the loss, the metrics, and which gradients exist.

The tallies are merged on the way, so a message does not grow with the grid.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from stagewise.errors import ConfigError
from stagewise.parallel.gradients import Presence
from stagewise.runtime.engine.step import Report
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state import tensor_parallel_checks


class Tally(NamedTuple):
    """The outcome of a pass on one worker, or on several."""

    report: Report
    presence: Presence
    needs_audit: bool
    pp_rank: int | None = None
    """None once the workers of several pipeline ranks have been merged."""
    dp_rank: int | None = None
    path: int = 0
    """A digest of the sliced layers that the worker has called, and of the gradients that it has."""
    fault: str = ""
    """How the tensor-parallel ranks differ, if they do."""


def total(model: LocalModel, local: Callable[[], Tally]) -> Tally:
    """Return the tally of all workers, or raise any worker's failure. All workers must call this."""
    context = model.context

    def placed() -> Tally:
        path = tensor_parallel_checks.path_of(model) if context.tp_size > 1 else 0
        return local()._replace(pp_rank=context.pp_rank, dp_rank=context.dp_rank, path=path)

    tally = context.all_reduce("the step", placed, functools.partial(_merged, context.device.type))
    if tally.fault:
        raise ConfigError(tally.fault)
    return tally


def _merged(device_type: str, first: Tally, second: Tally) -> Tally:
    pp_rank = first.pp_rank if first.pp_rank == second.pp_rank else None
    both = first._replace(
        presence=first.presence.merged(second.presence, of_one_rank=pp_rank is not None),
        needs_audit=first.needs_audit or second.needs_audit,
        fault=first.fault or second.fault,
    )
    if pp_rank is None or first.dp_rank is None or first.dp_rank != second.dp_rank:
        return both._replace(report=first.report.plus(second.report), pp_rank=pp_rank, dp_rank=None)
    # These are tensor-parallel ranks of one stage, which must all report the same.
    fault = tensor_parallel_checks.difference(first.report, second.report, pp_rank, device_type)
    if first.path != second.path:
        fault = "The tensor-parallel ranks did not all call the same sliced layers. Let them take the same branches."
    return both._replace(fault=both.fault or fault)
