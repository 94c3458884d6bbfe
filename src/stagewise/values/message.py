"""Take a value apart for transport, into its tensors and a pickle of everything around them."""

import io
import pickle
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from stagewise.values import classes


class Message(NamedTuple):
    """A packed value. The tensors stay out of the pickle, so that a transport can send their memory directly."""

    structure: bytes
    """The pickle of the value without its tensors. It is empty if the value is just the tuple of `tensors`."""
    tensors: Sequence[Tensor]
    note: Hashable = None
    """A small, plain value that is sent along, for the receiver to read without unpacking."""


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a value without its tensors, which it collects. `stranger` says that the receiver runs another script."""

    def __init__(self, stranger: bool = False) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.stranger = stranger
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return tensor_at, (len(self.tensors) - 1,)
        if isinstance(value, torch.Generator):  # its state is a tensor, which must not be taken out
            return _generator, (value.device, value.get_state().numpy().tobytes())
        if isinstance(value, type) and not classes.importable(value, same_script=not self.stranger):
            return classes.reference(value, self.stranger)
        if isinstance(value, type) and value.__module__ in classes.SCRIPT_MODULES:
            return NotImplemented  # pickle it by name, since cloudpickle would give the receiver a second class
        return super().reducer_override(value)

    def pack(self, value: Any) -> Message:
        self.dump(value)
        return Message(self.file.getvalue(), self.tensors)


def _generator(device: torch.device, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def tensor_at(index: int) -> Tensor:
    """Stand for one of the message's tensors in a pickle. `Unpacker` substitutes a function that returns it."""
    raise pickle.UnpicklingError("This pickle is part of a message, and needs the message's tensors.")


class Unpacker(pickle.Unpickler):
    """Unpickles a message's structure, and puts the message's tensors back in their places."""

    def __init__(self, message: Message) -> None:
        super().__init__(io.BytesIO(message.structure))
        self.tensors = message.tensors

    def find_class(self, module: str, name: str) -> Any:
        return self.tensors.__getitem__ if name == "tensor_at" else super().find_class(module, name)


def pack(value: Any, stranger: bool = False) -> Message:
    """Take any picklable value apart. A tensor that appears twice is still one tensor after `unpack`."""
    if type(value) is tuple and len({id(item) for item in value if isinstance(item, Tensor)}) == len(value):
        return Message(b"", value)
    return Packer(stranger).pack(value)


def unpack(message: Message) -> Any:
    """Rebuild the value that `pack` took apart."""
    return Unpacker(message).load() if message.structure else tuple(message.tensors)
