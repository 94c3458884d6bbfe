"""Adapters that run programs written for other pipeline libraries. Importing this changes nothing."""

import os
import sys
import warnings
from pathlib import Path

from stagewise.compat.paths import ORIGINALS, Aliases

__all__ = ["install"]


def install() -> None:
    """Make `deepspeed`, `fairscale`, `pippy` and `colossalai` name the adapters, here and in child processes."""
    if not any(isinstance(finder, Aliases) for finder in sys.meta_path):
        _forget_originals()
        sys.meta_path.insert(0, Aliases())
    startup = str(Path(__file__).with_name("startup"))
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != startup] if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])


def _forget_originals() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in ORIGINALS]:
        if sys.modules.pop(name) is not None and name in ORIGINALS:
            message = f"{name} was imported before install(), so names taken from it are still the original's."
            warnings.warn(f"{message} Call install() first.", stacklevel=3)
