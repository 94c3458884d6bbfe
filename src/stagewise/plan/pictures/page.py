"""Draw a sheet as HTML: a fragment for a notebook, or a whole page around that fragment."""

from collections.abc import Iterator, Sequence

from stagewise.plan.pictures import holdings, svg, timelines
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.pictures.svg import WIDTH, escaped

_STYLE = f"""
.stagewise {{ max-width: {WIDTH}px; font: 14px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }}
.stagewise h1 {{ font-size: 20px; margin: 0 0 8px }}
.stagewise h2 {{ font-size: 15px; margin: 22px 0 6px }}
.stagewise p {{ margin: 4px 0 }}
.stagewise div {{ overflow-x: auto }}
.stagewise svg {{ display: block; min-width: 640px }}
.stagewise table {{ border-collapse: collapse; table-layout: auto; width: 100%; font-variant-numeric: tabular-nums }}
.stagewise th, .stagewise td {{ padding: 3px 9px; text-align: right; vertical-align: top; white-space: nowrap }}
.stagewise tr > :last-child {{ text-align: left; white-space: normal; width: 100%; min-width: 16em }}
.stagewise tr.rank {{ border-top: 1px solid #8884 }}
"""
_PAGE_STYLE = f"""
:root {{ color-scheme: light dark }}
body {{ max-width: {WIDTH}px; margin: 28px auto; padding: 0 16px; color: #1f2328; background: #fff }}
@media (prefers-color-scheme: dark) {{ body {{ color: #dde3ea; background: #0f1318 }} }}
"""


def page(sheet: Sheet) -> str:
    """Return a self-contained HTML document."""
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'  # Without an icon, a browser would ask the server for one.
        f"<title>{escaped(sheet.title)}</title>\n<style>{_PAGE_STYLE}</style>\n</head>\n"
        f"<body>\n{fragment(sheet)}</body>\n</html>\n"
    )


def fragment(sheet: Sheet) -> str:
    """Return the sheet as an HTML section. Its `_ignore` classes keep MathJax from typesetting names with a `$`."""
    body = "\n".join(_sections(sheet))
    return f'<style>{_STYLE}</style>\n<section class="stagewise tex2jax_ignore mathjax_ignore">\n{body}\n</section>\n'


def _sections(sheet: Sheet) -> Iterator[str]:
    yield f"<h1>{escaped(sheet.title)}</h1>"
    yield from (f"<p>{escaped(fact)}</p>" for fact in sheet.facts)
    yield f"<h2>Timeline</h2>\n<div>{svg.document('Timeline', timelines.panels(sheet))}</div>"
    if sheet.timed:
        caption = holdings.memory_caption(sheet)
        yield f"<h2>{caption}</h2>\n<div>{svg.document(caption, holdings.memory(sheet))}</div>"
    if sheet.table:
        captions = f" ({' / '.join(sheet.steps).lower()})" if sheet.timed else ""
        yield f"<h2>Ranks and stages{captions}</h2>\n<div>{_table(sheet.table)}</div>"
    if sheet.notes:
        yield "<h2>Reasons</h2>"
        yield from (f"<p>{escaped(note)}</p>" for note in sheet.notes)


def _table(rows: Sequence[Sequence[str]]) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        return "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in row)

    body = "\n".join(('<tr class="rank">' if row[0] else "<tr>") + cells("td", row) + "</tr>" for row in rows[1:])
    return f"<table>\n<thead><tr>{cells('th', rows[0])}</tr></thead>\n<tbody>\n{body}\n</tbody>\n</table>"
