"""The main function of a local worker process: it serves its parent's calls, and dies with it."""

import errno
import os
import signal
import socket
import threading
import time

import torch
import torch.distributed as dist

from stagewise.launch.serving import Server, Settings, Stores, forward_output, forward_warnings, tagged
from stagewise.transport import descriptors
from stagewise.transport.health.status_store import InFile
from stagewise.transport.shm.link import Link
from stagewise.values.message import Message


def main(parent_id: int, descriptor: int, status_file: int, store_file: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a job scheduler sends it to every process, and the parent decides
    threading.Thread(target=_die_with, args=(parent_id,), daemon=True).start()
    parent, lock = Link(socket.socket(fileno=descriptor), torch.device("cpu")), threading.RLock()
    parent.connection.set_inheritable(False)

    def tell(message: Message, bulk: bool = False) -> None:
        with lock:
            parent.send(message, bulk, lambda: time.sleep(0.0005))

    def meet(settings: Settings) -> Stores:
        status_store = InFile(status_file, settings.world_size)
        return dist.FileStore(settings.store_path or f"/proc/self/fd/{store_file}", -1), status_store

    forward_output(lambda stream, text: tell(tagged(stream, text)))
    forward_warnings(tell)
    server = Server(meet)
    try:
        while True:
            tell(*server.answer(parent.receive()))
    except ConnectionError:
        pass
    except OSError as error:
        if descriptors.is_shortage(error):
            os._exit(errno.EMFILE)  # a message would need another descriptor
        raise
    os._exit(0)  # there is nothing to save, and tearing torch down takes a second


def _die_with(parent_id: int) -> None:
    """A closed socket would not do: a fork of the parent may hold it open, and a busy worker does not read it."""
    while os.getppid() == parent_id:
        time.sleep(0.5)
    os._exit(1)
