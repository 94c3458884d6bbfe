"""Draw a sheet in plain ASCII, without colour, so that it reads the same in a log.

The timeline shows as much as there is room for:

    F0-F1-...BW0---F2-    each action and its microbatch
    FFFF..BBFBBFBB..BB    each action's kind
    ..:+##########+:..    how busy the rank is
"""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence

from stagewise.plan.pictures.sheet import MEANINGS, Sheet, idle_shares, kind_of, printable, shares, with_paleness
from stagewise.plan.step import Span

_SHADES = ((0.9, "#"), (0.5, "+"), (0.1, ":"), (-math.inf, "."))
_MIN_NAME_COLUMNS = 24  # With fewer columns left for the modules' names, they get a line of their own.
_MAX_ACTION_COLUMNS = 4  # An action of unit time takes at most this many columns.


def text(sheet: Sheet, width: int) -> str:
    """Return the sheet as lines of at most `width` columns."""
    key = [f"Pairs of figures are {' / '.join(sheet.steps).lower()}."] if len(sheet.steps) > 1 else []
    blocks = [
        _wrapped([sheet.title, *sheet.facts], width),
        [*_table(sheet.table, width), *key] if sheet.table else [],
        list(_timeline(sheet, width)),
        _wrapped(sheet.notes, width),
    ]
    return "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks if block)


def _wrapped(paragraphs: Sequence[str], width: int) -> list[str]:
    return [line for words in paragraphs for line in textwrap.wrap(printable(words), width, break_on_hyphens=False)]


def _table(rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    indent = sum(widths[:-1]) + 2 * len(widths[:-1])
    for *figures, words in rows:
        line = "  ".join(map(str.rjust, figures, widths))
        if width - indent >= min(_MIN_NAME_COLUMNS, widths[-1]):
            first, *rest = _wrapped([words], width - indent) or [""]
            yield from (f"{line}  {first}", *(" " * indent + more for more in rest))
        else:
            yield from (line, *(" " * 6 + more for more in _wrapped([words], width - 6)))


def _timeline(sheet: Sheet, width: int) -> Iterator[str]:
    margin = len(f"rank {sheet.ranks - 1}  ")
    scale = (width - margin - len("  idle")) / sheet.end  # columns for one unit of time
    shortest = min(span.end - span.start for span in sheet.spans)
    if not sheet.timed and scale * shortest >= 1:  # Unit times get whole columns, so that equal actions look equal.
        scale = min(_MAX_ACTION_COLUMNS, int(scale * shortest)) / shortest
    columns = round(scale * sheet.end)
    row, legend = (
        _action_rows(sheet, scale, columns) if scale * sheet.median_action >= 1 else _load_rows(sheet, columns)
    )
    for caption, step in sheet.steps.items():
        yield caption.ljust(margin + columns) + "  idle"
        for rank, (spans, idle) in enumerate(zip(step.spans, idle_shares(step), strict=True)):
            yield f"rank {rank}".ljust(margin) + row(spans) + idle.rjust(6)
    axis = ""
    for time, label in sheet.ticks(max(1, columns // 10)):
        if len(longer := axis.ljust(margin + round(time * scale)) + f"|{label}") <= width:
            axis = longer
    yield axis
    # A tilde stands in for each space within an entry, so that lines break only between entries.
    unbroken = ", ".join(entry.replace(" ", "~") for entry in legend)
    yield from (line.replace("~", " ") for line in _wrapped([unbroken], width))


def _action_rows(sheet: Sheet, scale: float, columns: int) -> tuple[Callable[[Sequence[Span]], str], list[str]]:
    """Return a function that draws a rank's spans action by action, and the legend for it."""
    fitting = sum(scale * (span.end - span.start) + 1e-9 >= len(_label(span)) for span in sheet.spans)
    numbered = fitting >= 0.6 * len(sheet.spans)
    signs = {kind: kind for kind in MEANINGS}
    if not numbered:  # Each column then shows one letter.
        signs["BW"] = "X" if "B" in sheet.kinds else "B"

    def row(spans: Sequence[Span]) -> str:
        line = ""
        for span, pale in with_paleness(spans):
            line = line.ljust(round(span.start * scale), ".")
            room = max(0, round(span.end * scale) - len(line))
            fallback = signs[kind_of(span)] * (1 if numbered else room)
            label = _label(span) if numbered and len(_label(span)) <= room else fallback
            line += (label.lower() if pale else label)[:room].ljust(room, "-")
        return line.ljust(columns, ".")

    legend = [*(f"{signs[kind]} {MEANINGS[kind]}" for kind in sheet.kinds), ". idle"]
    notes = {"numbers: microbatches": numbered, f"lower case: {sheet.paler_meaning}": sheet.paler_meaning}
    return row, legend + [entry for entry, applies in notes.items() if applies]


def _label(span: Span) -> str:
    return f"{kind_of(span)}{span.action.microbatch if span.action else ''}"


def _load_rows(sheet: Sheet, columns: int) -> tuple[Callable[[Sequence[Span]], str], list[str]]:
    """Return a function that draws how busy a rank is in each column, and the legend for it."""

    def row(spans: Sequence[Span]) -> str:
        loads = map(sum, zip(*shares(spans, sheet.end, columns).values(), strict=True))
        return "".join(next(sign for least, sign in _SHADES if load >= least) for load in loads)

    return row, [*(f"{sign} at least {least:.0%} busy" for least, sign in _SHADES[:-1]), ". idle"]
