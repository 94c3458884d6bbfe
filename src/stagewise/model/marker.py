"""`sw.cut()`: a place in `forward` where a stage is to begin."""

import torch

from stagewise.model import scope


def cut() -> None:
    """Begin a new stage here, under `split="auto"`. It survives `torch.export`, and otherwise does nothing."""
    if torch.compiler.is_exporting():
        torch.ops.stagewise.cut()
    elif running := scope.current():
        running.mark()


_library = torch.library.Library("stagewise", "DEF")
_library.define("cut() -> ()")
_library.impl("cut", lambda: None, "CompositeExplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.stagewise.cut.default)  # or it would be removed as dead code
