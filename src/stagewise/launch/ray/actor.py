"""The actor that holds a worker, and the form in which Ray carries its calls."""

import os
import socket
import sys
from typing import Any, NamedTuple, Self

import torch

from stagewise.launch.ray.cluster import library
from stagewise.launch.ray.placement import Place
from stagewise.launch.ray.stores import FolderAddress, PortAddress
from stagewise.launch.serving import Server, forward_warnings
from stagewise.transport.layout import Header, as_bytes, put_together, take_apart
from stagewise.values.message import Message

_CPU = torch.device("cpu")

Paths = tuple[list[str], list[str]]
"""The script's `sys.path` in two parts: the entries before the standard library, and the rest."""


class ArrayMessage(NamedTuple):
    """A message whose tensors are NumPy arrays. Ray would pickle a tensor's whole storage, but copies an array once."""

    header: Header
    structure: bytes
    payload: list[Any]

    @classmethod
    def from_message(cls, message: Message) -> Self:
        header, payload = take_apart(message, _CPU)
        return cls(header, message.structure, [as_bytes(dense).cpu().numpy() for dense in payload])

    def size(self) -> int:
        """Return the message's size in bytes."""
        return len(self.structure) + sum(array.nbytes for array in self.payload)

    def to_message(self) -> Message:
        payload = [layout.empty(_CPU) for layout in self.header.layouts]
        for dense, array in zip(payload, self.payload, strict=True):
            as_bytes(dense).numpy()[:] = array
        return put_together(self.header, self.structure, payload, _CPU)


class StagewiseWorker:
    """The actor that holds one worker. Ray's logs and `ps` show the name of this class."""

    def place(self) -> Place:
        """Return the node and the GPU that Ray has given this actor."""
        ray = library()
        return Place(ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None))

    def prepare(self, environment: dict[str, str], paths: Paths, address: FolderAddress | PortAddress) -> None:
        """Set up the process. This must come before anything uses CUDA or imports the user's modules."""
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ.update(_gloo_interface())
        os.environ.update(environment)
        # The script's first entries hide installed modules here too, but a `runtime_env` hides its later entries.
        sys.path[:] = dict.fromkeys([*paths[0], *sys.path, *paths[1]])
        self._warnings: list[Message] = []
        self._server = Server(address.join)
        forward_warnings(self._warnings.append)

    def answer(self, request: ArrayMessage) -> list[ArrayMessage]:
        """Return a message for each warning that the request has caused, and then the reply."""
        reply, _ = self._server.answer(request.to_message())
        messages = [*self._warnings, reply]
        self._warnings.clear()
        return list(map(ArrayMessage.from_message, messages))


def script_paths() -> Paths:
    """Return this process's `sys.path`, for the actors to adopt."""
    path = list(map(os.path.abspath, sys.path))
    standard = os.path.dirname(os.__file__)
    count = path.index(standard) if standard in path else 0
    return path[:count], path[count:]


def _gloo_interface() -> dict[str, str]:
    """Return the variable that makes gloo listen on the interface of Ray's address.

    Gloo would listen where the host's name leads, which is often loopback. Other nodes can reach Ray's address.
    """
    import psutil  # type: ignore[import-untyped]  # it comes with Ray

    node_ip = library().util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == node_ip for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
