"""The schedules that have names, grouped into modules by placement. To add one, enter its `Recipe` in `RECIPES`.

In the timetables, `2F1` is stage 2's forward of microbatch 1, a dot is a wait, and every action takes one column.
"""

from collections.abc import Callable
from typing import NamedTuple

from stagewise.plan.actions import Action
from stagewise.plan.named.blocks import v_half, v_min
from stagewise.plan.named.lines import gpipe, line, one_f_one_b, zb_h1, zb_h2
from stagewise.plan.named.loops import breadth_first, interleaved, interleaved_zb, loop
from stagewise.plan.named.steps import Placement
from stagewise.plan.named.vees import dualpipe_v, v, zb_v
from stagewise.plan.programs.streams import ASYNCHRONOUS

__all__ = ["NAMED", "RECIPES", "Placement", "Recipe", "line", "loop", "v"]


class Recipe(NamedTuple):
    """How to build a named schedule."""

    place: Callable[[int], Placement]
    """Returns the rank of each stage, given the number of ranks."""
    order: Callable[[Placement, int], list[list[Action]]]
    """Returns each rank's actions, given the placement and the number of microbatches."""
    anywhere: bool = False
    """Whether `order` suits any placement, and not only the one that `place` returns."""

    def suits(self, placement: Placement) -> bool:
        """Return whether `order` can take this placement. A loop may have any number of laps from two up."""
        ranks = max(placement) + 1
        expected = loop(ranks, max(2, len(placement) // ranks)) if self.place is loop else self.place(ranks)
        return self.anywhere or tuple(placement) == tuple(expected)


RECIPES = {
    "gpipe": Recipe(line, gpipe, anywhere=True),
    "1f1b": Recipe(line, one_f_one_b, anywhere=True),
    "interleaved": Recipe(loop, interleaved),
    "breadth_first": Recipe(loop, breadth_first),
    "zb_h1": Recipe(line, zb_h1),
    "zb_h2": Recipe(line, zb_h2),
    "interleaved_zb": Recipe(loop, interleaved_zb),
    "zb_v": Recipe(v, zb_v),
    "v_half": Recipe(v, v_half),
    "v_min": Recipe(v, v_min),
    "dualpipe_v": Recipe(v, dualpipe_v),
}
"""The synchronous schedules."""

NAMED = RECIPES | dict.fromkeys(ASYNCHRONOUS, Recipe(line, one_f_one_b))
"""All named schedules. An asynchronous one has the orders with which it takes one batch through an empty pipeline."""
