"""`stagewise schedule`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stagewise as sw
from stagewise.cli.terminal import say

_MOST = 2**16  # ranks times microbatches


def command(
    name: Annotated[str, Argument(help="Such as 1f1b, zb_v, or auto for the fastest that a search finds.")],
    ranks: Annotated[int, Option(min=1, help="Depth of the pipeline.")] = 4,
    microbatches: Annotated[int | None, Option(min=1, show_default="twice the ranks")] = None,
    output: Annotated[Path | None, Option(help="Also save it, as .svg, .html or .json.")] = None,
) -> None:
    """Draw a schedule, with its idle share and peak memory."""
    name, microbatches = name.lower(), microbatches or 2 * ranks
    if ranks * microbatches > _MOST:
        raise sw.ConfigError(f"That is too much to draw. Keep --ranks times --microbatches within {_MOST:,}.")
    schedule = sw.make_schedule(name, ranks, microbatches)
    if output:
        schedule.save(output)
    say(str(schedule).replace("A schedule", name, 1))
