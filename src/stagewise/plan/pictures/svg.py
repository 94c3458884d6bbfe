"""Build an SVG document from panels, one below the other.

The documents have no style sheet, which a notebook would drop or apply to everything, and no background. Text takes the
colour of the page around it, or else a grey that shows on both white and black.
"""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagewise.plan.pictures.sheet import printable

WIDTH, LEFT, LINE = 900, 56, 18
LETTER = 7.0
"""A generous estimate of a character's width in pixels."""


class Panel(NamedTuple):
    """A strip of a picture: its height in pixels, and its SVG elements."""

    height: float
    parts: Sequence[str]


def document(title: str, panels: Iterable[Panel], alone: bool = False) -> str:
    """Stack the panels into one document. With `alone`, no page supplies a text colour, so the text is grey."""
    body = []
    height = 4.0
    for panel in panels:
        body.append(group(panel.parts, f'transform="translate(0 {height:g})"'))
        height += panel.height
    colour = ' color="#737d88"' if alone else ""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:g}" width="{WIDTH}" height="{height:g}" '
        f'role="img" aria-label="{escaped(title)}" font-family="system-ui, sans-serif" font-size="12" '
        f'fill="currentColor"{colour} style="max-width:100%;height:auto">\n' + "\n".join(body) + "\n</svg>\n"
    )


def escaped(words: str) -> str:
    """Make any text safe to put into SVG or HTML."""
    return html.escape(printable(words))


def group(parts: Iterable[str], attributes: str) -> str:
    return f"<g {attributes}>{''.join(parts)}</g>"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.4g}" y="{y:g}" {attributes}'.rstrip() + f">{escaped(words)}</text>"


def box(x: float, y: float, width: float, height: float, attributes: str = "", tip: str = "") -> str:
    """Draw a rectangle, with `tip` as its tooltip."""
    start = f'<rect x="{x:.4g}" y="{y:g}" width="{width:.4g}" height="{height:g}" {attributes}'.rstrip()
    return f"{start}><title>{escaped(tip)}</title></rect>" if tip else f"{start}/>"


def lane(x: float, y: float, width: float, height: float) -> str:
    """Draw the faint background that shows where a rank is idle or memory is free."""
    return box(x, y, width, height, 'opacity=".13"')


def heading(words: str, size: int = 12) -> Panel:
    return Panel(size + 8, [text(0, size + 1, words, f'font-weight="600" font-size="{size}"')])


def paragraphs(texts: Iterable[str]) -> Panel:
    lines = [line for words in texts for line in textwrap.wrap(printable(words), int(WIDTH / LETTER))]
    return Panel(LINE * len(lines) + 6, [text(0, LINE * index + 13, line) for index, line in enumerate(lines)])


def legend(entries: Iterable[tuple[str, str]]) -> Panel:
    """Draw a legend. Each entry is a colour, which may be empty, and its meaning."""
    parts = []
    x, y = float(LEFT), 0
    for colour, words in entries:
        swatch = 16 if colour else 0
        if x + swatch + LETTER * len(words) > WIDTH:
            x, y = LEFT, y + LINE
        parts += [box(x, y + 3, 11, 11, f'fill="{colour}"') if colour else "", text(x + swatch, y + 13, words)]
        x += swatch + LETTER * len(words) + 16
    return Panel(y + LINE + 10, parts)
