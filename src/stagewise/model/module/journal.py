"""The journal: what each unit and each operation on derived tensors gave back, without the tensors' data."""

import pickle
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagewise.errors import ConfigError
from stagewise.model.module.ledger import Description, Ledger
from stagewise.values import mutable
from stagewise.values.message import Message, Packer, Unpacker

Text = tuple[bytes, list[Description]]
"""A value as the journal has it: a pickle, or nothing for a lone tensor, and its derived tensors."""


class Entry(NamedTuple):
    name: str
    """The operation or the unit."""
    result: Text | None
    """None where it cannot be pickled."""
    hook: tuple[int, int, int] | None = None
    """If set, the unit has not returned yet, and `result` is the arguments of a hook within it."""
    writes: tuple[Text, ...] = ()
    """Each is the path of a store that the unit changed, and the difference."""
    adopted: tuple[tuple[mutable.Path, Description], ...] = ()
    """The inputs that turned into derived tensors."""
    rng_key: tuple[Any, Any] = (None, None)
    """The state of torch's generators and of the others afterwards, where that has changed."""


class Common:
    """What every stage has, by a key that all agree on: the modules, parameters and buffers."""

    def __init__(self, items: dict[Hashable, Any]) -> None:
        self.items, self.keys = items, dict(zip(map(id, items.values()), items, strict=True))


class Codec:
    """Writes values into the journal and reads them out. What every stage has is referred to, not copied."""

    def __init__(self, ledger: Ledger, common: Common) -> None:
        self._ledger, self._common, self.keys = ledger, common.items, common.keys

    def write(self, value: Any, inputs: dict[int, tuple[mutable.Path, Any]], place: str = "") -> Text:
        """`inputs` is what the call was given, which its replay is given as well."""

        def refer(item: Any) -> Any:
            if id(item) in inputs and not (isinstance(item, Tensor) and item in self._ledger):
                return inputs[id(item)][0]
            return [self.keys[id(item)]] if isinstance(item, Tensor | nn.Module) and id(item) in self.keys else None

        if isinstance(value, Tensor) and refer(value) is None:
            return b"", [self._ledger.describe(value, place)]
        packer = _Referring(refer)
        structure, tensors, _ = packer.pack(value)
        return structure, [self._ledger.describe(tensor, place) for tensor in tensors]

    def read(self, text: Text | None, name: str, roots: dict[Hashable, Any]) -> Any:
        if text is None:
            raise unsendable(name)
        tensors = [self._ledger.recall(description) for description in text[1]]
        if not text[0]:
            return tensors[0]
        unpacker = Unpacker(Message(text[0], tensors))
        unpacker.persistent_load = (  # type: ignore[method-assign]
            lambda key: self._common[key[0]] if isinstance(key, list) else mutable.follow(roots, key)
        )
        return unpacker.load()


class _Referring(Packer):
    def __init__(self, refer: Callable[[Any], Any]) -> None:
        self.persistent_id = refer
        super().__init__()


def dumps(entries: list[Entry]) -> bytes:
    return pickle.dumps([tuple(entry) for entry in entries])


def loads(data: bytes) -> list[Entry]:
    return [Entry._make(fields) for fields in pickle.loads(data)]


def unsendable(name: str) -> ConfigError:
    return ConfigError(
        f"{name} returns or stores something that cannot be pickled, so a later stage cannot be told of it. "
        "Keep that object within one module of the model's outermost list."
    )
