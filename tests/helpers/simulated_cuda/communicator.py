"""An NCCL communicator: a CUDA stream, and a thread that makes the stream's transfers, in order, over Unix sockets.

A send ends only when the peer has posted the matching receive. NCCL promises no more, though it buffers small
messages. A transfer whose peer has died or aborted never ends, as between the GPUs of one host.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import os
import queue
import secrets
import socket
import struct
import threading

import torch
import torch.distributed as dist

from simulated_cuda import native

_POLL_SECONDS = 0.005
_HEADER = struct.Struct("?Q")  # whether this side receives, and how many bytes
_transfer_ids = itertools.count()


@dataclasses.dataclass
class Transfer:
    """One send or receive. `ended` is set when it has been made or aborted."""

    id: int
    peer: int
    receives: bool
    buffer: ctypes.Array
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)


class Communicator:
    """Connects this rank with some of the ranks of a group."""

    def __init__(self, rank, device):
        self.stream = torch.cuda.Stream(device)
        self._rank = rank
        self._connections = {}
        self._queue = queue.SimpleQueue()
        self._unfinished = {}
        self._closed = threading.Event()

    def connect(self, store, peers):
        """Block until all the peers have called this too, as `ncclCommInitRank` does, or until `close`."""
        for peer in sorted(peers):
            key = f"simulated-nccl/{min(self._rank, peer)}-{max(self._rank, peer)}"
            if self._rank < peer:
                self._connections[peer] = self._accept(store, key)
            else:
                self._connections[peer] = self._dial(store, key)
            self._check_devices_differ(peer)
        threading.Thread(target=self._serve, name="simulated-nccl", daemon=True).start()

    def post(self, tensor, peer, receives):
        """Put a transfer on the communicator's stream, after the work of the current stream, and return it."""
        self.stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # modes do not see inside NCCL
            tensor.record_stream(self.stream)
        transfer = Transfer(next(_transfer_ids), peer, receives, (ctypes.c_char * tensor.nbytes)())
        with torch.cuda.stream(self.stream):
            native.library().post_transfer(transfer.id, tensor._cdata, receives, transfer.buffer)
        self._unfinished[transfer.id] = transfer
        self._queue.put(transfer)
        if self._closed.is_set():  # another thread has closed it meanwhile, and may have missed this transfer
            self._finish(transfer, None)
        return transfer

    def drain(self):
        """Block until every transfer has ended."""
        for transfer in self._unfinished.copy().values():
            transfer.ended.wait()

    def close(self):
        """Give up all transfers, which releases whatever waits for them. Any thread may call this."""
        self._closed.set()
        self._queue.put(None)
        for connection in self._connections.copy().values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for transfer in self._unfinished.copy().values():
            self._finish(transfer, None)

    def _accept(self, store, key):
        name = f"simulated-nccl-{secrets.token_hex(8)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}")
            listener.listen()
            listener.settimeout(_POLL_SECONDS)
            store.set(key, name)
            while not self._closed.is_set():
                with contextlib.suppress(TimeoutError):
                    return listener.accept()[0]
        raise aborted_error(self._rank)

    def _dial(self, store, key):
        while not self._closed.wait(_POLL_SECONDS):
            if store.check([key]):
                connection = socket.socket(socket.AF_UNIX)
                if connection.connect_ex(b"\0" + store.get(key)) == 0:
                    return connection
                connection.close()  # the name is that of a rank that has gone
        raise aborted_error(self._rank)

    def _check_devices_differ(self, peer):
        """Refuse two ranks on one device, as NCCL does unless NCCL_HOSTID puts them on different hosts."""
        device = torch.cuda.get_device_properties(self.stream.device).uuid
        ours = f"{device}/{os.environ.get('NCCL_HOSTID', '')}".encode().ljust(256)
        try:
            theirs = self._exchange(peer, ours)
        except OSError as error:
            raise dist.DistBackendError(f"NCCL error: rank {peer} has gone while connecting") from error
        if ours == theirs:
            raise dist.DistBackendError(f"Duplicate GPU detected: rank {self._rank} and rank {peer} share a device")

    def _serve(self):
        with contextlib.suppress(OSError):
            while (transfer := self._queue.get()) and self._move(transfer):
                self._finish(transfer, transfer.buffer if transfer.receives else None)
        self._closed.wait()
        for connection in self._connections.values():
            connection.close()

    def _move(self, transfer):
        """Move the transfer's bytes, and return True. If the peer's next transfer does not match it, return False."""
        native.library().await_turn(transfer.id)
        size = len(transfer.buffer)
        header = self._exchange(transfer.peer, _HEADER.pack(transfer.receives, size))
        peer_receives, peer_size = _HEADER.unpack(header)
        if peer_receives == transfer.receives or peer_size != size:
            verbs = {False: "sends", True: "receives"}
            native.library().report_fault(
                f"NCCL hangs: rank {self._rank} {verbs[transfer.receives]} {size} bytes, "
                f"while rank {transfer.peer} {verbs[peer_receives]} {peer_size}.".encode()
            )
            return False
        if transfer.receives:
            self._read_into(transfer.peer, transfer.buffer)
        elif size:
            self._connections[transfer.peer].sendall(transfer.buffer)
        return True

    def _exchange(self, peer, ours):
        """Send some bytes, and return as many from the peer."""
        self._connections[peer].sendall(ours)
        theirs = bytearray(len(ours))
        self._read_into(peer, theirs)
        return theirs

    def _read_into(self, peer, buffer):
        rest = memoryview(buffer)
        while rest:
            count = self._connections[peer].recv_into(rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]

    def _finish(self, transfer, received):
        native.library().finish_transfer(transfer.id, received)
        self._unfinished.pop(transfer.id, None)
        transfer.ended.set()


def aborted_error(rank):
    """Return the error of a call on a group that has been aborted or shut down."""
    return dist.DistBackendError(f"NCCL communicator was aborted on rank {rank}.")
