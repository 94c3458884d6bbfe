"""Write a folder that transformers' `from_pretrained` loads, with shards of its own from each rank.

All is written into a scratch folder first, so that a failure leaves an earlier model in the folder whole.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from stagewise.checkpoint.weight_files import INDEX, SINGLE
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError, listing

_SHARD_BYTES = 2**30
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")

Shards = dict[str, dict[str, int]]
"""For each file, the bytes of each tensor in it."""


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Make a scratch folder, and remove it afterwards with whatever has not been published."""
    with saving_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_shards(scratch: Path, rank: int, tensors: dict[str, Tensor]) -> Shards:
    if not scratch.is_dir():
        raise ConfigError(f"Rank {rank} does not see {scratch.parent}. Save to a folder that all hosts share.")
    shards: Shards = {}
    for number, keys in enumerate(_portions(tensors)):
        portion, seen = {}, set()
        for key in keys:  # safetensors refuses tensors that share memory
            tensor = tensors[key].detach().cpu().contiguous()
            portion[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
            seen.add(tensor.untyped_storage().data_ptr())
        save_file(portion, scratch / (name := f"{rank}-{number}"), metadata={"format": "pt"})
        shards[name] = {key: tensor.nbytes for key, tensor in portion.items()}
    return shards


def write_index(scratch: Path, shards: Shards) -> None:
    if unseen := [name for name in shards if not (scratch / name).exists()]:
        raise ConfigError(f"Rank 0 does not see the shards {listing(unseen)}. Save to a folder that all hosts share.")
    files = {name: f"model-{i:05}-of-{len(shards):05}.safetensors" for i, name in enumerate(shards, start=1)}
    for name, file in files.items():
        (scratch / name).rename(scratch / file)
    size = sum(size for sizes in shards.values() for size in sizes.values())
    places = {key: files[name] for name, sizes in shards.items() for key in sizes}
    (scratch / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))


def publish(scratch: Path, folder: Path) -> None:
    """Move the files in. Weights saved there before are removed, or `from_pretrained` might take those."""
    new = sorted(path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file())
    (ordinary := scratch / ".ordinary").touch()
    for name in new:
        with (scratch / name).open("rb") as stream:  # a network file system may report a full disk only now
            os.fsync(stream.fileno())
        with contextlib.suppress(OSError):  # safetensors ignores the umask, and lets only the owner read
            shutil.copymode(ordinary, scratch / name)
    # Only a name that the folder lacks needs room, so those come first, while all can still be undone.
    replacing = [name for name in new if os.path.lexists(folder / name)]
    with contextlib.ExitStack() as undo:
        for name in new:
            if name not in replacing:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(scratch / name, folder / name)
                undo.callback(os.unlink, folder / name)
        undo.pop_all()
    for name in replacing:
        os.replace(scratch / name, folder / name)
    for old in list(folder.iterdir()) if Path(INDEX) in new else ():
        if (old.name == SINGLE or _SHARD.fullmatch(old.name)) and Path(old.name) not in new:
            old.unlink()


def _portions(tensors: dict[str, Tensor]) -> Iterator[list[str]]:
    keys: list[str] = []
    size = 0
    for key, tensor in tensors.items():
        if keys and size + tensor.nbytes > _SHARD_BYTES:
            yield keys
            keys, size = [], 0
        keys.append(key)
        size += tensor.nbytes
    if keys:
        yield keys
