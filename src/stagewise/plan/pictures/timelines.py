"""Draw timelines as SVG: a box for each action or, where boxes would be too thin to see, each kind's share of time."""

import itertools
import math
from collections.abc import Iterator, Sequence

from stagewise.plan.pictures import svg
from stagewise.plan.pictures.sheet import (
    MEANINGS,
    UPDATE,
    Sheet,
    idle_shares,
    kind_of,
    shares,
    show_seconds,
    with_paleness,
)
from stagewise.plan.pictures.svg import LEFT, LINE, WIDTH, Panel
from stagewise.plan.step import Span, Step

_COLOURS = {  # Each kind has one colour for a rank's first stage, and a paler one for its second.
    "F": ("#5b9bf0", "#b3d1fa"),
    "B": ("#35b88a", "#a9e3cd"),
    "W": ("#eeb422", "#f8e0a0"),
    "BW": ("#ee8360", "#f8c7b5"),
    UPDATE: ("#ad8ae0", "#ad8ae0"),
}
_ROW_SIZES = {8: (20, 23, 12), 32: (14, 16, 12), math.inf: (10, 12, 10)}
"""A row's height, pitch and font size in pixels, for up to so many ranks."""
_LENGTH = WIDTH - LEFT - 40
_MIN_BOX_PIXELS, _MAX_BOXES = 2.0, 4000
_BINS = 134  # Each is 6 pixels wide.


def panels(sheet: Sheet) -> Iterator[Panel]:
    """Yield a panel for each of the sheet's steps, and then the time axis and the legend."""
    boxed = sheet.median_action / sheet.end * _LENGTH >= _MIN_BOX_PIXELS and len(sheet.spans) <= _MAX_BOXES
    for caption, step in sheet.steps.items():
        yield _step(sheet, caption, step, boxed)
    ticks = [svg.text(_x(sheet, time), 13, label) for time, label in sheet.ticks(10)]
    marks = [svg.box(_x(sheet, time) - 0.5, -3, 1, 4) for time, _ in sheet.ticks(10)]
    yield Panel(LINE + 2, [svg.group([*marks, *ticks], 'text-anchor="middle" font-size="11"')])
    entries = [(_COLOURS[k][0], MEANINGS[k] if k == UPDATE else f"{k} {MEANINGS[k]}") for k in sheet.kinds]
    notes = {"height: share of the time": not boxed, f"paler: {sheet.paler_meaning}": boxed and sheet.paler_meaning}
    yield svg.legend(entries + [("", entry) for entry, applies in notes.items() if applies])


def _x(sheet: Sheet, time: float) -> float:
    return LEFT + time / sheet.end * _LENGTH


def _step(sheet: Sheet, caption: str, step: Step, boxed: bool) -> Panel:
    height, pitch, size = next(sizes for max_ranks, sizes in _ROW_SIZES.items() if sheet.ranks <= max_ranks)
    parts = [svg.text(0, 11, caption, 'font-weight="600"'), svg.text(WIDTH, 11, "idle", 'text-anchor="end"')]
    for rank, (spans, idle) in enumerate(zip(step.spans, idle_shares(step), strict=True)):
        baseline = round(height / 2 + 0.35 * size)
        row = [
            svg.text(0, baseline, f"rank {rank}"),
            svg.text(WIDTH, baseline, idle, 'text-anchor="end"'),
            svg.lane(LEFT, 0, _x(sheet, step.seconds) - LEFT, height),
            *(_boxes(sheet, spans, height) if boxed else _bands(sheet, spans, height)),
        ]
        parts.append("\n" + svg.group(row, f'transform="translate(0 {LINE + rank * pitch})" font-size="{size}"'))
    return Panel(LINE + len(step.spans) * pitch + 4, parts)


def _boxes(sheet: Sheet, spans: Sequence[Span], height: int) -> Iterator[str]:
    """Draw one rank's actions as boxes, with the microbatch's number where it fits."""
    boxes: dict[str, list[str]] = {}
    numbers = []
    for span, pale in with_paleness(spans):
        x, width = _x(sheet, span.start), _x(sheet, span.end) - _x(sheet, span.start)
        name = "{} of stage {}, microbatch {}".format(*span.action) if span.action else MEANINGS[UPDATE]
        tip = f"{name}: {show_seconds(span.end - span.start)}" if sheet.timed else ""
        box = svg.box(x, 0, width - min(1, width / 5), height, tip=tip)
        boxes.setdefault(_COLOURS[kind_of(span)][pale], []).append(box)
        if span.action and width >= 6 * sheet.digits + 2:
            numbers.append(svg.text(x + width / 2 - 0.5, height / 2 + 3.5, str(span.action.microbatch)))
    yield from (svg.group(rects, f'fill="{colour}"') for colour, rects in boxes.items())
    yield svg.group(numbers, 'fill="#14181d" font-size="10" text-anchor="middle" pointer-events="none"')


def _bands(sheet: Sheet, spans: Sequence[Span], height: int) -> Iterator[str]:
    """Draw the kinds' shares of time as stacked bands. Each outline includes those below it, and lies behind them."""
    by_kind = shares(spans, sheet.end, _BINS)
    tops = itertools.accumulate(
        (by_kind[kind] for kind in sheet.kinds), lambda a, b: [x + y for x, y in zip(a, b, strict=True)]
    )
    for kind, top in reversed(list(zip(sheet.kinds, tops, strict=True))):
        # A bin has so few actions that chance decides which fall into it, so it is averaged with its neighbours.
        smoothed = [(a + 2 * b + c) / 4 for a, b, c in zip([top[0], *top], top, [*top[1:], top[-1]], strict=False)]
        path = f"M{LEFT} {height}"
        done = 0
        for level, run in itertools.groupby(round(height * (1 - share)) for share in smoothed):
            done += len(list(run))
            path += f"V{level}H{LEFT + done * _LENGTH / _BINS:g}"
        yield f'<path fill="{_COLOURS[kind][0]}" d="{path}V{height}z"/>'
