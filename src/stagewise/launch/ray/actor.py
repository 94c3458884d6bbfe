"""The actor that holds a worker, and the form in which Ray carries its calls."""

import os
import socket
import sys
from typing import Any, NamedTuple, Self

import torch

from stagewise.launch.ray.cluster import library
from stagewise.launch.ray.meeting import Folder, Port
from stagewise.launch.ray.placement import Place
from stagewise.launch.serving import Server, forward_warnings
from stagewise.transport.layout import Header, as_bytes, put_together, take_apart
from stagewise.values.message import Message

_CPU = torch.device("cpu")

Paths = tuple[list[str], list[str]]
"""The script's `sys.path`: what stands before the standard library, and the rest."""


class Crate(NamedTuple):
    """A parcel with arrays for tensors. Ray would pickle a tensor's whole storage, but copies an array just once."""

    header: Header
    structure: bytes
    payload: list[Any]

    @classmethod
    def of(cls, message: Message) -> Self:
        header, payload = take_apart(message, _CPU)
        return cls(header, message.structure, [as_bytes(dense).cpu().numpy() for dense in payload])

    def size(self) -> int:
        return len(self.structure) + sum(array.nbytes for array in self.payload)

    def message(self) -> Message:
        payload = [layout.empty(_CPU) for layout in self.header.layouts]
        for dense, array in zip(payload, self.payload, strict=True):
            as_bytes(dense).numpy()[:] = array
        return put_together(self.header, self.structure, payload, _CPU)


class StagewiseWorker:
    """The name is what Ray's logs and `ps` show."""

    def place(self) -> Place:
        ray = library()
        return Place(ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None))

    def prepare(self, environment: dict[str, str], paths: Paths, address: Folder | Port) -> None:
        """Comes before anything uses CUDA, or imports the user's modules."""
        os.environ.update(_interface() | environment)
        sys.path[:] = search_path(sys.path, *paths)
        self._warnings: list[Message] = []
        self._server = Server(lambda settings: address.join(settings.world_size))
        forward_warnings(self._warnings.append)

    def answer(self, request: Crate) -> list[Crate]:
        reply, _ = self._server.answer(request.message())
        messages, self._warnings[:] = [*self._warnings, reply], []
        return list(map(Crate.of, messages))


def script_paths() -> Paths:
    path, standard = list(map(os.path.abspath, sys.path)), os.path.dirname(os.__file__)
    count = path.index(standard) if standard in path else 0
    return path[:count], path[count:]


def search_path(own: list[str], before: list[str], after: list[str]) -> list[str]:
    """What the script puts first hides an installed module here too. A `runtime_env` still hides its packages."""
    return list(dict.fromkeys([*before, *own, *after]))


def _interface() -> dict[str, str]:
    """Gloo would listen where the host's name leads, which is often loopback. Other nodes can reach Ray's address."""
    import psutil  # type: ignore[import-untyped]  # it comes with Ray

    own = library().util.get_node_ip_address()
    for name, addresses in () if "GLOO_SOCKET_IFNAME" in os.environ else psutil.net_if_addrs().items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == own for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
