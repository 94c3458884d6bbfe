"""Name the files of a DeepSpeed checkpoint, and read them without running code.

latest                                                 the newest tag
TAG/layer_XX[-model_YY]-model_states.pt                a layer's state dict, by position and tensor-parallel rank
TAG/mp_rank_NN_model_states.pt                         a stage's optimizer, scheduler, counters and client state
TAG/[bf16_]zero_pp_rank_R_mp_rank_NN_optim_states.pt   under ZeRO, replica R's shard of that optimizer

The adapter writes the same files. Its stage and shard files have a further entry, "stagewise", and identify the
optimizer's parameters by name.
"""

import argparse
import collections
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

import stagewise as sw
from stagewise.compat.deepspeed.distributed.grid import PipelineParallelGrid

MARK = "stagewise"
"""The key of the entry that marks a file as the adapter's."""
VERSION = 1

Location = str | os.PathLike[str]


class Folder:
    """The paths of one tag's files, for this process's tensor-parallel rank."""

    def __init__(self, root: Location, tag: object, grid: PipelineParallelGrid) -> None:
        self.root = Path(root)
        self.tag = str(tag)
        self.path = self.root / self.tag
        self._grid = grid

    def layer_file(self, position: int) -> Path:
        """Return the path to which the layer at `position` is saved."""
        tp_label = self._grid.topology().get_rank_repr(self._grid.global_rank)
        return self.path / "-".join(filter(None, [f"layer_{position:02}", tp_label, "model_states.pt"]))

    def find_layer_file(self, position: int) -> Path | None:
        """Return the saved file of the layer at `position`, if it has one.

        Its name may differ from `layer_file`'s, since a "model" axis of size 1 may have been added or removed.
        """
        tp = self._grid.tp
        files = sorted(self.path.glob(f"layer_{position:02}-*model_states.pt"))
        if len(files) not in (0, tp.size):
            raise sw.ConfigError(
                f"{self.path} has layer {position} in {len(files)} slices, and the topology has "
                f"{tp.size}. Load it with the model axis that it was saved with."
            )
        return files[tp.rank] if files else None

    def stage_file(self, stage: int) -> Path:
        return self.path / f"{self._mp_label(stage)}_model_states.pt"

    def shard_file(self, stage: int, dp_rank: int, bf16: bool) -> Path:
        prefix = "bf16_" if bf16 else ""
        return self.path / f"{prefix}zero_pp_rank_{dp_rank}_{self._mp_label(stage)}_optim_states.pt"

    def _mp_label(self, stage: int) -> str:
        return f"mp_rank_{stage * self._grid.tp.size + self._grid.tp.rank:02}"


class Inert:
    """Stands in for any of DeepSpeed's classes during unpickling. It takes the attributes, and runs no code."""

    def __init__(self, *_: object) -> None:
        pass


def read(file: Path) -> dict[str, Any]:
    """Return the dict in a checkpoint's file. Tensors are memory-mapped, so that only those in use are read.

    Raises:
        sw.ConfigError: The file is missing, damaged or of another version, or loading it could run code.
    """
    try:
        with torch.serialization.safe_globals(_harmless_globals(file)):
            if names := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                raise sw.ConfigError(
                    f"{file} holds {', '.join(sorted(names))}, which could run code, so nothing was loaded. If you "
                    "trust the file, allow that with torch.serialization.add_safe_globals."
                )
            content = torch.load(file, "cpu", weights_only=True, mmap=True)
    except sw.ConfigError:
        raise
    except (OSError, ValueError, RuntimeError, LookupError, EOFError, pickle.UnpicklingError) as error:
        raise sw.ConfigError(f"{file} is missing or damaged: {error}. Copy it again, or load another tag.") from error
    if not isinstance(content, dict):
        raise sw.ConfigError(f"{file} holds a {type(content).__name__}, not a checkpoint's part. Load another tag.")
    mark = content.get(MARK)
    if isinstance(mark, dict) and mark.get("version") != VERSION:
        raise sw.ConfigError(f"{file} is of version {mark.get('version')}, and this is {VERSION}. Upgrade Stagewise.")
    return content


def unsafe_globals(file: Path) -> list[str]:
    """Return the names of the classes and functions for which `read` would refuse the file."""
    with torch.serialization.safe_globals(_harmless_globals(file)):
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)


def _harmless_globals(file: Path) -> list[Any]:
    """Return the entries for `safe_globals` that configurations and client state commonly need.

    Those that the program has allowed already are left out, since `safe_globals` disallows its entries on exit.
    """
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stand_ins = [(Inert, name) for name in names if name.startswith("deepspeed.")]
    # NumPy rebuilds arrays and scalars with two functions, whose module is `core` before 2.0 and `_core` since.
    builders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    from_numpy = [(f, f"numpy.{core}.multiarray.{f.__name__}") for f in builders for core in ("core", "_core")]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    plain = [argparse.Namespace, collections.defaultdict, dict, list, int, float, np.ndarray, np.dtype, *dtypes]
    allowed = torch.serialization.get_safe_globals()
    return [entry for entry in (*stand_ins, *from_numpy, *plain) if entry not in allowed]
