"""`stagewise schedule`, which draws a schedule in the terminal."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stagewise as sw
from stagewise.cli.terminal import say

_MAX_SIZE = 2**16
"""The largest product of ranks and microbatches that is drawn."""


def command(
    name: Annotated[str, Argument(help="Such as 1f1b, zb_v, or auto for the fastest that a search finds.")],
    ranks: Annotated[int, Option(min=1, help="Depth of the pipeline.")] = 4,
    microbatches: Annotated[int | None, Option(min=1, show_default="twice the ranks")] = None,
    output: Annotated[Path | None, Option(help="Also save it, as .svg, .html or .json.")] = None,
) -> None:
    """Draw a schedule, with its idle share and peak memory."""
    name = name.lower()
    microbatches = microbatches or 2 * ranks
    if ranks * microbatches > _MAX_SIZE:
        raise sw.ConfigError(f"That is too much to draw. Keep --ranks times --microbatches within {_MAX_SIZE:,}.")
    schedule = sw.make_schedule(name, ranks, microbatches)
    if output:
        schedule.save(output)
    say(str(schedule).replace("A schedule", name, 1))
