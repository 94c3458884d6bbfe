"""Draw docs/pictures/, which docs/schedules.md shows. Run it after changing a named schedule or the pictures."""

import dataclasses
from pathlib import Path

import stagewise as sw
from stagewise.plan.named import RECIPES
from stagewise.plan.pictures.drawing import drawing
from stagewise.plan.schedule import schedule_sheet

FOLDER = Path(__file__).with_name("pictures")


def pictures():
    """By file name, all on one time scale."""
    sheets = {name: schedule_sheet(sw.make_schedule(name, ranks=4, microbatches=8), name) for name in RECIPES}
    horizon = max(sheet.end for sheet in sheets.values())
    return {f"{name}.svg": drawing(dataclasses.replace(sheet, horizon=horizon)) for name, sheet in sheets.items()}


if __name__ == "__main__":
    for name, picture in pictures().items():
        (FOLDER / name).write_text(picture, encoding="utf-8")
