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

Run = Callable[[Mapping[Site, Any]], Forward]
"""Runs the traced rows again, with these answers in place of the usual ones."""


def check_losses(usual: Tracer, losses: Mapping[Site, float], run: Run) -> None:
    """Raise `MixesRows` if a value such as `loss.item()` affects the loss. A step gives only the microbatch's."""
    if not losses:
        return
    small = {site: value / 1000 for site, value in losses.items()}
    large = {site: 10 * abs(value) + 10 for site, value in losses.items()}
    for tried in map(run, (small, large)):
        if not tried.error and (_sources(tried.trace), _numbers(tried.trace)) != (_sources(usual), _numbers(usual)):
            raise MixesRows(f"it depends on the number that {next(iter(losses)).line} reads")


def check_counts(usual: Tracer, counts: Mapping[Site, Any], run: Run) -> None:
    """Raise `MixesRows` if a count of zero changes which tensors make the loss, in a way that a step cannot notice.

    A step notices other lines, but `a if count else b` runs the same ones either way.
    """
    opposite = {site: type(count)(not count) for site, count in counts.items() if type(count) in (int, float)}
    if not opposite:
        return
    tried = run(opposite)
    if not tried.error and tried.trace.calls == usual.calls and _sources(tried.trace) != _sources(usual):
        raise MixesRows(f"it chooses its terms by the count that {next(iter(opposite)).line} reads")


def _sources(trace: Tracer) -> list[Hashable]:
    """Return the keys of the tensors that the loss is computed from."""
    return [node.key for node in ancestors((loss for _, loss in trace.losses), lambda node: False)]


def _numbers(trace: Tracer) -> list[str]:
    """Return the Python numbers that the loss is computed with. They are text, so that NaN equals NaN."""
    operations = filter(None, (trace.nodes[key].origin for key in _sources(trace)))
    return [repr(value) for op in operations for value in plain_values(op) if isinstance(value, int | float)]
