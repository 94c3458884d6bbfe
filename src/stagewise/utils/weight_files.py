"""Find the files that hold a model's weights, as its library would, and read single tensors from them."""

import contextlib
import dataclasses
import json
import logging
import math
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from stagewise.errors import ConfigError, listing

logger = logging.getLogger(__name__)

_CONFIG_KEY = "transformers_weights"  # Under this key, config.json may name another weights file.
_MAX_INDEX_BYTES = 256 * 2**20
_SMALL = 1024
_TORCH_MAGIC = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
"""The first bytes of a file from `torch.save`, in its zip format and in its old format."""


@dataclasses.dataclass(frozen=True)
class FileNames:
    """The names that a library gives to a model's weight files."""

    stem: str
    """How the names of safetensors files begin."""
    torch_stem: str
    """How the names of files from `torch.save` begin."""
    index_first: bool
    """Whether the library reads the shards if a folder has both an index and a single file."""

    @property
    def single(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    def usual(self) -> list[str]:
        """Return the names of the single files and the indexes, the preferred one first."""
        preferred = [self.index, self.single] if self.index_first else [self.single, self.index]
        return [*preferred, f"{self.torch_stem}.bin", f"{self.torch_stem}.bin.index.json"]


TRANSFORMERS = FileNames("model", "pytorch_model", index_first=False)
DIFFUSERS = FileNames("diffusion_pytorch_model", "diffusion_pytorch_model", index_first=True)


def candidates(folder: Path, file_names: FileNames = TRANSFORMERS) -> list[str]:
    """Return the names that the weights or their index may have in a model's folder, the preferred one first."""
    config = folder / "config.json"
    text = config.read_bytes() if config.is_file() else b""
    # The file may belong to another program, so it is parsed only if it mentions the key, in UTF-8, -16 or -32.
    if _CONFIG_KEY.encode() not in text.replace(b"\0", b""):
        return file_names.usual()
    try:
        name = json.loads(text).get(_CONFIG_KEY)
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{config} is not a JSON object: {error}. Correct it, or name the weights' file.") from None
    return [name] if isinstance(name, str) else file_names.usual()


def shard_names(index: Path) -> list[str]:
    """Return the files that an index lists, relative to its folder."""
    try:
        if index.stat().st_size > _MAX_INDEX_BYTES:
            raise ValueError(f"it is larger than {_MAX_INDEX_BYTES // 2**20} MiB")
        return sorted({str(Path(name)) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{index} is not an index with a weight_map: {error}. Save or download the model again."
        ) from None


def warn_of_extra(path: str, keys: list[str]) -> None:
    """Warn that the files at `path` have tensors that the model lacks."""
    warnings.warn(
        f"The model has no place for these tensors in {path}, so they are not read, and will not be saved with it: "
        f"{listing(keys, 30)}.",
        stacklevel=4,  # This points at the line that constructs the pipeline.
    )


Stamps = dict[Path, tuple[int, int] | None]
"""The size and the time of the last change of each file, or None for a file that is not there."""


def stamps_of(files: Iterable[Path]) -> Stamps:
    """Return what shows, without reading them, whether files have been written to."""
    stamps: Stamps = dict.fromkeys(files)
    for file in stamps:
        with contextlib.suppress(OSError, ValueError):
            status = file.stat()
            stamps[file] = status.st_size, status.st_mtime_ns
    return stamps


class StoredTensors:
    """Reads single tensors from a weights file, from the shards that an index lists, or from a model's folder."""

    def __init__(self, path: Path, file_names: FileNames = TRANSFORMERS) -> None:
        self.shapes: dict[str, list[int]] = {}
        """The shape of each stored tensor, by its key."""
        self._files: dict[str, Path] = {}
        self._loaded: tuple[Path, dict[str, Tensor]] | None = None
        if not path.exists():
            raise ConfigError(f"weights={str(path)!r} does not exist. Give a safetensors file or a model's folder.")
        if path.is_dir():
            path = _find_in_folder(path, file_names)
        files = [path]
        if path.suffix.lower() == ".json":
            files = [path.parent / name for name in shard_names(path)]
        self.stamps = stamps_of([path, *files])
        """The sizes and times that the files and their index had before anything was read."""
        for file in files:
            if _is_torch_file(file):
                shapes = {key: list(tensor.shape) for key, tensor in self._load(file).items()}
            else:
                with _open(file) as stored:
                    shapes = {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """Return a copy on the CPU of the stored tensor, or of these rows of it."""
        if _is_torch_file(file := self._files[key]):
            return self._load(file)[key].detach()[rows or ...].clone()
        # The file is opened anew for each tensor. Otherwise, all the tensors read so far would stay mapped.
        with _open(file) as stored:
            return (stored.get_slice(key)[rows] if rows else stored.get_tensor(key)).clone()

    def outline(self, key: str) -> Tensor:
        """Return a stored tensor if it is small, and otherwise a meta tensor of its shape and dtype."""
        if math.prod(self.shapes[key]) <= _SMALL or _is_torch_file(file := self._files[key]):
            return self.read(key)
        with _open(file) as stored:
            return torch.empty(self.shapes[key], dtype=stored.get_slice(key)[:1].dtype, device="meta")

    def _load(self, file: Path) -> dict[str, Tensor]:
        """Return the tensors in a file from `torch.save`, without running any code that the file contains.

        Such a file has no header to look a tensor up in, so the most recent one stays mapped.
        """
        if self._loaded is None or self._loaded[0] != file:
            self._loaded = None
            try:
                state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
                self._loaded = file, {key: value for key, value in state.items() if isinstance(value, Tensor)}
            except Exception as error:  # A damaged pickle may raise any kind of exception.
                raise ConfigError(
                    f"{file} cannot be read as a state dict of plain tensors ({type(error).__name__}). "
                    "Download it again, or save the model as safetensors."
                ) from error
        return self._loaded[1]


def _find_in_folder(folder: Path, file_names: FileNames) -> Path:
    """Return the weights file or the index in a model's folder."""
    names = candidates(folder, file_names)
    for name in names:
        if (folder / name).exists():
            return folder / name
    if names != file_names.usual():
        raise ConfigError(f"{folder} lacks {names[0]}, which its config.json names. Download the model again.")
    if (folder / "model_index.json").exists():
        models = sorted(config.parent.name for config in folder.glob("*/config.json"))
        raise ConfigError(
            f"{folder} is the folder of a whole diffusion pipeline. Give the subfolder of the one model that is to be "
            f"trained. It has: {listing(models) or 'none, so download it again'}."
        )
    # The folder may have a variant, such as model.fp16.safetensors.
    for pattern in (f"{file_names.stem}*.safetensors*", f"{file_names.torch_stem}*.bin*", "*.safetensors*"):
        matches = _weights_like(folder, pattern)
        if len(matches) == 1:
            logger.info("Reading the weights from %s, since its folder has no file with a usual name.", matches[0])
            return matches[0]
        if matches:
            raise ConfigError(
                f"{folder} has neither {file_names.single} nor {file_names.index}, but several other files with "
                f"weights: {listing(file.name for file in matches)}. Give the path of the one to read."
            )
    raise ConfigError(
        f"{folder} has neither {file_names.single} nor {file_names.index}. Save the model as safetensors, or name "
        "the file."
    )


def _weights_like(folder: Path, pattern: str) -> list[Path]:
    """Return the indexes whose names match `pattern`, and the matching weight files that are not their shards."""
    files = sorted(file for file in folder.iterdir() if Path(file.name.lower()).match(pattern))
    indexes = [file for file in files if Path(file.name.lower()).match("*.index*.json")]
    shards = {name for index in indexes for name in shard_names(index)}
    others = [file for file in files if file.suffix.lower() in (".safetensors", ".bin") and file.name not in shards]
    return indexes + others


def _is_torch_file(file: Path) -> bool:
    """Return whether `torch.save` wrote the file. An unreadable file gives False, and `_open` then reports why."""
    with contextlib.suppress(OSError, ValueError), file.open("rb") as stream:
        return stream.read(4) in _TORCH_MAGIC
    return False


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise ConfigError(f"{file} cannot be read as safetensors: {error}. Save or download it again.") from None
