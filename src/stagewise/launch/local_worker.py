"""The main function of a local worker process: it serves its parent's calls, and dies with it."""

import errno
import os
import signal
import socket
import threading

import torch
import torch.distributed as dist

from stagewise.launch.serving import Server, Stores, forward_output, forward_warnings, tagged
from stagewise.transport import descriptors
from stagewise.transport.health.status_store import FileStatusStore
from stagewise.transport.shm.link import Link
from stagewise.utils.polling import wait_until
from stagewise.values.message import Message


def main(store_path: str, parent_id: int, socket_descriptor: int, status_file: int) -> None:
    """Answer requests until the parent closes the socket. The last two arguments are inherited descriptors."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a job scheduler sends it to every process, and the parent decides
    threading.Thread(target=_die_with, args=(parent_id,), daemon=True).start()
    parent = Link(socket.socket(fileno=socket_descriptor), torch.device("cpu"))
    parent.connection.set_inheritable(False)
    lock = threading.RLock()  # any thread may print or warn

    def send(message: Message, bulk: bool = False) -> None:
        with lock:
            parent.send(message, bulk, lambda condition: wait_until(condition, interval=0.0005))

    def open_stores(world_size: int) -> Stores:
        return dist.FileStore(store_path, -1), FileStatusStore(status_file, world_size)

    forward_output(lambda stream, text: send(tagged(stream, text)))
    forward_warnings(send)
    server = Server(open_stores)
    try:
        while True:
            send(*server.answer(parent.receive()))
    except ConnectionError:  # the parent has closed the pipeline
        os._exit(0)  # there is nothing to save, and tearing torch down takes a second
    except OSError as error:
        if descriptors.is_shortage(error):
            os._exit(errno.EMFILE)  # sending an error would take another descriptor
        raise


def _die_with(parent_id: int) -> None:
    """Exit when the parent has gone.

    Watching the socket would not do: a fork of the parent may hold it open, and a busy worker does not read it.
    """
    wait_until(lambda: os.getppid() != parent_id, interval=0.5)
    os._exit(1)
