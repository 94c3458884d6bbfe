"""Draw what each rank holds as SVG: its memory by kind against its limit, and its modules."""

import itertools
from collections.abc import Iterator, Sequence

from stagewise.plan.amounts import show_bytes
from stagewise.plan.pictures import svg
from stagewise.plan.pictures.sheet import Sheet, printable
from stagewise.plan.pictures.svg import LEFT, LETTER, WIDTH, Panel
from stagewise.plan.step import Memory

_KINDS = list(zip(itertools.cycle(("#56749e", "#93b4dc", "#ad8ae0", "#e3a455", "#62bfae", "#d9809f")), Memory._fields))
_LIMIT = "#e5484d"
_LENGTH, _PITCH = WIDTH - LEFT - 170, 16  # a bar's length and the distance between bars, in pixels
_FAR = 8  # A limit of more than this many times the highest peak is not drawn, since the bars would vanish beside it.


def memory(sheet: Sheet) -> Iterator[Panel]:
    """Yield a panel with a bar for each rank and step, and then the legend."""
    steps = [step.memory for step in sheet.steps.values()]
    highest = max(peak.total for step in steps for peak in step)
    near = [limit for limit in sheet.limits if limit <= _FAR * highest]
    yield _by_rank(
        [
            ["".join(_bar(peak, limit, max(1, highest, *near))) for peak in memories]
            for limit, *memories in zip(sheet.limits or [0] * sheet.ranks, *steps, strict=True)
        ]
    )
    yield svg.legend([*_KINDS, (_LIMIT, "limit")] if near else _KINDS)


def memory_caption(sheet: Sheet) -> str:
    return f"Peak memory ({' above '.join(sheet.steps).lower()})"


def modules(sheet: Sheet) -> Panel:
    """Return a panel that lists each rank's stages."""
    return _by_rank([[svg.text(LEFT, 11, _clipped(printable(words))) for words in stages] for stages in sheet.modules])


def _clipped(words: str) -> str:
    """Cut out the middle of a text that is too long for a line."""
    half = int((WIDTH - LEFT) / LETTER / 2)
    return words if len(words) <= 2 * half + 1 else f"{words[:half]}\u2026{words[-half:]}"


def _by_rank(lines: Sequence[Sequence[str]]) -> Panel:
    """Stack each rank's lines of SVG beside a label for the rank."""
    parts = []
    y = 0
    for rank, rank_lines in enumerate(lines):
        parts += ["\n", svg.text(0, y + 11, f"rank {rank}")]
        for line in rank_lines:
            parts.append(svg.group([line], f'transform="translate(0 {y})"'))
            y += _PITCH
        y += 4 if len(rank_lines) > 1 else 0
    return Panel(y + 4, parts)


def _bar(memory: Memory, limit: int, full: int) -> Iterator[str]:
    """Draw one rank's memory, on a scale that ends at `full` bytes. A `limit` of 0 means that there is none."""
    scale = _LENGTH / full
    x = float(LEFT)
    yield svg.lane(LEFT, 0, min(limit or full, full) * scale, 13)
    for (colour, kind), size in zip(_KINDS, memory, strict=True):
        if size > 0:
            yield svg.box(x, 0, size * scale, 13, f'fill="{colour}"', f"{kind}: {show_bytes(size)}")
            x += size * scale
    if 0 < limit <= full:
        yield svg.box(LEFT + limit * scale - 1, -1, 2, 15, f'fill="{_LIMIT}"')
    figures = show_bytes(memory.total) + (f" of {show_bytes(limit)}" if limit else "")
    yield svg.text(WIDTH, 11, figures, 'text-anchor="end"' + (f' fill="{_LIMIT}"' if 0 < limit < memory.total else ""))
