"""Find out whether the loss depends on a value that it has read into Python, as with `item`.

A trace cannot follow a Python number, and the real values may hide its effect, as in `max(1, loss.item())`. So the
forward runs again with other answers to those reads.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from stagewise.runtime.probing.analysis import MixesRows
from stagewise.runtime.probing.forwards import Forward
from stagewise.runtime.tracing.trace import Tracer, ancestors, plain_values
from stagewise.runtime.tracing.watching import Site

_HUGE = 1e30

Run = Callable[[Mapping[Site, Any]], Forward]
"""Runs the traced rows again, with these answers in place of the usual ones."""


def check_losses(usual: Tracer, losses: Mapping[Site, float], run: Run) -> None:
    """Raise `MixesRows` if a value such as `loss.item()` affects the loss. A step gives only the microbatch's."""
    if not losses:
        return
    # Any threshold lies between the extremes. The moderate answers are for code that fails on those.
    moderate = 10 * max(map(abs, losses.values())) + 10
    for answer in (-_HUGE, 0.0, moderate, _HUGE):
        tried = run(dict.fromkeys(losses, answer))
        if not tried.error and (_sources(tried.trace), _numbers(tried.trace)) != (_sources(usual), _numbers(usual)):
            raise MixesRows(f"it depends on the number that {next(iter(losses)).line} reads")


def _sources(trace: Tracer) -> list[Hashable]:
    """Return the keys of the tensors that the loss is computed from."""
    return [node.key for node in ancestors((loss for _, loss in trace.losses), lambda node: False)]


def _numbers(trace: Tracer) -> list[str]:
    """Return the Python numbers that the loss is computed with. They are text, so that NaN equals NaN."""
    operations = filter(None, (trace.nodes[key].origin for key in _sources(trace)))
    return [repr(value) for op in operations for value in plain_values(op) if isinstance(value, int | float)]
