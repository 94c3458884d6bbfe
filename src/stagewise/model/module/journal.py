"""The journal: what each unit, and each operation on derived tensors, returned and changed, without tensor data."""

import functools
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.model.module.ledger import Description, Ledger
from stagewise.values import mutable
from stagewise.values.message import Message, Packer, Unpacker

Encoded = tuple[bytes, list[Description]]
"""A value in the journal: its pickle, which is empty for a lone tensor, and a description of each derived tensor."""

Inputs = dict[int, tuple[mutable.Path, Any]]
"""The tensors and containers that a call was given, by id, each with the path by which a replay can find it."""

_DEVICE = "device"
"""Stands for the device of whichever rank reads the journal."""
_LONGEST_CACHED = 2**14  # bytes


class Entry(NamedTuple):
    """One operation, one unit, or one forward hook within a unit."""

    name: str
    """The name of the operation or the unit."""
    result: Encoded | None
    """None if the result or one of the writes could not be pickled."""
    hook: tuple[int, int, int] | None = None
    """If this `HookKey` is set, the unit has not returned yet, and `result` holds the arguments of that hook."""
    writes: tuple[Encoded, ...] = ()
    """Each write is the path of a store that the unit changed, with the `mutable.difference`."""
    adopted: tuple[tuple[mutable.Path, Description], ...] = ()
    """The inputs that turned into derived tensors."""
    rng_changes: tuple[Any, Any, Any] = (None, None, None)
    """The generators' state afterwards, as `RngTracker.changes` returns it."""
    lone_result: Description | None = None
    """This is set if all that happened is that one derived tensor was returned. Such an entry is quick to replay."""


def dumps(entries: list[Entry]) -> bytes:
    return pickle.dumps(list(map(tuple, entries)))


def loads(data: bytes) -> list[Entry]:
    """Undo `dumps`. Most microbatches give the same entries, so short pieces are unpickled only once."""
    return _cached_loads(data) if len(data) < _LONGEST_CACHED else _loads(data)


def _loads(data: bytes) -> list[Entry]:
    return list(map(Entry._make, pickle.loads(data)))


_cached_loads = functools.lru_cache(512)(_loads)


class SharedObjects:
    """The modules, parameters and buffers, which every stage has, under keys that are the same on every stage."""

    def __init__(self, by_key: dict[Hashable, Any]) -> None:
        self.by_key = by_key
        self.keys = dict(zip(map(id, by_key.values()), by_key, strict=True))
        """Each object's key, by the object's id."""


class Codec:
    """Encodes values for the journal and decodes them. An object that every stage has is referred to, not copied.

    A reference is a path into the call's inputs, which is a tuple, or a shared object's key in a list, or `_DEVICE`.
    """

    def __init__(self, ledger: Ledger, shared: SharedObjects) -> None:
        self._ledger, self._shared, self.keys = ledger, shared.by_key, shared.keys

    def encode(self, value: Any, inputs: Inputs, place: str = "") -> Encoded:
        """Encode a value that a call with these `inputs` returned, or stored in `place`."""

        def refer(item: Any) -> Any:
            if type(item) is torch.device:
                return _DEVICE if item == self._ledger.device else None
            if id(item) in inputs and not (isinstance(item, Tensor) and item in self._ledger):
                return inputs[id(item)][0]
            return [self.keys[id(item)]] if isinstance(item, Tensor | nn.Module) and id(item) in self.keys else None

        if isinstance(value, Tensor) and refer(value) is None:
            return b"", [self._ledger.describe(value, place)]
        packer = Packer()
        packer.persistent_id = refer
        structure, tensors, _ = packer.pack(value)
        return structure, [self._ledger.describe(tensor, place) for tensor in tensors]

    def decode(self, encoded: Encoded | None, name: str, roots: dict[Hashable, Any]) -> Any:
        """Rebuild a value of the entry `name`, with stand-ins for its tensors. Paths are followed from `roots`."""
        if encoded is None:
            raise ConfigError(
                f"{name} returns or stores something that cannot be pickled, so a later stage cannot be told of it. "
                "Keep that object within one module of the model's outermost list."
            )
        structure, descriptions = encoded
        tensors = [self._ledger.resolve(description) for description in descriptions]
        if not structure:
            return tensors[0]

        def look_up(key: Any) -> Any:
            if key == _DEVICE:
                return self._ledger.device
            return self._shared[key[0]] if isinstance(key, list) else mutable.follow(roots, key)

        unpacker = Unpacker(Message(structure, tensors))
        unpacker.persistent_load = look_up  # type: ignore[method-assign]
        return unpacker.load()
