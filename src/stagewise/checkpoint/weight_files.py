"""Find the files that hold a model's weights, as transformers would, and read single tensors from them."""

import contextlib
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from stagewise.errors import ConfigError, listing

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_USUAL = [SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]
_NAMED = "transformers_weights"  # the key under which a configuration may name another file
_INDEX_BYTES = 256 * 2**20
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # of the zip files that `torch.save` writes, and its old format


def candidates(folder: Path) -> list[str]:
    """Return the names that the weights or their index may have in a model's folder, the preferred one first."""
    config = folder / "config.json"
    text = config.read_bytes() if config.is_file() else b""
    if _NAMED.encode() not in text.replace(b"\0", b""):  # in any encoding; the file may also be another program's
        return _USUAL
    try:
        name = json.loads(text).get(_NAMED)
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"{config} is not a JSON object: {error}. Correct it, or name the weights' file.") from None
    return [name] if isinstance(name, str) else _USUAL


def shard_names(index: Path) -> list[str]:
    """Return the files that an index lists, relative to its folder."""
    try:
        if index.stat().st_size > _INDEX_BYTES:
            raise ValueError(f"it is larger than {_INDEX_BYTES // 2**20} MiB")
        return sorted({str(Path(name)) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{index} is not an index with a weight_map: {error}. Save or download the model again."
        ) from None


def warn_of_extra(path: str, keys: list[str]) -> None:
    warnings.warn(
        f"The model has no place for these tensors in {path}, so they are not read, and will not be saved with it: "
        f"{listing(keys, 30)}.",
        stacklevel=4,  # the line that makes the pipeline
    )


class StoredTensors:
    """The tensors of a file, of the shards that an index lists, or of a model's folder."""

    def __init__(self, path: Path) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._files: dict[str, Path] = {}
        self._loaded: tuple[Path, dict[str, Tensor]] | None = None
        for file in _files(path):
            if _is_torch_file(file):
                shapes = {key: list(tensor.shape) for key, tensor in self._load(file).items()}
            else:
                with _open(file) as stored:
                    shapes = {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def read(self, key: str) -> Tensor:
        if _is_torch_file(file := self._files[key]):
            return self._load(file)[key].detach().clone()
        with _open(file) as stored:  # for each tensor anew, or all that was read would stay mapped
            return stored.get_tensor(key).clone()

    def _load(self, file: Path) -> dict[str, Tensor]:
        """A file of `torch.save` has no header to consult, so the latest one stays mapped. Its code is never run."""
        if self._loaded is None or self._loaded[0] != file:
            self._loaded = None
            try:
                state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
                self._loaded = file, {key: value for key, value in state.items() if isinstance(value, Tensor)}
            except Exception as error:  # a damaged pickle may cause any kind
                raise ConfigError(
                    f"{file} cannot be read as a state dict of plain tensors ({type(error).__name__}). "
                    "Download it again, or save the model as safetensors."
                ) from error
        return self._loaded[1]


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise ConfigError(f"weights={str(path)!r} does not exist. Give a safetensors file or a model's folder.")
    if path.is_dir():
        path = _within(path)
    if path.suffix.lower() != ".json":
        return [path]
    return [path.parent / name for name in shard_names(path)]


def _within(folder: Path) -> Path:
    names = candidates(folder)
    for name in names:
        if (folder / name).exists():
            return folder / name
    if names is not _USUAL:
        raise ConfigError(f"{folder} lacks {names[0]}, which its config.json names. Download the model again.")
    for pattern in ("*.safetensors.index*.json", "*.safetensors"):  # as for a variant, such as model.fp16.safetensors
        found = [file for file in folder.iterdir() if Path(file.name.lower()).match(pattern)]
        if len(found) == 1:
            return found[0]
    raise ConfigError(f"{folder} has neither {SINGLE} nor {INDEX}. Save the model as safetensors, or name the file.")


def _is_torch_file(file: Path) -> bool:
    with contextlib.suppress(OSError, ValueError), file.open("rb") as stream:
        return stream.read(4) in _TORCH_STARTS
    return False


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise ConfigError(f"{file} cannot be read as safetensors: {error}. Save or download it again.") from None
