"""Keep a trainer's large attributes, such as a teacher, in the workers, and send them again only after a change."""

import uuid
import weakref
from collections.abc import Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations.packing import Codec, Packed

LARGE = 2**20
"""An attribute of more bytes stays in the workers, and a step may not change it."""
_SAMPLES = 64


class Resident(NamedTuple):
    """One version of a large attribute. `packed` is None if the workers should have it already."""

    key: str
    version: int
    packed: Packed | None


def may_be_large(value: Any) -> bool:
    """Return whether this may be a model, a tokenizer or a data set. A metric is a module too, but has `compute`."""
    if isinstance(value, nn.Module):
        return not any(hasattr(module, "update") and hasattr(module, "compute") for module in value.modules())
    is_container = type(value).__module__ in ("builtins", "collections", "numpy") or isinstance(value, dict | Tensor)
    return hasattr(type(value), "apply_chat_template") or (isinstance(value, Sized) and not is_container)


class Sender:
    """The trainer's side of one large attribute."""

    def __init__(self) -> None:
        self._key, self._version = uuid.uuid4().hex, 0
        self._fingerprint: Any = None
        weakref.finalize(self, _kept.pop, self._key, None)  # this process may have a worker

    def resident(self, value: Any, codec: Codec) -> Resident:
        """Return the present version, with its data if that is new."""
        if (fingerprint := _fingerprint(value)) == self._fingerprint:
            return Resident(self._key, self._version, None)
        self._fingerprint, self._version = fingerprint, self._version + 1
        return Resident(self._key, self._version, codec.pack(value))

    def resend(self) -> None:
        self._fingerprint = None


def _fingerprint(value: Any) -> Any:
    """Return what shows a change: for a module, a sample of each tensor too, since `.data` counts no writes."""
    if not isinstance(value, nn.Module):
        return id(value), len(value) if isinstance(value, Sized) else 0
    tensors = [*value.parameters(), *value.buffers()]
    samples = [tensor.detach().flatten()[:: tensor.numel() // _SAMPLES + 1].double().cpu() for tensor in tensors]
    modes = [(id(module), module.training) for module in value.modules()]
    return modes, list(map(private.version, tensors)), [sample.numpy().tobytes() for sample in samples]


class _Kept:
    """A resident in a worker's process."""

    def __init__(self, version: int, packed: Packed) -> None:
        self.version, self.packed = version, packed
        self.on_device: dict[torch.device, Packed] = {}
        self.without_tensors: Any = None
        """The value itself if it has no tensors, as a tokenizer, which is slow to unpickle."""


_kept: dict[str, _Kept] = {}


def receive(resident: Resident) -> bool:
    """In a worker, keep any data that has come, and return whether this version is there."""
    kept = _kept.get(resident.key)
    if resident.packed and (kept is None or kept.version != resident.version):
        kept = _kept[resident.key] = _Kept(resident.version, resident.packed)
    return kept is not None and kept.version == resident.version


def load(resident: Resident, codec: Codec, device: torch.device) -> tuple[Any, list[Tensor]]:
    """In a worker, return a resident that has been received, and its tensors, which all steps share."""
    kept = _kept[resident.key]
    if not kept.packed.tensors:
        kept.without_tensors = kept.without_tensors or [codec.unpack(kept.packed)]
        return kept.without_tensors[0], []
    if device not in kept.on_device:
        if any(tensor.is_meta for tensor in kept.packed.tensors):
            raise ConfigError("The step calls a second model that is on the meta device. Give the trainer a real one.")
        kept.on_device[device] = kept.packed._replace(tensors=[tensor.to(device) for tensor in kept.packed.tensors])
    return codec.unpack(kept.on_device[device], copy=False), kept.on_device[device].tensors
