"""The files of a DeepSpeed checkpoint, and reading them without running code.

latest                                                     the newest tag
TAG/layer_XX[-model_YY]-model_states.pt                    a layer's state dict, by its position and slice
TAG/mp_rank_NN_model_states.pt                             a stage's optimizer, scheduler, counts and client state
TAG/[bf16_]zero_pp_rank_R_mp_rank_NN_optim_states.pt       under ZeRO, replica R's share of that optimizer

The adapter writes the same files. Its own have an entry "stagewise", and name the optimizer's parameters.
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

MARK, VERSION = "stagewise", 1

Location = str | os.PathLike[str]


class Folder:
    """One tag's files, for this process's slice."""

    def __init__(self, root: Location, tag: object, grid: PipelineParallelGrid) -> None:
        self.root, self.tag, self._grid = Path(root), str(tag), grid
        self.path = self.root / self.tag

    def layer(self, position: int) -> Path:
        place = self._grid.topology().get_rank_repr(self._grid.global_rank)
        return self.path / "-".join(filter(None, [f"layer_{position:02}", place, "model_states.pt"]))

    def saved_layer(self, position: int) -> Path | None:
        """A model axis of one slice may have come or gone since."""
        found = sorted(self.path.glob(f"layer_{position:02}-*model_states.pt"))
        if len(found) not in (0, self._grid.slices.size):
            raise sw.ConfigError(
                f"{self.path} has layer {position} in {len(found)} slices, and the topology has "
                f"{self._grid.slices.size}. Load it with the model axis that it was saved with."
            )
        return found[self._grid.slices.position] if found else None

    def stage(self, stage: int) -> Path:
        return self.path / f"{self._rank(stage)}_model_states.pt"

    def share(self, stage: int, replica: int, bf16: bool) -> Path:
        return self.path / f"{'bf16_' * bf16}zero_pp_rank_{replica}_{self._rank(stage)}_optim_states.pt"

    def _rank(self, stage: int) -> str:
        return f"mp_rank_{stage * self._grid.slices.size + self._grid.slices.position:02}"


class Inert:
    """Takes the attributes of an object of one of DeepSpeed's own classes."""

    def __init__(self, *_: object) -> None:
        pass


def read(file: Path) -> dict[str, Any]:
    """Tensors are mapped, so that only those in use are read."""
    try:
        with torch.serialization.safe_globals(_harmless(file)):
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
    if isinstance(own := content.get(MARK), dict) and own.get("version") != VERSION:
        raise sw.ConfigError(f"{file} is of version {own.get('version')}, and this is {VERSION}. Upgrade Stagewise.")
    return content


def unreadable(file: Path) -> list[str]:
    """The classes and functions for which `read` would refuse the file."""
    with torch.serialization.safe_globals(_harmless(file)):
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)


def _harmless(file: Path) -> list[Any]:
    """What configurations and client state commonly hold. Those that the program has allowed already stay allowed."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    theirs = [(Inert, name) for name in names if name.startswith("deepspeed.")]
    makers: list[Any] = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    numpys = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    plain = [argparse.Namespace, collections.defaultdict, dict, list, int, float, np.ndarray, np.dtype, *dtypes]
    allowed = torch.serialization.get_safe_globals()
    return [entry for entry in (*theirs, *numpys, *plain) if entry not in allowed]
