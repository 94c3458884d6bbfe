"""The journal: what each unit, and each operation on derived tensors, returned and changed, without tensor data."""

import functools
import pickle
from collections.abc import Hashable, Iterator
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
_PLAIN = (str, int, bool, float, type(None), torch.dtype)
_LONGEST_CACHED = 2**14  # bytes


class Assignment(NamedTuple):
    """A write of a plain value or of one derived tensor to a key of a dict, such as a layer's keys in a KV cache."""

    path: mutable.Path
    key: Hashable
    value: Any
    tensor: Description | None


class Entry(NamedTuple):
    """One operation, one unit, or one forward hook within a unit."""

    name: str
    """The name of the operation or the unit."""
    result: Encoded | None
    """None if the result or one of the writes could not be pickled."""
    hook: tuple[int, int, int] | None = None
    """If this `HookKey` is set, the unit has not returned yet, and `result` holds the arguments of that hook."""
    writes: tuple[Assignment | Encoded, ...] = ()
    """A write that is no `Assignment` is the path of a store that the unit changed, with the `mutable.difference`."""
    adopted: tuple[tuple[mutable.Path, Description], ...] = ()
    """The inputs that turned into derived tensors."""
    rng_changes: tuple[Any, Any, Any] = (None, None, None)
    """The generators' state afterwards, as `RngTracker.changes` returns it."""
    lone_result: Description | None = None
    """This is set if all that happened is that one derived tensor was returned. Such an entry is quick to replay."""


def dumps(entries: list[Entry]) -> bytes:
    """Pickle some entries as one piece of a journal."""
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

        if isinstance(value, Tensor) and self._reference(inputs, value) is None:
            return b"", [self._ledger.describe(value, place)]
        packer = Packer()
        packer.persistent_id = functools.partial(self._reference, inputs)
        structure, tensors, _ = packer.pack(value)
        return structure, [self._ledger.describe(tensor, place) for tensor in tensors]

    def encode_change(self, path: mutable.Path, old: Any, new: Any, inputs: Inputs) -> Iterator[Assignment | Encoded]:
        """Encode a store's change from its old to its new content. Each key of a dict is a place of its own."""
        removed, added = mutable.difference(old, new)
        if not (isinstance(added, dict) and added):
            yield self.encode((path, (removed, added)), inputs, place_of(path))
            return
        for key, value in added.items():
            place = place_of((*path, key))
            may_assign = not removed and all(type(step) in _PLAIN for step in (*path, key))
            if may_assign and type(value) in _PLAIN:
                yield Assignment(path, key, value, None)
            elif may_assign and isinstance(value, Tensor) and self._reference(inputs, value) is None:
                yield Assignment(path, key, None, self._ledger.describe(value, place))
            else:
                yield self.encode((path, (removed, {key: value})), inputs, place)

    def repeat_writes(self, entry: Entry, roots: dict[Hashable, Any]) -> None:
        """Make the changes that an entry has recorded to what `roots` lead to."""
        changes = []
        for write in entry.writes:
            if isinstance(write, Assignment):
                value = write.value if write.tensor is None else self._ledger.resolve(write.tensor)
                path, change = write.path, ((), {write.key: value})
            else:
                path, change = self.decode(write, entry.name, roots)
            changes.append((mutable.store_of(mutable.follow(roots, path)), change))
        for store, change in changes:  # only now, since a write may change where a later path leads
            mutable.patch(store, change)

    def _reference(self, inputs: Inputs, item: Any) -> Any:
        """Return how a replay finds its own version of an object, or None if it has none."""
        if type(item) is torch.device:
            return _DEVICE if item == self._ledger.device else None
        if id(item) in inputs and not (isinstance(item, Tensor) and item in self._ledger):
            return inputs[id(item)][0]
        return [self.keys[id(item)]] if id(item) in self.keys and isinstance(item, Tensor | nn.Module) else None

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


def place_of(path: mutable.Path) -> str:
    """Name where a unit stored a tensor. The name has no indices, so a place found for one layer serves them all."""
    return ".".join(key for key in path if isinstance(key, str)) or "an argument"
