"""The content of a picture, whatever format it is drawn in, and the formatting that all formats share."""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stagewise.plan.step import Span, Step

UPDATE = "U"
MEANINGS = {"F": "forward", "B": "input gradient", "W": "weight gradient", "BW": "backward", UPDATE: "update"}


@dataclass(frozen=True)
class Sheet:
    """Everything that a picture of a schedule, a plan or a profile shows."""

    title: str
    facts: Sequence[str]
    """The sentences below the title."""
    steps: dict[str, Step]
    """The steps to draw, by caption. They share one time scale."""
    timed: bool = False
    """Whether the times are seconds. If not, they are just proportions, and memory is unknown."""
    table: Sequence[Sequence[str]] = ()
    """The heading and then the rows. The last column holds words, and the other columns hold figures."""
    notes: Sequence[str] = ()
    """The paragraphs at the end, which give the reasons for a plan."""
    modules: Sequence[Sequence[str]] = ()
    """For each rank, a line about each of its stages."""
    limits: Sequence[int] = ()
    """Each rank's memory limit, if known."""
    horizon: float = 0.0
    """The time axis goes at least this far, so that several sheets can be compared."""

    @functools.cached_property
    def ranks(self) -> int:
        return max(len(step.spans) for step in self.steps.values())

    @functools.cached_property
    def end(self) -> float:
        """The time at which the axis ends."""
        return max(self.horizon, *(step.seconds for step in self.steps.values())) or 1.0

    @functools.cached_property
    def spans(self) -> list[Span]:
        return [span for step in self.steps.values() for spans in step.spans for span in spans]

    @functools.cached_property
    def kinds(self) -> list[str]:
        """The kinds of work that occur in the steps."""
        present = {kind_of(span) for span in self.spans if span.end > span.start}
        return [kind for kind in MEANINGS if kind in present]

    @functools.cached_property
    def median_action(self) -> float:
        """The median duration of an action."""
        return statistics.median(span.end - span.start for span in self.spans if span.action)

    @functools.cached_property
    def digits(self) -> int:
        """The number of digits in the highest microbatch number."""
        return len(str(max(span.action.microbatch for span in self.spans if span.action)))

    @functools.cached_property
    def paler_meaning(self) -> str:
        """The legend's words for the stages that are drawn paler. It is empty if no rank has several stages."""
        paler_stages = max(len(stages_of(spans)) // 2 for step in self.steps.values() for spans in step.spans)
        return {0: "", 1: "a rank's second stage"}.get(paler_stages, "every second stage of a rank")

    def ticks(self, max_ticks: int) -> Iterator[tuple[float, str]]:
        """Yield round times along the axis, with their labels."""
        power = 10 ** math.floor(math.log10(max(self.end, 1e-9) / max_ticks))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * max_ticks >= self.end)
        size, unit = _unit(self.end) if self.timed else (1.0, "")
        for index in range(int(self.end / gap + 1e-9) + 1):
            yield index * gap, f"{index * gap / size:g} {unit}".strip() if index else "0"


def kind_of(span: Span) -> str:
    return span.action.kind if span.action else UPDATE


def stages_of(spans: Sequence[Span]) -> list[int]:
    return sorted({span.action.stage for span in spans if span.action})


def with_paleness(spans: Sequence[Span]) -> Iterator[tuple[Span, bool]]:
    """Pair each of a rank's spans with whether it is drawn paler, as every second stage of the rank is."""
    stages = set(stages_of(spans)[1::2])
    return ((span, span.action is not None and span.action.stage in stages) for span in spans)


def shares(spans: Sequence[Span], end: float, bins: int) -> dict[str, list[float]]:
    """Divide the time up to `end` into equal bins, and return the fraction of each that each kind of work takes."""
    by_kind = {kind: [0.0] * bins for kind in MEANINGS}
    for span in spans:
        start, stop = span.start / end * bins, span.end / end * bins
        for index in range(max(0, int(start)), min(bins, math.ceil(stop))):
            by_kind[kind_of(span)][index] += min(stop, index + 1) - max(start, index)
    return by_kind


def idle_shares(step: Step) -> list[str]:
    """Return each rank's idle time as a percentage."""
    return [f"{max(0.0, 1 - busy / step.seconds) if step.seconds else 0:.0%}" for busy in step.busy]


def show_seconds(seconds: float) -> str:
    """Format a duration in seconds or milliseconds."""
    size, unit = _unit(seconds)
    return f"{show_number(seconds / size)} {unit}"


def show_number(number: float) -> str:
    """Format a number with two decimals below 10, one below 100, and none above."""
    decimals = sum(number < bound for bound in (10, 100))
    return f"{number:,.{decimals}f}"


def printable(words: str) -> str:
    """Escape control characters, so that a name can neither steer a terminal nor break a document."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in words)


def _unit(seconds: float) -> tuple[float, str]:
    return (1.0, "s") if seconds >= 1 else (1e-3, "ms")
