"""Draw a sheet as one SVG picture."""

from stagewise.plan.pictures import holdings, svg, timelines
from stagewise.plan.pictures.sheet import Sheet


def drawing(sheet: Sheet) -> str:
    """Return an SVG document with the sheet's facts, timelines, memory and modules."""
    panels = [svg.heading(sheet.title, 15), svg.paragraphs(sheet.facts), *timelines.panels(sheet)]
    if sheet.timed:
        panels += [svg.heading(holdings.memory_caption(sheet)), *holdings.memory(sheet)]
    if sheet.modules:
        panels += [svg.heading("Modules"), holdings.modules(sheet)]
    return svg.document(sheet.title, panels, alone=True)
