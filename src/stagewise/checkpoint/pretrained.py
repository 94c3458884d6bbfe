"""Write a folder that a model's `from_pretrained` loads. Each rank writes its own shards.

Everything is written into a scratch folder first, so that a failure leaves an earlier model in the folder intact.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from stagewise.checkpoint.shards import group_by_size
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError, listing
from stagewise.utils.moving import move_files
from stagewise.utils.weight_files import FileNames

SHARD_BYTES = 2**30

Shards = dict[str, dict[str, int]]
"""For each shard's temporary name, the size in bytes of each tensor in it."""


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Make a scratch folder within `folder`, and remove it afterwards with whatever has not been published."""
    with saving_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".saving-", dir=folder, ignore_cleanup_errors=True)
    with scratch:
        yield Path(scratch.name)


def for_safetensors(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return the tensors by their keys as safetensors wants them: on the CPU, contiguous, and sharing no memory."""
    on_cpu, storages = {}, set()
    for key, tensor in tensors:
        tensor = tensor.detach().cpu().contiguous()
        on_cpu[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    return on_cpu


def write_shards(scratch: Path, rank: int, tensors: dict[str, Tensor]) -> Shards:
    """Write one rank's tensors. The shards get temporary names, since the final ones contain the total count."""
    if not scratch.is_dir():
        raise ConfigError(f"Rank {rank} does not see {scratch.parent}. Save to a folder that all hosts share.")
    shards: Shards = {}
    for number, group in enumerate(group_by_size(tensors.items(), SHARD_BYTES)):
        on_cpu = for_safetensors(group)
        name = f"{rank}-{number}"
        save_file(on_cpu, scratch / name, metadata={"format": "pt"})
        shards[name] = {key: tensor.nbytes for key, tensor in on_cpu.items()}
    return shards


def write_index(scratch: Path, shards: Shards, file_names: FileNames) -> None:
    """Give the shards of all ranks their final names, and write the index that says which one has each tensor."""
    if unseen := [name for name in shards if not (scratch / name).exists()]:
        raise ConfigError(f"Rank 0 does not see the shards {listing(unseen)}. Save to a folder that all hosts share.")
    files = {name: f"{file_names.stem}-{i:05}-of-{len(shards):05}.safetensors" for i, name in enumerate(shards, 1)}
    for name, file in files.items():
        (scratch / name).rename(scratch / file)
    total = sum(size for sizes in shards.values() for size in sizes.values())
    weight_map = {key: files[name] for name, sizes in shards.items() for key in sizes}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (scratch / file_names.index).write_text(json.dumps(index, indent=2))


def publish(scratch: Path, folder: Path, file_names: FileNames) -> None:
    """Move the files into `folder`. A new model's index also removes older weights, which might be loaded instead."""
    moved = move_files(scratch, folder)
    weights = re.compile(rf"{file_names.stem}(-\d{{5}}-of-\d{{5}})?\.safetensors")
    if Path(file_names.index) in moved:
        for file in list(folder.iterdir()):
            if weights.fullmatch(file.name) and Path(file.name) not in moved:
                file.unlink()
