"""Adapters that run programs written for other pipeline libraries.

Importing this package changes nothing; `install()` makes the original libraries' names refer to the adapters.
"""

import os
import sys
import warnings
from pathlib import Path

from stagewise.compat.paths import ORIGINALS, AliasFinder

__all__ = ["install"]


def install() -> None:
    """Make `deepspeed`, `fairscale`, `pippy` and `colossalai` name the adapters, here and in child processes.

    Call it before the program imports any of them, or it warns. A second call changes nothing. Child processes are
    reached through `PYTHONPATH`, to which a folder with a `sitecustomize` module is added.
    """
    if not any(isinstance(finder, AliasFinder) for finder in sys.meta_path):
        _forget_originals()
        sys.meta_path.insert(0, AliasFinder())
    startup = str(Path(__file__).with_name("startup"))
    entries = [startup]
    if inherited := os.environ.get("PYTHONPATH"):
        entries += [entry for entry in inherited.split(os.pathsep) if entry != startup]
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)


def _forget_originals() -> None:
    """Remove the original libraries from `sys.modules`, so that the next import finds the adapters."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ORIGINALS]:
        module = sys.modules.pop(name)
        if module is not None and name in ORIGINALS:
            message = f"{name} was imported before install(), so names taken from it are still the original's."
            warnings.warn(f"{message} Call install() first.", stacklevel=3)
